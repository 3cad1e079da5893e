"""How exactly a filter integrates: the error allowed follows its own error bars."""

from typing import Any

import casadi as ca
import numpy as np

from idaes_estim.model.integrators.dormand_prince import SENSITIVITY_TOLERANCE, probe_direction

_SHARE, _LEAST = 1e-3, 1e-9


def state_tolerance(stds: Any, most: float = 1e-5, share: float = _SHARE) -> Any:
    """For each scaled state, a share of its standard deviation. It takes arrays or symbols."""
    return (ca.fmin if isinstance(stds, ca.SX) else np.minimum)(share * stds + _LEAST, most)


def sensitivity_tolerance(stds: Any, noise: Any) -> tuple[Any, Any]:
    """A probe as wide as the belief, and the error allowed in it: more where noise will hide it."""
    n = stds.shape[0]
    # A state that is known exactly, and that the others disturb, must not ask for exact steps.
    least = 0.3 * (stds.T @ stds / n) ** 0.5 + 1e-30
    return stds * probe_direction(n), SENSITIVITY_TOLERANCE * (stds + least) + 2 * _SHARE * noise
