"""Multi-stage robust NMPC on the polymerisation: beside do-mpc, and with scenarios from the estimator.

python -m benchmarks.robust_control peer     # the same moves as do-mpc, and the time of each
python -m benchmarks.robust_control study    # whole batches, with the constants 30% off
"""

import argparse
import warnings
from collections.abc import Callable
from itertools import product
from time import process_time
from types import SimpleNamespace
from typing import Any

import casadi as ca
import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

import idaes_estim as ie
from idaes_estim.flowsheets import polymerisation as reactor

Values = dict[str, float]
CORNERS = [
    {tag: value * factor for (tag, value), factor in zip(reactor.PARAMETERS.items(), factors, strict=True)}
    for factors in product((1.3, 0.7), repeat=2)
]
UNCERTAIN = {"nominal": None, "listed": reactor.SCENARIOS, "learning": list(reactor.SCENARIOS)}
MOST_SAMPLES = 400


def advance(x: Values, u: Values, parameters: Values) -> Values:
    """The true plant, which shares no numerics with either controller."""

    def rates(_: float, values: Any) -> list[float]:
        v = SimpleNamespace(**dict(zip(x, values, strict=True)), **u, **parameters)
        return list(reactor.rates(v, np.exp).values())

    path = solve_ivp(rates, (0, reactor.SAMPLE_TIME), list(x.values()), "LSODA", rtol=1e-8, atol=1e-8)
    return dict(zip(x, path.y[:, -1].tolist(), strict=True))


def do_mpc_controller(horizon: int) -> Callable[[Values, Values], Values]:
    """The same problem on the same collocation, scaled as in do-mpc's example of this reactor."""
    with warnings.catch_warnings(action="ignore"):
        import do_mpc

    model = do_mpc.model.Model("continuous")
    kinds = {
        "_x": [*reactor.START, "T_ad"],
        "_u": reactor.INPUTS,
        "_p": reactor.PARAMETERS,
        "_tvp": ["pulse"],
    }
    v = SimpleNamespace(**{name: model.set_variable(kind, name) for kind in kinds for name in kinds[kind]})
    rates = reactor.rates(v, ca.exp)
    for name, rate in rates.items():
        model.set_rhs(name, rate)
    # It bounds states at the samples that we do, so T_ad is one. A pulse brings it to each scenario's value.
    states = ca.vcat([getattr(v, name) for name in rates])
    change = ca.jtimes(reactor.adiabatic_temperature(v), states, ca.vcat(list(rates.values())))
    model.set_rhs("T_ad", change + v.pulse * v.dH)
    model.setup()
    controller = do_mpc.controller.MPC(model)
    settings = controller.settings
    settings.n_horizon, settings.n_robust, settings.t_step = horizon, 1, reactor.SAMPLE_TIME
    settings.collocation_deg, settings.collocation_ni, settings.store_full_solution = 3, 1, False
    settings.cons_check_colloc_points, settings.use_terminal_bounds = False, True
    settings.supress_ipopt_output()
    controller.set_objective(lterm=-model.x["m_P"], mterm=-model.x["m_P"])
    controller.scaling["_u", "feed"] = 100
    for name in ("m_W", "m_A", "m_P"):
        controller.scaling["_x", name] = 10
    # It weighs the scaled moves.
    controller.set_rterm(**reactor.MOVE_WEIGHTS | {"feed": reactor.MOVE_WEIGHTS["feed"] * 100**2})
    for name, pair in reactor.BOUNDS.items():
        for side, bound in zip(("lower", "upper"), pair, strict=True):
            if bound is not None:
                controller.bounds[side, "_u" if name in reactor.INPUTS else "_x", name] = bound
    controller.set_uncertainty_values(**{tag: np.array(values) for tag, values in reactor.SCENARIOS.items()})
    pulses = controller.get_tvp_template()
    controller.set_tvp_fun(lambda _: pulses)
    controller.setup()
    controller.x0 = np.array([*reactor.START.values(), reactor.START["T_R"]])
    controller.u0 = np.array(list(reactor.INPUTS.values()))
    controller.set_initial_guess()

    def step(x: Values, before: Values) -> Values:
        rise = reactor.adiabatic_temperature(SimpleNamespace(**x, dH=1.0)) - x["T_R"]
        pulses["_tvp", 0, "pulse"] = rise / reactor.SAMPLE_TIME
        controller.u0 = np.array(list(before.values()))
        u = controller.make_step(np.array([*x.values(), x["T_R"]])[:, None]).ravel()
        assert controller.solver_stats["success"], controller.solver_stats["return_status"]
        return dict(zip(before, u.tolist(), strict=True))

    return step


