"""The Williams-Otto reactor: A + B → C, B + C → P + E and C + P → G in a stirred tank.

`build()` returns the flowsheet with its plant model and estimator. To extend it, start from
`build_flowsheet()`, or put the property package, reaction package and reactor in your own flowsheet.
"""

from .estimation import INPUT_RANGES, attach_plant, build, controller_options, estimator_options
from .flowsheet import build_flowsheet
from .properties import WilliamsOttoProperties
from .reactions import WilliamsOttoReactions
from .reactor import ConstantMassReactor

__all__ = [
    "INPUT_RANGES",
    "ConstantMassReactor",
    "WilliamsOttoProperties",
    "WilliamsOttoReactions",
    "attach_plant",
    "build",
    "build_flowsheet",
    "controller_options",
    "estimator_options",
]
