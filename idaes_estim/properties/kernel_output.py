"""Kernels on a Pyomo model, for the problems of MHE and NMPC, which replay the compiled equations."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import casadi as ca
from pyomo.core.base.block import BlockData
from pyomo.core.base.external import ExternalFunction

from idaes_estim.properties.function import SharedCalls


class KernelOutput(ExternalFunction):
    """One result of a kernel. It has no derivatives: those are in the polynomial that is built around it."""

    def __init__(self, kernel: ca.Function, place: int) -> None:
        super().__init__()
        self.kernel, self.place = kernel, place

    def symbolic(self, arguments: Sequence[ca.SX], shared: SharedCalls) -> ca.SX:
        key = hash(self.kernel), *(argument.element_hash() for argument in arguments)
        if key not in shared:
            shared[key] = self.kernel.call([ca.vcat(arguments)])[0], arguments
        return shared[key][0][self.place]

    def _evaluate(
        self, args: Sequence[float], fixed: Any, fgh: int
    ) -> tuple[float, list[float], list[float]]:
        size = len(args)
        return _results(self.kernel, *args)[self.place], [0.0] * size, [0.0] * (size * (size + 1) // 2)

    def _pprint(self) -> tuple[Any, ...]:
        return [("kernel", self.kernel.name()), ("result", self.place)], None, None, None


@lru_cache(maxsize=16)
def _results(kernel: ca.Function, *numbers: float) -> list[float]:
    return kernel(numbers).nonzeros()


def kernel_outputs(model: BlockData, kernel: ca.Function) -> list[KernelOutput]:
    """Every result of the kernel, as components of the model."""
    names = [f"{kernel.name()}_{hash(kernel):x}_{place}" for place in range(kernel.nnz_out(0))]
    if model.component(names[0]) is None:
        for place, name in enumerate(names):
            model.add_component(name, KernelOutput(kernel, place))
    return [model.component(name) for name in names]
