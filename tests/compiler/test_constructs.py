"""Valid Pyomo gives the dynamics that it states, or is refused by name."""

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.contrib.piecewise import PiecewiseLinearFunction
from pyomo.core.expr.numeric_expr import MaxExpression
from pyomo.dae import ContinuousSet, DerivativeVar
from pyomo.gdp import Disjunction
from pyomo.mpec import Complementarity, complements
from scipy.interpolate import CubicSpline

import idaes_estim as ie
from idaes_estim.compiler import pipeline

# x(2) where dx/dt = u - x, with u = 0.3 and x(0) = 0.5.
LAG_AT_2 = 0.3 + 0.2 * np.exp(-2)
SCHEMES = [
    *(("dae.finite_difference", {"scheme": name}) for name in ("BACKWARD", "FORWARD", "CENTRAL")),
    *(("dae.collocation", {"scheme": f"LAGRANGE-{name}", "ncp": 3}) for name in ("RADAU", "LEGENDRE")),
]


def bare():
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 10))
    m.x, m.u = pyo.Var(m.t, initialize=0.5), pyo.Var(m.t, initialize=0.3)
    m.dx = DerivativeVar(m.x, initialize=0)
    m.x[0].fix()
    m.u.fix()
    return m


def lag(m, loss=lambda m, t: m.x[t]):
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dx[t] == m.u[t] - loss(m, t))
    return m


def discretised(m, scheme=SCHEMES[0]):
    pyo.TransformationFactory(scheme[0]).apply_to(m, nfe=5, **scheme[1])
    m.u.fix(0.3)
    return m


def after(m, steps=2, tag="x", inputs=None, prefix=""):
    inputs_and_tag = {
        "inputs": {"u": m.component(prefix + "u")},
        "measured": {tag: m.component(prefix + tag)},
    }
    m.plant = ie.PlantModel(**inputs_and_tag, sample_time=1)
    return ie.simulate(m.plant, steps=steps, inputs=inputs or {}).truth[tag].iloc[-1]


def two_external_functions_of_one_argument(m):
    m.f = pyo.ExternalFunction(lambda x: 4 * x, lambda arguments, fixed: np.array([4.0]))
    m.g = pyo.ExternalFunction(lambda x: 3 * x, lambda arguments, fixed: [3.0])
    lag(m, lambda m, t: m.f(m.x[t]) - m.g(m.x[t]))


def external_function_that_returns_an_array(m):
    m.f = pyo.ExternalFunction(CubicSpline([-1, 0, 1, 2], [-1, 0, 1, 2]))
    lag(m, lambda m, t: m.f(m.x[t]))


def external_function_of_an_index_text_and_a_list(m):
    m.f = pyo.ExternalFunction(lambda x, i, name, table: x * table[i] * {"water": 1}[name])
    m.fluid, table = pyo.Param(initialize="water", mutable=True, within=pyo.Any), [0, 1]
    lag(m, lambda m, t: m.f(m.x[t], 1, m.fluid, table))


def a_thousand_nested_conditions(m):
    def loss(m, t):
        table = m.x[t]
        for k in range(1000):
            table = pyo.Expr_if(m.x[t] >= k + 5, k, table)
        return table

    lag(m, loss)


def logical_conditions(m):
    def loss(m, t):
        x = m.x[t]
        holds = pyo.land(
            pyo.lor(x >= 9, x <= 1), pyo.lnot(x == 7), pyo.xor(x >= 0, x >= 5), pyo.implies(x >= 3, x >= 4)
        )
        return pyo.Expr_if(holds, x, 100)

    lag(m, loss)


def a_param_called_scaling_factor(m):
    m.scaling_factor = pyo.Param(initialize=2)
    lag(m)


def an_inequality_with_a_variable_bound(m):
    m.top = pyo.Var(initialize=1)
    m.between = pyo.Constraint(m.t, rule=lambda m, t: pyo.inequality(0, m.x[t], m.top))
    lag(m)


def a_range_of_no_width(m):
    m.low, m.high = (pyo.Param(initialize=0, mutable=True) for _ in range(2))
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: (m.low, m.dx[t] + m.x[t] - m.u[t], m.high))


def a_piecewise_linear_function(m):
    m.f = PiecewiseLinearFunction(points=[-1, 0, 0.4, 1, 2], function=lambda x: min(abs(x), 1))
    lag(m, lambda m, t: m.f(m.x[t]))


