"""The peers, each set up as its own documentation and examples advise."""

import warnings
from typing import Any

import casadi as ca
import numpy as np
import pyomo.environ as pyo
from pyomo.contrib import mpc
from pyomo.dae import ContinuousSet, DerivativeVar

import idaes_estim as ie
from benchmarks.speed.ours import Step
from benchmarks.speed.plants import HORIZON, WINDOW, Plant
from idaes_estim.horizon.to_pyomo import Replay

with warnings.catch_warnings(action="ignore"):
    import do_mpc
    from filterpy.kalman import ExtendedKalmanFilter


def _do_mpc_model(plant: Plant, tags: list[str], for_mhe: bool = False) -> tuple[Any, Any, Any]:
    (f, h), start = plant.equations(tags), plant.model.start
    model = do_mpc.model.Model("continuous")
    x, u = model.set_variable("_x", "x", (len(start.x), 1)), model.set_variable("_u", "u", (len(start.u), 1))
    model.set_rhs("x", f(x, u), process_noise=for_mhe)
    model.set_meas("y", h(x, u))
    if for_mhe:
        model.set_meas("u", u, meas_noise=False)
    model.setup()
    return model, h(model.x["x"], model.u["u"]), h


def _collocate(settings: Any, samples: int) -> None:
    settings.n_horizon, settings.t_step, settings.collocation_deg = samples, 1.0, 3
    settings.store_full_solution = False
    settings.supress_ipopt_output()


def do_mpc_ekf(plant: Plant) -> Step:
    ours, rows = plant.filter, plant.rows()
    model, _, h = _do_mpc_model(plant, plant.model.tags.measured)
    ekf = do_mpc.estimator.EKF(model)
    ekf.settings.t_step = 1.0
    ekf.setup()
    ekf.x0, ekf.P0 = ours.prior.point.x, ours.prior.cov
    ekf.set_initial_guess()
    Q = ours.process_noise.at(ours.prior.point)[2]

    def step(k: int) -> Any:
        u, y = rows[k]
        x = ekf.make_step(y_next=y[:, None], u_next=u[:, None], Q_k=Q, R_k=ours.sensor_cov)
        return lambda: h(x, u).nonzeros()

    return step


def do_mpc_mhe(plant: Plant) -> Step:
    ours, rows = plant.filter, plant.rows()
    model, _, h = _do_mpc_model(plant, plant.model.tags.measured, for_mhe=True)
    mhe = do_mpc.estimator.MHE(model)
    _collocate(mhe.settings, WINDOW)
    mhe.settings.meas_from_data = True
    # Its arrival cost has a fixed weight, so it gets the one that our filter settles at.
    settled = plant.attach(ie.EKF, **plant.options)
    settled.run(plant.run.log)
    cov, Q = settled.session().runner.belief.cov, ours.process_noise.at(ours.prior.point)[2]
    floor = 1e-10 * np.eye(len(Q))
    mhe.set_default_objective(
        P_x=np.linalg.inv(cov + floor), P_v=np.linalg.inv(ours.sensor_cov), P_w=np.linalg.inv(Q + floor)
    )
    mhe.bounds["lower", "_x", "x"] = 0.0
    mhe.setup()
    mhe.x0, mhe.u0 = ours.prior.point.x, ours.prior.point.u
    mhe.set_initial_guess()

    def step(k: int) -> Any:
        u, y = rows[k]
        x = mhe.make_step(np.append(y, u)[:, None])
        return lambda: h(x, u).nonzeros()

    return step


def _goals(plant: Plant) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    control, inputs = plant.control, plant.model.tags.inputs
    targets, weights = (np.array(list(control[name].values())) for name in ("setpoints", "weights"))
    moves, bounds = (np.array([control[name][tag] for tag in inputs]) for name in ("move_weights", "bounds"))
    return list(control["setpoints"]), targets, weights, moves, bounds


def do_mpc_nmpc(plant: Plant) -> Step:
    tags, targets, weights, moves, bounds = _goals(plant)
    model, y, _ = _do_mpc_model(plant, tags)
    controller = do_mpc.controller.MPC(model)
    _collocate(controller.settings, HORIZON)
    errors = [w * (y[i] - target) ** 2 for i, (target, w) in enumerate(zip(targets, weights, strict=True))]
    # Its terminal cost cannot hold an input; terms that do are in the stage cost for every interval as it is.
    terminal = sum(error for error in errors if not ca.depends_on(error, model.u.cat))
    controller.set_objective(lterm=sum(errors), mterm=terminal)
    controller.set_rterm(u=moves * bounds[:, 1] ** 2)  # It weighs the scaled moves.
    controller.scaling["_u", "u"] = bounds[:, 1]
    controller.bounds["lower", "_u", "u"], controller.bounds["upper", "_u", "u"] = bounds.T
    controller.setup()
    controller.x0, controller.u0 = plant.situations[0][1:]
    controller.set_initial_guess()

    def step(k: int) -> Any:
        _, x, controller.u0 = plant.situations[k]
        return controller.make_step(x[:, None]).ravel()

    return step


