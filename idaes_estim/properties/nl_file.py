"""The expressions in IDAES's fluid files, which are in AMPL's text format."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import casadi as ca

# ("number", 2.0), ("variable", 0), ("call", "cp", delta, tau), or an operation's code and its operands.
Tree = tuple[Any, ...]

ADD, MULTIPLY, DIVIDE, POWER, NEGATE, SUM = 0, 2, 3, 5, 16, 54
DELTA, TAU = ("variable", 0), ("variable", 1)

_BINARY = {ADD: ca.OP_ADD, 1: ca.OP_SUB, MULTIPLY: ca.OP_MUL, DIVIDE: ca.OP_DIV, POWER: ca.OP_POW}
_UNARY = {
    15: ca.OP_FABS,
    NEGATE: ca.OP_NEG,
    37: ca.OP_TANH,
    39: ca.OP_SQRT,
    40: ca.OP_SINH,
    41: ca.OP_SIN,
    43: ca.OP_LOG,
    44: ca.OP_EXP,
    45: ca.OP_COSH,
    46: ca.OP_COS,
    49: ca.OP_ATAN,
}


def read_objectives(path: Path, variables: Sequence[int]) -> list[Tree]:
    """`variables[j]` is 0 if the file's variable j is delta, and 1 if it is tau."""
    lines = (line.partition("#")[0].strip() for line in path.read_text(encoding="utf-8").splitlines())
    leaves: dict[int, Tree] = {j: ("variable", meaning) for j, meaning in enumerate(variables)}
    functions: dict[int, str] = {}
    objectives: dict[int, Tree] = {}

    def linear_part(count: int) -> Iterator[Tree]:
        for _ in range(count):
            j, coefficient = next(lines).split()
            if float(coefficient):
                yield MULTIPLY, ("number", float(coefficient)), leaves[int(j)]

    def expression() -> Tree:
        line = next(lines)
        kind, rest = line[0], line[1:]
        if kind == "n":
            return "number", float(rest)
        if kind == "v":
            return leaves[int(rest)]
        if kind == "h":
            return "text", rest
        if kind == "f":
            number, count = map(int, rest.split())
            arguments = [expression() for _ in range(count)]
            return "call", functions[number], *(a for a in arguments if a[0] != "text")
        code = int(rest)
        if code not in (SUM, *_BINARY, *_UNARY):
            raise ValueError(f"{path.name} uses AMPL's operation {line}, which is not supported")
        count = int(next(lines)) if code == SUM else 2 if code in _BINARY else 1
        return code, *[expression() for _ in range(count)]

    for line in lines:
        segment, fields = line[:1], line[1:].split()
        if segment == "F":
            functions[int(fields[0])] = fields[3]
        elif segment == "V":
            leaves[int(fields[0])] = SUM, *list(linear_part(int(fields[1]))), expression()
        elif segment == "O":
            objectives[int(fields[0])] = expression()
        elif segment == "G":
            objectives[int(fields[0])] = SUM, objectives[int(fields[0])], *linear_part(int(fields[1]))
    return [objectives[i] for i in range(len(objectives))]


def to_casadi(
    tree: Tree,
    delta: ca.SX,
    tau: ca.SX,
    functions: Mapping[str, Callable[[ca.SX, ca.SX], ca.SX]] | None = None,
    smallest_base: float | None = None,
) -> ca.SX:
    """`functions` answer the calls. The base of a fractional power is raised to `smallest_base`, if given."""
    built: dict[Tree, ca.SX] = {DELTA: delta, TAU: tau}

    def build(node: Tree) -> ca.SX:
        if node not in built:
            built[node] = apply(*node)
        return built[node]

    def apply(kind: int | str, *rest: Any) -> ca.SX:
        if kind == "number":
            return ca.SX(rest[0])
        if kind == "call":
            return (functions or {})[rest[0]](*map(build, rest[1:]))
        operands = [build(operand) for operand in rest]
        if kind == SUM:
            return reduce(operator.add, operands)
        if kind == POWER and smallest_base and rest[1][0] == "number" and rest[1][1] % 0.5:
            operands[0] = ca.fmax(operands[0], smallest_base)
        code = int(kind)
        return (
            ca.SX.binary(_BINARY[code], *operands)
            if code in _BINARY
            else ca.SX.unary(_UNARY[code], *operands)
        )

    return build(tree)