def a_piecewise_linear_function_of_two(m):
    points = [(x, u) for x in (-1, 0, 0.4, 1) for u in (0, 1)]
    m.f = PiecewiseLinearFunction(points=points, function=lambda x, u: abs(x) + u)
    lag(m, lambda m, t: m.f(m.x[t], m.u[t]) - m.u[t])


def a_value_from_the_start(m):
    m.gain = pyo.Var(m.t)
    m.first = pyo.Constraint(expr=m.gain[0] == 4 * m.x[0])
    m.same = pyo.Constraint(m.t, rule=lambda m, t: m.gain[t] == m.gain[0] if t else pyo.Constraint.Skip)
    discretised(lag(m, lambda m, t: m.gain[t] * m.x[0] * m.x[t]))


def an_index_reduced_by_hand(m):
    m.y = pyo.Var(m.t, [1, 2], initialize=1)
    m.dy = DerivativeVar(m.y, initialize=0)
    m.tie = pyo.Constraint(m.t, rule=lambda m, t: m.y[t, 1] == 7 * m.x[t])
    m.other = pyo.Constraint(m.t, rule=lambda m, t: m.dy[t, 2] == -m.y[t, 2])
    m.by_hand = pyo.Constraint(m.t, rule=lambda m, t: m.dy[t, 1] == m.x[t])
    discretised(lag(m, lambda m, t: m.dy[t, 1]))
    for t in list(m.t)[1:]:
        m.dy_disc_eq[t, 1].deactivate()


def an_objective_and_held_inputs(m):
    lag(m)
    discretised(m, SCHEMES[3]).u.unfix()
    m.held = pyo.Constraint(m.t, rule=lambda m, t: m.u[t] == m.u[0] if t else pyo.Constraint.Skip)
    m.cost = pyo.Objective(expr=sum(m.x[t] ** 2 for t in m.t))


def a_guess_at_which_the_jacobian_is_singular(m):
    m.y = pyo.Var(m.t, initialize=0)
    m.square = pyo.Constraint(m.t, rule=lambda m, t: m.y[t] ** 2 == m.x[t])
    lag(m, lambda m, t: m.y[t] ** 2)


@pytest.mark.parametrize(
    "write",
    [
        two_external_functions_of_one_argument,
        external_function_that_returns_an_array,
        external_function_of_an_index_text_and_a_list,
        a_thousand_nested_conditions,
        logical_conditions,
        a_param_called_scaling_factor,
        an_inequality_with_a_variable_bound,
        a_range_of_no_width,
        a_piecewise_linear_function,
        a_piecewise_linear_function_of_two,
        a_value_from_the_start,
        an_index_reduced_by_hand,
        an_objective_and_held_inputs,
        a_guess_at_which_the_jacobian_is_singular,
    ],
)
def test_each_way_of_writing_a_lag(write):
    write(m := bare())
    assert after(m) == pytest.approx(LAG_AT_2, rel=1e-6)


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme[1]["scheme"])
@pytest.mark.parametrize("rename", [False, True])
def test_a_scaled_model_in_any_scheme(scheme, rename):
    m = discretised(lag(bare()), scheme)
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor.update([(m.x, 100), (m.dx, -3), (m.dx_disc_eq, 7)])
    scaled = pyo.TransformationFactory("core.scale_model").create_using(m, rename=rename)
    assert after(scaled, prefix="scaled_" * rename) == pytest.approx(100 * LAG_AT_2, rel=1e-6)


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("scheme", [None, SCHEMES[0], SCHEMES[3]])
def test_a_second_derivative(nested, scheme):
    m = bare()
    m.acceleration = DerivativeVar(m.dx, wrt=m.t) if nested else DerivativeVar(m.x, wrt=(m.t, m.t))
    m.dx[0].fix(0.5)
    m.spring = pyo.Constraint(m.t, rule=lambda m, t: m.acceleration[t] == m.u[t] - m.x[t])
    x = after(discretised(m, scheme) if scheme else m, 3)
    assert x == pytest.approx(0.3 + 0.2 * np.cos(3) + 0.5 * np.sin(3), abs=1e-6)


def test_a_norm_and_a_power_that_start_at_zero():
    m = lag(bare())
    m.x[0].fix(0)
    m.u.fix(0)
    m.y = pyo.Expression(m.t, rule=lambda m, t: pyo.sqrt(m.x[t] ** 2 + m.u[t] ** 2) + m.x[t] ** (2 + m.x[t]))
    x = 1 - np.exp(-1)
    assert after(m, 1, "y", {"u": 1}) == pytest.approx(np.hypot(x, 1) + x ** (2 + x), rel=1e-6)


