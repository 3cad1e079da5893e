"""A trained Neural LOX network: what it is for, how well it did, and running it with no flowsheet."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import cached_property
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.arrays import Vector
from idaes_estim.errors import EstimationError, LogError, StorageError, TagError, listing, suggestion
from idaes_estim.logs.clock import Stamp
from idaes_estim.logs.codes import is_code
from idaes_estim.logs.schema import BoundLog, Schema, to_vector
from idaes_estim.logs.units import RATIO
from idaes_estim.lox.calibration import Calibration
from idaes_estim.lox.maps import Weights
from idaes_estim.lox.observer import Names, Observer, State
from idaes_estim.lox.records import Scaling
from idaes_estim.lox.spacing import check_spacing, check_step
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.estimates import Estimates
from idaes_estim.results.text import paragraph, table
from idaes_estim.storage import PathLike, read_archive, write_archive

METHOD = "Neural LOX"
KIND, VERSION = "Neural LOX network", 1
_PLAIN = ("tags", "sensor_noise", "design", "notes")
_LONGEST_TABLE = 100_000


@dataclass
class _Running:
    state: State
    u: Vector
    time: Stamp = 0.0
    tick: Any = 1.0  # One unit of the network's time, on the log's clock.


@dataclass(eq=False, repr=False)
class LOXNetwork:
    """A trained Neural LOX observer, from `ie.train_lox` or `ie.load_lox`.

    Give it to `ie.NeuralLOX`, or run it as it is, with no flowsheet.

    Example::

        estimates = ie.load_lox("network.npz").run(log)
    """

    observer: Observer
    terms: Schema
    tags: list[str]
    sensor_noise: dict[str, float]  # The standard deviations that it was trained for.
    design: dict[str, Any]
    notes: list[str]
    _running: _Running | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.inputs = {tag: i for i, tag in enumerate(self.observer.names.inputs)}
        self._sensors = {tag: i for i, tag in enumerate(self.measured)}
        self.places = {tag: i for i, tag in enumerate(self.tags)}

    @property
    def sample_time(self) -> float:
        return self.terms.sample_time

    @property
    def measured(self) -> list[str]:
        return self.observer.names.measured

    @property
    def warm_up(self) -> int:
        """The samples after a start for which the status says that it is warming up."""
        return self.observer.warm_up

    @property
    def validation(self) -> pd.DataFrame:
        """Each tag's settled `rmse` on the validation runs, its `spread` in all runs, and their ratio."""
        rmse, std = (
            self.observer.settled_std[: len(self.tags)],
            self.observer.scaling.x[1, : len(self.tags)],
        )
        relative = rmse / np.where(std > 0, std, np.inf)
        return pd.DataFrame({"rmse": rmse, "spread": std, "relative": relative}, self.tags)

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest value of each input and tag in training."""
        scaling, seen = self.observer.scaling, self.observer.calibration
        both = np.hstack(
            [seen.u_range * scaling.u[1] + scaling.u[0], seen.x_range * scaling.x[1] + scaling.x[0]]
        )
        return dict(zip([*self.inputs, *self.tags], map(tuple, both.T.tolist()), strict=False))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(part.tobytes() for part in self.observer.weights)).hexdigest()[:12]

    def __repr__(self) -> str:
        design, ranges = self.design, self.ranges
        rows = [
            [tag, "measured" * (tag in self.measured), f"{rmse:.2g}", f"{share:.1%}", _span(ranges[tag])]
            for tag, (rmse, _, share) in zip(self.tags, self.validation.to_numpy(), strict=True)
        ]
        rows += [[tag, "input", "", "", _span(ranges[tag])] for tag in self.inputs]
        inverse = f"a polynomial of degree {design['degree']}" if design["degree"] else "a network"
        noise = ", ".join(f"{tag} {std:.2g}" for tag, std in self.sensor_noise.items())
        return "\n".join(
            [
                paragraph(
                    f"{METHOD} network for a sample time of {self.sample_time:g}, and sensor noise of "
                    f"{noise}. Its filter has {design['dimension']} states, with eigenvalues "
                    f"{', '.join(f'{value:.3g}' for value in design['eigenvalues'])}, and its inverse map "
                    f"is {inverse}. It warms up in {self.warm_up} samples."
                ),
                table(["tag", "role", "validation RMSE", "of its spread", "trained range"], rows),
                *map(paragraph, self.notes),
            ]
        )

    def save(self, path: PathLike) -> None:
        """Write the network, without its running state. A file is replaced only by a complete one."""
        _write(self, path)

    @classmethod
    def load(cls, path: PathLike) -> "LOXNetwork":
        return cls(**_read(path))

    def reset(self) -> None:
        """Start afresh at the next `step`."""
        self._running = None

    def step(self, *, u_prev: Mapping[str, float], y: Mapping[str, float], dt: Any = None) -> Estimate:
        """Advance one sample, or `dt`, which is a whole number of them, as an estimator block does."""
        running = self._running or _Running(self.observer.start(), np.full(len(self.inputs), np.nan))
        if isinstance(dt, timedelta) and self.terms.seconds:
            dt = dt.total_seconds() / self.terms.seconds
        dt = self.sample_time if dt is None else dt
        if not isinstance(dt, Real) or isinstance(dt, bool) or not 0 < float(dt) < math.inf:
            raise LogError(f"dt: give a positive number, not {dt!r}.")
        dt = float(dt)
        check_step(dt, self.sample_time)
        u = to_vector("u_prev", u_prev, self.inputs, running.u)
        readings = to_vector("y", y, self._sensors, np.full(len(self.measured), np.nan))
        if unset := [tag for tag, i in self.inputs.items() if np.isnan(u[i])]:
            raise LogError(f"u_prev: the input {listing(unset)} has no value yet. Give it at the first step.")
        state, status, _, _ = self._advance(running.state, u, readings, dt / self.sample_time)
        self._running = _Running(state, u, running.time + dt * running.tick, running.tick)
        mean, std = self.observer.outputs(state)
        record: Any = SimpleNamespace(
            belief=state, mean=mean, std=std, ok=status.startswith("ok"), status=status, cover=None
        )
        return Estimate(self, record, self._running.time, u)

    def run(self, log: pd.DataFrame, *, progress: Callable[[], object] | None = None) -> Estimates:
        """Estimate along a log, from a cold start. `step` then goes on from the last row."""
        tags = [*self.inputs, *self.measured]
        bound = BoundLog(replace(self.terms, tags=tags, sensors=self.measured, name="the network"), log)
        bound.require(tags)
        inputs, samples = bound.held_inputs(list(self.inputs)), bound.values(self.measured)
        if late := bound.take_late(self.measured, bound.times, samples, np.zeros(len(self.measured))):
            raise LogError(
                f"{self.measured[late[min(late)][0].sensor]}_age marks late samples, which a network "
                "cannot apply by itself. Move them to the rows at which they were taken, or run the "
                "network in an ie.NeuralLOX block."
            )
        index, spans = bound.frame.index, np.diff(bound.times) / self.sample_time
        check_spacing(spans, self.sample_time)
        mean, std = np.empty((2, len(index), len(self.observer.names.tags)))
        innovations, innovation_stds = np.empty((2, *samples.shape))
        state, statuses = self.observer.start(), []
        for k, steps in enumerate([0.0, *spans.tolist()]):
            state, status, innovations[k], innovation_stds[k] = self._advance(
                state, inputs[k - 1], samples[k], steps
            )
            mean[k], std[k] = self.observer.outputs(state)
            statuses.append(status)
            if progress is not None:
                progress()
        self._running = _Running(state, inputs[-1].copy(), index[-1], bound.clock.tick)
        columns, count = [*self.tags, *self.inputs], len(self.tags)
        return Estimates(
            mean=pd.DataFrame(np.hstack([mean[:, :count], inputs]), index, columns),
            std=pd.DataFrame(np.hstack([std[:, :count], np.zeros(inputs.shape)]), index, columns),
            status=pd.Series(statuses, index, name="status"),
            ok=pd.Series([status.startswith("ok") for status in statuses], index, name="ok"),
            samples=pd.DataFrame(samples, index, self.measured),
            innovations=pd.DataFrame(innovations, index, self.measured),
            innovation_std=pd.DataFrame(innovation_stds, index, self.measured),
            inputs=list(self.inputs),
            units={tag: "" if unit == RATIO else unit for tag, unit in self.terms.units.items()},
            method=METHOD,
            screened=False,
        )

    def _advance(
        self, state: State, u: Vector, y: Vector, steps: float
    ) -> tuple[State, str, Vector | float, Vector | float]:
        """The new state and its status, and the innovations with their standard deviations."""
        observer, status = self.observer, "ok"
        if steps:
            if bad := [
                tag
                for tag, value in zip(self.inputs, u.tolist(), strict=True)
                if is_code(value, *self.ranges[tag])
            ]:
                return state, f"failed: the input {listing(bad)} is not a usable number", np.nan, np.nan
            state = observer.predict(state, u, steps)
        for i, (tag, value) in enumerate(zip(self.measured, y.tolist(), strict=True)):
            if is_code(value, *self.ranges[tag]):
                y = np.where(np.arange(len(y)) == i, np.nan, y)
                status += f"; {tag}: {'infinite' if math.isinf(value) else 'error code'}, set aside"
        expected, std = observer.expected(state)
        state = observer.correct(state, y)
        return state, status + observer.notes(state), y - expected, std

    def moments(self, belief: object, name: object) -> tuple[float, float]:
        raise TagError(f"{name!r} is not one of the network's tags. {suggestion(name, self.tags)}")

    def write(self, belief: object, t: float | None) -> None:
        raise EstimationError(
            "this estimate has no flowsheet. Use ie.NeuralLOX(plant=..., network=...) for one."
        )


def load_lox(path: PathLike) -> LOXNetwork:
    """Read a network that `LOXNetwork.save` or `idaes-estim train-lox` wrote to `path`.

    Example::

        network = ie.load_lox("network.npz")
    """
    return LOXNetwork.load(path)


def _span(extent: tuple[float, float]) -> str:
    return f"{extent[0]:.4g} to {extent[1]:.4g}"


def _write(network: LOXNetwork, path: PathLike) -> None:
    observer = network.observer
    facts = {name: getattr(network, name) for name in _PLAIN}
    terms = {name: getattr(network.terms, name) for name in ("sample_time", "seconds", "units", "aliases")}
    facts |= {"names": asdict(observer.names), "terms": terms}
    arrays = observer.weights._asdict() | observer.calibration._asdict() | asdict(observer.scaling)
    write_archive(path, KIND, VERSION, facts, arrays | {"bounds": observer.bounds})


def _read(path: PathLike) -> dict[str, Any]:
    """The fields of a `LOXNetwork`."""
    _, facts, arrays = read_archive(path, KIND, VERSION)
    try:
        bounds = arrays.pop("bounds")
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError
        if max(arrays["ages"][-1], arrays["silences"][-1]) > _LONGEST_TABLE:
            raise ValueError
        observer = Observer(
            Names(**facts["names"]),
            Weights(*(arrays[name] for name in Weights._fields)),
            Scaling(arrays["u"], arrays["y"], arrays["x"]),
            Calibration(*(arrays[name] for name in Calibration._fields)),
            bounds,
        )
        # One step shows whether the shapes fit together.
        state = observer.correct(observer.start(), arrays["y"][0])
        observer.outputs(observer.predict(state, arrays["u"][0], 1.0))
        return {name: facts[name] for name in _PLAIN} | {
            "observer": observer,
            "terms": Schema(**facts["terms"]),
        }
    except (LookupError, TypeError, ValueError, ArithmeticError):
        raise StorageError(f"{path} is damaged, or is not an idaes-estim {KIND}.") from None
