"""Bringing the checkpoints of earlier releases to the present format."""

from typing import Any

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
    return _with_stable_names(facts) if version == 1 else facts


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