def filterpy_ekf(plant: Plant) -> Step:
    """With CasADi's Jacobians, through the fewest RK4 steps that are as accurate as our integrator."""
    ours, rows, model = plant.filter, plant.rows(), plant.model
    (f, h), start = plant.equations(model.tags.measured), ours.prior.point
    symbol = ca.SX if len(start.x) <= 12 else ca.MX
    x, u = symbol.sym("x", len(start.x)), symbol.sym("u", len(start.u))
    exact = model.step(start, rows[0][0], model.sample_time).x
    for count in 2 ** np.arange(12):
        end, dt = x, 1 / count
        for _ in range(count):
            a = f(end, u)
            b = f(end + dt / 2 * a, u)
            c = f(end + dt / 2 * b, u)
            end = end + dt / 6 * (a + 2 * b + 2 * c + f(end + dt * c, u))
        if np.abs(ca.Function("end", [x, u], [end])(start.x, rows[0][0]).full().ravel() - exact).max() < 1e-6:
            break
    advance = ca.Function("advance", [x, u], [end, ca.jacobian(end, x)])
    observe = ca.Function("observe", [x, u], [h(x, u), ca.jacobian(h(x, u), x)])

    class Filter(ExtendedKalmanFilter):
        def predict_x(self, u: Any = 0) -> None:
            end, slopes = advance(self.x, u)
            self.x, self.F = end.full().ravel(), slopes.full()

    ekf = Filter(len(start.x), len(ours.sensor_cov))
    ekf.x, ekf.P, ekf.R, ekf.Q = start.x, ours.prior.cov, ours.sensor_cov, ours.process_noise.at(start)[2]

    def step(k: int) -> Any:
        held, y = rows[k]
        ekf.predict(held)
        expected, slopes = observe(ekf.x, held)
        ekf.update(y, lambda _: slopes.full(), lambda _: expected.full().ravel())
        return lambda x=ekf.x: h(x, held).nonzeros()

    return step


def pyomo_mpc(plant: Plant) -> Step:
    tags, targets, weights, moves, bounds = _goals(plant)
    (f, h), (_, x0, u0) = plant.equations(tags), plant.situations[0]
    m, states, inputs = pyo.ConcreteModel(), range(len(x0)), range(len(u0))
    m.time = ContinuousSet(initialize=range(HORIZON + 1))
    m.x = pyo.Var(states, m.time, initialize=lambda m, i, t: x0[i])
    m.u = pyo.Var(inputs, m.time, initialize=lambda m, j, t: u0[j], bounds=lambda m, j, t: tuple(bounds[j]))
    m.rate = DerivativeVar(m.x, wrt=m.time)
    pyo.TransformationFactory("dae.collocation").apply_to(m, nfe=HORIZON, ncp=3)
    interface, (x, u) = mpc.DynamicModelInterface(m, m.time), f.sx_in()
    equations, m.balance, cost = Replay(m, [x, u], [f(x, u), h(x, u)]), pyo.ConstraintList(), 0.0
    for t in list(m.time)[1:]:
        rates, y = equations(list(m.x[:, t]), list(m.u[:, t]))
        for i in states:
            m.balance.add(m.rate[i, t] == rates[i])
        if t % 1 == 0:
            cost += sum(
                w * (value - target) ** 2 for w, value, target in zip(weights, y, targets, strict=True)
            )
            cost += sum(moves[j] * (m.u[j, t] - m.u[j, t - 1]) ** 2 for j in inputs)
    m.cost = pyo.Objective(expr=cost)
    m.held, m.hold = interface.get_piecewise_constant_constraints(
        [m.u[j, :] for j in inputs], list(range(HORIZON + 1))
    )
    m.x[:, 0].fix()
    m.u[:, 0].fix()
    solver = pyo.SolverFactory("ipopt")

    def step(k: int) -> Any:
        _, state, before = plant.situations[k]
        interface.shift_values_by_time(1)
        for variable, value in zip([*m.x[:, 0], *m.u[:, 0]], [*state, *before], strict=True):
            variable.set_value(value, skip_validation=True)
        pyo.assert_optimal_termination(solver.solve(m))
        return [m.u[j, 1].value for j in inputs]

    return step
