"""The stored form of a Neural LOX network."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from idaes_estim.errors import StorageError
from idaes_estim.files import PathLike
from idaes_estim.logs.schema import Schema
from idaes_estim.lox.calibration import Calibration
from idaes_estim.lox.maps import Weights
from idaes_estim.lox.observer import Names, Observer
from idaes_estim.lox.records import Scaling
from idaes_estim.storage import read_archive, write_archive

if TYPE_CHECKING:
    from idaes_estim.lox.network import LOXNetwork

KIND, VERSION = "Neural LOX network", 1
_PLAIN = ("tags", "sensor_noise", "design", "notes")
_LONGEST_TABLE = 100_000


def write(network: "LOXNetwork", path: PathLike) -> None:
    observer = network.observer
    facts = {name: getattr(network, name) for name in _PLAIN}
    terms = {name: getattr(network.terms, name) for name in ("sample_time", "seconds", "units", "aliases")}
    facts |= {"names": asdict(observer.names), "terms": terms}
    arrays = observer.weights._asdict() | observer.calibration._asdict() | asdict(observer.scaling)
    write_archive(path, KIND, VERSION, facts, arrays | {"bounds": observer.bounds})


def read(path: PathLike) -> dict[str, Any]:
    """The fields of a `LOXNetwork`."""
    _, facts, arrays = read_archive(path, KIND, VERSION)
    try:
        bounds = arrays.pop("bounds")
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError
        if max(arrays["ages"][-1], arrays["silences"][-1]) > _LONGEST_TABLE:
            raise ValueError
        observer = Observer(
            Names(**facts["names"]),
            Weights(*(arrays[name] for name in Weights._fields)),
            Scaling(arrays["u"], arrays["y"], arrays["x"]),
            Calibration(*(arrays[name] for name in Calibration._fields)),
            bounds,
        )
        # One step shows whether the shapes fit together.
        state = observer.correct(observer.start(), arrays["y"][0])
        observer.outputs(observer.predict(state, arrays["u"][0], 1.0))
        return {name: facts[name] for name in _PLAIN} | {
            "observer": observer,
            "terms": Schema(**facts["terms"]),
        }
    except (LookupError, TypeError, ValueError, ArithmeticError):
        raise StorageError(f"{path} is damaged, or is not an idaes-estim {KIND}.") from None
