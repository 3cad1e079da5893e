"""Beliefs as plain data and arrays, and back. Only classes marked with `stored_as` can be rebuilt."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from idaes_estim.model.chart import Chart
from idaes_estim.records import BY_CLASS, BY_NAME


class PackingError(Exception):
    """A value is of a kind that cannot be stored, or was stored from a class that has since changed."""


class Packer:
    """Arrays are joined by type, since an archive is slow with thousands of small members."""

    def __init__(self, charts: Sequence[Chart]) -> None:
        self._charts = list(charts)
        self._parts: dict[str, list[np.ndarray]] = {}
        self._sizes: dict[str, int] = {}
        self._seen: dict[int, tuple[np.ndarray, Any]] = {}

    def arrays(self) -> dict[str, np.ndarray]:
        return {kind: np.concatenate(parts) for kind, parts in self._parts.items()}

    def __call__(self, value: Any) -> Any:
        """Something fit for JSON."""
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return self._array(value)
        if sparse.issparse(value):
            rows = value.tocsr()
            return {"sparse": [self((rows.data, rows.indices, rows.indptr)), list(rows.shape)]}
        if isinstance(value, Chart) and value in self._charts:
            return {"chart": self._charts.index(value)}
        if type(value) in (list, tuple):
            return {type(value).__name__: [self(item) for item in value]}
        if type(value) is dict:
            return {"dict": [[self(key), self(item)] for key, item in value.items()]}
        if (record := BY_CLASS.get(type(value))) is None:
            raise PackingError(f"{type(value).__name__} cannot be part of a stored belief")
        return {"record": [record.name, {name: self(getattr(value, name)) for name in record.fields}]}

    def _array(self, array: np.ndarray) -> Any:
        if id(array) not in self._seen:
            # The order in memory decides the order of sums, and so the last bit of what follows.
            kind, order = array.dtype.name, "F" if np.isfortran(array) else "C"
            start = self._sizes.get(kind, 0)
            self._parts.setdefault(kind, []).append(array.ravel(order))  # type: ignore[arg-type]
            self._sizes[kind] = start + array.size
            self._seen[id(array)] = array, {"array": [kind, start, list(array.shape), order]}
        return self._seen[id(array)][1]


def unpack(packed: Any, arrays: Mapping[str, np.ndarray], charts: Sequence[Chart] = ()) -> Any:
    def rebuilt(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        match next(iter(item.items())):
            case "array", [kind, start, shape, order]:
                flat = arrays[kind][start : start + int(np.prod(shape))]
                return flat.copy().reshape(shape, order=order)
            case "sparse", [parts, shape]:
                matrix = sparse.csr_array(rebuilt(parts), shape=tuple(shape))
                matrix.check_format()
                return matrix
            case "chart", place:
                return charts[place]
            case "list", items:
                return [rebuilt(part) for part in items]
            case "tuple", items:
                return tuple(rebuilt(part) for part in items)
            case "dict", pairs:
                return {rebuilt(key): rebuilt(part) for key, part in pairs}
            case "record", [name, parts]:
                return _instance(name, {key: rebuilt(part) for key, part in parts.items()})
        raise PackingError("a stored value is of an unknown kind")

    return rebuilt(packed)


def _instance(name: str, parts: dict[str, Any]) -> Any:
    # Nothing is imported on a file's word: the class must have been registered by running code.
    if (record := BY_NAME.get(name)) is None:
        raise PackingError(f"no class is stored as {name!r}")
    try:
        return record.kind(**{record.renamed.get(key, key): part for key, part in parts.items()})
    except TypeError:
        raise PackingError(f"the fields of {name!r} have changed") from None
