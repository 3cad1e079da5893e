"""`PropertyFunction`: a chain of kernels, called on numbers or on symbols."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import casadi as ca

from idaes_estim.errors import PropertyError
from idaes_estim.properties.taylor import monomials, packed_polynomial, unpacked

# The calls that an expression holds already, by kernel and arguments.
SharedCalls = dict[Hashable, tuple[ca.SX, Sequence[ca.SX]]]


@dataclass(frozen=True, eq=False)
class PropertyFunction:
    """The first of `kernels` takes the `size` arguments, padded with zeros, and then `strict`.

    The last gives a jet. `complaint` says why there is no value at the given arguments.
    """

    name: str
    size: int
    kernels: tuple[ca.Function, ...]
    complaint: Callable[[Sequence[float]], str]

    def _header(self, count: int, strict: bool) -> list[float]:
        if count != self.size:
            raise PropertyError(f"IDAES's function {self.name} takes {self.size} numbers, not {count}.")
        return [0.0] * (self.kernels[0].nnz_in(0) - 1 - count) + [float(strict)]

    def jet(self, numbers: Sequence[float], strict: bool = True) -> list[float]:
        """The Taylor coefficients, in the order of `monomials`."""
        result = ca.DM([*numbers, *self._header(len(numbers), strict)])
        for kernel in self.kernels:
            (result,) = kernel.call([result])
        jet = unpacked(result.nonzeros()[: len(monomials(self.size))])
        if not math.isfinite(jet[0]):
            raise PropertyError(self.complaint(numbers))
        return jet

    def derivatives(self, numbers: Sequence[float]) -> dict[tuple[int, ...], float]:
        """By the arguments that each is taken in, so that `()` is the value and `(0, 1)` the mixed one."""
        pairs = zip(monomials(self.size), self.jet(numbers), strict=True)
        return {term: value * (2 if len(term) > len(set(term)) else 1) for term, value in pairs}

    def __call__(
        self, arguments: Sequence[ca.SX], shared: SharedCalls | None = None, strict: bool = True
    ) -> ca.SX:
        """Outside the fluid's range the result is NaN if `strict`, and otherwise that at the edge."""
        if all(argument.is_constant() for argument in arguments):
            return ca.SX(self.jet([float(argument) for argument in arguments], strict)[0])
        shared = {} if shared is None else shared
        result = ca.vcat([*arguments, *self._header(len(arguments), strict)])
        key: Hashable = strict, *(argument.element_hash() for argument in arguments)
        for kernel in self.kernels:
            key = id(kernel), key
            if key not in shared:
                # The arguments are kept, so that no other node can take their hashes.
                shared[key] = kernel.call([result])[0], arguments
            result = shared[key][0]
        polynomial = packed_polynomial(self.size)
        return polynomial(ca.vcat(arguments), result[: polynomial.nnz_in(1)])
