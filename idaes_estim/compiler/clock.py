"""Time as a variable: profiles given on the time points, and rules that use their time index as a number."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from pyomo.common.numeric_types import native_numeric_types
from pyomo.core import Constraint, Expr_if
from pyomo.core.expr import EqualityExpression, InequalityExpression, NumericValue
from pyomo.dae import ContinuousSet

from idaes_estim.compiler.addresses import Address
from idaes_estim.compiler.elements import Term
from idaes_estim.compiler.piecewise import by_halves

CLOCK: Address = (("(time)", ()),)

# In samples. A switch comes this much late, so that a sample at its very time is read just before it.
LAG = 1e-6
_MOST_BRANCHES = 500


class Now(NumericValue):
    """Finds the elements of the time point `t` as an index, but stays a symbol in a formula."""

    def __init__(self, t: float, clock: "Clock") -> None:
        self.t, self._clock = t, clock

    def is_fixed(self) -> bool:
        return True

    def is_potentially_variable(self) -> bool:
        return False

    def __hash__(self) -> int:
        return hash(self.t)

    def __eq__(self, other: Any) -> bool:
        return self.t == (other.t if isinstance(other, Now) else other)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __gt__(self, other: Any) -> Any:
        return self._clock.question(other, after=True)

    def __lt__(self, other: Any) -> Any:
        return self._clock.question(other, after=False)

    __ge__, __le__ = __gt__, __lt__


class _Question(InequalityExpression):
    """A comparison with time. In an `Expr_if` it stays one; a Python `if` gets the clock's answer."""

    answer: Callable[[Any], bool]

    def __bool__(self) -> bool:
        return self.answer(self)


class Clock:
    """Builds Pyomo expressions in the symbol `now`, and remembers the times at which they may jump."""

    def __init__(self, time: ContinuousSet, sample_time: float) -> None:
        self._time, self.lag = time, LAG * sample_time
        self.now = Now(time.first(), self)
        self.switches: set[float] = set()
        self._answers: list[bool] = []
        self._asked: list[Term] = []

    def question(self, threshold: Term, after: bool) -> Term:
        if threshold.__class__ in native_numeric_types:
            if threshold <= self._time.first():
                return after
            self.switches.add(float(threshold))
        sides = threshold + self.lag, self.now
        question = _Question(sides if after else sides[::-1], after)
        question.answer = self._answer
        return question

    def _answer(self, question: Term) -> bool:
        self._asked.append(question)
        if len(self._asked) > _MOST_BRANCHES:
            raise RecursionError("the rule compares time without end")
        return self._answers[len(self._asked) - 1] if len(self._asked) <= len(self._answers) else True

    def formula(self, rule: Callable[[Any], Any], t: float, answers: Sequence[bool] = ()) -> Any:
        """What `rule` makes of time as a symbol, down every branch. An equation becomes its residual."""
        self._answers, self._asked = list(answers), []
        result, asked = rule(Now(t, self)), self._asked
        if isinstance(result, EqualityExpression):
            result = result.arg(0) - result.arg(1)
        elif result is Constraint.Skip:
            result = None
        for i in reversed(range(len(answers), len(asked))):
            other = self.formula(rule, t, [*answers, *[True] * (i - len(answers)), False])
            if other is not None:
                result = other if result is None else Expr_if(asked[i], result, other)
        return result

    def profile(self, times: Sequence[float], values: Sequence[Term], keys: Sequence[Hashable]) -> Term:
        """Joins `values` by straight lines, and holds the last. Equal values have equal `keys`.

        A change between two flat stretches is a step.
        """
        changes = [False, *(a != b for a, b in pairwise(keys)), False]
        ends, pieces = list[float](), [values[0]]
        for k, (start, end) in enumerate(pairwise(times)):
            if not changes[k + 1]:
                continue
            if changes[k] or changes[k + 2]:
                ramp = values[k] + (values[k + 1] - values[k]) * (self.now - start) / (end - start)
                if changes[k]:
                    pieces[-1] = ramp
                else:
                    ends.append(start)
                    pieces.append(ramp)
                ends.append(end)
            else:
                ends.append(self._step_time(start, end))
                self.switches.add(ends[-1])
            pieces.append(values[k + 1])
        return self._piecewise(ends, pieces)

    def _step_time(self, start: float, end: float) -> float:
        """Where the flowsheet's own discretisation has it: on the edge of a finite element."""
        forward = "FORWARD" in self._time.get_discretization_info().get("scheme", "")
        return start if start in self._time.get_finite_elements() and not forward else end

    def steps(self, values: Mapping[float, float]) -> Term:
        """Each value from its time on, and the first also before."""
        times = sorted(values)
        self.switches.update(map(float, times[1:]))
        return self._piecewise(times[1:], [values[t] for t in times])

    def _piecewise(self, ends: list[float], pieces: list[Term]) -> Term:
        return by_halves(self.now, [end + self.lag for end in ends], pieces)
