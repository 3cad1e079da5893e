"""Merging equal terms of expressions that call other functions, such as those of steam."""

from collections.abc import Hashable, Sequence

import casadi as ca
import numpy as np

from idaes_estim.properties.taylor import is_kernel

_COMMUTATIVE = (ca.OP_ADD, ca.OP_MUL)


def merged_function(name: str, inputs: Sequence[ca.SX], outputs: Sequence[ca.SX]) -> ca.Function:
    """A function in which equal terms are worked out once."""
    if has_calls(outputs):
        return ca.Function(name, list(inputs), merge(outputs))
    return ca.Function(name, list(inputs), list(outputs), {"cse": True})


def has_calls(expressions: Sequence[ca.SX]) -> bool:
    return bool(ca.Function("calls", [], list(expressions), {"allow_free": True}).find_functions(0))


def merge(expressions: Sequence[ca.SX], defined: ca.SX | None = None) -> list[ca.SX]:
    """As `casadi.cse`, which serialises the whole callee at every call: 10 ms for each state of steam.

    Calls of kernels on constants become numbers. If symbols are `defined`, the first expression holds their
    formulas, each in terms of earlier ones, and they are substituted too.
    """
    symbols = ca.symvar(ca.veccat(*expressions))
    function = ca.Function("merged", [ca.vcat([ca.SX(0, 1), *symbols])], list(expressions))
    nodes = function.instructions_sx()
    places = {} if defined is None else {s.element_hash(): i for i, s in enumerate(ca.vertsplit(defined))}
    # Each term has a number. CasADi reuses its registers, so those only say which term is there now.
    terms: list[ca.SX] = []
    numbers: dict[Hashable, int] = {}
    registers: dict[int, int] = {}
    results: list[dict[int, int]] = [{} for _ in expressions]
    for k in range(function.n_instructions()):
        operation = function.instruction_id(k)
        sources, targets = function.instruction_input(k), function.instruction_output(k)
        if operation == ca.OP_OUTPUT:
            results[targets[0]][targets[1]] = registers[sources[0]]
            continue
        if operation == ca.OP_INPUT:
            symbol = symbols[sources[1]]
            formula = results[0].get(places.get(symbol.element_hash(), -1)) if places else None
            registers[targets[0]] = len(terms) if formula is None else formula
            terms.append(symbol)
            continue
        operands = [] if operation == ca.OP_CONST else [registers[source] for source in sources]
        if operation == ca.OP_CONST:
            key: Hashable = function.instruction_constant(k)
        elif operation == ca.OP_CALL:
            callee = nodes[k].which_function()
            key = operation, hash(callee), *operands
        else:
            key = operation, *(sorted(operands) if operation in _COMMUTATIVE else operands)
        if key not in numbers:
            numbers[key] = len(terms)
            arguments = [terms[operand] for operand in operands]
            if operation == ca.OP_CONST:
                terms.append(ca.SX(key))
            elif operation == ca.OP_CALL:
                terms += _call(callee, arguments)
            else:
                terms.append((ca.SX.unary if len(arguments) == 1 else ca.SX.binary)(operation, *arguments))
        for i, target in enumerate(targets):
            registers[target] = numbers[key] + i
    return [
        ca.SX(expression.sparsity(), ca.vcat([ca.SX(0, 1), *(terms[result[i]] for i in range(len(result)))]))
        for expression, result in zip(expressions, results, strict=True)
    ]


def _call(callee: ca.Function, arguments: list[ca.SX]) -> list[ca.SX]:
    if is_kernel(callee) and all(argument.is_constant() for argument in arguments):
        numbers = callee([float(argument) for argument in arguments])
        # A state outside its fluid's range stays a call, so that it can be named.
        if numbers.is_regular():
            return ca.vertsplit(ca.SX(numbers))
    ends = np.cumsum([0, *map(callee.nnz_in, range(callee.n_in()))])
    inputs = [
        ca.SX(callee.sparsity_in(i), ca.vcat([ca.SX(0, 1), *arguments[ends[i] : ends[i + 1]]]))
        for i in range(callee.n_in())
    ]
    return [entry for result in callee.call(inputs) for entry in ca.vertsplit(result.nz[:])]
