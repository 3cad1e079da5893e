"""The plant's tags and its ready-made estimator."""

from collections.abc import Iterable
from typing import Any

import pyomo.environ as pyo

import idaes_estim as ie

from .._tags import choose, divide
from ..williams_otto.properties import SPECIES
from .flowsheet import KLB, SAMPLE_TIME, build_flowsheet

MEASURED = ("F_P", "F_G", "m")
# The holdup is not controlled: 5% more B nearly doubles it.
INPUT_RANGES = {"F_B": (19.0, 21.0), "T": (575.0, 590.0)}
_SENSOR_NOISE = {"F_P": 0.04, "F_G": 0.02, "F_purge": 0.2, "m": 0.1}


def build(measured: Iterable[str] = MEASURED, parameters: Iterable[str] = ()) -> pyo.ConcreteModel:
    """The plant at its nominal steady state, with `m.fs.plant` and `m.fs.estimator` attached.

    The inputs are the feeds `F_A` and `F_B` and the reactor's outflow `mu` (klb/h), its temperature `T` (°R)
    and the purged fraction `eta`, sampled every 0.1 h.

    Args:
        measured: Any of the masses in the reactor, `m_A`, `m_B`, `m_C`, `m_E`, `m_G`, `m_P` and their sum
            `m` (klb), and the flows `F_P`, `F_G` and `F_purge` (klb/h). The rest are inferred.
        parameters: Constants to estimate too: the Arrhenius factors `a1` to `a3` (1/h).
    """
    m = build_flowsheet()
    attach_plant(m.fs, measured, parameters)
    m.fs.estimator = ie.AGSEKF(plant=m.fs.plant, **estimator_options(m.fs.plant))
    return m


def attach_plant(fs: Any, measured: Iterable[str] = MEASURED, parameters: Iterable[str] = ()) -> None:
    """Add `fs.plant` to a flowsheet from `build_flowsheet`. The arguments are those of `build`."""
    masses = {f"m_{j}": fs.reactor.holdup[:, j] for j in SPECIES} | {"m": fs.reactor.mass}
    products = {
        "F_P": fs.column.taken_state[:].flow_mass,
        "F_G": fs.decanter.taken_state[:].flow_mass,
        "F_purge": fs.splitter.purge_state[:].flow_mass,
    }
    flows = {
        "F_A": fs.feed_a.flow_mass,
        "F_B": fs.feed_b.flow_mass,
        "mu": fs.reactor.outlet_state[:].flow_mass,
    }
    outputs = masses | products
    estimated = choose("parameters", parameters, {f"a{r}": a for r, a in fs.reactions.factor.items()})
    units = dict.fromkeys(masses, "klb") | dict.fromkeys(flows | products, "klb/h")
    fs.plant = ie.PlantModel(
        inputs=flows | {"T": fs.reactor.temperature, "eta": fs.purge_fraction},
        **divide(outputs, measured),
        parameters=estimated,
        units=units | dict.fromkeys(estimated, "1/h") | {"T": "degR"},
        sample_time=SAMPLE_TIME,
    )


def estimator_options(plant: Any) -> dict[str, Any]:
    """The prior, noise and bounds of the ready-made estimator, for any estimator block on `plant`.

    There are no measured data, so these are round figures: a start within 20%, and sensors good to about 1%.
    """
    fs = plant.parent_block()
    nominal = {f"m_{j}": fs.reactor.holdup[fs.time.first(), j].value / KLB for j in SPECIES}
    process_noise = {tag: 0.003 * mass for tag, mass in nominal.items()}
    for tag, factor in plant.config.parameters.items():
        nominal[tag] = pyo.value(pyo.units.convert(factor, pyo.units.h**-1))
        process_noise[tag] = 0.001 * nominal[tag]
    return {
        "prior": {tag: ie.Gaussian(mean=value, std=0.2 * value) for tag, value in nominal.items()},
        "process_noise": process_noise,
        "measurement_noise": {
            tag: _SENSOR_NOISE.get(tag) or 0.01 * nominal[tag] for tag in plant.config.measured
        },
        "bounds": dict.fromkeys(plant.config.parameters, (0, None)),
    }
