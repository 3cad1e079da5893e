"""A switched model, with what its identification found in the log."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Mask
from idaes_estim.errors import EstimationError, StorageError
from idaes_estim.identification import plots
from idaes_estim.identification.forecast import Forecast, likeliest, mode_columns
from idaes_estim.identification.model import Scaling, SwitchedModel
from idaes_estim.identification.resampling import Sampling
from idaes_estim.identification.soft_sensor import FREE_RUN, ONE_STEP, SoftSensor
from idaes_estim.identification.structure import Structure
from idaes_estim.identification.switching import Gate, Switching
from idaes_estim.results.text import write_csv
from idaes_estim.storage import PathLike, read_archive, write_archive

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND, VERSION = "switched model", 2
_OWN = ("coefficients", "covariances", "variances", "typical")


@dataclass(frozen=True, repr=False, eq=False)
class Identification:
    """The result of `identify_switched`. Modes are numbered from 0, in the order in which they appear.

    `labels` and `probabilities` are smoothed, and use each row's own output. They describe the
    log, and say nothing of how well the model forecasts: `predict` does.

    Example::

        found = ie.identify_switched(log, output="y")
        print(found.n_modes, found.parameters, found.predict(log).rmse)
    """

    model: SwitchedModel
    method: str
    log: pd.DataFrame
    probabilities: pd.DataFrame
    selection: pd.DataFrame
    unexcited: Mask
    notes: Sequence[str]
    sampling: Sampling
    units: Mapping[str, str]

    @property
    def n_modes(self) -> int:
        return self.model.n_modes

    @property
    def output(self) -> str:
        return self.model.structure.output

    @property
    def inputs(self) -> list[str]:
        return list(self.model.structure.inputs)

    @property
    def labels(self) -> pd.Series:
        """The mode of each row. It is missing where a lag is: at the start, and after a gap."""
        return likeliest(self.probabilities)

    @property
    def parameters(self) -> pd.DataFrame:
        """A row for each mode. The output is the sum of each column's term times its entry, plus noise."""
        return self._by_mode(self.model.in_own_units()[0], self.model.structure.terms)

    @property
    def standard_errors(self) -> pd.DataFrame:
        """Of `parameters`. Infinite where a mode's data leave a coefficient open."""
        errors = self.model.in_own_units()[1]
        errors[:, : self.unexcited.shape[1]][self.unexcited] = np.inf
        return self._by_mode(errors, self.model.structure.terms)

    @property
    def noise_std(self) -> pd.Series:
        return self._by_mode(np.sqrt(self.model.variances) * self.model.scaling.std[0], ["noise_std"]).iloc[
            :, 0
        ]

    @property
    def transitions(self) -> pd.DataFrame:
        """The share of each mode's rows that are followed by each mode."""
        labels, counts = self._labels_by_sample(), np.zeros((self.n_modes + 1, self.n_modes + 1))
        np.add.at(counts, (labels[:-1], labels[1:]), 1)
        counts = counts[:-1, :-1]
        return self._by_mode(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), range(self.n_modes))

    @property
    def segments(self) -> pd.DataFrame:
        """Each stay in a mode: its first and last time, its `rows`, and its `dwell` time. A gap ends one."""
        labels, places = self.labels.fillna(-1).to_numpy(dtype=int), self._places()
        firsts = np.flatnonzero(np.append(True, (np.diff(labels) != 0) | (np.diff(places) > 1)))
        lasts = np.append(firsts[1:], len(labels)) - 1
        start, end = self.log.index[firsts], self.log.index[lasts]
        dwell = end - start + self.sampling.step
        columns = {
            "mode": labels[firsts],
            "start": start,
            "end": end,
            "rows": lasts - firsts + 1,
            "dwell": dwell,
        }
        return pd.DataFrame(columns)[labels[firsts] >= 0].reset_index(drop=True)

    @property
    def switching_times(self) -> pd.Index:
        """The time of each first row in another mode."""
        labels = self.labels.dropna()
        return labels.index[1:][np.diff(labels.to_numpy(dtype=int)) != 0]

    @property
    def dwell_times(self) -> pd.DataFrame:
        """For each mode: its share of the rows, its number of stays, and how long they last."""
        stays = self.segments.groupby("mode")
        lengths = stays["dwell"].agg(stays="size", mean="mean", shortest="min", longest="max")
        return pd.concat([(stays["rows"].sum() / self.labels.count()).rename("share"), lengths], axis=1)

    def predict(self, log: pd.DataFrame, *, level: float = 0.95) -> Forecast:
        """Forecast each row's output, and its mode, from earlier outputs and the inputs alone."""
        return self.soft_sensor(level=level).along(log, ONE_STEP)

    def simulate(
        self, log: pd.DataFrame, *, mode: Any = None, start: float | None = None, level: float = 0.95
    ) -> Forecast:
        """Run free on the log's inputs. Measured outputs serve only to start, and to restart after a gap.

        Args:
            mode: One mode, or one for each row. By default the model weighs them itself.
            start: The output at rest before the first row. A log without outputs starts at steady state.
        """
        return self.soft_sensor(level=level).along(log, FREE_RUN, modes=mode, start=start)

    def soft_sensor(
        self, *, adapt: bool = False, forgetting: float = 1.0, level: float = 0.95
    ) -> "SoftSensor[Identification]":
        """With `adapt`, each sample updates its mode's parameters, and older ones fade by `forgetting`."""
        if not (isinstance(forgetting, int | float) and 0.8 <= forgetting <= 1):
            raise EstimationError(f"forgetting is from 0.8 to 1, such as 0.995, not {forgetting!r}.")
        if forgetting < 1 and not adapt:
            raise EstimationError("forgetting has an effect only with adapt=True.")
        if adapt and self.model.blended:
            raise EstimationError("adapt=True updates one-step forecasts, so it needs fit='one-step'.")
        return SoftSensor(
            self.model, self.sampling, self.units, level, forgetting if adapt else None, self._with
        )

    def _with(self, model: SwitchedModel) -> "Identification":
        return replace(self, model=model)

    def to_frame(self) -> pd.DataFrame:
        """Each row's mode and the modes' probabilities."""
        return mode_columns(self.probabilities)

    def to_csv(self, path: PathLike | IO[Any] | None = None) -> str | None:
        """Write `to_frame()` to a path or an open file, or else return the text."""
        return write_csv(self.to_frame(), path)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """The output coloured by mode, the modes' probabilities, and the first input."""
        return plots.plot_modes(self.log, self.labels, self.probabilities, self.sampling, self.units, path)

    def save(self, path: PathLike) -> None:
        """Write a versioned `.npz` file. It holds the output and input columns of the log, too."""
        _write(self, path)

    @classmethod
    def load(cls, path: PathLike) -> "Identification":
        return cls(**_read(path))

    def __repr__(self) -> str:
        estimates = self.parameters.map("{:.4g}".format) + self.standard_errors.map(" ± {:.2g}".format)
        estimates["noise std"] = self.noise_std.map("{:.4g}".format)
        kind = "Box-Jenkins" if self.model.structure.box_jenkins else "ARX"
        found = f"{self.n_modes} {kind} modes ({self.method})" if self.n_modes > 1 else f"one {kind} mode"
        if self.model.blended:
            found = f"{self.n_modes} blended modes" if self.n_modes > 1 else "one mode"
            found += ", fitted to the free run"
        parts = [f"{self.output}: {found}, from {self.labels.count()} of {len(self.log)} rows."]
        with pd.option_context(
            "display.unicode.east_asian_width", True, "display.float_format", "{:.4g}".format
        ):
            parts.append(estimates.T.to_string())
            if self.n_modes > 1:
                dwell = self.dwell_times
                if self.sampling.in_seconds:
                    dwell["mean"] = dwell["mean"].dt.round("s" if self.sampling.sample_time >= 1 else "us")
                parts.append(f"Dwell times, with {len(self.switching_times)} switches:\n{dwell.to_string()}")
        return "\n\n".join([*parts, *self.notes])

    def _by_mode(self, values: Any, columns: Any) -> pd.DataFrame:
        return pd.DataFrame(values, pd.RangeIndex(self.n_modes, name="mode"), columns)

    def _places(self) -> np.ndarray:
        return self.sampling.places(self.log.index, self.model.structure.memory)

    def _labels_by_sample(self) -> np.ndarray:
        places = self._places()
        labels = np.full(places[-1] + 1, -1)
        labels[places] = self.labels.fillna(-1).to_numpy(dtype=int)
        return labels


