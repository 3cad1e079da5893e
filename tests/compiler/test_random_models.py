"""Random Pyomo expressions and models evaluate, once compiled, to what `pyo.value` gives."""

import math
import random

import casadi as ca
import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.core.expr.numeric_expr import MaxExpression, MinExpression
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.integrate import solve_ivp

import idaes_estim as ie
from idaes_estim.compiler.translation import Graph


def blend(arguments, order, fixed):
    a, b = arguments
    return math.sin(a) * b, [math.cos(a) * b, math.sin(a)], [-math.sin(a) * b, math.cos(a), 0.0]


def with_functions(m):
    m.f = pyo.ExternalFunction(lambda a: math.atan(2 * a))
    m.g = pyo.ExternalFunction(lambda a: math.cos(a), lambda arguments, fixed: [-math.sin(arguments[0])])
    m.h = pyo.ExternalFunction(fgh=blend)
    m.k = pyo.ExternalFunction(lambda name, a: math.tanh(a) * len(name))
    m.p = pyo.Param(initialize=0.7, mutable=True)
    return m


# Each has a value for any arguments.
SMOOTH = [
    lambda m, a, b: a + b,
    lambda m, a, b: 2 * a - m.p * b + 1,
    lambda m, a, b: -a * b,
    lambda m, a, b: a / (1 + b**2),
    lambda m, a, b: (1.5 + pyo.sin(a)) ** pyo.cos(b),
    lambda m, a, b: pyo.sqrt(a**2 + b**2 + 0.1),
    lambda m, a, b: pyo.log(1 + a**2) + pyo.log10(2 + pyo.tanh(b)),
    lambda m, a, b: pyo.exp(pyo.atan(a)) * pyo.asinh(b),
    lambda m, a, b: pyo.asin(pyo.sin(a) / 2) + pyo.acos(pyo.cos(b) / 2) + pyo.tan(pyo.sin(b)),
    lambda m, a, b: (
        pyo.sinh(pyo.sin(a)) * pyo.cosh(pyo.cos(b)) + pyo.acosh(2 + a**2) - pyo.atanh(pyo.sin(b) / 2)
    ),
    lambda m, a, b: m.f(a) - m.g(a),
    lambda m, a, b: m.h(a, b) - 2 * m.h(b, a),
    lambda m, a, b: m.k("h2o", a) * m.k("propane", a) / 10 + m.g(m.f(b)),
]
KINKED = [
    lambda m, a, b: abs(a - 0.01) + pyo.floor(b + 0.013) - pyo.ceil(a + 0.017),
    lambda m, a, b: MaxExpression((a, b + 0.01, 0.13)) - MinExpression((a + 0.01, b)),
    lambda m, a, b: pyo.Expr_if(a <= b + 0.011, m.f(a), m.g(b)),
    lambda m, a, b: pyo.Expr_if(pyo.inequality(-0.21, a, 0.63), a, -b),
]


def formula(seed, m, leaves, depth, operations):
    draw = random.Random(seed)

    def grow(depth):
        if not depth:
            return draw.choice(leaves)
        return draw.choice(operations)(m, grow(depth - 1), grow(draw.randrange(depth)))

    return grow(depth)


@pytest.mark.parametrize("seed", range(30))
def test_expressions_and_their_gradients(seed):
    m = with_functions(pyo.ConcreteModel())
    m.x = pyo.Var(range(3), initialize=dict(enumerate(np.random.default_rng(seed).uniform(-1, 1, 3))))
    expression = formula(seed, m, list(m.x.values()), 3, SMOOTH + KINKED)
    graph, x = Graph(lambda element: (element.index(), None)), ca.SX.sym("x", 3)
    (built,) = graph.build([graph.add(expression)[0]], lambda i: ca.SX(m.p.value) if i is None else x[i])
    compiled = ca.Function("compiled", [x], [built, ca.jacobian(built, x)], {"cse": True})
    value, gradient = (part.full().ravel() for part in compiled([v.value for v in m.x.values()]))
    assert value[0] == pytest.approx(pyo.value(expression), rel=1e-10, abs=1e-12)
    for variable, derivative in zip(m.x.values(), gradient, strict=True):
        centre, sides = variable.value, []
        for variable.value in (centre + 1e-6, centre - 1e-6, centre):
            sides.append(pyo.value(expression))
        assert derivative == pytest.approx((sides[0] - sides[1]) / 2e-6, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_models(seed):
    """Two states, an algebraic variable and a tag, against SciPy on the rates that Pyomo evaluates."""
    m = with_functions(pyo.ConcreteModel())
    m.t = ContinuousSet(bounds=(0, 1))
    m.x, m.z, m.u = pyo.Var(m.t, [0, 1], initialize=0.4), pyo.Var(m.t), pyo.Var(m.t, initialize=0.8)
    m.dx = DerivativeVar(m.x)

    def term(part, t, *more):
        return formula(10 * seed + part, m, [m.x[t, 0], m.x[t, 1], m.u[t], *more], 2, SMOOTH)

    m.algebra = pyo.Constraint(m.t, rule=lambda m, t: m.z[t] == term(2, t))
    m.balance = pyo.Constraint(m.t, [0, 1], rule=lambda m, t, i: m.dx[t, i] == pyo.tanh(term(i, t, m.z[t])))
    m.y = pyo.Expression(m.t, rule=lambda m, t: term(3, t, m.z[t]) + m.x[t, 0] - 2 * m.x[t, 1])
    m.x[0, :].fix()
    m.plant = ie.PlantModel(inputs={"u": m.u}, measured={"y": m.y}, sample_time=0.5)
    simulated = ie.simulate(m.plant, steps=1).truth["y"].iloc[-1]

    def rates(_, x):
        m.x[1, 0], m.x[1, 1] = x
        m.z[1] = pyo.value(m.algebra[1].expr.arg(1))
        return [pyo.value(m.balance[1, i].expr.arg(1)) for i in (0, 1)]

    rates(0, solve_ivp(rates, (0, 0.5), [0.4, 0.4], rtol=1e-9, atol=1e-10).y[:, -1])
    assert simulated == pytest.approx(pyo.value(m.y[1]), rel=1e-5, abs=1e-6)
