"""Writing formulas as a matrix that is held, times a few terms that vary.

Most of a balance equation, and of its Jacobian, is sums of flows and rates times units, scales and
stoichiometry. As one matrix product those run in a compiled loop, and not in CasADi's interpreter.
"""

from typing import NamedTuple

import casadi as ca

from idaes_estim.model.kernel import column, pick

# Folding takes about 40 microseconds an operation.
_MOST_OPERATIONS = 10_000


class Folded(NamedTuple):
    """The formulas are `matrix @ terms`, up to rounding. `matrix` has only the held symbols."""

    matrix: ca.SX
    terms: ca.SX


class _Node(NamedTuple):
    """Its value is `factor * core`, and also `form`, which is linear in the terms' symbols."""

    factor: ca.SX
    core: ca.SX | None  # None if nothing in it varies.
    form: ca.SX

    @property
    def value(self) -> ca.SX:
        return self.factor if self.core is None else self.factor * self.core


def fold(formulas: ca.SX, varying: ca.SX, held: ca.SX) -> Folded:
    """`formulas` is a column."""
    function = ca.Function("unfolded", [varying, held], [ca.densify(formulas)], {"cse": True})
    if function.n_instructions() > _MOST_OPERATIONS or function.find_functions():
        return Folded(ca.SX.eye(formulas.numel()), ca.densify(formulas))
    folder, nodes, forms = _Folder(), dict[int, _Node](), [ca.SX(0)] * formulas.numel()
    for k in range(function.n_instructions()):
        op = function.instruction_id(k)
        sources, targets = function.instruction_input(k), function.instruction_output(k)
        if op == ca.OP_OUTPUT:
            forms[targets[1]] = nodes[sources[0]].form
        elif op == ca.OP_CONST:
            nodes[targets[0]] = folder.constant(ca.SX(function.instruction_constant(k)))
        elif op == ca.OP_INPUT:
            place = sources[1]
            nodes[targets[0]] = folder.constant(held[place]) if sources[0] else folder.term(varying[place])
        else:
            nodes[targets[0]] = folder.apply(op, [nodes[source] for source in sources])
    symbols, terms = (column(part) for part in zip(*folder.terms.values(), strict=True))
    matrix = ca.jacobian(column(forms), symbols)
    used = sorted(set(matrix.sparsity().get_col()))
    return Folded(matrix[:, used], pick(terms, used))


class _Folder:
    def __init__(self) -> None:
        self._one = ca.SX.sym("one")
        # Each term's symbol and formula, by what it is made of.
        self.terms: dict[object, tuple[ca.SX, ca.SX]] = {None: (self._one, ca.SX(1))}

    def constant(self, value: ca.SX) -> _Node:
        return _Node(value, None, value * self._one)

    def term(self, core: ca.SX, factor: ca.SX | float = 1.0) -> _Node:
        parts = (core.dep(i).element_hash() for i in range(core.n_dep()))
        key = (core.op(), *parts) if core.n_dep() else core.element_hash()
        symbol, core = self.terms.setdefault(key, (ca.SX.sym("term"), core))
        return _Node(ca.SX(factor), core, factor * symbol)

    def apply(self, op: int, nodes: list[_Node]) -> _Node:
        operation = ca.SX.unary if len(nodes) == 1 else ca.SX.binary
        first, last = nodes[0], nodes[-1]
        if first.core is None and last.core is None:
            return self.constant(operation(op, *(node.factor for node in nodes)))
        if op in (ca.OP_NEG, ca.OP_TWICE):
            return _Node(operation(op, first.factor), first.core, operation(op, first.form))
        if op in (ca.OP_ADD, ca.OP_SUB):
            return _Node(
                ca.SX(1), operation(op, first.value, last.value), operation(op, first.form, last.form)
            )
        if op == ca.OP_MUL and first.core is None:
            first, last = last, first
        if op in (ca.OP_MUL, ca.OP_DIV):
            factor = operation(op, first.factor, last.factor)
            if last.core is None:
                return _Node(factor, first.core, operation(op, first.form, last.factor))
            return self.term(operation(op, ca.SX(1) if first.core is None else first.core, last.core), factor)
        return self.term(operation(op, *(node.value for node in nodes)))
