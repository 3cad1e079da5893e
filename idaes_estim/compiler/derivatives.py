"""Which variables are derivatives in time, as their discretisation equations now define them.

Those equations are not compiled, but they are read. A user who reduces the index by hand deactivates some,
and `core.scale_model` puts a factor into them.
"""

from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np
from pyomo.core import Block, Var
from pyomo.core.base.component import Component, ComponentData
from pyomo.dae import ContinuousSet, DerivativeVar

from idaes_estim.compiler.addresses import Address, name_of
from idaes_estim.compiler.translation import Graph
from idaes_estim.errors import FlowsheetError
from idaes_estim.model.kernel import column


@dataclass(frozen=True)
class Derivative:
    """`rate` is `factor` times the derivative of `state`."""

    state: Address
    rate: Address
    factor: float = 1.0


class TimeDerivatives:
    """`equations` has the ids of the Constraints that pyomo.dae has added for time."""

    def __init__(self, time: ContinuousSet) -> None:
        self._time = time
        self.equations: set[int] = set()
        self._first_order: dict[int, Any] = {}
        # Discretisation turns a DerivativeVar's ctype into Var.
        for component in time.model().component_objects((Var, DerivativeVar), descend_into=Block):
            if self._order(component):
                state = component.get_state_var()
                continuity = state.parent_block().component(f"{state.local_name}_{time.local_name}_cont_eq")
                self.equations |= {id(_discretisation_of(component)), id(continuity)}
                if len(component.get_continuousset_list()) == 1:
                    self._first_order[id(state)] = component

    def _order(self, component: Component) -> int:
        domains = component.get_continuousset_list() if isinstance(component, DerivativeVar) else []
        return sum(domain is self._time for domain in domains)

    def differentiated(self, element: ComponentData, address: Address) -> tuple[Any, float] | None:
        """The element of which this one is the first derivative in time, and its factor."""
        component = element.parent_component()
        if not isinstance(component, DerivativeVar) or (self._order(component) and ... not in address[-1][1]):
            return None
        domains, state = component.get_continuousset_list(), component.get_state_var()
        for domain in domains:
            if domain is not self._time and "scheme" not in domain.get_discretization_info():
                raise FlowsheetError(
                    f"{name_of(address)} is a derivative in {domain.name}, which is not discretised. "
                    f"Apply 'dae.finite_difference' or 'dae.collocation' with wrt={domain.name} first."
                )
        if not self._order(component) or (factor := self._factor(component, address)) is None:
            return None
        if len(domains) == 1:
            return state[element.index()], factor
        first = self._first_order.get(id(state))
        is_second = len(domains) == self._order(component) == 2
        if is_second and first is not None and (first_factor := self._factor(first, address)) is not None:
            return first[element.index()], factor / first_factor
        raise FlowsheetError(
            f"{name_of(address)} is a derivative of higher order, and nothing gives its first derivative a "
            "start. Write it as a DerivativeVar of a DerivativeVar."
        )

    def _factor(self, component: Component, address: Address) -> float | None:
        """None if the equations are deactivated, which leaves an ordinary variable."""
        equations = _discretisation_of(component)
        if equations is None:
            return 1.0
        indices = (tuple(t if i is ... else i for i in address[-1][1]) for t in list(self._time)[1:])
        members = {index: equations[index] for index in indices if _key(index) in equations}
        inactive = [member for member in members.values() if not member.active]
        if not equations.active or (members and len(inactive) == len(members)):
            return None
        if inactive:
            raise FlowsheetError(
                f"{inactive[0].name} is deactivated, but not at every time after the first. Deactivate it "
                "at all of them, or at none."
            )
        ends = dict.fromkeys([*members][:1] + [*members][-1:])
        factors = np.concatenate([[], *(_factors(members[index], component, index) for index in ends)])
        if not len(factors):
            return 1.0
        if not (factors[0] and np.allclose(factors, factors[0], rtol=1e-9, atol=0)):
            raise FlowsheetError(
                f"{equations.name} no longer says that {name_of(address)} is a fixed multiple of a "
                "derivative, as happens when scaling factors differ between time points. Attach the "
                "PlantModel to the model as it was before that change."
            )
        return 1.0 if abs(factors[0] - 1) < 1e-9 else float(factors[0])


def _key(index: tuple[Any, ...]) -> Any:
    return index if len(index) > 1 else index[0]


def _discretisation_of(derivative: DerivativeVar) -> Any:
    return derivative.parent_block().component(f"{derivative.local_name}_disc_eq")


def _factors(equation: Component, derivative: DerivativeVar, index: tuple[Any, ...]) -> list[float]:
    """Each coefficient of the equation over the one that pyomo.dae wrote; NaN if it has another form."""
    graph = Graph(lambda element: (id(element), None))
    _, body, bound = equation.to_bounded_expression()
    written = derivative.get_derivative_expression()(*index)
    rate, left, right, stock = (graph.add(term)[0] for term in (derivative[index], body, bound, written))
    if [graph.add(side)[0] for side in equation.expr.args] == [rate, stock]:
        return [1.0]
    symbols = {key: ca.SX.sym("v") for key in graph.leaves([rate, left, right, stock])}
    rate_symbol, left_side, right_side, stock_side = graph.build(
        [rate, left, right, stock], symbols.__getitem__
    )
    v, both = column(list(symbols.values())), ca.vertcat(left_side - right_side, stock_side - rate_symbol)
    jacobian = ca.jacobian(both, v)
    if ca.depends_on(jacobian, v) or not ca.substitute(both, v, ca.SX.zeros(v.numel())).is_zero():
        return [np.nan]
    # After `clone`, pyomo.dae's formula is in the original's variables. So terms are paired by their order.
    own, original = ca.evalf(jacobian).full()
    (of_rate, *of_states), of_stock = own[own != 0].tolist() or [0.0], original[original != 0][1:]
    if not own[0] or len(of_states) != len(of_stock):
        return [np.nan]
    return (-np.array(of_states) / (of_rate * of_stock)).tolist()
