"""Saturation: equal pressure and Gibbs energy in both phases, from a fitted curve and one Newton step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import casadi as ca
import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import PropertyError
from idaes_estim.properties.fluid import Fluid
from idaes_estim.properties.free_energy import ORDERS, derivatives
from idaes_estim.properties.nl_file import to_casadi
from idaes_estim.properties.phase import Phase
from idaes_estim.properties.taylor import ImplicitSolution, at_zero, forward_jacobian, jets, polynomial

# The curve's coordinate is the square root of ln(Tc / T), or of ln(Pc / p), in which it is smooth
# up to its end. Below the first of these, rounding spoils Newton's step. Below the second the phases merge.
_NEWTON_FAILS, _MERGED = 1.5e-3, 1e-5
_POINTS, _DEGREE, _FIT_ERROR = 400, 10, 1e-7


class Saturation:
    """The saturated phases, as polynomials in `offsets`, at a given "y" = ln(tau) or a given "log_p".

    Past the critical point both have the critical density. Below the curve's lower end they are held there.
    """

    def __init__(self, fluid: Fluid, given: str, value: ca.SX, offsets: ca.SX, also: str = "v") -> None:
        curve, by_temperature = saturation_curve(fluid), given == "y"
        centre = at_zero(value, offsets)
        if by_temperature:
            fit, distance, stated = (
                curve.by_temperature,
                centre - curve.critical_y,
                centre > critical_y(fluid),
            )
        else:
            fit, distance, stated = (
                curve.by_pressure,
                curve.critical_log_p - centre,
                centre < np.log(fluid["Pc"]),
            )
        coordinate = ca.sqrt(ca.fmax(distance, 0))
        self.subcritical = ca.logic_and(stated, coordinate > _MERGED)
        self.in_range = coordinate <= fit.edges[-1] * (1 + 1e-9)
        start = fit(ca.fmin(coordinate, fit.edges[-1]))
        if by_temperature:
            start[2] = ca.if_else(self.in_range, centre, start[2])

        unknowns = ca.SX.sym("unknowns", 3)
        point = start + unknowns
        liquid, vapour = (Phase(fluid, point[i], point[2], unknowns) for i in (0, 1))
        log_p = ca.log(vapour["p"])
        missed = ca.if_else(self.in_range, (point[2] if by_temperature else log_p) - value, unknowns[2])
        solution = ImplicitSolution(ca.vertcat(_imbalance(liquid, vapour), missed), unknowns, offsets)
        solution.correction = ca.if_else(coordinate > _NEWTON_FAILS, solution.correction, 0)
        found = solution.expand(ca.vertcat(point, log_p, liquid[also], vapour[also]))

        critical_x = np.log(fluid["rhoc"] / fluid["rho_star"])
        y = value if by_temperature else critical_y(fluid)
        beyond = ca.vertcat(critical_x, critical_x, y, np.log(fluid["Pc"]), 0, 0)
        chosen = polynomial(
            ca.if_else(self.subcritical, jets(found, offsets), jets(beyond, offsets)), offsets
        )
        self.liquid_x, self.vapour_x, self.y, self.log_p, self.of_liquid, self.of_vapour = ca.vertsplit(
            chosen
        )


def critical_y(fluid: Fluid) -> float:
    return float(np.log(fluid["T_star"] / fluid["Tc"]))


def _imbalance(liquid: Phase, vapour: Phase) -> ca.SX:
    return ca.vertcat(
        liquid.delta * liquid.phi_x - vapour.delta * vapour.phi_x,
        liquid.phi + liquid.phi_x - vapour.phi - vapour.phi_x,
    )


@dataclass(frozen=True)
class PiecewisePolynomial:
    """Between each pair of `edges`, a matrix with a row for each power and a column for each result."""

    edges: list[float]
    pieces: list[Matrix]

    @classmethod
    def fit(cls, points: Vector, values: Matrix) -> "PiecewisePolynomial":
        """Halves the pieces until they are accurate, or have too few points left."""
        local = (2 * points - points[0] - points[-1]) / (points[-1] - points[0])
        basis = np.vander(local, _DEGREE + 1)
        coefficients = np.linalg.lstsq(basis, values, rcond=None)[0]
        if len(points) < 4 * _DEGREE or np.abs(basis @ coefficients - values).max() < _FIT_ERROR:
            return cls([points[0], points[-1]], [coefficients])
        half = len(points) // 2
        left, right = cls.fit(points[: half + 1], values[: half + 1]), cls.fit(points[half:], values[half:])
        return cls(left.edges + right.edges[1:], left.pieces + right.pieces)

    def __call__(self, point: ca.SX) -> ca.SX:
        edges = np.array(self.edges)
        reached = ca.vertcat(1, point >= ca.DM(edges[1:-1]), 0)
        inside = reached[:-1] - reached[1:]
        local = (2 * point - ca.dot(edges[:-1] + edges[1:], inside)) / ca.dot(np.diff(edges), inside)
        result = ca.SX(0)
        for coefficients in np.stack(self.pieces, axis=-1):
            result = result * local + ca.DM(coefficients) @ inside
        return result


@dataclass(frozen=True)
class SaturationCurve:
    """Fits of the liquid's x, the vapour's x, and y. The critical point is the equation's own, unrounded."""

    critical_y: float
    critical_log_p: float
    by_temperature: PiecewisePolynomial
    by_pressure: PiecewisePolynomial


