import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.core.expr import identify_variables
from scipy.optimize import root


@pytest.fixture(scope="session")
def solve():
    """Solve a small square model's own equations with SciPy, so that no solver executable is needed."""

    def solve(model):
        equations = list(model.component_data_objects(pyo.Constraint, active=True))
        free = {id(v): v for c in equations for v in identify_variables(c.expr, include_fixed=False)}

        def residuals(values):
            for variable, value in zip(free.values(), values, strict=True):
                variable.set_value(float(value), skip_validation=True)
            return [pyo.value(c.body) - pyo.value(c.upper) for c in equations]

        solution = root(residuals, [v.value for v in free.values()], tol=1e-13)
        assert np.abs(residuals(solution.x)).max() < 1e-9

    return solve
