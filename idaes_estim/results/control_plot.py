"""Set points and bounds, as every plot of a controller draws them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from idaes_estim.results import plotting

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Targets(NamedTuple):
    """Lines by time: one set point or the two ends of a zone, and the bounds."""

    setpoints: Sequence[pd.Series]
    bounds: Sequence[pd.Series]


def draw_targets(panel: "Axes", targets: Targets) -> None:
    """Call it last. A bound far out of reach would squeeze the other lines flat, and is left out."""
    low, high = panel.get_ylim()
    reach, shown, is_zone = 2 * (high - low), [low, high], len(targets.setpoints) > 1
    wanted: dict[str, Any] = {"color": plotting.COLOURS[2], "label": "zone" if is_zone else "set point"}
    bound: dict[str, Any] = {"color": plotting.COLOURS[1], "linestyle": ":", "label": "bound"}
    for lines, style in ((targets.setpoints, wanted), (targets.bounds, bound)):
        for line in lines:
            near = line.between(low - reach, high + reach) if is_zone or style is bound else np.isfinite(line)
            if near.any():
                # A bound at one sample alone, such as the end of a batch, would have no length.
                marker = "_" if near.sum() == 1 else ""
                panel.step(line.index, line.where(near), where="post", marker=marker, markersize=14, **style)
                shown += [line[near].min(), line[near].max()]
    margin = 0.04 * (max(shown) - min(shown))
    panel.set_ylim(min(shown) - margin, max(shown) + margin)
