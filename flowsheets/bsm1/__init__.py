"""Benchmark Simulation Model no. 1: five activated-sludge tanks and a ten-layer settler, with 145 states.

After the IWA Task Group on Benchmarking of Control Strategies for WWTPs (Alex et al., 2008).
`build()` returns the flowsheet with its plant model and estimator. To extend it, give it other `tanks`,
or put the packages and units in your own flowsheet.
"""

import idaes_estim as ie

from .._units import FlowSplitter
from .control import PILoop, with_loop_noise
from .estimation import INPUT_RANGES, MEASURED, attach_plant, build, estimator_options
from .evaluation import EFFLUENT_LIMITS, evaluate
from .flowsheet import TANKS, build_flowsheet
from .influent import (
    CONSTANT_INFLUENT,
    SAMPLE_TIME,
    as_inputs,
    check_influent,
    in_sequence,
    read_influent,
    synthetic_influent,
)
from .predictive import build_controller
from .properties import COMPONENTS, ASM1Properties
from .reactions import ASM1Reactions
from .sensors import MINUTE, SENSOR_CLASSES, Sensor, measure, usual_sensor
from .settler import Settler
from .tank import AerationTank

start_at_steady_state = ie.start_at_steady_state

__all__ = [
    "COMPONENTS",
    "CONSTANT_INFLUENT",
    "EFFLUENT_LIMITS",
    "INPUT_RANGES",
    "MEASURED",
    "MINUTE",
    "SAMPLE_TIME",
    "SENSOR_CLASSES",
    "TANKS",
    "ASM1Properties",
    "ASM1Reactions",
    "AerationTank",
    "FlowSplitter",
    "PILoop",
    "Sensor",
    "Settler",
    "as_inputs",
    "attach_plant",
    "build",
    "build_controller",
    "build_flowsheet",
    "check_influent",
    "estimator_options",
    "evaluate",
    "in_sequence",
    "measure",
    "read_influent",
    "start_at_steady_state",
    "synthetic_influent",
    "usual_sensor",
    "with_loop_noise",
]
