"""A problem's rows as a constant linear part, and nonlinear terms that repeat along the horizon.

The terms of one time make a group. Groups that are the same but for their leaves share one `Template`, which
is differentiated and compiled once, however long the horizon and however many its scenarios.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import casadi as ca
import numpy as np

from idaes_estim.arrays import Indices, Mask, Matrix
from idaes_estim.compiler.translation import Graph, binary
from idaes_estim.model.kernel import column, jacobian
from idaes_estim.model.machine.equations import BUILDING, MachineFunction, built_once

Sum = Sequence[tuple[int, float]]  # Nodes of a graph, each with its factor.


class Leaf(NamedTuple):
    """A variable or a parameter, with its place among its kind. Its `time` only decides the grouping."""

    is_variable: bool
    place: int
    time: float


class Template:
    """Outputs in terms of some `variables`, and of other `numbers`.

    `first` maps both to the outputs and their Jacobian's entries. `second` maps both, and a weight for each
    output, to the upper triangle of the weighted Hessian.
    """

    def __init__(self, variables: ca.SX, numbers: ca.SX, outputs: ca.SX) -> None:
        self._variables, self._inputs, self._outputs = variables, ca.vertcat(variables, numbers), outputs
        entries = jacobian(outputs, variables)
        self.first, self.jacobian_places = _compiled(self._inputs, outputs, entries), _places(entries)

    @built_once
    def second(self) -> tuple[MachineFunction | None, tuple[Indices, Indices]]:
        weights = ca.SX.sym("weights", self._outputs.numel())
        gradient = ca.gradient(ca.dot(weights, self._outputs), self._variables)
        entries = ca.triu(ca.jacobian(gradient, self._variables, {"symmetric": True}))
        code = _compiled(ca.vertcat(self._inputs, weights), entries) if entries.nnz() else None
        return code, _places(entries)


class Repeats(NamedTuple):
    """Where a template is used. Each matrix has a row for each use, and `rows` has those of its outputs."""

    template: Template
    variables: Indices
    parameters: Indices
    factors: Matrix
    rows: Indices


# The row, the leaf or None for a constant, and the factor.
LinearTerm = tuple[int, Leaf | None, float]

_templates: "weakref.WeakValueDictionary[Hashable, Template]" = weakref.WeakValueDictionary()


def split(
    graph: Graph, sums: Sequence[Sum], leaves: Mapping[Hashable, Leaf]
) -> tuple[int, list[LinearTerm], list[Repeats]]:
    """The number of `sums`, their linear terms, and the rest of them."""
    nodes, times = graph.nodes, _latest_times(graph, leaves)
    linear: list[LinearTerm] = []
    groups: dict[tuple[bool, float], dict[int, list[tuple[int, float]]]] = defaultdict(dict)
    for row, whole in enumerate(sums):
        for node, factor in _terms(graph, whole).items():
            kind, detail = nodes[node][:2]
            if factor == 0:
                continue
            if kind == "number":
                linear.append((row, None, factor * detail))
            elif kind == "leaf":
                linear.append((row, leaves[detail], factor))
            else:
                groups[times[node]].setdefault(row, []).append((node, factor))
    alike = defaultdict(list)
    for group in groups.values():
        shape, keys = _shape(graph, list(group.values()), leaves)
        alike[shape].append((group, keys))
    return len(sums), linear, [_repeats(graph, shape, uses, leaves) for shape, uses in alike.items()]


def _latest_times(graph: Graph, leaves: Mapping[Hashable, Leaf]) -> list[tuple[bool, float]]:
    """For each node, whether it has a variable, and the latest time of those, or else of its parameters."""
    times: list[tuple[bool, float]] = []
    for node in graph.nodes:
        if len(node) > 2:
            times.append(max([times[child] for child in node[2:]]))
        elif node[0] == "leaf" and (leaf := leaves.get(node[1])) is not None:
            times.append((leaf.is_variable, leaf.time))
        else:
            times.append((False, -np.inf))
    return times


def _terms(graph: Graph, whole: Sum) -> dict[int, float]:
    """Open up sums and constant multiples. One that comes again stays closed, which bounds the work."""
    nodes, stack, opened = graph.nodes, list(whole), set()
    terms: dict[int, float] = defaultdict(float)
    while stack:
        number, factor = stack.pop()
        kind, operation, *children = nodes[number]
        inner = None
        if kind == "negative":
            inner = [(children[0], -factor)]
        elif kind == "binary" and operation == ca.OP_ADD:
            inner = [(child, factor) for child in children]
        elif kind == "binary" and operation in (ca.OP_MUL, ca.OP_DIV):
            left, right = nodes[children[0]], nodes[children[1]]
            if right[0] == "number" and right[1] != 0:
                inner = [(children[0], factor * right[1] if operation == ca.OP_MUL else factor / right[1])]
            elif left[0] == "number" and operation == ca.OP_MUL:
                inner = [(children[1], factor * left[1])]
        if inner is None or number in opened:
            terms[number] += factor
        else:
            opened.add(number)
            stack += inner
    return terms


def _shape(
    graph: Graph, sums: list[list[tuple[int, float]]], leaves: Mapping[Hashable, Leaf]
) -> tuple[Hashable, list[Hashable]]:
    """These sums without their factors and their leaves' names, and the keys of the leaves."""
    nodes, order = graph.nodes, list(dict.fromkeys(node for terms in sums for node, _ in terms))
    local = {node: i for i, node in enumerate(order)}
    steps: list[Hashable] = [tuple(tuple(local[node] for node, _ in terms) for terms in sums)]
    keys = []
    for number in order:
        kind, detail, *children = nodes[number]
        if kind == "leaf":
            keys.append(detail)
            steps.append(leaves[detail].is_variable)
            continue
        for child in children:
            if child not in local:
                local[child] = len(order)
                order.append(child)
        steps.append((kind, detail, *[local[child] for child in children]))
    return tuple(steps), keys


