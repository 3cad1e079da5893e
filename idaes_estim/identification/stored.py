"""The stored form of an identification."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from idaes_estim.errors import StorageError
from idaes_estim.files import PathLike
from idaes_estim.identification.model import Scaling, SwitchedModel
from idaes_estim.identification.resampling import Sampling
from idaes_estim.identification.structure import Structure
from idaes_estim.identification.switching import Gate, Switching
from idaes_estim.storage import read_archive, write_archive

if TYPE_CHECKING:
    from idaes_estim.identification.result import Identification

KIND, VERSION = "switched model", 1
_OWN = ("coefficients", "covariances", "variances", "typical")


def write(identified: "Identification", path: PathLike) -> None:
    model, index = identified.model, identified.log.index
    switching, zone = model.switching, getattr(index, "tz", None)
    arrays = {name: getattr(model, name) for name in _OWN} | asdict(model.scaling)
    arrays |= {"shares": switching.shares, "transition": switching.transition}
    arrays |= asdict(switching.gate) if switching.gate else {}
    arrays |= {
        "times": (index.tz_convert(None) if zone else index).to_numpy(),
        "signals": identified.log.to_numpy(),
        "probabilities": identified.probabilities.to_numpy(),
        "unexcited": identified.unexcited,
    }
    facts = {
        "structure": asdict(model.structure),
        "sampling": asdict(identified.sampling),
        "method": identified.method,
        "notes": list(identified.notes),
        "units": dict(identified.units),
        "zone": str(zone) if zone else None,
        "selection": identified.selection.to_dict("list"),
    }
    write_archive(path, KIND, VERSION, facts, {name: a for name, a in arrays.items() if a is not None})


def read(path: PathLike) -> dict[str, Any]:
    """The fields of an `Identification`."""
    _, facts, arrays = read_archive(path, KIND, VERSION)
    try:
        model = _model(facts, arrays)
        index = pd.Index(arrays["times"], name="time")
        if facts["zone"]:
            index = index.tz_localize("UTC").tz_convert(facts["zone"])
        return {
            "model": model,
            "method": facts["method"],
            "log": pd.DataFrame(arrays["signals"], index, [model.structure.output, *model.structure.inputs]),
            "probabilities": pd.DataFrame(arrays["probabilities"], index, pd.RangeIndex(model.n_modes)),
            "selection": pd.DataFrame(facts["selection"]),
            "unexcited": arrays["unexcited"],
            "notes": facts["notes"],
            "sampling": Sampling(**facts["sampling"]),
            "units": facts["units"],
        }
    except (KeyError, TypeError, ValueError):
        raise StorageError(f"{path} is damaged: its parts do not make a {KIND}. Identify it again.") from None


def _model(facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> SwitchedModel:
    orders: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in facts["structure"].items()
    }
    structure = Structure(**orders)
    gate = Gate(arrays["constant"], arrays["linear"], arrays.get("whitening")) if "linear" in arrays else None
    model = SwitchedModel(
        structure,
        Scaling(arrays["centre"], arrays["spread"]),
        switching=Switching(arrays["shares"], arrays.get("transition"), gate),
        **{name: arrays[name] for name in _OWN},
    )
    shape = model.n_modes, structure.n_coefficients
    if model.coefficients.shape != shape or model.covariances.shape != (*shape, shape[1]):
        raise ValueError
    return model
