"""The estimate at one sample."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from idaes_estim.arrays import Vector
from idaes_estim.logs.clock import Stamp

if TYPE_CHECKING:  # A network alone gives estimates too, and must not need CasADi.
    from idaes_estim.estimators.base import AnyBelief
    from idaes_estim.runtime.state import Record


class Source(Protocol):
    """The estimator that an estimate came from, for what is worked out only on request."""

    places: dict[str, int]
    inputs: dict[str, int]

    def moments(self, record: "Record", name: object) -> tuple[float, float]: ...

    def write(self, belief: "AnyBelief", t: float | None) -> None: ...


class Estimate(Mapping[str, float]):
    """The plant's state at one time, from all readings up to then, with error bars.

    Index it by a tag, or by any other component of the flowsheet. `time` is when it holds, and `status`
    names any reading that was set aside. If `ok` is false the step failed, `status` says why, and the
    values are the last good ones.

    Example::

        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
        print(estimate["ester"], estimate.std("ester"), estimate.status)
    """

    __slots__ = ("ok", "record", "source", "status", "time", "u")

    def __init__(self, source: Source, record: "Record", time: Stamp, u: Vector) -> None:
        self.source, self.record, self.time, self.u = source, record, time, u
        self.ok, self.status = record.ok, record.status

    @property
    def belief(self) -> "AnyBelief":
        return self.record.belief

    def __getitem__(self, name: object) -> float:
        return self._moments(name)[0]

    def std(self, name: object) -> float:
        """The standard deviation, which is zero for an input that is known."""
        return self._moments(name)[1]

    def to_flowsheet(self, t: float | None = None) -> None:
        """Write every variable's estimate into the flowsheet at its time point `t`, by default the first.

        Estimated parameters and the inputs last applied are written too. Nothing is fixed or unfixed.
        """
        self.source.write(self.belief, t)

    def _moments(self, name: object) -> tuple[float, float]:
        if isinstance(name, str):
            if (place := self.source.places.get(name)) is not None:
                return float(self.record.mean[place]), float(self.record.std[place])
            if (place := self.source.inputs.get(name)) is not None:
                cover = self.record.cover
                return float(self.u[place]), cover.inputs.get(place, 0.0) if cover else 0.0
        return self.source.moments(self.record, name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self.source.places or name in self.source.inputs)

    def get(self, name: object, default: Any = None) -> Any:
        if name not in self:
            return default
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.source.places, *self.source.inputs])

    def __len__(self) -> int:
        return len(self.source.places) + len(self.source.inputs)

    def __repr__(self) -> str:
        values = ", ".join(f"{tag}={self[tag]:.6g} ± {self.std(tag):.2g}" for tag in self.source.places)
        return f"Estimate(time={self.time}, {self.status}: {values})"