def _repeats(
    graph: Graph,
    shape: Hashable,
    uses: list[tuple[dict[int, list[tuple[int, float]]], list[Hashable]]],
    leaves: Mapping[Hashable, Leaf],
) -> Repeats:
    factors = np.array([[factor for terms in group.values() for _, factor in terms] for group, _ in uses])
    varies = (factors != factors[0]).any(axis=0)
    group, keys = uses[0]
    is_variable = np.array([leaves[key].is_variable for key in keys], dtype=bool)
    places = np.array([[leaves[key].place for key in its_keys] for _, its_keys in uses], dtype=int)
    identity = shape, varies.tobytes(), factors[0, ~varies].tobytes()
    with BUILDING:
        if (template := _templates.get(identity)) is None:
            template = _templates[identity] = _template(
                graph, list(group.values()), keys, is_variable, varies
            )
    rows = np.array([list(group) for group, _ in uses])
    return Repeats(template, places[:, is_variable], places[:, ~is_variable], factors[:, varies], rows)


def _template(
    graph: Graph, sums: list[list[tuple[int, float]]], keys: list[Hashable], is_variable: Mask, varies: Mask
) -> Template:
    """Factors that differ between the uses become inputs, after the parameters."""
    symbols = {key: ca.SX.sym("v") for key in keys}
    variables = [symbols[key] for key, flag in zip(keys, is_variable, strict=True) if flag]
    numbers = [symbols[key] for key, flag in zip(keys, is_variable, strict=True) if not flag]
    built = graph.build([node for terms in sums for node, _ in terms], symbols.__getitem__, strict=False)
    outputs, count = [], 0
    for terms in sums:
        total = ca.SX(0)
        for _, factor in terms:
            if varies[count]:
                numbers.append(ca.SX.sym("factor"))
            product = binary(ca.OP_MUL, numbers[-1] if varies[count] else factor, built[count])
            total, count = binary(ca.OP_ADD, total, product), count + 1
        outputs.append(total)
    return Template(column(variables), column(numbers), column(outputs))


def _compiled(inputs: ca.SX, *outputs: ca.SX) -> MachineFunction:
    return MachineFunction.of(inputs, ca.SX(0, 1), *outputs)


def _places(matrix: ca.SX) -> tuple[Indices, Indices]:
    rows, columns = matrix.sparsity().get_triplet()
    return np.array(rows, dtype=int), np.array(columns, dtype=int)
