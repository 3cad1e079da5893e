"""The second step of training: gradient descent on the state error, through the observer's rollout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from idaes_estim.arrays import Mask, Matrix, Vector
from idaes_estim.lox import maps
from idaes_estim.lox.maps import Array, Weights
from idaes_estim.lox.training import soap
from idaes_estim.lox.training.episodes import Episodes, Lesson, Window, score
from idaes_estim.lox.training.inverse import root

ROUND = 10  # Steps of descent between updates of the optimiser's bases.

_INPUT_TERM = ("first", "block", "input_term", "forecast", "feedthrough")
_INVERSE = ("inverse", "inverse_first", "inverse_block", "start")


class _Fixed(NamedTuple):
    weights: Weights
    conditioning: Array  # Turns a change of the inverse map's coefficients into one of unit effect.
    unwhitening: Array
    direct: Array
    importance: Array
    floor: Array


def _changed(fixed: _Fixed, changes: dict[str, Array]) -> Weights:
    weights, changes = fixed.weights, dict(changes)
    changes["inverse"] = fixed.conditioning @ changes["inverse"]
    if "start" in changes:
        changes["start"] = changes["start"] @ fixed.unwhitening
    if "feedthrough" in changes:
        changes["feedthrough"] = changes["feedthrough"] * fixed.direct
    return weights._replace(**{name: getattr(weights, name) + change for name, change in changes.items()})


def _rollout_loss(changes: dict[str, Array], fixed: _Fixed, z: Array, window: Window) -> tuple[Any, Any]:
    weights = _changed(fixed, changes)

    def sample(z: Array, row: tuple[Any, ...]) -> tuple[Any, Any]:
        v, y, seen = row
        memory, forecast = maps.advance(jnp, weights, z, maps.whiten(jnp, weights, z)[1], v)
        z = memory + jnp.where(seen, y, forecast) @ weights.gain
        return z, (z, forecast)

    z = jnp.where(window.fresh[:, None], maps.with_one(jnp, window.first) @ weights.start, z)
    z, (path, forecasts) = jax.lax.scan(sample, z, (window.v, window.y, window.seen))
    x = maps.estimate(jnp, weights, *maps.whiten(jnp, weights, path), window.v)
    return score(jnp, window, x, forecasts, fixed.importance, fixed.floor), z


def _static_loss(changes: dict[str, Array], fixed: _Fixed, carried: Any, pairs: Any) -> tuple[Any, Any]:
    weights, (z, x) = _changed(fixed, changes), pairs
    error = maps.inverse_features(jnp, weights, *maps.whiten(jnp, weights, z)) @ weights.inverse - x
    return jnp.log(jnp.mean(error**2, axis=0) + fixed.floor) @ fixed.importance, carried


def _one_round(
    loss: Callable[..., Any], fixed: _Fixed, state: Any, batches: Any, rates: dict[str, Array]
) -> Any:
    def step(state: Any, batch: Any) -> tuple[Any, None]:
        changes, optimiser, carried = state
        gradients, carried = jax.grad(loss, has_aux=True)(changes, fixed, carried, batch)
        moves, optimiser = soap.direction(gradients, optimiser)
        return (
            {name: changes[name] - rates[name] * moves[name] for name in changes},
            optimiser,
            carried,
        ), None

    return jax.lax.scan(step, state, batches)[0]


# Full optimisation doubles the time to compile, and gains nothing on matrices this small.
_round = jax.jit(_one_round, static_argnums=0, compiler_options={"xla_backend_optimization_level": 1})


def _single(tree: Any) -> Any:
    return jax.tree.map(lambda a: np.asarray(a, np.float32 if np.result_type(a).kind == "f" else None), tree)


class Descent:
    """Holds the changes made so far to the weights called `names`."""

    def __init__(
        self, weights: Weights, names: tuple[str, ...], z: Matrix, direct: Mask, lesson: Lesson
    ) -> None:
        features = maps.inverse_features(np, weights, *maps.whiten(np, weights, z))
        gram = features.T @ features / len(z)
        conditioning = np.linalg.inv(root(gram + 1e-2 * np.diag(gram.diagonal())))
        unwhitening = np.linalg.inv(weights.whitening)
        self._exact = _Fixed(
            weights, conditioning, unwhitening, direct * 1.0, lesson.importance, lesson.floor
        )
        self._fixed = _single(self._exact)
        self._changes = _single({n: 0 * getattr(weights, n) for n in names if getattr(weights, n).size})
        self._optimiser = _single(soap.begin(self._changes))

    @property
    def weights(self) -> Weights:
        return _changed(self._exact, self._changes)

    def descend(self, loss: Any, carried: Any, batches: Any, rates: dict[str, float]) -> Any:
        state = self._changes, self._optimiser, carried
        with jax.default_device(jax.devices("cpu")[0]):
            state = _round(loss, self._fixed, state, _single(batches), _single(rates))
        self._changes, optimiser, carried = jax.tree.map(np.asarray, state)
        self._optimiser = soap.realign(optimiser)
        return carried


class RolloutDescent(Descent):
    """Each stream's z is carried from one window to the next, so errors that build up slowly are seen."""

    def __init__(
        self, weights: Weights, z: Matrix, direct: Mask, lesson: Lesson, random: np.random.Generator
    ) -> None:
        super().__init__(weights, _INPUT_TERM + _INVERSE, z, direct, lesson)
        self._episodes = Episodes(lesson, random)
        self._z = _single(np.zeros((self._episodes.streams, len(weights.decay))))

    def round(self, rate: float, with_inverse: bool, with_input_term: bool) -> None:
        windows = [self._episodes.next() for _ in range(ROUND)]
        batches = Window(*(np.stack(part) for part in zip(*windows, strict=True)))
        rates = dict.fromkeys(_INPUT_TERM, rate) | dict.fromkeys(_INVERSE, 0.3 * rate * with_inverse)
        if not with_input_term:
            rates |= {"input_term": 0.0, "feedthrough": 0.0}
        self._z = self.descend(_rollout_loss, self._z, batches, rates)


def fit_inverse_network(
    weights: Weights, z: Matrix, x: Matrix, lesson: Lesson, rates: Vector, random: np.random.Generator
) -> Weights:
    """The first step, where the inverse map is a network. There is one round for each learning rate."""
    names = _INVERSE[:3]
    fit = Descent(weights, names, z, np.zeros(x.shape[1], dtype=bool), lesson)
    for rate in rates:
        rows = random.integers(len(z), size=(ROUND, 256))
        fit.descend(_static_loss, None, (z[rows], x[rows]), dict.fromkeys(names, rate))
    return fit.weights