def _write(identified: Identification, path: PathLike) -> None:
    model, index = identified.model, identified.log.index
    switching, zone = model.switching, getattr(index, "tz", None)
    arrays = {name: getattr(model, name) for name in _OWN}
    arrays |= {"centre": model.scaling.centre, "spread": model.scaling.std}
    arrays |= {"shares": switching.shares, "transition": switching.transition}
    arrays["joint_covariance"] = model.joint_covariance
    arrays |= asdict(switching.gate) if switching.gate else {}
    arrays |= {
        "times": (index.tz_convert(None) if zone else index).to_numpy(),
        "signals": identified.log.to_numpy(),
        "probabilities": identified.probabilities.to_numpy(),
        "unexcited": identified.unexcited,
    }
    facts = {
        "structure": asdict(model.structure),
        "sampling": asdict(identified.sampling),
        "blended": model.blended,
        "usual_variance": model.usual_variance,
        "method": identified.method,
        "notes": list(identified.notes),
        "units": dict(identified.units),
        "zone": str(zone) if zone else None,
        "selection": identified.selection.to_dict("list"),
    }
    write_archive(path, KIND, VERSION, facts, {name: a for name, a in arrays.items() if a is not None})


def _read(path: PathLike) -> dict[str, Any]:
    """The fields of an `Identification`."""
    _, facts, arrays = read_archive(path, KIND, VERSION)
    try:
        model = _model(facts, arrays)
        index = pd.Index(arrays["times"], name="time")
        if facts["zone"]:
            index = index.tz_localize("UTC").tz_convert(facts["zone"])
        return {
            "model": model,
            "method": facts["method"],
            "log": pd.DataFrame(arrays["signals"], index, [model.structure.output, *model.structure.inputs]),
            "probabilities": pd.DataFrame(arrays["probabilities"], index, pd.RangeIndex(model.n_modes)),
            "selection": pd.DataFrame(facts["selection"]),
            "unexcited": arrays["unexcited"],
            "notes": facts["notes"],
            "sampling": Sampling(**facts["sampling"]),
            "units": facts["units"],
        }
    except (KeyError, TypeError, ValueError):
        raise StorageError(f"{path} is damaged: its parts do not make a {KIND}. Identify it again.") from None


def _model(facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> SwitchedModel:
    orders: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in facts["structure"].items()
    }
    structure = Structure(**orders)
    gate = Gate(arrays["constant"], arrays["linear"], arrays.get("whitening")) if "linear" in arrays else None
    model = SwitchedModel(
        structure,
        Scaling(arrays["centre"], arrays["spread"]),
        switching=Switching(arrays["shares"], arrays.get("transition"), gate),
        blended=bool(facts.get("blended")),
        joint_covariance=arrays.get("joint_covariance"),
        usual_variance=float(facts.get("usual_variance", 0.0)),
        **{name: arrays[name] for name in _OWN},
    )
    shape = model.n_modes, structure.n_coefficients
    if model.coefficients.shape != shape or model.covariances.shape != (*shape, shape[1]):
        raise ValueError
    size = model.n_modes * (structure.n_plant + structure.n_lagged + 1)
    if model.joint_covariance is not None and model.joint_covariance.shape != (size, size):
        raise ValueError
    return model
