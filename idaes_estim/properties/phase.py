"""The properties of one phase, from the Helmholtz energy near its density and temperature."""

from functools import partial

import casadi as ca

from idaes_estim.errors import PropertyError
from idaes_estim.properties.fluid import TRANSPORT, Fluid
from idaes_estim.properties.free_energy import ORDERS, derivatives
from idaes_estim.properties.nl_file import to_casadi
from idaes_estim.properties.taylor import at_zero, jets, monomials, polynomial

THERMODYNAMIC = ("p", "u", "s", "h", "g", "f", "cv", "cp", "w", "v", "itc")
_TRANSPORT_WORDS = {"mu": "viscosity", "lambda": "thermal conductivity", "sigma": "surface tension"}
# Far from the critical point, the conductivities take a fractional power of what rounds to zero.
_SMALLEST_BASE = 1e-14


class Phase:
    """x = ln(delta) and y = ln(tau) are expressions in `offsets`. Properties are exact to second order."""

    def __init__(self, fluid: Fluid, x: ca.SX, y: ca.SX, offsets: ca.SX) -> None:
        self.fluid, self._offsets = fluid, offsets
        self.delta, self.tau = ca.exp(x), ca.exp(y)
        point = ca.vertcat(x, y)
        centre = at_zero(point, offsets)
        table = derivatives(fluid)(centre[0], centre[1])
        # Built so that CasADi sees it vanish with the offsets, and drops the terms that are not needed.
        shift = ca.SX.sym("shift", 2)
        expansions = ca.substitute(polynomial(_shifted(table), shift), shift, _change(point, offsets))
        self.phi, self.phi_x, self.phi_y, self.phi_xx, self.phi_xy, self.phi_yy = ca.vertsplit(expansions)
        self.temperature = fluid["T_star"] / self.tau
        self.density = fluid["rho_star"] * self.delta
        self.rt = fluid["R"] * self.temperature

    @property
    def stiffness(self) -> ca.SX:
        """The slope of pressure in density, over RT. It is positive where the phase is stable."""
        return self.phi_x + self.phi_xx

    def __getitem__(self, name: str) -> ca.SX:
        """A property by IDAES's name, in its units."""
        if name in TRANSPORT:
            return self._transport(name)
        gas_constant, rt = self.fluid["R"], self.rt
        cv = gas_constant * (self.phi_y - self.phi_yy)
        expansion = gas_constant * (self.phi_x - self.phi_xy) ** 2
        return {
            "p": self.density * rt * self.phi_x,
            "u": rt * self.phi_y,
            "s": gas_constant * (self.phi_y - self.phi),
            "h": rt * (self.phi_y + self.phi_x),
            "g": rt * (self.phi + self.phi_x),
            "f": rt * self.phi,
            "cv": cv,
            "cp": cv + expansion / self.stiffness,
            "w": ca.sqrt(1000 * rt * (self.stiffness + expansion / cv)),
            "v": 1 / self.density,
            "itc": 1000 / (self.density * rt * self.stiffness),
        }[name]

    def _transport(self, name: str) -> ca.SX:
        if name not in self.fluid.transport:
            raise PropertyError(f"IDAES has no model of the {_TRANSPORT_WORDS[name]} of {self.fluid.name}.")
        functions = {other: partial(self._elsewhere, other) for other in (*THERMODYNAMIC, *TRANSPORT)}
        return to_casadi(self.fluid.transport[name], self.delta, self.tau, functions, _SMALLEST_BASE)

    def _elsewhere(self, name: str, delta: ca.SX, tau: ca.SX) -> ca.SX:
        if ca.is_equal(delta, self.delta) and ca.is_equal(tau, self.tau):
            return self[name]
        return Phase(self.fluid, ca.log(delta), ca.log(tau), self._offsets)[name]


def _change(point: ca.SX, offsets: ca.SX) -> ca.SX:
    coefficients = jets(point, offsets)
    coefficients[:, 0] = 0
    return polynomial(coefficients, offsets)


def _shifted(table: ca.SX) -> ca.SX:
    """The jets in (x, y) of phi and of its first and second derivatives, a row each."""
    rows = []
    for i, j in (0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2):
        places = [ORDERS.index((i + term.count(0), j + term.count(1))) for term in monomials(2)]
        rows.append(table[places].T * ca.DM([1, 1, 0.5, 1, 1, 0.5]).T)
    return ca.vcat(rows)
