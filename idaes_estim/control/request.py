"""The structure of a control problem, and the numbers that go into and come out of one solve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix, Vector
from idaes_estim.model.chart import Point
from idaes_estim.model.readout import Readout

# A plan is kept sample by sample up to this far ahead, for the steps that may have no new one.
_MOST_SAMPLES = 10_000


@dataclass(frozen=True)
class Goals:
    """What a problem is built for. `quantities` starts with the model's output tags.

    Vectors have an entry for every quantity or for every input. Set points, weights and bounds may change
    from step to step, and so are not here but in `Aims`.
    """

    quantities: Readout
    inputs: list[str]
    manipulated: Indices  # The inputs that are variables of the problem, whether or not they are moved now.
    tracked: Indices  # The quantities that have a set point.
    tracked_inputs: Mask
    gains: Vector  # They multiply the quantities at every sample, for an economic objective.
    final_gains: Vector  # Likewise, at the last sample alone.
    sides: Mask  # The lower and the upper bounds that have rows from the start.
    terminal_bounds: Matrix
    rate_limits: Vector
    integer: Mask
    input_range: Matrix  # The widest bounds of the inputs, for their scales.

    @property
    def gained(self) -> Indices:
        return np.flatnonzero((self.gains != 0) | (self.final_gains != 0))

    @property
    def terminal(self) -> Indices:
        return np.flatnonzero(np.isfinite(self.terminal_bounds).any(axis=0))


@dataclass(frozen=True)
class Scales:
    """Typical changes of the inputs, of the quantities, and of the objective in one sample."""

    inputs: Vector
    quantities: Vector
    objective: float
    least_move_weights: Vector  # On each scaled input's moves, if it has no weight of any kind.


@dataclass(frozen=True)
class Aims:
    """What the operator asks for, with a row for each interval of the horizon.

    Columns for inputs are those of `Goals.manipulated`. Bounds are the lower and the upper, stacked.
    """

    spans: Vector  # In samples. Past the end of a batch they are zero.
    ahead: Vector  # The time from now to each sample, up to that end.
    free: Mask  # The inputs that are moved.
    weights: Matrix  # Of the tracked quantities.
    gains: Matrix  # Of the gained quantities.
    input_weights: Matrix
    move_weights: Matrix
    rate_limits: Matrix
    input_bounds: Matrix
    bounds: Matrix  # Of every quantity, and then the terminal bounds.
    emphasis: float  # How much larger the weights are than those that the problem was scaled for.
    magnification: float  # Where they are smaller, what they have been multiplied by to make up for it.
    varies: bool  # Whether any of this depends on the time.

    @property
    def n_active(self) -> int:
        return len(self.ahead) - 1

    @cached_property
    def all_free(self) -> bool:
        return bool(self.free.all())

    @cached_property
    def longest_span(self) -> float:
        return float(self.spans.max())

    @cached_property
    def interval_of_sample(self) -> Indices:
        ends = np.ceil(self.spans).cumsum()
        return ends.searchsorted(np.arange(min(ends[-1], _MOST_SAMPLES)), side="right")

    @cached_property
    def reach(self) -> list[list[float]]:
        """For each input, the range from which one move can bring it within its bounds."""
        (lower, upper), rate = self.input_bounds[:, 0], self.rate_limits[0]
        return np.column_stack([lower - rate, upper + rate]).tolist()


@dataclass(frozen=True)
class Request:
    """The numbers of one solve, laid out as in `Aims`. A set point is a zone, with two ends."""

    now: float
    time: float  # Of the start, which with dead time is later.
    start: Point
    aims: Aims
    last_input: Vector
    inputs: Matrix  # All of them, as they would be if the controller did nothing.
    setpoints: Matrix
    input_setpoints: Matrix
    input_bounds: Matrix  # Within reach of the rate limits, and equal for an input that is not moved.
    rate_limits: Matrix
    stated_bounds: Matrix  # The columns of `SoftBounds`, as the user gave them.
    soft_bounds: Matrix  # The same after back-off and the sensors' offsets.
    margins: Vector  # That back-off.
    penalties: Vector
    shifts: Matrix  # Added to the state at the start of each interval that begins a branch of the tree.
    drift: Vector
    offset: Vector
    committed: Indices | None = None  # For each input, the intervals that its earlier moves have settled.
    lags: Vector | None = (
        None  # For every input, the share of a sample into an interval at which it switches.
    )

    def branched(self, k: int, point: Point) -> Point:
        """Where interval k starts, given its parent."""
        return point.moved_to(point.x + self.shifts[k]) if k < len(self.shifts) else point


@dataclass(frozen=True)
class TerminalCost:
    """The numbers of an economic objective's terminal cost, and of its pull to the scaled `steady_input`."""

    steady_state: Vector
    steady_input: Vector
    price: Vector
    curvature: Matrix
    pull: float


@dataclass(frozen=True)
class Multipliers:
    """The fall in the scaled cost for each of the user's units by which a limit is relaxed."""

    inputs: Matrix  # By decision. Positive on an upper bound, and negative on a lower.
    rates: Matrix  # By decision.
    soft: np.ndarray  # By side, interval and column of `SoftBounds`.
    added: dict[str, float]  # By name, the inequalities that the user has added to the problem.


@dataclass(frozen=True)
class Solution:
    """The inputs of each decision, and the states at each node. With a `failure` it is only the best found.

    `excess` is how far it passes each soft bound, at worst, in units of its scale. `penalised` gives the sum
    over the horizon that each bound's penalty multiplies. `cost` is scaled.
    """

    inputs: Matrix
    states: Matrix
    excess: Vector
    penalised: Callable[[], Vector]
    cost: Callable[[], float]
    multipliers: Callable[[], Multipliers | None]
    notes: Sequence[str] = ()
    failure: str = ""
