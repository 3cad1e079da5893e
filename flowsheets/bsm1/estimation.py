"""The plant model and the ready-made estimator."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyomo.environ as pyo

import idaes_estim as ie

from .._tags import choose, divide
from .flowsheet import TANKS, build_flowsheet
from .influent import SAMPLE_TIME
from .properties import COMPONENTS, PARTICULATES, SOLUBLES, concentration
from .sensors import usual_sensor
from .settler import BOTTOM, TOP
from .tags import composition_tags, constant_tags, input_tags, knows_influent, output_tags

MEASURED = ("S_O_3", "S_O_4", "S_O_5", "S_NO_2", "S_NO_5", "S_NH_5", "TSS_5")
INPUT_RANGES = {
    "Q_0": (12_000.0, 30_000.0),
    "S_NH_0": (20.0, 45.0),
    "KLa_5": (40.0, 240.0),
    "Q_a": (15_000.0, 70_000.0),
}
# How far each concentration may move by itself in a sample, as a share of its usual value. In the tanks and
# the settler that is for errors in the model and in the metered flow.
_TANK_DRIFT = dict.fromkeys(SOLUBLES, 0.015) | dict.fromkeys(PARTICULATES, 0.002)
_TANK_DRIFT |= {"S_S": 0.1, "X_S": 0.01, "S_NH": 0.05}
_SLUDGE_DRIFT = 0.002  # In all of the tanks at once.
_LAYER_DRIFT, _BLANKET_DRIFT = 0.02, 0.01
# For parts of the influent among `parameters`. The sensors say too little of the others to follow them fast.
_INFLUENT_DRIFT = {"S_S": 0.08, "X_S": 0.05, "S_NH": 0.07, "S_ND": 0.03, "X_ND": 0.03}
_SLOW_DRIFT = 0.01
# The analysers' lag is not modelled. It counts as more noise, and as an error in both outlets (g/m³).
_LAG_ALLOWANCE, _OUTLET_DRIFT = 1.3, 0.08

_Uncertainty = tuple[dict[Any, Any], dict[Any, Any]]  # A prior, and process noise.


def build(
    measured: Iterable[str] = MEASURED,
    parameters: Iterable[str] = (),
    *,
    known_influent: bool = True,
    pi_loops: bool = False,
    tanks: Sequence[tuple[float, float]] = TANKS,
) -> pyo.ConcreteModel:
    """The plant at its steady state, with `m.fs.plant` and `m.fs.estimator` attached.

    The inputs are the influent (`Q_0`, `S_NH_0`, ...), `KLa_1` to `KLa_5`, `Q_a`, `Q_r` and `Q_w`, sampled
    every 15 minutes. Time is in days, flows in m³/d, and concentrations in g/m³ (alkalinity in mol/m³).

    Args:
        measured: Tags such as `S_NH_5`, `TSS_u` or `COD_e`. The rest are inferred.
        parameters: To estimate too: ASM1's constants, such as `mu_A`; the settler's `v_0`, `r_h`, `r_p`
            and `f_ns`; or parts of a known influent, such as `S_NH_0`, which are then not inputs.
        known_influent: If false, the model is a soft sensor, which is told only the influent's flow. It
            takes `X_BA_0`, `X_P_0`, `S_O_0` and `S_NO_0` as zero, and estimates the other nine.
        pi_loops: Whether the default PI loops move `KLa_5` and `Q_a`. The inputs `S_O_setpoint`,
            `S_NO_setpoint`, `S_O_noise` and `S_NO_noise` then take their place.
        tanks: The volume (m³) and KLa (1/d) of each tank.
    """
    m = build_flowsheet(tanks=tanks, pi_loops=pi_loops, known_influent=known_influent)
    attach_plant(m.fs, measured, parameters)
    m.fs.estimator = ie.AGSEKF(plant=m.fs.plant, **estimator_options(m.fs.plant))
    return m


def attach_plant(
    fs: Any,
    measured: Iterable[str] = MEASURED,
    parameters: Iterable[str] = (),
    *,
    sample_time: float = SAMPLE_TIME,
) -> None:
    """Add `fs.plant` to a flowsheet from `build_flowsheet`. The other arguments are those of `build`."""
    estimated = choose("parameters", parameters, constant_tags(fs) | composition_tags(fs))
    fs.plant = ie.PlantModel(
        inputs={tag: value for tag, value in input_tags(fs).items() if tag not in estimated},
        **divide(output_tags(fs), measured),
        parameters=estimated,
        sample_time=sample_time,
    )


def estimator_options(plant: Any) -> dict[str, Any]:
    """The prior, noise and bounds of the ready-made estimator, for any estimator block on `plant`.

    Sensors have the benchmark's noise, and 30% more if they are slow. Where it has no such instrument they
    have 5% of the starting value. The rest are round figures.
    """
    fs, estimated = plant.parent_block(), plant.config.parameters
    parts = [_in_tanks(fs), _in_settler(fs), _of_parameters(fs, estimated)]
    if not knows_influent(fs):
        parts.append(fs.sewage.uncertainty(plant.config.sample_time))
    return {
        "prior": {key: joint for prior, _ in parts for key, joint in prior.items()},
        "process_noise": {key: joint for _, noise in parts for key, joint in noise.items()},
        "measurement_noise": {tag: _sensor_noise(plant, tag) for tag in plant.config.measured},
        "bounds": {tag: (0.1 * c.value, None) for tag, c in constant_tags(fs).items() if tag in estimated},
    }


def _in_tanks(fs: Any) -> _Uncertainty:
    prior, process_noise, start = {}, {}, fs.time.first()
    for group in (*((j,) for j in SOLUBLES), PARTICULATES):
        kinds = np.repeat(group, len(fs.tanks))
        tags = tuple(f"{j}_{k}" for j in group for k in fs.tanks)
        values = np.array([concentration(tank, j, start).value for j in group for tank in fs.tank.values()])
        sizes, drifts = np.maximum(values, 1e-4), np.array([_TANK_DRIFT[j] for j in kinds])
        if group is PARTICULATES:
            # The recycles mix the sludge within hours, so an error in it is nearly the same in every tank.
            # Part of it is in the amount of sludge, and part in each component's share.
            alike, shares = kinds[:, None] == kinds, np.where(kinds == "X_BA", 0.2, 0.07) * sizes
            joint = _covariance(0.07 * sizes, 0.01 * sizes) + alike * np.outer(shares, shares)
            noise = (1 + alike) * np.outer(sizes, sizes) * _SLUDGE_DRIFT**2 + np.diag((drifts * sizes) ** 2)
        else:
            joint, noise = _covariance(0.2 * sizes, 0.2 * sizes), np.diag((drifts * sizes) ** 2)
        prior[tags] = ie.Gaussian(mean=values, cov=joint)
        process_noise[tags] = ie.Gaussian(mean=0 * values, cov=noise)
    return prior, process_noise


def _in_settler(fs: Any) -> _Uncertainty:
    noise = dict.fromkeys(("S_NH_e", "S_NO_e", "S_NH_u", "S_NO_u"), _OUTLET_DRIFT)
    for layer in fs.settler.layers:
        tag = {TOP: "TSS_e", BOTTOM: "TSS_u"}.get(layer, f"TSS_layer_{layer}")
        drift = _BLANKET_DRIFT if layer == BOTTOM else _LAYER_DRIFT
        noise[tag] = drift * fs.settler.solids[fs.time.first(), layer].value
    return {}, noise


def _of_parameters(fs: Any, estimated: Collection[str]) -> _Uncertainty:
    prior, noise = {}, {}
    for tag, constant in constant_tags(fs).items():
        if tag in estimated:
            joint = constant.value * (0.05 if tag.startswith("Y") else 0.2)
            prior[tag], noise[tag] = ie.Gaussian(mean=constant.value, std=joint), joint / 200
    for j in COMPONENTS:
        if (tag := f"{j}_0") in estimated:
            usual = concentration(fs.influent, j, fs.time.first()).value
            prior[tag] = ie.Gaussian(mean=usual, std=0.25 * max(usual, 1.0))
            noise[tag] = _INFLUENT_DRIFT.get(j, _SLOW_DRIFT) * max(usual, 1.0)
    return prior, noise


def _covariance(shared: np.ndarray, own: np.ndarray) -> np.ndarray:
    return np.outer(shared, shared) + np.diag(own**2)


def _sensor_noise(plant: Any, tag: str) -> float:
    if sensor := usual_sensor(tag):
        return sensor.std * (1.0 if sensor.kind == "A" else _LAG_ALLOWANCE)
    history = pyo.Reference(plant.config.measured[tag])
    return max(0.05 * abs(pyo.value(history[plant.parent_block().time.first()])), 1e-3)
