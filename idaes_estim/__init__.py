"""State estimation and predictive control from the equations of a dynamic IDAES flowsheet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from idaes_estim.errors import (
    DistributionError,
    EstimationError,
    EvaluationError,
    FlowsheetError,
    LogError,
    PropertyError,
    StorageError,
    TagError,
    TrainingError,
)

if TYPE_CHECKING:
    from idaes_estim.blocks.custom import EstimatorBlock
    from idaes_estim.blocks.filters import AGSEKF, EKF, GSF, UKF, EnKF, ParticleFilter
    from idaes_estim.blocks.mhe import MHE
    from idaes_estim.blocks.nmpc import NMPC
    from idaes_estim.compiler.steady_start import start_at_steady_state
    from idaes_estim.distributions import Gaussian, GaussianMixture
    from idaes_estim.estimators.base import Estimator
    from idaes_estim.identification.block import IdentifiedModel
    from idaes_estim.identification.identify import identify_switched
    from idaes_estim.identification.result import Identification
    from idaes_estim.logs import read_history, read_log, screen_log
    from idaes_estim.logs.screening import Screening
    from idaes_estim.lox.block import NeuralLOX
    from idaes_estim.lox.network import LOXNetwork, load_lox
    from idaes_estim.lox.training.train import train_lox
    from idaes_estim.model.batch import Cloud
    from idaes_estim.model.chart import Point
    from idaes_estim.records import stored_as
    from idaes_estim.results.diagnosis import Diagnosis
    from idaes_estim.results.estimate import Estimate
    from idaes_estim.results.estimates import Estimates, plot_estimates
    from idaes_estim.results.move import Move
    from idaes_estim.results.simulation import Simulation
    from idaes_estim.solvers.pyomo_ipopt import builtin_ipopt
    from idaes_estim.studies.commissioning.commission import commission
    from idaes_estim.studies.commissioning.result import Commissioning
    from idaes_estim.studies.commissioning.upsets import Upset
    from idaes_estim.studies.comparison.compare import compare
    from idaes_estim.studies.comparison.result import Comparison
    from idaes_estim.studies.report.block import PlantModel
    from idaes_estim.studies.report.result import Report
    from idaes_estim.studies.sensors import Sensor
    from idaes_estim.studies.simulation import simulate
    from idaes_estim.studies.tuning.result import Tuning, read_options
    from idaes_estim.studies.tuning.tune import tune
    from idaes_estim.uncertainty.sampling import RandomKey

# Imported on first use, because IDAES alone takes seconds to load.
_HOMES = {
    "Estimate": "results.estimate",
    "Estimates": "results.estimates",
    "Move": "results.move",
    "Simulation": "results.simulation",
    "Tuning": "studies.tuning.result",
    "Commissioning": "studies.commissioning.result",
    "Comparison": "studies.comparison.result",
    "Report": "studies.report.result",
    "Diagnosis": "results.diagnosis",
    "Screening": "logs.screening",
    "Cloud": "model.batch",
    "EnKF": "blocks.filters",
    "Estimator": "estimators.base",
    "EstimatorBlock": "blocks.custom",
    "Point": "model.chart",
    "RandomKey": "uncertainty.sampling",
    "stored_as": "records",
    "AGSEKF": "blocks.filters",
    "EKF": "blocks.filters",
    "GSF": "blocks.filters",
    "Gaussian": "distributions",
    "GaussianMixture": "distributions",
    "Identification": "identification.result",
    "IdentifiedModel": "identification.block",
    "ParticleFilter": "blocks.filters",
    "MHE": "blocks.mhe",
    "NMPC": "blocks.nmpc",
    "builtin_ipopt": "solvers.pyomo_ipopt",
    "LOXNetwork": "lox.network",
    "NeuralLOX": "lox.block",
    "load_lox": "lox.network",
    "train_lox": "lox.training.train",
    "PlantModel": "studies.report.block",
    "Sensor": "studies.sensors",
    "UKF": "blocks.filters",
    "Upset": "studies.commissioning.upsets",
    "commission": "studies.commissioning.commission",
    "compare": "studies.comparison.compare",
    "identify_switched": "identification.identify",
    "plot_estimates": "results.estimates",
    "read_history": "logs",
    "read_log": "logs",
    "read_options": "studies.tuning.result",
    "screen_log": "logs",
    "simulate": "studies.simulation",
    "start_at_steady_state": "compiler.steady_start",
    "tune": "studies.tuning.tune",
}

__all__ = [
    "AGSEKF",
    "EKF",
    "GSF",
    "MHE",
    "NMPC",
    "UKF",
    "Cloud",
    "Commissioning",
    "Comparison",
    "Diagnosis",
    "DistributionError",
    "EnKF",
    "Estimate",
    "Estimates",
    "EstimationError",
    "Estimator",
    "EstimatorBlock",
    "EvaluationError",
    "FlowsheetError",
    "Gaussian",
    "GaussianMixture",
    "Identification",
    "IdentifiedModel",
    "LOXNetwork",
    "LogError",
    "Move",
    "NeuralLOX",
    "ParticleFilter",
    "PlantModel",
    "Point",
    "PropertyError",
    "RandomKey",
    "Report",
    "Screening",
    "Sensor",
    "Simulation",
    "StorageError",
    "TagError",
    "TrainingError",
    "Tuning",
    "Upset",
    "builtin_ipopt",
    "commission",
    "compare",
    "identify_switched",
    "load_lox",
    "plot_estimates",
    "read_history",
    "read_log",
    "read_options",
    "screen_log",
    "simulate",
    "start_at_steady_state",
    "stored_as",
    "train_lox",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
