"""The outcome of a simulation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import pandas as pd

from idaes_estim.results import plotting
from idaes_estim.results.control_plot import draw_targets
from idaes_estim.results.estimates import Estimates, draw_estimates
from idaes_estim.results.move import Control
from idaes_estim.results.text import write_csv
from idaes_estim.storage import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Simulation:
    """The result of `simulate`.

    Attributes:
        log: What a historian would hold: the inputs and the noisy readings.
        truth: Every tag, without noise.
        estimates: The estimator's results, if one ran along.
        control: The controller's `ok` and `status` at each sample, if the loop was closed.

    Example::

        run = ie.simulate(m.fs.plant, steps=100)
        run.plot("run.png")
    """

    log: pd.DataFrame
    truth: pd.DataFrame
    inputs: list[str]
    units: Mapping[str, str]
    estimates: Estimates | None = None
    control: Control | None = None

    def __repr__(self) -> str:
        return f"Simulation: {len(self.truth)} rows. The truth:\n{self.truth}"

    def to_csv(self, path: PathLike | IO[Any] | None = None) -> str | None:
        """Write the log, in a form that `read_log` reads back."""
        return write_csv(self.log, path)

    def plot(self, path: PathLike | None = None, *, tags: Sequence[str] | None = None) -> "Figure":
        """A panel for each tag (by default the first 16), saved to `path` if one is given."""
        return plotting.finish(self.draw(path, tags)[0], path)

    def draw(self, path: PathLike | None, tags: Sequence[str] | None) -> tuple["Figure", dict[str, "Axes"]]:
        """The figure of `plot` and its panels by tag, still open to additions."""
        if self.estimates is not None:
            tags = plotting.choose_tags(tags, list(self.estimates.mean))
            figure, panels = draw_estimates({self.estimates.method: self.estimates}, path, tags, self.truth)
        else:
            tags = plotting.choose_tags(tags, list(self.truth))
            figure, panels = plotting.panels(tags, self.units, self.truth.index, path)
            for tag, panel in panels.items():
                (plotting.draw_input if tag in self.inputs else plotting.draw_truth)(panel, self.truth[tag])
                if tag in self.log and tag not in self.inputs:
                    plotting.draw_samples(panel, self.log[tag])
        if self.control is not None:
            for tag, panel in panels.items():
                self._draw_control(self.control, tag, panel)
        return figure, panels

    def _draw_control(self, control: Control, tag: str, panel: "Axes") -> None:
        draw_targets(panel, control.targets(tag))
        if tag in self.inputs and not control.ok.all():
            failed = self.truth[tag][~control.ok]
            panel.plot(failed.index, failed.to_numpy(), "x", color="red", markersize=4, label="failed step")
