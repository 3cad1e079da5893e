"""The estimates along a log."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

import pandas as pd

from idaes_estim.results import plotting
from idaes_estim.results.text import write_csv
from idaes_estim.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from idaes_estim.results.diagnosis import Diagnosis


@dataclass(frozen=True, repr=False)
class Estimates:
    """Estimates along a log, with a row for each time and a column for each tag.

    From `run`, a row uses the readings up to its time, and from `smooth` it uses all of them.

    Attributes:
        mean: The estimates. An input is exact where it is known.
        std: Their standard deviations.
        status: By row, "ok" and any notes, or why the step failed.
        ok: By row, whether the step succeeded.
        samples: The sensors' readings.
        innovations: Each reading less what the estimator expected.
        innovation_std: The standard deviation that it expected of each innovation.

    Example::

        estimates = m.fs.estimator.run(log)
        print(estimates.mean["ester"], estimates.std["ester"])
    """

    mean: pd.DataFrame
    std: pd.DataFrame
    status: pd.Series
    ok: pd.Series
    samples: pd.DataFrame
    innovations: pd.DataFrame  # Each sample used, less what the estimator expected.
    innovation_std: pd.DataFrame
    inputs: list[str]
    units: dict[str, str]
    method: str
    screened: bool = True  # Whether faulty readings were looked for.
    # Where noise was inflated: what gives the same run with the noise as stated.
    as_stated: "Callable[[], Estimates] | None" = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.mean)

    def __repr__(self) -> str:
        last = pd.DataFrame({"mean": self.mean.iloc[-1], "std": self.std.iloc[-1]})
        failed = int((~self.ok).sum())
        head = f"{self.method} estimates: {len(self)} rows, {failed} failed."
        return f"{head} At time {self.mean.index[-1]}:\n{last}"

    def diagnose(self) -> "Diagnosis":
        """Each sensor's innovations by size, bias and whiteness. Print the result, or call its `plot`.

        It judges the model and the noise as you stated them. Inflation would hide their faults, so a run in
        which it acted is done again without it.
        """
        from idaes_estim.results.diagnosis import diagnose

        run = self if self.as_stated is None else self.as_stated()
        return diagnose(run.innovations, run.innovation_std, run.samples, self.status[~self.ok], self.units)

    def __getstate__(self) -> dict[str, Any]:
        # The estimator does not travel, so the innovations that `diagnose` needs are worked out now.
        run = self if self.as_stated is None else self.as_stated()
        return vars(self) | {
            "innovations": run.innovations,
            "innovation_std": run.innovation_std,
            "as_stated": None,
        }

    def to_frame(self) -> pd.DataFrame:
        """Each tag beside its `<tag>_std`, and then `status`."""
        columns: dict[str, pd.Series] = {}
        for tag in self.mean:
            columns |= {tag: self.mean[tag], f"{tag}_std": self.std[tag]}
        return pd.concat(columns | {"status": self.status}, axis=1)

    def to_csv(self, path: PathLike | IO[Any] | None = None) -> str | None:
        """Write `to_frame()` to a path or an open file, or else return the text."""
        return write_csv(self.to_frame(), path)

    def plot(
        self,
        path: PathLike | None = None,
        *,
        tags: Sequence[str] | None = None,
        truth: pd.DataFrame | None = None,
    ) -> "Figure":
        """A panel for each tag (by default the first 16), saved to `path` if one is given."""
        return plot_estimates({self.method: self}, path, tags=tags, truth=truth)


def plot_estimates(
    runs: Mapping[str, Estimates],
    path: PathLike | None = None,
    *,
    tags: Sequence[str] | None = None,
    truth: pd.DataFrame | None = None,
) -> "Figure":
    """Draw several estimators' results on the same log in one figure, and return it.

    Args:
        runs: Each estimator's results, by the name to show.
        path: Where to save the figure. By default it is not saved.
        tags: The tags to draw. By default the first 16.
        truth: True values to draw as well, as from `simulate`. By default none.

    Example::

        ie.plot_estimates({"EKF": m.fs.ekf.run(log), "MHE": m.fs.mhe.run(log)}, "both.png")
    """
    return plotting.finish(draw_estimates(runs, path, tags, truth)[0], path)


def draw_estimates(
    runs: Mapping[str, Estimates],
    path: PathLike | None,
    tags: Sequence[str] | None,
    truth: pd.DataFrame | None,
) -> tuple["Figure", dict[str, "Axes"]]:
    first = next(iter(runs.values()))
    tags = plotting.choose_tags(tags, list(first.mean))
    figure, panels = plotting.panels(tags, first.units, first.mean.index, path)
    for tag, panel in panels.items():
        if tag in first.inputs:
            plotting.draw_input(panel, first.mean[tag])
            continue
        lines = [run.mean[tag] for run in runs.values()]
        for i, (name, run) in enumerate(runs.items()):
            colour = plotting.COLOURS[i % len(plotting.COLOURS)]
            plotting.draw_band(panel, run.mean[tag].where(run.ok), run.std[tag], name, colour)
            if not run.ok.all():
                failed = run.mean[tag][~run.ok]
                panel.plot(
                    failed.index, failed.to_numpy(), "x", color="red", markersize=4, label="failed step"
                )
        if tag in first.samples:
            plotting.draw_samples(panel, first.samples[tag])
            # Readings that were set aside must not stretch the axis.
            lines.append(first.samples[tag].where(first.innovations[tag].notna()))
        if truth is not None and tag in truth:
            plotting.draw_truth(panel, truth[tag])
            lines.append(truth[tag])
        plotting.zoom_past_start(panel, lines, [(run.mean[tag], run.std[tag]) for run in runs.values()])
    return figure, panels


@dataclass(frozen=True)
class SmoothedWindow:
    """A row for each sample of the window, and a column for each tag but the inputs."""

    mean: pd.DataFrame
    std: pd.DataFrame
