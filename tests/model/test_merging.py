import casadi as ca
import numpy as np
import pytest

from idaes_estim.model.kernel import resolve
from idaes_estim.model.merging import merged_function
from idaes_estim.properties.roots import root_function


def cbrt(x):
    return root_function("cbrt")([x])


def count_calls(function):
    return sum(function.instruction_id(k) == ca.OP_CALL for k in range(function.n_instructions()))


def test_equal_calls_are_made_once_and_constant_ones_not_at_all():
    x, y, fixed = (ca.SX.sym(name) for name in ("x", "y", "fixed"))
    total = ca.substitute(cbrt(x * y) + cbrt(y * x) + cbrt(fixed), fixed, ca.SX(27))
    function = merged_function("total", [x, y], [total, ca.diag(ca.vertcat(x, total))])
    assert count_calls(function) == 1
    value, matrix = function(2, 4)
    assert float(value) == pytest.approx(7)
    assert matrix.full() == pytest.approx(np.diag([2, 7]))


def test_formulas_are_substituted_through_calls():
    x, defined = ca.SX.sym("x"), ca.SX.sym("defined", 3)
    formulas = ca.vertcat(cbrt(x), cbrt(defined[0]), defined[1] + defined[0])
    formulas, (doubled,) = resolve(defined, formulas, [2 * defined[2]])
    found = ca.Function("found", [x], [ca.vertcat(formulas, doubled, ca.jacobian(doubled, x))])(512)
    assert found.nonzeros() == pytest.approx([8, 2, 10, 20, 2 * (8 / 3 + 2 / 9) / 512])
