"""The smoothed window of a moving horizon estimator."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class SmoothedWindow:
    """A row for each sample of the window, and a column for each tag but the inputs."""

    mean: pd.DataFrame
    std: pd.DataFrame
