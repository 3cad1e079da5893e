"""The block for an estimator of the user's own."""

import inspect
import json
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.blocks.base import OptionError, declare_block
from idaes_estim.blocks.domains import mapping
from idaes_estim.blocks.estimator import EstimatorBlockData, Recipe
from idaes_estim.blocks.options import EstimatorOptions
from idaes_estim.blocks.session import Session
from idaes_estim.compiler.pipeline import Compilation
from idaes_estim.errors import EvaluationError, listing
from idaes_estim.estimators.base import Estimator
from idaes_estim.runtime.serialisation import Packer, PackingError


def _method(value: object) -> type[Estimator]:
    if not (isinstance(value, type) and issubclass(value, Estimator)):
        raise ValueError(f"give a subclass of ie.Estimator, without calling it, not {value!r}.")
    if lacking := sorted(value.__abstractmethods__):
        raise ValueError(f"{value.__name__} must have a method {listing(lacking)}.")
    return value


def _own_options(config: ConfigDict) -> dict[str, object]:
    """With their defaults, so that a checkpoint records them all and `compare` can vary a seed."""
    signature, options = inspect.signature(config.method), config.options or {}
    try:
        signature.bind("model", "setting", **options)
    except TypeError as error:
        raise OptionError(f"options: {config.method.__name__}(model, setting, ...): {error}.") from None
    own = list(signature.parameters.values())[2:]
    return {item.name: item.default for item in own if item.default is not item.empty} | options


def check_contract(estimator: Estimator) -> None:
    """Try a step twice. Late samples, screening and checkpoints all go back to earlier beliefs."""
    model, name = estimator.model, type(estimator).__name__

    def contents(belief: object) -> tuple[str, list[bytes]]:
        pack = Packer(model.charts)
        try:
            return json.dumps(pack(belief)), [array.tobytes() for array in pack.arrays().values()]
        except PackingError as error:
            raise OptionError(
                f"{name}: {error}. Make it of tuples, arrays, numbers, points and ie.RandomKey, "
                "and mark a dataclass or named tuple of your own with @ie.stored_as('its name')."
            ) from None

    belief = estimator.start()
    mean, std = estimator.expected(belief)
    steps = {"predict": (model.start.u, model.sample_time), "correct": (mean + std,)}
    with suppress(EvaluationError):
        for method, arguments in steps.items():
            before, step = contents(belief), getattr(estimator, method)
            after = step(belief, *arguments)
            if after is None or contents(belief) != before:
                raise OptionError(f"{name}.{method} must leave its belief as it is, and return a new one.")
            if contents(after) != contents(step(belief, *arguments)):
                raise OptionError(
                    f"{name}.{method} gave two results for one belief. Keep all that changes in the belief, "
                    "and draw random numbers from an ie.RandomKey that is part of it."
                )
            belief = after


@declare_block("EstimatorBlock")
class CustomEstimatorData(EstimatorBlockData):
    """An estimator of your own, as a block with every estimator's options and methods.

    Example::

        m.fs.mine = ie.EstimatorBlock(plant=m.fs.plant, method=MyFilter, measurement_noise={"T": 0.5})
    """

    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare("method", ConfigValue(domain=_method, description="A subclass of ie.Estimator. Required."))
    CONFIG.declare("options", ConfigValue({}, mapping, "Keyword arguments for that class."))

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        if config.method is None:
            raise OptionError("give `method`, your subclass of ie.Estimator.")
        _own_options(config)
        super().check_options(config)

    @property
    def METHOD(self) -> str:  # type: ignore[override]
        return self.config.method.__name__

    def recipe(self) -> Recipe:
        return partial(self.config.method, **_own_options(self.config))

    def _session_on(self, compilation: Compilation) -> Session:
        session = super()._session_on(compilation)
        check_contract(session.estimator)
        return session

    def _design(self, checked: EstimatorOptions) -> str:
        plain = {name: v for name, v in _own_options(self.config).items() if isinstance(v, str | int | float)}
        return super()._design(checked) + (f" with {plain}" if plain else "")


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class EstimatorBlock(CustomEstimatorData):
        def __init__(self, **config: Any) -> None: ...
