"""Inputs are data too: they can be wrong or missing, and are then held at their last good value."""

from collections.abc import Collection, Iterable, Mapping
from math import inf, isinf, isnan
from typing import NamedTuple

import numpy as np

from idaes_estim.arrays import Mask, Matrix
from idaes_estim.logs.codes import ERROR_CODES, OVERFLOW, are_codes, is_code
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dae import HUGE
from idaes_estim.records import stored_as
from idaes_estim.runtime.screening import ERROR_CODE, OUT_OF_RANGE

OUTSIDE = "outside the flowsheet's bounds, set aside"
AT_BOUND = "just outside the flowsheet's bounds, taken at the bound"
MISSING = "missing, held and uncertain"

# As shares of an input's size: rounding, and a meter's error about a closed or a fully open valve.
_ROUNDING, _NEAR = 1e-6, 0.02
# An input is normally on every row once it has been on this many, and absent from under this share of them.
_FEWEST_ROWS, _RARELY = 10, 0.1
# How far an unknown input may have moved, as a share of its size, unless it has been seen to move further.
_UNCERTAINTY, _ABSOLUTE_TEMPERATURE = 0.1, 0.015
_FAULT = 2.5  # A valve that sticks may be off by this many times that.


@stored_as("absence")
class Absence(NamedTuple):
    """The rows on which an input was not given: earlier ones that were no fault, and the present run."""

    usual: int = 0
    run: int = 0


class InputScreen:
    def __init__(
        self, model: CompiledModel, ranges: Mapping[str, tuple[float, float]], trusted: Collection[str]
    ) -> None:
        tags, unlimited = model.tags, (-inf, inf)
        self._nominal = model.start.u.tolist()
        self._trusted = [tag in trusted for tag in tags.inputs]
        self._ranges = [ranges.get(tag, unlimited) for tag in tags.inputs]
        self._bounds = [unlimited if tag in trusted else tags.bounds[tag] for tag in tags.inputs]
        self._shares = [
            _ABSOLUTE_TEMPERATURE if tags.units.get(tag) in ("K", "degR") else _UNCERTAINTY
            for tag in tags.inputs
        ]
        self._usual = [
            (max(valid[0], bounds[0], -OVERFLOW / 2), min(valid[1], bounds[1], OVERFLOW / 2))
            for valid, bounds in zip(self._ranges, self._bounds, strict=True)
        ]

    def are_usual(self, given: list[float]) -> bool:
        """Whether `judge` would take them all as they are."""
        for value, (low, high) in zip(given, self._usual):  # noqa: B905
            if not low <= value <= high:
                return False
        return ERROR_CODES.isdisjoint(given)

    def unusual_rows(self, rows: Matrix) -> Mask:
        low, high = ([limits[side] for limits in self._usual] for side in (0, 1))
        return np.asarray((are_codes(rows) | ~((rows >= low) & (rows <= high))).any(axis=1))

    def judge(
        self, given: list[float], held: list[float], absences: Mapping[int, Absence], rows: int
    ) -> tuple[list[float], dict[int, str], dict[int, Absence]]:
        """The values to apply, a verdict on each that is not as given, and the absences after so many rows.

        An infinite input is left to fail the step.
        """
        applied, verdicts, absent = list(given), {}, dict(absences)
        for i, value in enumerate(given):
            usual, run = absences.get(i, Absence())
            before = rows - run
            expected = not self._trusted[i] and before >= _FEWEST_ROWS and usual < _RARELY * before
            if isnan(value):
                applied[i], absent[i] = held[i], Absence(usual, run + 1)
                # One empty cell may be a row that holds only a laboratory's result.
                if expected and run:
                    verdicts[i] = MISSING
                continue
            if run:
                absent[i] = Absence(usual + (1 if expected else run))
            verdict, applied[i] = self._judge_value(i, value, held[i])
            if verdict:
                verdicts[i] = verdict
        return applied, verdicts, absent

    def is_plausible(self, i: int, given: float, held: float) -> bool:
        """Whether a value that was set aside could be true, with the flowsheet's bound at fault."""
        (low, high), valid = self._bounds[i], self._ranges[i]
        return valid[0] <= given <= valid[1] and 0 < max(low - given, given - high) < self._size(i, held)

    def alternative(self, i: int, given: float, held: float, earlier: Iterable[float]) -> float:
        """Another value that an input could have, while it is `held` in place of what was `given`."""
        (low, high), size = self._bounds[i], self._size(i, held)
        if self.is_plausible(i, given, held):
            return given
        seen = [value for value in earlier if low <= value <= high and not is_code(value)]
        seen = [value for value in seen if self._ranges[i][0] <= value <= self._ranges[i][1]] or [held]
        distance = max(self._shares[i] * (abs(held) or size), (max(seen) - min(seen)) / 2)
        return min(held + distance, high) if high - held >= held - low else max(held - distance, low)

    def largest_error(self, i: int, value: float) -> float:
        """How far the plant's input may be from `value`, signed away from the nearer bound."""
        (low, high), size = self._bounds[i], max(abs(value), self._size(i, value))
        return _FAULT * self._shares[i] * (size if high - value >= value - low else -size)

    def _judge_value(self, i: int, value: float, last: float) -> tuple[str, float]:
        if not self._ranges[i][0] <= value <= self._ranges[i][1]:
            return OUT_OF_RANGE, last
        if self._trusted[i] or abs(value) >= HUGE:
            return "", value
        largest = 5 * max(abs(self._nominal[i]), 0.0 if isnan(last) or value * last < 0 else abs(last))
        if is_code(value, -largest, largest):
            return ERROR_CODE, last
        low, high = self._bounds[i]
        excess = max(low - value, value - high) / self._size(i, last)
        if excess <= _ROUNDING:
            return "", value
        if excess <= _NEAR:
            return AT_BOUND, min(max(value, low), high)
        return OUTSIDE, self._nominal[i] if isnan(last) else last

    def _size(self, i: int, last: float) -> float:
        size = max(abs(self._nominal[i]), 0.0 if isnan(last) else abs(last))
        width = self._bounds[i][1] - self._bounds[i][0]
        # A bound that only keeps a solver from straying says nothing of the input's size.
        return (size if isinf(width) or 0 < 100 * size < width else width) or 1.0
