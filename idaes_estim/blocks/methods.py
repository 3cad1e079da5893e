"""Finding the blocks on a model, and making one estimator from another's options."""

from typing import Any

from pyomo.core import Block

from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.custom import EstimatorBlock
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.filters import AGSEKF, EKF, GSF, UKF, EnKF, ParticleFilter
from idaes_estim.blocks.mhe import MHE
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.errors import listing, suggestion
from idaes_estim.estimators.base import Estimator

# Each method's block, and the options that make it that method. Blocks defined elsewhere add theirs.
METHODS: dict[str, tuple[type, dict[str, Any]]] = {
    "ekf": (EKF, {}),
    "ukf": (UKF, {}),
    "ags-ekf": (AGSEKF, {"variant": "closed-form"}),
    "ags-ekf-published": (AGSEKF, {"variant": "published"}),
    "gsf": (GSF, {}),
    "particle-filter": (ParticleFilter, {}),
    "enkf": (EnKF, {}),
    "mhe": (MHE, {}),
}
_SHORT_NAMES = {"pf": "particlefilter"}


def blocks_on(model: Block, kind: type) -> list[Any]:
    if not hasattr(model, "component_data_objects"):
        raise OptionError(f"build() must return the Pyomo model, not {type(model).__name__}.")
    return [block for block in model.component_data_objects(Block) if isinstance(block, kind)]


def plant_on(model: Block) -> PlantModelData:
    """The plant of the model's first estimator, or else its only one."""
    plants = [block.config.plant for block in blocks_on(model, EstimatorBlockData)][:1]
    plants = plants or blocks_on(model, PlantModelData)
    if len(plants) != 1:
        found = f"several ({listing(plants)})" if plants else "none"
        raise OptionError(f"the model needs one ie.PlantModel, and has {found}. Attach it in build().")
    return plants[0]


def estimator_on(model: Block, method: str | None = None) -> EstimatorBlockData:
    """The model's first estimator, or its first of that `method`, or a new one with the first's options."""
    found = blocks_on(model, EstimatorBlockData)
    if not found:
        raise OptionError(
            "the model has no estimator. Attach one in build(), as in "
            "m.fs.estimator = ie.AGSEKF(plant=m.fs.plant, measurement_noise={...})."
        )
    if method is None:
        return found[0]
    if own := [block for block in found if method == block.METHOD]:
        return own[0]
    kind, options = block_class(method)
    for block in found:
        if isinstance(block, kind) and all(block.config[name] == value for name, value in options.items()):
            return block
    return sibling(found[0], method)


def block_class(method: str) -> tuple[Any, dict[str, Any]]:
    by_key = {name.replace("-", ""): block for name, block in METHODS.items()}
    key = method.lower().replace("-", "").replace("_", "")
    key = _SHORT_NAMES.get(key, key)
    if key not in by_key:
        raise OptionError(f"there is no method {method!r}. {suggestion(method, METHODS)}")
    return by_key[key]


def sibling(
    estimator: EstimatorBlockData, method: str | type[Estimator], **changes: Any
) -> EstimatorBlockData:
    """An estimator of another `method` with the same shared options. It is not attached to the model."""
    shared = {name: estimator.config[name] for name in EstimatorBlockData.CONFIG}
    kind, options = block_class(method) if isinstance(method, str) else (EstimatorBlock, {"method": method})
    block = kind(name=method if isinstance(method, str) else method.__name__, **shared | options | changes)
    block.construct()
    return block
