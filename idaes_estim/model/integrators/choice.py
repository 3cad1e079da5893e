"""Integration within one chart: the choice of method, and the jump when an input changes."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import EvaluationError
from idaes_estim.model.chart import Chart, Point
from idaes_estim.model.dae import Dae
from idaes_estim.model.integrators.dormand_prince import Explicit, Probe, Progress, probe_direction
from idaes_estim.model.integrators.radau import Radau
from idaes_estim.model.kernel import Kernel, jacobian

# How far along the negative real axis a Dormand-Prince step is stable.
_STABILITY_LIMIT = 3.3


class Integrator:
    """Explicit steps for as long as they are cheap, and implicit ones for the rest."""

    def __init__(self, dae: Dae, with_sensitivity: bool) -> None:
        self._dae, self._with_sensitivity = dae, with_sensitivity
        self._explicit = None if dae.z.numel() else Explicit(dae, with_sensitivity)
        self.longest_explicit = 0.0
        if self._explicit is not None:
            self.longest_explicit = 0.7 * self._explicit.budget * _STABILITY_LIMIT / _fastest_rate(dae)

    @cached_property
    def _radau(self) -> Radau:
        return Radau(self._dae)

    def __call__(
        self,
        x: Vector,
        z: Vector,
        u: Vector,
        span: float,
        step: float,
        tolerance: Vector,
        stop: Callable[[Vector, Vector], bool] | None = None,
        probe: Probe | None = None,
    ) -> Progress:
        if self._explicit is not None and span <= self.longest_explicit and stop is None:
            progress = self._explicit(x, z, u, span, step, tolerance, probe)
            return progress if progress.remaining <= 0 else self._radau(progress, u, tolerance)
        if len(z):
            z = self._dae.algebra.solve(x, z, u)[0]
        sensitivity = np.eye(len(x)) if self._with_sensitivity else None
        return self._radau(Progress(x, z, sensitivity, span, step), u, tolerance, stop)


def _fastest_rate(dae: Dae) -> float:
    """The spectral radius at the start, roughly, by power iteration."""
    direction = probe_direction(dae.x.numel())
    slope = Kernel([dae.x, dae.u], [], [jacobian(dae.f, dae.x)])(
        dae.unknowns.anchor[0], dae.unknowns.anchor[2]
    )[0]
    growth = []
    for _ in range(30):
        direction = slope.dot(direction)
        growth.append(np.linalg.norm(direction) + 1e-12)
        direction /= growth[-1]
    return float(np.exp(np.log(growth[10:]).mean()))


def integrator(chart: Chart, with_sensitivity: bool, system: str = "dynamics") -> Integrator:
    """The chart's integrator for its `dynamics` or its `jump`."""
    try:
        return chart.cache[system, with_sensitivity]
    except KeyError:
        made = Integrator(getattr(chart, system)[0], with_sensitivity)
        return chart.cache.setdefault((system, with_sensitivity), made)


def jump(point: Point, u: Vector, tolerance: Vector, with_sensitivity: bool) -> tuple[Point, Matrix | None]:
    """The point just after the inputs change to `u`, and its Jacobian in the point before."""
    places = point.chart.jump[1]
    z = point.z[places]
    path = integrator(point.chart, with_sensitivity, "jump")(
        np.append(point.x, 0.0),
        np.append(z, 0 * z),
        np.append(point.u, u),
        1.0,
        1.0,
        np.append(tolerance, 1e-6),
    )
    if path.remaining > 0:
        raise EvaluationError("the holdups cannot follow so large a change of input")
    after = Point(point.chart, path.x[:-1], point.z, u, point.step).with_unknowns(places, path.z[: len(z)])
    return after, None if path.sensitivity is None else path.sensitivity[:-1, :-1]
