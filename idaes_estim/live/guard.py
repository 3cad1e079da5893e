"""The last check on a move before it goes to the plant: its bounds, and its rate limit."""

from collections.abc import Mapping
from math import inf, isfinite
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.blocks.nmpc import NMPCData
from idaes_estim.compiler.elements import is_variable
from idaes_estim.compiler.inequalities import read_limits
from idaes_estim.errors import EstimationError
from idaes_estim.live.link import LimitedMove, Reading

# Two values within this many rate limits of each other leave room for a move that is near to both.
_NEAR = 1.99


class UnsafeMove(EstimationError):
    """No move can be made within the limits."""


def by_tag(controller: NMPCData, option: str) -> dict[Any, Any]:
    """An option of the controller, whose keys may be the flowsheet's components."""
    plant = controller.config.plant
    return {plant.identify(key): value for key, value in controller.config[option].items()}


def value_at(given: Any, stamp: Any, default: float) -> float:
    """A number, None, or a Series whose values hold from their time on."""
    if isinstance(given, pd.Series):
        ordered = given.sort_index()
        given = ordered.iloc[max(ordered.index.searchsorted(stamp, side="right") - 1, 0)]
    return default if given is None or pd.isna(given) else float(given)


class Guard:
    """The controller limits a move from the input as measured. The node must not jump either."""

    def __init__(self, controller: NMPCData) -> None:
        plant = controller.config.plant
        self._inputs, self._sample_time = list(plant.config.inputs), plant.config.sample_time
        chosen = controller.config.manipulated
        self.manipulated = self._inputs if chosen is None else [str(plant.identify(key)) for key in chosen]
        self._given, self.rates = by_tag(controller, "bounds"), by_tag(controller, "rate_limits")
        sliced = plant.compilation().slice
        elements = {tag: sliced.at(sliced.declared.inputs[tag]) for tag in self.manipulated}
        self.integers = {tag for tag, one in elements.items() if is_variable(one) and not one.is_continuous()}
        self._flowsheet = read_limits(plant.compilation()).input_bounds

    def bounds(self, time: float, stamp: Any) -> dict[str, tuple[float, float]]:
        """From `time` until the next sample. `stamp` is that time on the estimator's clock."""
        lowest, highest = (
            side[0] for side in self._flowsheet.while_held(time + np.array([0, self._sample_time]))
        )
        found = {}
        for tag in self.manipulated:
            (lower, upper), k = self._given.get(tag, (None, None)), self._inputs.index(tag)
            ends = value_at(lower, stamp, -inf), value_at(upper, stamp, inf)
            lower, upper = (float(min(max(end, lowest[k]), highest[k])) for end in ends)
            found[tag] = lower, upper
        return found

    def admit(
        self,
        wanted: Mapping[str, float],
        bounds: Mapping[str, tuple[float, float]],
        measured: Mapping[str, float],
        nodes: Mapping[str, Reading],
        written: Mapping[str, float],
    ) -> dict[str, LimitedMove]:
        """The nearest moves within the limits. `written` are the last, if the loop is still ours."""
        moves = {}
        for tag, (lower, upper) in bounds.items():
            rate, node = self.rates.get(tag, inf), nodes[tag].value
            if not isfinite(wanted[tag]):
                raise UnsafeMove(f"the move of {tag} is not a number")
            # A node may show a move late or rounded, or one whose answer was lost.
            if tag in written and not abs(node - written[tag]) > _NEAR * rate:
                starts = [written[tag], node] if isfinite(node) else [written[tag]]
                if max(lower - measured[tag], measured[tag] - upper) > max(rate, (upper - lower) / 2):
                    raise UnsafeMove(
                        f"{tag} reads {measured[tag]:g}, far outside its bounds ({lower:g}, {upper:g})"
                    )
            else:
                # A node that did not track the plant while the loop was off must not drag it there.
                is_near = abs(node - measured[tag]) <= _NEAR * rate and lower - rate <= node <= upper + rate
                starts = [measured[tag], node] if is_near else [measured[tag]]
            least, most = max(lower, max(starts) - rate), min(upper, min(starts) + rate)
            if tag in self.integers:
                least, most = float(np.ceil(least)), float(np.floor(most))
            if least > most:
                raise UnsafeMove(
                    f"{tag} is outside its bounds ({lower:g}, {upper:g}) by more than its rate limit; "
                    "bring it inside by hand"
                )
            value = min(max(wanted[tag], least), most)
            moves[tag] = LimitedMove(float(round(value)) if tag in self.integers else value, least, most)
        return moves
