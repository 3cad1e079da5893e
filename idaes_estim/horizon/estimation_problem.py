"""The problem of moving horizon estimation: the most probable path over a window of samples."""

import casadi as ca
import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData

from idaes_estim.arrays import Mask
from idaes_estim.compiler.elements import Term
from idaes_estim.horizon.noise_cost import Likelihood
from idaes_estim.horizon.problem import Problem, SolverChoice
from idaes_estim.horizon.to_pyomo import Replay
from idaes_estim.horizon.transcription import Scheme, Transcription, numbers
from idaes_estim.model.chart import Chart, incidence
from idaes_estim.model.compiled import Tags
from idaes_estim.model.kernel import jacobian
from idaes_estim.uncertainty.setting import Limits

_FAR = 1e3  # Beyond any value of a scaled quantity.


def estimation_problem(
    chart: Chart,
    scheme: Scheme,
    choice: SolverChoice,
    length: int,
    tags: Tags,
    sensors: Likelihood,
    process: Likelihood,
    noise_pattern: Mask,
    bounds: "WindowBounds",
) -> Problem:
    """`model.value[tag, k]` is a tag at sample k of the window, whose last sample is the present.

    The first state is `arrival_mean + arrival_root @ surprise`, and process noise enters by a `loading` on
    standardised `noise`, so that covariances may be singular. While the window is still growing, its first
    intervals have no length.
    """
    horizon = Transcription("MHE", chart, length, scheme)
    m, inputs = horizon.model, range(len(tags.inputs))
    m.noises = pyo.Set(initialize=range(noise_pattern.shape[1]))
    m.loads = pyo.Set(dimen=2, initialize=[(i, q) for i, q in np.argwhere(noise_pattern).tolist()])
    m.given_input, m.span = numbers(range(-1, length), inputs), numbers(m.intervals)
    m.arrival_mean, m.arrival_root = numbers(m.entries), numbers(m.entries, m.entries)
    m.defect, m.loading = numbers(m.intervals, m.entries), numbers(m.intervals, m.loads)
    m.observation = numbers(m.samples, range(sensors.numbers.numel()))
    m.surprise, m.noise = (
        pyo.Var([0], m.entries, initialize=0.0),
        pyo.Var(m.intervals, m.noises, initialize=0.0),
    )
    horizon.collocate(lambda k: [m.given_input[k, j] for j in inputs], lambda k: m.span[k])

    @m.Constraint([0], m.entries)
    def arrival(m: BlockData, k: int, i: int) -> Term:
        return m.state[0, i] == m.arrival_mean[i] + sum(
            m.arrival_root[i, j] * m.surprise[0, j] for j in m.entries
        )

    @m.Constraint(m.intervals, m.entries)
    def link(m: BlockData, k: int, i: int) -> Term:
        push = sum(m.loading[k, i, q] * m.noise[k, q] for q in np.flatnonzero(noise_pattern[i]).tolist())
        return m.state[k + 1, i] == horizon.ends[k][i] + m.defect[k, i] + push

    limits, rest = bounds.limits, bounds.rest
    others, lower, upper = limits.quantities.select(rest), limits.lower[rest], limits.upper[rest]
    m.leeway = numbers(range(len(rest)))
    values = horizon.observe("sample", tags.readout + others, list(m.samples))
    m.value = pyo.Expression(pyo.Any)
    m.limit = pyo.Constraint(m.samples, range(len(others)))
    scale = np.abs(others.linearize(chart.anchor)[2]).sum(axis=1) + 1e-12
    for k in m.samples:
        for tag, value in zip(tags.outputs, values[k], strict=False):
            m.value[tag, k] = value
        for i, value in enumerate(values[k][len(tags.outputs) :]):
            m.limit[k, i] = (
                float(lower[i] / scale[i]) - m.leeway[i] if np.isfinite(lower[i]) else None,
                value / float(scale[i]),
                float(upper[i] / scale[i]) + m.leeway[i] if np.isfinite(upper[i]) else None,
            )

    sensor_cost = Replay(m, [sensors.values, sensors.numbers], [sensors.cost])
    standard = ca.DM(process.numbers_for(np.zeros(len(m.noises))))
    process_cost = Replay(m, [process.values], [ca.substitute(process.cost, process.numbers, standard)])
    m.objective = pyo.Objective(
        expr=sum(surprise**2 for surprise in m.surprise.values()) / 2
        + sum(process_cost([-m.noise[k, q] for q in m.noises])[0][0] for k in m.intervals)
        + sum(sensor_cost(values[k], list(m.observation[k, :]))[0][0] for k in m.samples)
    )
    problem = Problem(horizon, choice)
    bounds.apply(problem, limits)
    return problem


class WindowBounds:
    """Bounds on a multiple of one state become that state's own, which cost the solver nothing.

    The `rest` are the places of the other bounds.
    """

    def __init__(self, chart: Chart, limits: Limits) -> None:
        quantities, self.limits, self._anchor = limits.quantities, limits, chart.anchor.x
        (x, z, u), y = chart.symbols, chart.express(quantities.quantities)
        _, values, derivatives = quantities.linearize(chart.anchor)
        single = (incidence(y, ca.vertcat(x, z, u)).sum(axis=1) == 1) & (
            np.count_nonzero(derivatives, axis=1) == 1
        )
        single &= incidence(y, z).sum(axis=1) == 0
        states = np.abs(derivatives).argmax(axis=1)
        for row in np.flatnonzero(single).tolist():
            single[row] = jacobian(y[row], x[int(states[row])]).is_constant()
        self._own, self.rest = np.flatnonzero(single), np.flatnonzero(~single)
        self._states, self._values = states[single], values[single]
        self._derivatives = derivatives[self._own, self._states]

    def apply(self, problem: Problem, limits: Limits) -> None:
        """`limits` are those that the problem was made with, less any that have given way."""
        ends = np.array([limits.lower[self._own], limits.upper[self._own]])
        low, high = np.sort(self._anchor[self._states] + (ends - self._values) / self._derivatives, axis=0)
        lower, upper = np.full(len(self._anchor), -np.inf), np.full(len(self._anchor), np.inf)
        np.maximum.at(lower, self._states, low)
        np.minimum.at(upper, self._states, high)
        problem.set_bounds("state", lower, upper)
        if len(self.rest):
            problem.set(leeway=_FAR * (np.isinf(limits.lower) & np.isinf(limits.upper))[self.rest])
