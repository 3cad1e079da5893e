"""An identified model's forecasts along a log."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from idaes_estim.errors import LogError
from idaes_estim.identification import plots
from idaes_estim.identification.forecaster import DIVERGED, OK
from idaes_estim.results import plotting
from idaes_estim.results.text import write_csv
from idaes_estim.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def likeliest(probabilities: pd.DataFrame) -> pd.Series:
    """The most probable mode in each row, missing where the probabilities are."""
    values = probabilities.to_numpy()
    labels = pd.Series(values.argmax(axis=1), probabilities.index, dtype="Int64", name="mode")
    return labels.mask(np.isnan(values[:, 0]))


def mode_columns(probabilities: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([likeliest(probabilities), probabilities.add_prefix("probability_")], axis=1)


@dataclass(frozen=True, repr=False)
class Forecast:
    """`kind` is "one step ahead" or "free run". A row without a forecast is NaN, and `status` says why.

    The interval from `lower` to `upper` is meant to hold the share `level` of the measured values.
    """

    kind: str
    level: float
    mean: pd.Series
    std: pd.Series
    lower: pd.Series
    upper: pd.Series
    measured: pd.Series
    probabilities: pd.DataFrame
    status: pd.Series
    units: Mapping[str, str]

    def __len__(self) -> int:
        return len(self.mean)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.mean, dtype=dtype)

    def __repr__(self) -> str:
        head = f"Forecast of {self.mean.name}, {self.kind}: {self.ok.sum()} of {len(self)} rows"
        if not (self.ok & self.measured.notna()).any():
            return f"{head}."
        return f"{head}, RMSE {self.rmse:.4g}, {self.coverage:.1%} inside the {self.level:.0%} interval."

    @property
    def ok(self) -> pd.Series:
        return self.status == OK

    @property
    def mode(self) -> pd.Series:
        return likeliest(self.probabilities)

    @property
    def errors(self) -> pd.Series:
        """Measured less forecast, where there are both. A run that diverged counts as infinitely wrong."""
        errors = (self.measured - self.mean.mask(self.status == DIVERGED, np.inf)).dropna()
        if errors.empty:
            raise LogError(f"No row has both a forecast and a measured {self.mean.name!r} to score it by.")
        return errors

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.mean(np.square(self.errors))))

    @property
    def coverage(self) -> float:
        """The share of measured values inside the interval."""
        return float(self.measured.between(self.lower, self.upper).loc[self.errors.index].mean())

    def hit_rate(self, within: float) -> float:
        """The share of errors no larger than `within`."""
        return float((self.errors.abs() <= within).mean())

    def tail(self, rows: int) -> "Forecast":
        """The last rows, such as those that the model was not fitted to."""
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(
            self, **{name: part.tail(rows) for name, part in parts.items() if hasattr(part, "tail")}
        )

    def to_frame(self) -> pd.DataFrame:
        """The forecast as `<tag>`, its `_std`, `_lower`, `_upper` and `_measured`, the modes and `status`."""
        tag = self.mean.name
        suffixed = {f"{tag}_{name}": getattr(self, name) for name in ("std", "lower", "upper", "measured")}
        own = pd.DataFrame({tag: self.mean} | suffixed)
        return pd.concat([own, mode_columns(self.probabilities), self.status], axis=1)

    def to_csv(self, path: PathLike | IO[Any] | None = None) -> str | None:
        """Write `to_frame()` to a path or an open file, or else return the text."""
        return write_csv(self.to_frame(), path)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """The forecast with its interval, above the modes' probabilities."""
        mean = self.mean
        figure, (top, strip) = plots.mode_panels([str(mean.name)], self.units, mean.index, path)
        top.plot(mean.index, mean.to_numpy(), color="black", linewidth=1.0, label=self.kind, zorder=3)
        band = self.lower.to_numpy(), self.upper.to_numpy()
        label = f"{100 * self.level:g}% interval"
        top.fill_between(mean.index, *band, color="0.82", linewidth=0, label=label, rasterized=True)
        plotting.draw_samples(top, self.measured)
        for samples in top.lines[1:]:
            samples.set(color="#882255", zorder=4)
        plots.draw_probabilities(strip, self.probabilities)
        return plotting.finish(figure, path)
