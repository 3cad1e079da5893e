"""Finding the states that have left their fluid's range, since compiled equations can only give NaN there."""

from collections.abc import Iterator, Sequence

import casadi as ca
import numpy as np

from idaes_estim.arrays import Mask, Vector
from idaes_estim.properties.states import FLASHES, FRACTION, SUBJECTS, complaint, is_state_kernel


def states_out_of_range(function: ca.Function, inputs: Sequence[Vector], margin: float = 0.0) -> list[str]:
    """A sentence for each state in `function` that is outside its range, or is when moved by that share."""
    if not any(map(is_state_kernel, function.find_functions(0))):
        return []
    calls = list(_state_calls(function))
    arguments = ca.hcat([ca.vertcat(call.dep(0), call.dep(1)) for call in calls])
    found = ca.Function("arguments", function.sx_in(), [arguments]).call(list(inputs))[0].full()
    moves = np.array([[0, 1, -1, 0, 0], [0, 0, 0, 1, -1]])[:, : 5 if margin else 1]
    sentences = []
    for call, numbers in zip(calls, found.T, strict=True):
        # A NaN among the arguments has its cause elsewhere.
        if np.isfinite(numbers).all():
            kernel, tried = call.which_function(), numbers[:, None] * (1 + margin * moves)
            results = kernel(np.vstack([tried, np.ones(tried.shape[1])])).full()
            sentences += [_sentence(kernel, point) for point in tried.T[np.isnan(results[-1])][:1]]
    return list(dict.fromkeys(sentences))


def blame_fluid(function: ca.Function, inputs: Sequence[Vector]) -> str:
    """The end of a message about a failure: the state that has left its fluid's range, if one has.

    An integrator stops just short of the edge, so a state that is very near it counts.
    """
    outside = states_out_of_range(function, inputs, margin=1e-3)
    return f", because {outside[0].removesuffix('.')}" if outside else ""


def can_change_phase(expression: ca.SX) -> bool:
    """Whether it holds a flash. Its slopes then jump at the saturation line, and may be zero on one side."""
    callees = ca.Function("calls", [], [expression], {"allow_free": True}).find_functions(0)
    return any(map(_is_flash, callees))


def which_change_phase(expression: ca.SX) -> Mask:
    """`can_change_phase` for each entry of a dense column, in one pass."""
    function = ca.Function("entries", [ca.vcat([ca.SX(0, 1), *ca.symvar(expression)])], [expression])
    nodes, found, flashed = function.instructions_sx(), np.zeros(expression.numel(), bool), dict[int, bool]()
    for k in range(function.n_instructions() if can_change_phase(expression) else 0):
        operation, targets = function.instruction_id(k), function.instruction_output(k)
        sources = [] if operation in (ca.OP_CONST, ca.OP_INPUT) else function.instruction_input(k)
        follows = any(flashed[source] for source in sources)
        if operation == ca.OP_OUTPUT:
            found[targets[1]] = follows
        else:
            follows = follows or (operation == ca.OP_CALL and _is_flash(nodes[k].which_function()))
            flashed |= dict.fromkeys(targets, follows)
    return found


def vapour_fractions(function: ca.Function) -> ca.Function | None:
    """That of each flash in `function`, from the same arguments. None if it has no flash."""
    if not any(map(_is_flash, function.find_functions(0))):
        return None
    flashes = [call for call in _state_calls(function) if _is_flash(call.which_function())]
    states = [call.which_function()(ca.vertcat(call.dep(0), call.dep(1), 0)) for call in flashes]
    return ca.Function("vapour_fractions", function.sx_in(), [ca.vcat([s[FRACTION] for s in states])])


def _is_flash(callee: ca.Function) -> bool:
    return is_state_kernel(callee) and callee.name().endswith(FLASHES)


def _state_calls(function: ca.Function) -> Iterator[ca.SX]:
    nodes = function.instructions_sx()
    for k in range(function.n_instructions()):
        if function.instruction_id(k) == ca.OP_CALL and is_state_kernel(nodes[k].which_function()):
            yield nodes[k]


def _sentence(kernel: ca.Function, numbers: Vector) -> str:
    if kernel.name() in SUBJECTS:
        return complaint(*SUBJECTS[kernel.name()], numbers.tolist())
    # A worker process receives the kernel, but not the fluid.
    return f"{kernel.name()}({numbers[0]:.6g}, {numbers[1]:.6g}) is outside the fluid's range."
