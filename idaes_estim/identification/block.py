"""`IdentifiedModel`: a model from `identify_switched` as differential equations on a flowsheet."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyomo.environ as pyo
from idaes.core import FlowsheetBlockData
from pyomo.common.config import ConfigDict, ConfigValue
from pyomo.core.base.block import BlockData
from pyomo.dae import ContinuousSet, DerivativeVar

from idaes_estim.arrays import Vector
from idaes_estim.blocks.base import CheckedBlockData, OptionError, declare_block
from idaes_estim.blocks.domains import mapping, number, positive, whole
from idaes_estim.compiler.elements import Term
from idaes_estim.compiler.units import seconds_in
from idaes_estim.errors import suggestion
from idaes_estim.identification.realisation import (
    MOST_LAG,
    Realisation,
    liveliest,
    mismatch,
    realise,
    realise_with_gate,
    settle,
)
from idaes_estim.identification.result import Identification

_finite = number("a number for each tag")


def _identification(value: object) -> Identification:
    if not isinstance(value, Identification):
        raise ValueError(f"give the result of ie.identify_switched, not a {type(value).__name__}.")
    return value


def _continuous_set(value: object) -> ContinuousSet:
    if not isinstance(value, ContinuousSet):
        raise ValueError(f"give a ContinuousSet, such as m.fs.time, not a {type(value).__name__}.")
    if value.get_discretization_info():
        raise ValueError(f"add the block before discretising {value.name}, as any dynamic unit.")
    return value


def _values(value: Any) -> dict[str, float]:
    return {tag: _finite(item) for tag, item in mapping(value).items()}


@lru_cache(maxsize=1)  # Checking the options and building ask for the same one.
def _plan(
    identified: Identification, mode: int | None, smoothing: float
) -> tuple[Realisation, Vector | None, float]:
    """The equations, the modes' weights unless a gate sets them, and the mismatch at the samples."""
    model, mode = identified.model, 0 if identified.n_modes == 1 else mode
    inputs = model.scaling.apply(identified.log.dropna().to_numpy())[:, 1:]
    inputs, alone = liveliest(inputs), np.eye(identified.n_modes)
    if mode is None and model.switching.gate is not None:
        realisation, error = realise_with_gate(model, inputs, smoothing)
        return realisation, None, error
    realisation = realise(model, mode)
    error = max(
        mismatch(model, realisation, inputs, row) for row in (alone if mode is None else alone[[mode]])
    )
    return realisation, alone[identified.labels.dropna().iloc[-1] if mode is None else mode], error


