"""A fluid's constants and equations, from the data files that IDAES installs."""

import json
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from idaes_estim.errors import PropertyError, suggestion
from idaes_estim.properties.nl_file import Tree, read_objectives

_SUFFIX = "_parameters.json"
# IDAES's name for each transport property, and for its file.
TRANSPORT = {"mu": "visc", "lambda": "tcx", "sigma": "st"}


@dataclass(frozen=True, eq=False)
class Fluid:
    """Units are K, kPa, kJ and kg. The trees are in delta = density / rho_star and tau = T_star / T."""

    name: str
    constants: dict[str, float]
    reference_offset: tuple[float, float]
    ideal: Tree
    residual: Tree
    rough_liquid_delta: Tree
    rough_vapour_delta: Tree
    transport: dict[str, Tree]

    def __getitem__(self, constant: str) -> float:
        return self.constants[constant]

    @property
    def lowest_temperature(self) -> float:
        """IDAES evaluates every fluid at its triple point, which for isobutane is below its `T_min`."""
        return min(self["T_min"], self["Tt"])


@lru_cache(maxsize=1)
def shipped_folder() -> Path:
    package = find_spec("idaes")
    assert package is not None and package.origin is not None
    return Path(package.origin).resolve().parent / "models/properties/general_helmholtz/components/parameters"


def load_fluid(name: str, folder: str | None = None) -> Fluid:
    """The same object is returned until IDAES writes the fluid's files again."""
    path = Path(folder or shipped_folder(), name.lower() + _SUFFIX)
    try:
        return _read(path, path.stat().st_mtime_ns)
    except (OSError, ValueError, LookupError, TypeError, StopIteration, RuntimeError) as error:
        if path.is_file():
            raise PropertyError(
                f"the files of the fluid {name!r} in {path.parent} cannot be read: {error!r}"
            ) from None
        known = sorted(file.name.removesuffix(_SUFFIX) for file in path.parent.glob(f"*{_SUFFIX}"))
        raise PropertyError(
            f"there is no fluid {name!r} in {path.parent}. {suggestion(name, known)}"
        ) from None


@lru_cache(maxsize=64)
def _read(path: Path, _modified: int) -> Fluid:
    data = json.loads(path.read_text(encoding="utf-8"))
    constants = dict(data["param"])
    first, second = constants.pop("reference_state_offset", None) or (0.0, 0.0)
    objectives = read_objectives(path.with_name(data["nl_file"]), data["var_map"])
    ideal, residual, vapour, liquid = (objectives[data["expr_map"][i]] for i in (0, 6, 12, 13))
    transport = {
        name: read_objectives(path.with_name(data[f"nl_file_{key}"]), data[f"var_map_{key}"])[0]
        for name, key in TRANSPORT.items()
        if data.get(f"have_{key}")
    }
    constants = {key: float(value) for key, value in constants.items()}
    name = path.name.removesuffix(_SUFFIX)
    return Fluid(name, constants, (first, second), ideal, residual, liquid, vapour, transport)
