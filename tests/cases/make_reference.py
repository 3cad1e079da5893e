"""Write the reference step response of a case: ``python -m tests.cases.make_reference CASE...``.

Nothing here comes from idaes_estim. The flowsheet's own equations, with no index reduction, are solved
element by element with three-point Radau collocation and the Ipopt executable.
"""

import argparse
import json
import runpy
from pathlib import Path

import numpy as np
import pyomo.environ as pyo
import scipy.linalg
from pyomo.common.collections import ComponentMap, ComponentSet
from pyomo.core.expr import identify_variables
from pyomo.core.expr.calculus.diff_with_pyomo import reverse_ad
from pyomo.dae import DerivativeVar
from pyomo.dae.flatten import flatten_dae_components
from pyomo.util.subsystems import create_subsystem_block

SAMPLES = 10
# An input that makes holdups jump has no finite response to a true step, so every step is a ramp.
RAMP, RAMP_ELEMENTS = 1e-4, 16
NODES = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1.0])
POWERS = np.arange(1, 4)
BUTCHER = (NODES[:, None] ** POWERS / POWERS) @ np.linalg.inv(NODES[:, None] ** (POWERS - 1))


def free_variables(equations):
    return list(ComponentSet(v for c in equations for v in identify_variables(c.expr, include_fixed=False)))


def jacobian(equations, variables):
    column = ComponentMap((v, k) for k, v in enumerate(variables))
    matrix = np.zeros((len(equations), len(variables)))
    for row, equation in enumerate(equations):
        for node, slope in reverse_ad(equation.body).items():
            if node in column:
                matrix[row, column[node]] = slope
    return matrix


def magnitudes(variables):
    return np.array([max(abs(v.value), 1e-2) for v in variables])


class SquareSystem:
    def __init__(self, equations, solver):
        self.equations, self.variables, self.solver = equations, free_variables(equations), solver
        if len(equations) != len(self.variables):
            raise ValueError(f"{len(equations)} equations in {len(self.variables)} unknowns")
        for variable in self.variables:
            if variable.value is None:
                variable.set_value(0.0)
        self.block = create_subsystem_block(equations, self.variables)
        self.block.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)

    def solve(self):
        # One tolerance must suit both energy holdups and mole fractions.
        sizes = magnitudes(self.variables)
        largest_terms = np.abs(jacobian(self.equations, self.variables) * sizes).max(axis=1)
        for item, size in zip([*self.equations, *self.variables], [*largest_terms, *sizes], strict=True):
            self.block.scaling_factor[item] = 1 / size if size else 1.0
        pyo.assert_optimal_termination(self.solver.solve(self.block))