@declare_block("IdentifiedModel")
class IdentifiedModelData(CheckedBlockData):
    """A model from `ie.identify_switched`, as differential equations for a flowsheet.

    It has `output[t]` and `input[t, tag]`, in the log's units. Add it before discretising.

    With `mode`, it is that mode's linear model. Otherwise `weight[t, mode]` blends all modes: it is the
    gate of a "regions" or "gmm" model, and else a mutable Param that starts in the log's last mode.
    `mismatch` is its RMS distance from the identified model at the samples, as a share of the output's
    standard deviation.

    Example::

        m.fs.tanks = ie.IdentifiedModel(model=ie.identify_switched(log, output="level"))
    """

    USER_METHODS = ("plant_options",)

    CONFIG = CheckedBlockData.CONFIG()
    CONFIG.declare(
        "model", ConfigValue(domain=_identification, description="From identify_switched. Required.")
    )
    CONFIG.declare(
        "mode", ConfigValue(domain=whole(0), description="The one mode to use. By default all are blended.")
    )
    CONFIG.declare(
        "time",
        ConfigValue(
            domain=_continuous_set, description="The ContinuousSet of time. By default the flowsheet's."
        ),
    )
    CONFIG.declare(
        "sample_time",
        ConfigValue(domain=positive, description="In the flowsheet's time unit. By default the log's."),
    )
    CONFIG.declare(
        "start",
        ConfigValue(
            default={},
            domain=_values,
            description="First values by tag. By default, at rest under the last inputs.",
        ),
    )
    CONFIG.declare(
        "smoothing", ConfigValue(default=1.0, domain=positive, description="Widens the gate's boundaries.")
    )
    CONFIG.declare(
        "tolerance", ConfigValue(default=0.2, domain=positive, description="The largest `mismatch` accepted.")
    )

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        identified = config.model
        if identified is None:
            raise OptionError("give `model`, the result of ie.identify_switched.")
        if config.mode is not None and config.mode >= identified.n_modes:
            raise OptionError(f"mode: the model's modes are numbered from 0 to {identified.n_modes - 1}.")
        tags, structure = [identified.output, *identified.inputs], identified.model.structure
        for tag in config.start:
            if tag not in tags:
                raise OptionError(f"start: {tag!r} is not a tag. {suggestion(tag, tags)}")
        if 0 in structure.delay:
            raise OptionError(
                f"{structure.inputs[structure.delay.index(0)]!r} has delay 0, but a flowsheet's output is "
                "read before the inputs change. Move its column one row earlier, and identify with delay=1."
            )
        if structure.memory > MOST_LAG:
            raise OptionError(
                f"the model looks {structure.memory} samples back, and the limit is {MOST_LAG}. "
                "Identify it from a log with a longer sample time."
            )
        if (error := _plan(identified, config.mode, config.smoothing)[2]) > config.tolerance:
            blended = config.mode is None and identified.n_modes > 1
            advice = "Choose one `mode`, sample faster" if blended else "Lower the orders, sample more slowly"
            raise OptionError(
                f"as differential equations, the model misses its own samples by {error:.2g} of the output's "
                f"spread, and `tolerance` is {config.tolerance:g}. {advice}, or raise `tolerance`."
            )

    def build(self) -> None:
        super().build()
        identified, time = self.config.model, self._time()
        model, tags = identified.model, identified.inputs
        realisation, weights, self.mismatch = _plan(identified, self.config.mode, self.config.smoothing)
        self.sample_time = self.config.sample_time or self._logged_sample_time(time)
        start = identified.log[tags].ffill().iloc[-1].to_dict() | self.config.start
        state = self._first_state(realisation, weights, start)
        centre, std = model.scaling.centre.tolist(), model.scaling.std.tolist()

        hidden = range(1, realisation.n_states)
        self.input = pyo.Var(time, pyo.Set(initialize=tags, dimen=1), initialize=lambda _, t, tag: start[tag])
        self.output = pyo.Var(time, initialize=centre[0] + std[0] * state[0])
        self.state = pyo.Var(time, pyo.Set(initialize=hidden, dimen=1), initialize=lambda _, t, i: state[i])
        self.output_rate = DerivativeVar(self.output, wrt=time, initialize=0.0)
        self.state_rate = DerivativeVar(self.state, wrt=time, initialize=0.0)
        self.output[time.first()].fix()
        for i in hidden:
            self.state[time.first(), i].fix()

        def combination(block: BlockData, t: float, row: Vector) -> Term:
            signals = [block.output[t], *(block.input[t, tag] for tag in tags)]
            y, *u = ((signal - c) / s for signal, c, s in zip(signals, centre, std, strict=True))
            terms = [y, *(block.state[t, i] for i in hidden), *u, 1]
            return sum(factor * term for factor, term in zip(row.tolist(), terms, strict=True) if factor)

        blended = len(realisation.dynamics) > 1
        if blended and weights is None:
            self._add_gate(time, realisation, combination)
        elif blended and weights is not None:
            modes, first = range(identified.n_modes), weights.tolist()
            self.weight = pyo.Param(
                time,
                modes,
                mutable=True,
                default=lambda _, t, k: first[k],
            )

        def rate(block: BlockData, t: float, i: int) -> Term:
            size = realisation.dynamics.shape[1]
            if i >= size:
                return combination(block, t, realisation.line_dynamics[i - size]) / block.sample_time
            by_mode = [combination(block, t, rates[i]) / block.sample_time for rates in realisation.dynamics]
            return sum(block.weight[t, k] * each for k, each in enumerate(by_mode)) if blended else by_mode[0]

        self.output_balance = pyo.Constraint(
            time, rule=lambda b, t: b.output_rate[t] == std[0] * rate(b, t, 0)
        )
        self.state_balance = pyo.Constraint(
            self.state.index_set(), rule=lambda b, t, i: b.state_rate[t, i] == rate(b, t, i)
        )

    def plant_options(self) -> dict[str, Any]:
        """For a plant that is this block alone: `ie.PlantModel(**block.plant_options())`."""
        identified = self.config.model
        return {
            "inputs": {tag: self.input[:, tag] for tag in identified.inputs},
            "measured": {identified.output: self.output},
            "sample_time": self.sample_time,
        }

    def _time(self) -> ContinuousSet:
        time = self.config.time
        if time is None and (flowsheet := self.flowsheet()) is not None:
            time = flowsheet.time
        if not isinstance(time, ContinuousSet):
            raise OptionError(f"{self.name}: add it to a FlowsheetBlock(dynamic=True), or give `time`.")
        try:
            return _continuous_set(time)
        except ValueError as error:
            raise OptionError(f"{self.name}: {error}") from None

    def _logged_sample_time(self, time: ContinuousSet) -> float:
        """In the flowsheet's time unit, where both that and the log's are known."""
        identified, owner = self.config.model, time.parent_block()
        logged_in = "s" if identified.sampling.in_seconds else identified.units.get("time")
        if logged_in and isinstance(owner, FlowsheetBlockData) and owner.time_units is not None:
            return identified.sampling.sample_time * seconds_in(logged_in) / seconds_in(str(owner.time_units))
        return identified.sampling.sample_time

    def _first_state(
        self, realisation: Realisation, weights: Vector | None, start: dict[str, float]
    ) -> list[float]:
        identified, model = self.config.model, self.config.model.model
        output = start.get(identified.output, identified.log[identified.output].dropna().iloc[-1])
        scaled = model.scaling.apply(np.array([output, *(start[tag] for tag in identified.inputs)]))
        y, u, given = scaled[0], scaled[1:], identified.output in start
        if len(realisation.dynamics) == 1:
            weights = np.ones(1)
        elif weights is None:
            weights = settle(model, realisation, u, y, self.config.smoothing, hold=given)
        state = realisation.at_rest(weights, u)
        # A plant that nearly integrates comes to rest far from anything logged.
        return (realisation.at_rest(weights, u, y) if given or abs(state[0] - y) > 10 else state).tolist()

    def _add_gate(self, time: ContinuousSet, realisation: Realisation, combination: Any) -> None:
        model, smoothing = self.config.model.model, self.config.smoothing
        gate, modes = model.switching.gate, range(model.n_modes)
        features = realisation.lags.copy()
        features[:, -1] -= model.typical

        def score(block: BlockData, t: float, k: int) -> Term:
            total = float(gate.constant[k]) + combination(block, t, gate.linear[k] @ features)
            if gate.whitening is not None:
                total -= 0.5 * sum(combination(block, t, row) ** 2 for row in gate.whitening[k] @ features)
            return total / smoothing

        def weight(block: BlockData, t: float, k: int) -> Term:
            # The odds are capped smoothly near e^30, so that no exponential overflows far from the data.
            gaps = (block.score[t, j] - block.score[t, k] for j in modes if j != k)
            return 1 / (1 + sum(pyo.exp(_below(gap, 30.0)) for gap in gaps))

        self.score = pyo.Expression(time, modes, rule=score)
        self.weight = pyo.Expression(time, modes, rule=weight)


def _below(value: Term, cap: float) -> Term:
    return (value + cap - pyo.sqrt((value - cap) ** 2 + 1e-6)) / 2


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class IdentifiedModel(IdentifiedModelData):
        def __init__(self, **config: Any) -> None: ...
