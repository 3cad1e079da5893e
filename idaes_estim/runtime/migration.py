"""Bringing the checkpoints of earlier releases to the present format."""

from typing import Any

from idaes_estim.runtime.innovation_tests import NEUTRAL
from idaes_estim.runtime.screening import WILD

# Format 1 named a class by where it was defined.
_FORMAT_1_NAMES = {
    "model.chart.Point": "point",
    "estimators.beliefs.Linearised": "linearised",
    "estimators.beliefs.Extra": "ags-ekf extra",
    "estimators.screen.Doubt": "doubt",
    "estimators.sampling.Key": "random key",
    "estimators.ukf.Unscented": "unscented",
    "estimators.gsf.Component": "mixture component",
    "estimators.gsf.Mixture": "mixture",
    "estimators.bounds.BoundedBelief": "bounded belief",
    "estimators.particle_filter.Particles": "particles",
    "estimators.mhe.Window": "mhe window",
    "estimators.mhe.Sample": "mhe sample",
    "horizon.program.Iterate": "iterate",
    "estimators.lox.observer.Fit": "lox fit",
    "estimators.lox.observer.State": "lox state",
}


def migrated(facts: dict[str, Any], version: int) -> dict[str, Any]:
    if version > 1:
        return facts
    facts, rows = _with_stable_names(facts), 0
    for stretch in facts["history"]:
        _upgrade_state(stretch["start"], rows)
        rows += stretch["rows"]["array"][2][0]
    _upgrade_state(facts["present"], rows)
    return facts


def _upgrade_state(entry: dict[str, Any], rows: int) -> None:
    """Format 1 had no inflation, rivals or released bounds, and counted on to a fourth wild reading."""
    entry["jacobian"], entry["sensors"] = entry.pop("slopes"), entry.pop("habits")
    sensors = entry["sensors"]["list"]
    for sensor in sensors:
        if doubt := sensor["tuple"][-1]:
            old = doubt["record"][1]
            wild = 0 if old.get("followed") else old["wild"]
            kept = {key: old[key] for key in ("repeats", "resting_miss", "settling") if key in old}
            doubt["record"][1] = kept | {"wild": wild, "verdict": old["verdict"] or (WILD if wild else "")}
    entry |= {
        "rows": rows,
        "statistics": {"list": [{"tuple": list(NEUTRAL)}] * len(sensors)},
        "inflations": {"list": [None] * len(sensors)},
        "absences": {"list": [None] * len(entry["applied"])},
        "released": [],
        "last_past_bound": 0,
        "doubts": {"tuple": [{"tuple": []}, 0, None]},
    }


def _with_stable_names(item: Any) -> Any:
    match item:
        case {"class": [module, name, parts]}:
            path = f"{module.removeprefix('idaes_estim.')}.{name}"
            return {"record": [_FORMAT_1_NAMES.get(path, path), _with_stable_names(parts)]}
        case dict():
            return {key: _with_stable_names(part) for key, part in item.items()}
        case list():
            return [_with_stable_names(part) for part in item]
    return item
