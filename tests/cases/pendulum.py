"""A pendulum in Cartesian coordinates, in plain pyomo.dae: index three.

Four derivatives but two states. Released above the horizontal, it swings through both axes, so neither
x nor y is a coordinate all the way. The input is a horizontal force.
"""

import pyomo.environ as pyo
from pyomo.dae import ContinuousSet, DerivativeVar

GRAVITY = 9.81


def build():
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 2))
    m.axes = pyo.Set(initialize=["x", "y"])
    m.length = pyo.Param(initialize=1.0, mutable=True)
    m.push = pyo.Var(m.t, initialize=0.0)
    m.position = pyo.Var(m.axes, m.t, initialize=lambda m, axis, t: 0.8 if axis == "x" else 0.6)
    m.velocity = pyo.Var(m.axes, m.t, initialize=0.0)
    m.tension = pyo.Var(m.t, initialize=0.0)
    m.position_rate = DerivativeVar(m.position, wrt=m.t, initialize=0.0)
    m.acceleration = DerivativeVar(m.velocity, wrt=m.t, initialize=0.0)

    @m.Constraint(m.axes, m.t)
    def motion(m, axis, t):
        return m.position_rate[axis, t] == m.velocity[axis, t]

    @m.Constraint(m.axes, m.t)
    def force_balance(m, axis, t):
        applied = m.push[t] if axis == "x" else -GRAVITY
        return m.acceleration[axis, t] == applied - m.tension[t] * m.position[axis, t] / m.length

    @m.Constraint(m.t)
    def rod(m, t):
        return m.position["x", t] ** 2 + m.position["y", t] ** 2 == m.length**2

    # At rest, the bob does not accelerate along the rod.
    m.release = pyo.Constraint(expr=sum(m.position[a, 0] * m.acceleration[a, 0] for a in m.axes) == 0)
    pyo.TransformationFactory("dae.collocation").apply_to(m, wrt=m.t, nfe=20, ncp=3)

    m.push.fix(0.0)
    m.position["x", 0].fix(0.8)
    m.velocity[:, 0].fix(0.0)
    return m


def spec(m):
    return {
        "flowsheet": m,
        "inputs": {"push": m.push[:]},
        "measured": {"x": m.position["x", :], "y": m.position["y", :], "speed_x": m.velocity["x", :]},
        "sample_time": 0.2,
        "step": {"push": 1.0},
    }
