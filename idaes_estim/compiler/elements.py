"""What one Pyomo variable or mutable parameter holds."""

import numpy as np
from pyomo.core import Var
from pyomo.core.base.component import ComponentData
from pyomo.core.expr.numvalue import NumericValue

# A Pyomo expression, variable or parameter, or a plain number in its place.
Term = NumericValue | float


def is_variable(element: ComponentData) -> bool:
    return isinstance(element.parent_component(), Var)


def is_free(element: ComponentData) -> bool:
    return is_variable(element) and not element.fixed


def stored_value(element: ComponentData) -> float | None:
    value = element.value if is_variable(element) else element(exception=False)
    return float(value) if value is not None and np.isfinite(value) else None


def bounds_of(element: ComponentData) -> tuple[float, float]:
    lower, upper = element.bounds if is_variable(element) else (None, None)
    return -np.inf if lower is None else lower, np.inf if upper is None else upper


def guess_for(element: ComponentData, fallback: float = 1.0) -> float:
    """The stored value, moved within the bounds."""
    value, (lower, upper) = stored_value(element), bounds_of(element)
    if value is None:
        value = fallback if lower < fallback < upper or np.isinf(upper - lower) else (lower + upper) / 2
    return min(max(value, lower), upper)
