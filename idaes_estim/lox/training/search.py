"""Training from end to end: choose a design on the validation runs, and train it in full."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.lox import maps
from idaes_estim.lox.maps import Weights
from idaes_estim.lox.records import Records
from idaes_estim.lox.training.episodes import Episodes, Lesson, roll, score
from idaes_estim.lox.training.inverse import (
    MOST_TERMS,
    Design,
    Filtering,
    Immersion,
    highest_degree,
    layers,
    regress,
)

if TYPE_CHECKING:
    from idaes_estim.lox.training.rollout import RolloutDescent

# The slowest filter's time constant, as shares of the plant's.
_SPEEDS = (1.0, 0.5, 0.25, 0.125)
_SLACKS = (0.01, 0.05)
_FASTEST_RATE, _RATE_RATIO, _MOST_RATES, _MOST_STATES = 3.0, 2.5, 8, 96
# A larger design must lower the logarithm of the mean square error by this much.
_WORTHWHILE = 0.1
_TRIAL_ROUNDS, _FINAL_ROUNDS, _CHECKS = 30, 280, 8
_LEARNING_RATE = 0.006


@dataclass(frozen=True)
class Choices:
    """What the user may settle instead of the search. `rates` are per sample."""

    rates: Sequence[float] | None = None
    degree: int | None = None
    inverse_network: bool = False
    input_term: bool = True
    width: int = 32
    effort: float = 1.0


class Search:
    """`unforced` holds the runs for the first step, for training and for validation."""

    def __init__(
        self,
        training: Lesson,
        validation: Lesson,
        unforced: tuple[Records, Records],
        direct: Mask,
        choices: Choices,
        random: np.random.Generator,
    ) -> None:
        self._training, self._validation, self._unforced = training, validation, unforced
        self._direct, self._choices, self._random = direct, choices, random
        self._immersion = Immersion(unforced[0], training.records)
        self._noise = training.noise.T @ training.noise / len(training.noise)
        self._check = Episodes(validation, random, 160, 3 * validation.settling).next()

    def run(self, say: Callable[[str, Vector], None]) -> tuple[Design, Weights]:
        """`say` is told of each stage, with each tag's error on validation."""
        count, degree, errors = self._size()
        say("Step 1, the inverse map, on unforced runs", errors)
        given, effort = self._choices.rates, self._choices.effort
        options = [tuple(given)] if given else [self._rates(speed, count) for speed in _SPEEDS]
        designs = [Design(rates, slack, degree) for rates, slack in product(dict.fromkeys(options), _SLACKS)]
        specs, scores = [], []
        for i, design in enumerate(designs, 1):
            descent = self._descent(design)
            for rate, with_inverse in _schedule(math.ceil(_TRIAL_ROUNDS * min(effort, 2) ** 0.5)):
                descent.round(rate, with_inverse, self._choices.input_term)
            found, errors = self._judge(descent.weights)
            specs.append(descent)
            scores.append(found)
            say(f"Step 2, the input term, trial {i} of {len(designs)}", errors)
        winner = int(np.argmin(scores))
        descent, least = specs[winner], scores[winner]
        best, schedule = descent.weights, _schedule(max(math.ceil(_FINAL_ROUNDS * effort), _CHECKS))
        for i, part in enumerate(np.array_split([rate for rate, _ in schedule], _CHECKS), 1):
            for rate in part:
                descent.round(rate, True, self._choices.input_term)
            found, errors = self._judge(descent.weights)
            if found < least:
                best, least = descent.weights, found
            if i % 2 == 0:
                say(f"Step 2, the best design, {i / _CHECKS:.0%}", errors)
        return designs[winner], best

    def _rates(self, speed: float, count: int) -> tuple[float, ...]:
        slowest = min(1 / (speed * self._training.time_scale), _FASTEST_RATE / _RATE_RATIO)
        fastest = min(slowest * min(_RATE_RATIO ** (count - 1), 50), _FASTEST_RATE)
        return tuple(np.geomspace(slowest, fastest, count).tolist())

    def _filtering(self, rates: tuple[float, ...]) -> Filtering:
        span = int(np.clip(self._training.time_scale, 16, 200))
        return Filtering(rates, self._immersion, self._unforced, self._training.records, span)

    def _size(self) -> tuple[int, int, Vector]:
        """The eigenvalues for each sensor and the degree, by the first step alone, and its errors."""
        choices, lesson = self._choices, self._training
        sensors = lesson.records.y.shape[1]
        most = max(min(_MOST_RATES, _MOST_STATES // sensors), 2)
        least = min(max(math.ceil((self._immersion.dimension + 1) / sensors), 2), most)
        options = [self._rates(0.25, count) for count in range(least, min(least + 2, most) + 1)]
        best: tuple[float, int, int, Vector] | None = None
        for rates in [tuple(choices.rates)] if choices.rates else options:
            filtering = self._filtering(rates)
            terms = min(MOST_TERMS, len(filtering.pairs[0][0]) / 15)
            degrees = range(1, highest_degree(len(filtering.decay), terms, 7) + 1)
            for degree in [choices.degree] if choices.degree else degrees:
                squares = filtering.fit(self._noise, _SLACKS[0], degree, self._random)[2]
                found = float(np.log(squares + lesson.floor) @ lesson.importance)
                if best is None or found < best[0] - _WORTHWHILE:
                    best = found, len(rates), degree, np.sqrt(squares)
        assert best is not None
        return best[1], 1 if choices.inverse_network else best[2], best[3]

    def _descent(self, design: Design) -> "RolloutDescent":
        from idaes_estim.lox.training.rollout import RolloutDescent

        filtering, random = self._filtering(design.rates), self._random
        weights, ((z, x), _), _ = filtering.fit(self._noise, design.slack, design.degree, random)
        if self._choices.inverse_network:
            weights = self._with_inverse_network(weights, z, x)
        scatter = filtering.scatter(self._noise, design.slack)
        weights = filtering.with_input_term(weights, scatter, self._choices.width, random)
        if not self._choices.input_term:
            weights = weights._replace(input_term=0 * weights.input_term)
        if self._direct.any():
            inputs = filtering.v.shape[1]
            weights = weights._replace(feedthrough=np.zeros((inputs * (z.shape[1] + 1 + inputs), x.shape[1])))
        return RolloutDescent(weights, z, self._direct, self._training, random)

    def _with_inverse_network(self, weights: Weights, z: Matrix, x: Matrix) -> Weights:
        from idaes_estim.lox.training.rollout import fit_inverse_network

        first, block = layers(z.shape[1] + 1, self._choices.width, self._random)
        weights = weights._replace(inverse_first=first, inverse_block=block)
        features = maps.inverse_features(np, weights, *maps.whiten(np, weights, z))
        weights = weights._replace(inverse=regress(features, x, 1e-3))
        rates = np.array([rate for rate, _ in _schedule(_TRIAL_ROUNDS)])
        return fit_inverse_network(weights, z, x, self._training, rates, self._random)

    def _judge(self, weights: Weights) -> tuple[float, Vector]:
        """The loss on validation, and each tag's settled RMSE there as a share of its spread."""
        window, lesson = self._check, self._validation
        _, x, forecasts = roll(weights, window.first, window.v, window.y, window.seen)
        found = score(np, window, x, forecasts, lesson.importance, lesson.floor)
        settled = window.groups[..., 0] > 0
        return float(np.nan_to_num(found, nan=np.inf)), np.sqrt(np.mean((x - window.x)[settled] ** 2, axis=0))


def _schedule(rounds: int) -> list[tuple[float, bool]]:
    """Each round's learning rate, and whether the input term is good enough to refine the inverse map."""
    return [
        (_LEARNING_RATE * min(1.0, (i + 1) / 3, 1.5 * (1 - i / rounds)), i > 0.3 * rounds)
        for i in range(rounds)
    ]