def test_tags_with_a_maximum_and_a_value_from_the_start():
    m = lag(bare())
    m.y = pyo.Expression(m.t, rule=lambda m, t: MaxExpression((m.x[t] / m.x[0], 0.1)))
    assert after(m, 2, "y") == pytest.approx(2 * LAG_AT_2, rel=1e-6)


def test_a_profile_for_the_simulator_is_followed():
    m = bare()
    m.feed = pyo.Param(m.t, default=4.0, mutable=True)
    m.var_input = pyo.Suffix(direction=pyo.Suffix.LOCAL)
    m.var_input[m.feed] = {0: 4.0, 5: 1.0}
    at_5 = 4.3 - 3.8 * np.exp(-5)
    x = after(lag(m, lambda m, t: m.x[t] - m.feed[t]), 10)
    assert x == pytest.approx(1.3 + (at_5 - 1.3) * np.exp(-5), rel=1e-5)


def one_discretisation_equation_deactivated(m):
    discretised(lag(m)).dx_disc_eq[4].deactivate()


def a_discretisation_equation_rewritten(m):
    discretised(lag(m)).dx_disc_eq[2].set_value(m.dx[2] == (m.x[2] - 3 * m.x[0]) / 2)


def a_complementarity(m):
    lag(m).either = Complementarity(expr=complements(m.x[0] >= 0, m.u[0] >= 0))


def a_disjunction(m):
    lag(m).either = Disjunction(expr=[[m.x[0] == 1], [m.x[0] == 2]])


def an_empty_expression(m):
    m.loss = pyo.Expression()
    lag(m, lambda m, t: m.loss)


def an_external_function_that_raises(m):
    m.table = pyo.ExternalFunction(lambda x: {}[x])
    lag(m, lambda m, t: m.table(m.x[t]))


def a_logarithm_of_a_fixed_zero(m):
    m.k = pyo.Param(initialize=0, mutable=True)
    lag(m, lambda m, t: pyo.log(m.k * m.x[t]))


def equations_that_contradict(m):
    m.a, m.b = pyo.Var(m.t, initialize=1), pyo.Var(m.t, initialize=2)
    m.sum = pyo.Constraint(m.t, rule=lambda m, t: m.a[t] + m.b[t] == m.x[t])
    m.again = pyo.Constraint(m.t, rule=lambda m, t: 2 * m.a[t] + 2 * m.b[t] == 5)
    lag(m)


def an_equation_with_no_root(m):
    m.a = pyo.Var(m.t)
    m.root = pyo.Constraint(m.t, rule=lambda m, t: m.a[t] ** 2 == -m.x[t])
    lag(m)


def the_point_before_among_only_two(m):
    lag(m, lambda m, t: m.x[m.t.prev(t)] if t else m.x[t])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (one_discretisation_equation_deactivated, r"dx_disc_eq\[4.0\] is deactivated, but not at every time"),
        (a_discretisation_equation_rewritten, "dx_disc_eq no longer says"),
        (a_complementarity, "either is of the kind Complementarity"),
        (a_disjunction, "discrete choices.*either"),
        (an_empty_expression, "Expression loss has no formula"),
        (an_external_function_that_raises, r"ExternalFunction table\(0.5\) raised KeyError"),
        (a_logarithm_of_a_fixed_zero, r"balance\[0\] cannot be evaluated.*no fault of structure"),
        (equations_that_contradict, r"sum\[0\], again\[0\] repeat or contradict.*a fault of structure"),
        (an_equation_with_no_root, r"root\[0\].*No fault of structure.*no value to start from: .*a\[0\]"),
        (the_point_before_among_only_two, r"balance\[10\] couples"),
    ],
)
def test_refused_by_name(write, message):
    write(m := bare())
    with pytest.raises(ie.FlowsheetError, match=message):
        after(m)


@pytest.mark.parametrize(("quiet", "shown"), [(0.0, True), (60.0, False)])
def test_only_a_long_compile_shows_a_bar(quiet, shown, monkeypatch, capsys):
    monkeypatch.setattr(pipeline, "_QUIET_SECONDS", quiet)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    after(lag(bare()))
    assert ("7/7 compiled" in capsys.readouterr().err) == shown