class Collocation:
    """Borrows the three time points after the first as the stages of one element."""

    def __init__(self, case, solver):
        self.model = m = case["build"]()
        self.spec = spec = case["spec"](m)
        time = spec["flowsheet"].time if hasattr(spec["flowsheet"], "time") else m.t
        self.t0, *self.stages = list(time)[:4]
        self.inputs = {tag: pyo.Reference(item) for tag, item in spec["inputs"].items()}
        self.measured = {tag: pyo.Reference(item) for tag, item in spec["measured"].items()}
        _, self.variables = flatten_dae_components(m, time, pyo.Var)
        timeless, self.equations = flatten_dae_components(m, time, pyo.Constraint)
        self.time_rates = ComponentSet(
            rate
            for rate in m.component_objects(pyo.Var)
            if isinstance(rate, DerivativeVar) and any(s is time for s in rate.get_continuousset_list())
        )
        self.differences = ComponentSet(
            rate.parent_block().component(f"{rate.local_name}_disc_eq") for rate in self.time_rates
        )

        start = SquareSystem(self.in_force(timeless) + self.equations_at(self.t0), solver)
        # Stored values are only guesses, so they give no scales yet.
        solver.solve(
            start.block,
            options={"nlp_scaling_method": "gradient-based", "tol": 1e-6, "mu_init": 0.1, "bound_push": 1e-2},
        )
        start.solve()
        self.start_values = self.read(self.t0)
        self.copy_to_stages(self.t0)
        timed = ComponentSet(v[t] for v in self.variables for t in self.stages if t in v)
        for variable in free_variables(self.equations_at(self.stages[0])):
            if variable not in timed:
                variable.fix()
        # Flows pass any upper bound while a holdup jumps. Lower bounds stay, to pick the root.
        for variable in timed:
            variable.setub(None)
        self.element = SquareSystem(self.element_equations(), solver)

    def in_force(self, constraints):
        # A constraint deactivated before discretisation gains members that call themselves active.
        return [
            c
            for c in constraints
            if c.equality
            and c.active
            and c.parent_component().active
            and c.parent_component() not in self.differences
        ]

    def equations_at(self, t):
        return self.in_force(c[t] for c in self.equations if t in c)

    def rates_at(self, t):
        return [v for v in free_variables(self.equations_at(t)) if v.parent_component() in self.time_rates]

    @staticmethod
    def state_of(rate):
        return rate.parent_component().get_state_var()[rate.index()]

    def element_equations(self):
        m = self.model
        rates = list(zip(*map(self.rates_at, self.stages), strict=True))
        self.states = [[self.state_of(rate) for rate in row] for row in rates]
        m.element_length = pyo.Param(initialize=1.0, mutable=True)
        m.element_start = pyo.Param(range(len(rates)), initialize=0.0, mutable=True)
        m.collocation = pyo.ConstraintList()
        for k, row in enumerate(rates):
            for state, weights in zip(self.states[k], BUTCHER.tolist(), strict=True):
                change = m.element_length * sum(w * rate for w, rate in zip(weights, row, strict=True))
                m.collocation.add(state - m.element_start[k] - change == 0)
        return [c for t in self.stages for c in self.equations_at(t)] + list(m.collocation.values())

    def copy_to_stages(self, source):
        for variable in self.variables:
            for t in self.stages:
                if source in variable and t in variable and not variable[t].fixed:
                    variable[t].set_value(variable[source].value, skip_validation=True)

    def read(self, t):
        return [pyo.value(tag[t]) for tag in self.measured.values()]

    def advance(self, length):
        self.model.element_length = length
        for k, row in enumerate(self.states):
            self.model.element_start[k] = row[-1].value
        self.copy_to_stages(self.stages[-1])
        self.element.solve()

    def step_response(self, elements):
        sample, ramp = self.spec["sample_time"], RAMP * self.spec["sample_time"]
        for k in range(RAMP_ELEMENTS):
            for tag, target in self.spec["step"].items():
                before = self.inputs[tag][self.t0].value
                for t, node in zip(self.stages, NODES, strict=True):
                    done = np.sin(np.pi / 2 * (k + node) / RAMP_ELEMENTS) ** 2
                    self.inputs[tag][t].set_value(float(before + (target - before) * done))
            self.advance(ramp / RAMP_ELEMENTS)
        for tag, target in self.spec["step"].items():
            self.inputs[tag][:].set_value(target)

        rows = [self.start_values]
        # The clock starts in the middle of the ramp. Short elements first, for the fast transients.
        opening = [ramp / 2, *(sample / elements / 2**k for k in range(5, -1, -1))]
        for k in range(SAMPLES):
            rest = np.arange(1, elements + 1) * sample / elements
            for length in np.diff([0.0, *rest] if k else [*opening, *rest[1:]]):
                self.advance(float(length))
            rows.append(self.read(self.stages[-1]))
        return np.array(rows)

    def count_states(self):
        """The number of non-zero eigenvalues of the linearised backward-Euler step."""
        t, length = self.stages[-1], self.spec["sample_time"] / 10
        equations, rates = self.equations_at(t), self.rates_at(t)
        variables = free_variables(equations)
        column = ComponentMap((v, k) for k, v in enumerate(variables))
        states = [column[self.state_of(rate)] for rate in rates]
        differences = np.zeros((len(rates), len(variables)))
        differences[range(len(rates)), states] = 1.0
        differences[range(len(rates)), [column[rate] for rate in rates]] = -length
        matrix = np.vstack([jacobian(equations, variables), differences]) * magnitudes(variables)
        rows = np.abs(matrix).max(axis=1, keepdims=True)
        starts = np.eye(len(matrix))[:, len(equations) :] * magnitudes(variables)[states]
        step = np.linalg.solve(matrix / rows, starts / rows)[states]
        return int(np.sum(np.abs(scipy.linalg.eigvals(step)) > 1e-3))


def reference(path, solver, elements):
    case = runpy.run_path(str(path))
    coarse = Collocation(case, solver).step_response(elements // 2)
    problem = Collocation(case, solver)
    fine = problem.step_response(elements)
    return {
        "n_states": problem.count_states(),
        "time": [k * problem.spec["sample_time"] for k in range(SAMPLES + 1)],
        "measured": dict(zip(problem.measured, fine.T.tolist(), strict=True)),
        "accuracy": float(f"{max(RAMP / 2, (np.abs(fine - coarse) / np.ptp(fine, axis=0)).max()):.0e}"),
        "method": (
            "The flowsheet's own equations, unreduced, solved by Ipopt element by element with 3-point Radau "
            f"collocation on {elements} elements a sample; the step is a ramp over {RAMP:g} of a sample. "
            f"Accuracy is the change from {elements // 2} elements over each tag's range, and at least "
            f"{RAMP / 2:g} for the ramp. "
            "n_states counts the non-zero eigenvalues of the backward-Euler step map."
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, help="case files, such as pendulum.py")
    parser.add_argument("--ipopt", default="ipopt", help="the Ipopt executable")
    parser.add_argument("--elements", type=int, default=8, help="elements a sample")
    arguments = parser.parse_args()
    options = {"nlp_scaling_method": "user-scaling", "tol": 1e-10, "constr_viol_tol": 1.0, "max_iter": 300}
    options |= {"bound_push": 1e-8, "mu_init": 1e-8}
    solver = pyo.SolverFactory("ipopt", executable=arguments.ipopt, options=options)
    for path in arguments.cases:
        result = reference(path, solver, arguments.elements)
        path.with_suffix(".json").write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
