"""The Williams-Otto plant: the reactor with its decanter, column and recycle, after Schmid et al. (2020).

It shares its property and reaction packages with `williams_otto`. The tags are in that paper's units
(klb, h, °R), and the streams in the packages' (kg, s, K).
"""

from .estimation import INPUT_RANGES, attach_plant, build, estimator_options
from .flowsheet import build_flowsheet
from .reactor import VariableMassReactor
from .separator import SharpSeparator

__all__ = [
    "INPUT_RANGES",
    "SharpSeparator",
    "VariableMassReactor",
    "attach_plant",
    "build",
    "build_flowsheet",
    "estimator_options",
]