def beside_do_mpc(horizon: int, steps: int) -> None:
    """In turns, along our closed loop on the true state, with both constants 30% high."""
    m = reactor.build()
    m.nmpc = ie.NMPC(
        plant=m.plant, horizon=horizon, uncertain=reactor.SCENARIOS, **reactor.controller_options()
    )
    started = process_time()
    contenders = {"ours": lambda x, before: m.nmpc.step(x | before).u, "do-mpc": do_mpc_controller(horizon)}
    seconds = {"ours": [0.0], "do-mpc": [process_time() - started]}
    x, u, gaps = dict(reactor.START), dict(reactor.INPUTS), []
    for k in range(steps + 1):
        moves = {}
        for name, step in contenders.items():
            started = process_time()
            moves[name] = step(x, u)
            seconds[name][-1] += process_time() - started
            seconds[name] += [0.0] * (k < steps)
        u = moves["ours"]
        gaps.append({tag: abs(u[tag] - moves["do-mpc"][tag]) / np.ptp(reactor.BOUNDS[tag]) for tag in u})
        x = advance(x, u, CORNERS[0])
    print(f"9 scenarios, horizon {horizon}, {steps} steps after the first. Processor time:")
    for name, spent in seconds.items():
        print(
            f"{name}: building and the first step {spent[0]:.1f} s, "
            f"median step {1e3 * np.median(spent[1:]):.0f} ms"
        )
    print("Largest difference between the moves, in % of each input's range:")
    print((100 * pd.DataFrame(gaps).max()).round(4).to_string())


def batch(m: Any, parameters: Values, seed: int | None) -> dict[str, float]:
    """Until the polymer is made. With no `seed` the controller gets the true state."""
    random, rows = np.random.default_rng(seed), []
    x, u = dict(reactor.START), dict(reactor.INPUTS)
    m.nmpc.reset()
    m.estimator.reset()
    while x["m_P"] < reactor.TARGET and len(rows) < MOST_SAMPLES:
        x = advance(x, u, parameters)
        y = {tag: x[tag] + std * random.normal() for tag, std in reactor.SENSOR_NOISE.items()}
        move = m.nmpc.step(x if seed is None else m.estimator.step(u_prev=u, y=y))
        u = move.u
        rows.append((x["T_R"], reactor.adiabatic_temperature(SimpleNamespace(**x, **parameters)), move.ok))
    T_R, T_ad, ok = np.array(rows).T
    low, high = reactor.BOUNDS["T_R"]
    return {
        "hours": len(rows) * reactor.SAMPLE_TIME,
        "T_R past": max(0.0, T_R.max() - high, low - T_R.min()),
        "T_ad past": max(0.0, T_ad.max() - reactor.BOUNDS["T_ad"][1]),
        "failed": int((ok == 0).sum()),
    }


def study(horizon: int, seeds: int, controllers: list[str], true_state: bool) -> None:
    """Each seed has its own noise, and takes the next of the four plants that are 30% off in both."""
    rows = []
    for name in controllers:
        m = reactor.build()
        m.nmpc = ie.NMPC(
            plant=m.plant, horizon=horizon, uncertain=UNCERTAIN[name], **reactor.controller_options()
        )
        for seed in range(seeds):
            started, parameters = process_time(), CORNERS[seed % len(CORNERS)]
            found = batch(m, parameters, None if true_state else seed)
            rows.append({"controller": name, "seed": seed, **parameters, **found})
            print(
                pd.DataFrame(rows[-1:]).round(3).to_string(header=len(rows) == 1, index=False),
                f"{process_time() - started:.0f} s",
                flush=True,
            )
    table = pd.DataFrame(rows).groupby("controller", sort=False)
    summary = table.agg({"hours": "mean", "T_R past": "max", "T_ad past": "max", "failed": "sum"})
    print(summary.assign(**{"T_R 0.1 K past": table["T_R past"].agg(lambda past: (past > 0.1).sum())}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["peer", "study"])
    parser.add_argument("--horizon", type=int, default=20)
    parser.add_argument("--steps", type=int, default=100, help="of the comparison with do-mpc")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--controllers", nargs="+", choices=list(UNCERTAIN), default=list(UNCERTAIN))
    parser.add_argument("--true-state", action="store_true", help="run the study with no estimator")
    options = parser.parse_args()
    if options.part == "peer":
        beside_do_mpc(options.horizon, options.steps)
    else:
        study(options.horizon, options.seeds, options.controllers, options.true_state)


if __name__ == "__main__":
    main()
