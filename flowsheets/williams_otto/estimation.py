"""The reactor's tags and its ready-made estimator."""

from collections.abc import Iterable
from typing import Any

import pyomo.environ as pyo

import idaes_estim as ie

from .._tags import choose, divide
from .flowsheet import SAMPLE_TIME, build_flowsheet
from .properties import SPECIES

MEASURED = ("X_B", "X_E", "X_P")
INPUT_RANGES = {"F_B": (4.0, 7.0), "T_R": (70.0, 100.0)}


def build(measured: Iterable[str] = MEASURED, parameters: Iterable[str] = ()) -> pyo.ConcreteModel:
    """The reactor at its classic optimum, with `m.fs.plant` and `m.fs.estimator` attached.

    The inputs are `F_B` (kg/s) and `T_R` (°C), sampled every 30 s.

    Args:
        measured: Any of `X_A`, `X_B`, `X_C`, `X_E`, `X_G`, `X_P` and `profit`. The rest are inferred.
        parameters: Constants to estimate too: the Arrhenius factors `a1` to `a3` (1/s), the
            activation temperatures `b1` to `b3` (K), and the mass held, `W` (kg).
    """
    m = build_flowsheet()
    attach_plant(m.fs, measured, parameters)
    m.fs.estimator = ie.AGSEKF(plant=m.fs.plant, **estimator_options(m.fs.plant))
    return m


def attach_plant(fs: Any, measured: Iterable[str] = MEASURED, parameters: Iterable[str] = ()) -> None:
    """Add `fs.plant` to a flowsheet from `build_flowsheet`. The arguments are those of `build`."""
    outputs = {f"X_{j}": fs.reactor.mass_frac[:, j] for j in SPECIES} | {"profit": fs.profit}
    estimated = choose("parameters", parameters, _constants(fs))
    fs.plant = ie.PlantModel(
        inputs={"F_B": fs.feed_b.flow_mass, "T_R": fs.reactor.temperature},
        **divide(outputs, measured),
        parameters=estimated,
        units={"T_R": "degC"},
        sample_time=SAMPLE_TIME,
    )


def estimator_options(plant: Any) -> dict[str, Any]:
    """The prior, noise and bounds of the ready-made estimator, for any estimator block on `plant`.

    The benchmark has no measured data, so these are round figures: a start some way from the
    nominal state, and analysers good to 0.002.
    """
    fs = plant.parent_block()
    prior, process_noise, bounds = {}, {}, {}
    for j in SPECIES:
        nominal = fs.reactor.mass_frac[fs.time.first(), j].value
        # The intermediate C stays under 0.04 over the usual range of the inputs.
        prior[f"X_{j}"] = ie.Gaussian(mean=nominal, std=0.01 if j == "C" else 0.05)
        process_noise[f"X_{j}"] = 5e-4
    for tag, constant in _constants(fs).items():
        if tag in plant.config.parameters:
            # One percent on an activation temperature moves its rate by 20 to 30 percent.
            joint = constant.value * (0.01 if tag.startswith("b") else 0.2)
            prior[tag] = ie.Gaussian(mean=constant.value, std=joint)
            process_noise[tag] = joint / 200
            bounds[tag] = (0, None)
    return {
        "prior": prior,
        "process_noise": process_noise,
        "measurement_noise": {tag: 10.0 if tag == "profit" else 0.002 for tag in plant.config.measured},
        "bounds": bounds,
    }


def controller_options(plant: Any) -> dict[str, Any]:
    """For `ie.NMPC`: the most profit with the waste G kept to 8%, which the classic optimum does not."""
    return {
        "maximize": "profit",
        "bounds": INPUT_RANGES | {"X_G": (None, 0.08)},
        "rate_limits": {"F_B": 0.3, "T_R": 2.0},
        "move_weights": {"F_B": 100.0, "T_R": 2.0},
        "back_off": 2.0,
    }


def _constants(fs: Any) -> dict[str, Any]:
    factors = {f"a{r}": factor for r, factor in fs.reactions.factor.items()}
    activations = {f"b{r}": value for r, value in fs.reactions.activation_temperature.items()}
    return factors | activations | {"W": fs.reactor.mass}
