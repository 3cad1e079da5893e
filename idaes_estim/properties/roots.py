"""`cbrt`, and the lowest and highest real roots of the cubic equations of state."""

from functools import cache

import casadi as ca

from idaes_estim.properties.function import PropertyFunction
from idaes_estim.properties.taylor import ImplicitSolution, clip, jets, kernel, packed

NAMES = ("cbrt", "cubic_root_l", "cubic_root_h")
# IDAES's library gives this slope near zero, where the true one would stop Ipopt.
_CAPPED_BELOW, _CAPPED_SLOPE = 6e-9, 1e5


@cache
def root_function(name: str) -> PropertyFunction:
    size = 1 if name == "cbrt" else 3
    header = ca.SX.sym("arguments", size + 1)
    jet = _cube_root_jet(header[0]) if name == "cbrt" else _cubic_jet(header[:3], highest=name.endswith("h"))
    return PropertyFunction(
        name,
        size,
        (kernel(name, header, packed(jet)),),
        lambda numbers: f"{name}({', '.join(f'{number:g}' for number in numbers)}) has no value.",
    )


def _cube_root(x: ca.SX) -> ca.SX:
    return ca.sign(x) * ca.fabs(x) ** (1 / 3)


def _cube_root_jet(x: ca.SX) -> ca.SX:
    root = _cube_root(x)
    exact = ca.vertcat(root / (3 * x), -root / (9 * x**2))
    return ca.vertcat(root, ca.if_else(ca.fabs(x) < _CAPPED_BELOW, ca.DM([_CAPPED_SLOPE, 0]), exact))


def _cubic_jet(coefficients: ca.SX, highest: bool) -> ca.SX:
    b, c, d = ca.vertsplit(coefficients)
    # The closed forms lose small roots, such as a liquid's at low pressure. So they give only the root
    # that stands apart from the others, and a quadratic gives the remaining pair.
    q, r = (b**2 - 3 * c) / 9, (2 * b**3 - 9 * b * c + 27 * d) / 54
    side = ca.if_else(r < 0, 1, -1)
    of_three = 2 * ca.sqrt(q) * ca.cos(ca.acos(clip(ca.fabs(r) / q**1.5, 0, 1)) / 3)
    term = _cube_root(ca.fabs(r) + ca.sqrt(r**2 - q**3))
    only = ca.if_else(term == 0, 0, term + q / term)
    apart = side * ca.if_else(r**2 < q**3, of_three, only) - b / 3
    apart = _polished(_polished(apart, b, c, d), b, c, d)

    product = c + apart * (b + apart)
    largest = apart**2 > ca.fabs(product)
    product = ca.if_else(largest, -d / apart, product)
    total = ca.if_else(largest, (c - product) / apart, -b - apart)
    discriminant = total**2 - 4 * product
    larger = (total + ca.if_else(total < 0, -1, 1) * ca.sqrt(discriminant)) / 2
    smaller = ca.if_else(larger == 0, 0, product / larger)
    extreme = ca.fmax if highest else ca.fmin
    root = ca.if_else(discriminant >= 0, extreme(apart, extreme(larger, smaller)), apart)

    unknown, offsets = ca.SX.sym("unknown"), ca.SX.sym("offsets", 3)
    z, (b, c, d) = root + unknown, ca.vertsplit(coefficients + offsets)
    solution = ImplicitSolution(((z + b) * z + c) * z + d, unknown, offsets)
    jet = jets(solution.expand(z), offsets)
    jet[0] = root
    return jet


def _polished(z: ca.SX, b: ca.SX, c: ca.SX, d: ca.SX) -> ca.SX:
    """One Newton step, unless it is large, as it can be at a triple root."""
    step = (((z + b) * z + c) * z + d) / ((3 * z + 2 * b) * z + c)
    return z - ca.if_else(ca.fabs(step) < 1e-8 * (ca.fabs(z) + ca.fabs(b)), step, 0)