@cache
def saturation_curve(fluid: Fluid) -> SaturationCurve:
    critical_x, top = _critical_point(fluid)
    reach = np.sqrt(np.log(fluid["T_star"] / fluid.lowest_temperature) - top)
    # Points are denser at both ends, where the curve bends most.
    coordinates = _NEWTON_FAILS + (reach - _NEWTON_FAILS) * np.sin(np.linspace(0, np.pi / 2, _POINTS)) ** 2
    densities = _follow_curve(fluid, coordinates, top)
    coordinates = np.append(0.0, coordinates)
    points = np.column_stack([np.vstack([[critical_x, critical_x], densities]), top + coordinates**2])
    x, y, none = ca.SX.sym("x"), ca.SX.sym("y"), ca.SX.sym("none")
    pressure = ca.Function("pressure", [x, y], [at_zero(Phase(fluid, x, y, none)["p"], none)])
    log_p = np.log(pressure(points[None, :, 1], points[None, :, 2]).full().ravel())
    return SaturationCurve(
        top,
        log_p[0],
        PiecewisePolynomial.fit(coordinates, points),
        PiecewisePolynomial.fit(np.sqrt(log_p[0] - log_p), points),
    )


def _newton(
    residual: ca.SX, unknowns: ca.SX, start: ca.SX, given: ca.SX
) -> Callable[[Vector, float], Vector]:
    """`residual` is in `start + unknowns`. The solver returns NaN if it does not converge."""
    step = at_zero(ca.inv_minor(forward_jacobian(residual, unknowns)) @ residual, unknowns)
    function = ca.Function("newton_step", [start, given], [step], {"cse": True})

    def solve(guess: Vector, value: float) -> Vector:
        for _ in range(50):
            change = np.array(function(guess, value).nonzeros())
            size = np.abs(change).max()
            guess = guess - change * min(1.0, 0.2 / (size + 1e-300))
            if size < 1e-6:
                return guess
        return guess * np.nan

    return solve


def _critical_point(fluid: Fluid) -> tuple[float, float]:
    start, unknowns = ca.SX.sym("start", 2), ca.SX.sym("unknowns", 2)
    table = derivatives(fluid)(*ca.vertsplit(start + unknowns))
    first, second, third = (table[ORDERS.index((i, 0))] for i in (1, 2, 3))
    solve = _newton(ca.vertcat(first + second, second + third), unknowns, start, ca.SX.sym("none"))
    x, y = solve(solve(np.array([np.log(fluid["rhoc"] / fluid["rho_star"]), critical_y(fluid)]), 0.0), 0.0)
    if not abs(y - critical_y(fluid)) < 0.01:
        raise PropertyError(
            f"the equation of state of {fluid.name} has no critical point near its Tc and rhoc."
        )
    return x, y


def _follow_curve(fluid: Fluid, coordinates: Vector, top: float) -> Matrix:
    """Both densities at each coordinate, outwards from the middle, where IDAES's rough curves are good."""
    start, unknowns, y = ca.SX.sym("start", 2), ca.SX.sym("unknowns", 2), ca.SX.sym("y")
    phases = (Phase(fluid, start[i] + unknowns[i], y, unknowns) for i in (0, 1))
    solve = _newton(_imbalance(*phases), unknowns, start, y)
    ys, middle = top + coordinates**2, len(coordinates) // 2
    rough = [
        float(to_casadi(tree, ca.SX(1), ca.SX(np.exp(ys[middle]))))
        for tree in (fluid.rough_liquid_delta, fluid.rough_vapour_delta)
    ]
    found = np.empty((len(coordinates), 2))
    found[middle] = solve(np.log(rough), ys[middle])
    for direction, end in (1, len(coordinates)), (-1, -1):
        slope = np.zeros(2)
        for k in range(middle + direction, end, direction):
            last, stride = found[k - direction], coordinates[k] - coordinates[k - direction]
            found[k] = solve(last + slope * stride, ys[k])
            slope = (found[k] - last) / stride
    if not (apart := found[:, 0] > found[:, 1]).all():
        temperature = fluid["T_star"] / np.exp(ys[~apart][0])
        raise PropertyError(
            f"the equation of state of {fluid.name} has no saturated state at {temperature:.5g} K."
        )
    return found
