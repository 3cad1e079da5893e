"""The live service on loopback, against asyncua's server.

    python -m benchmarks.live soak [CYCLES [MINUTES]]   # faults and kills; 50 000 cycles by default
    python -m benchmarks.live tags                      # the cost of a cycle with 500 tags

The soak runs the service in a process of its own, in step with the plant and on a simulated clock. It forks
that process, so that a restart costs no imports, and therefore needs Linux or macOS.
"""

import multiprocessing
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from asyncua.common.callback import CallbackType

import idaes_estim as ie
from idaes_estim.live.binding import bind
from idaes_estim.live.opcua import OpcUaLink
from idaes_estim.live.server import VariableServer
from idaes_estim.live.service import Clocks, Service
from idaes_estim.live.settings import read_settings
from idaes_estim.live.simulator import ENABLE, HEARTBEAT, SimulatedPlant
from idaes_estim.live.state import own_folder
from tests.live import heater
from tests.plants import ode

PERIOD, KILLS = 10.0, 20
READ = ("T.PV", "C.PV", "heat.PV", "feed.PV")


def run_service(model, pipe):
    """Do a cycle whenever the clocks' readings arrive."""
    path, wall, monotonic = pipe.recv()
    settings = read_settings(path)
    loop = bind(settings, model.estimator, model.nmpc)
    with own_folder(settings.state):
        service = Service(loop, OpcUaLink(loop), lambda text: None, Clocks(lambda: wall, lambda: monotonic))
        pipe.send("ready")
        while readings := pipe.recv():
            wall, monotonic = readings
            cycle = service.cycle()
            pipe.send((cycle.number, cycle.mode, bool(cycle.troubles), cycle.estimates.get("wall")))
        service.close()


class Witness:
    """Judges each write as the server receives it."""

    def __init__(self, server):
        self.server, self.counts = server, Counter()
        server.server.subscribe_server_callback(CallbackType.PreWrite, self.see)

    def see(self, event, _):
        for write in event.request_params.NodesToWrite if event.is_external else ():
            name = write.NodeId.Identifier
            if name == HEARTBEAT:
                self.counts["heartbeats with a bad switch or moved input"] += self._is_bad(ENABLE, "heat.PV")
            elif name == "wall.EST" and write.Value.StatusCode.is_good():
                self.counts["good estimates beside a bad value"] += self._is_bad(*READ)
            elif name == "heat.SP":
                value, (lower, upper) = write.Value.Value.Value, heater.BOUNDS
                self.counts["moves"] += 1
                self.counts["moves while disabled"] += self.server.value(ENABLE) is not True
                self.counts["moves outside bounds"] += not lower <= value <= upper
                step = abs(value - self.server.value("heat.SP"))
                self.counts["moves past the rate limit"] += step > heater.RATE * (1 + 1e-12)

    def _is_bad(self, *names):
        return any(value is None or not abs(value) < 9000 for value in map(self.server.value, names))


def drop_connections(server):
    async def drop():
        for transport in list(server.server.iserver.asyncio_transports):
            transport.abort()

    server.loop.run(drop())


def soak(folder, cycles=50_000, minutes=60):
    deadline = time.monotonic() + 60 * minutes
    model, random, context = heater.build(), np.random.default_rng(0), multiprocessing.get_context("fork")
    model.nmpc.step(model.estimator.step(u_prev={"heat": 10, "feed": 20}, y={}))
    model.nmpc.reset()
    model.estimator.reset()
    # Each life of the service is forked before the server's thread and sockets exist.
    pipes = [context.Pipe() for _ in range(KILLS + 1)]
    lives = [context.Process(target=run_service, args=(model, end), daemon=True) for _, end in pipes]
    for life in lives:
        life.start()
    clock = {"true": 1.8e9, "server": 0.0, "service": 0.0}
    server = VariableServer(0, lambda: clock["true"] + clock["server"])
    plant = SimulatedPlant(model.plant, model.estimator, server, lambda text: None, seed=0)
    server.start()
    path, witness = folder / "soak.toml", Witness(server)
    path.write_text("keep_days = 100\n" + plant.settings("heater.py", PERIOD, ["heat"], 0))

    def now():
        return clock["true"] + clock["service"], clock["true"]

    def next_life():
        life, (pipe, _) = lives.pop(), pipes.pop()
        pipe.send((path, *now()))
        pipe.recv()
        return life, pipe

    # The kills come in the first fifth, so that the rest shows the memory of one process.
    kills = set(random.choice(np.arange(20, cycles // 5), KILLS, replace=False).tolist())
    (life, pipe), counts, done, memory, errors = next_life(), witness.counts, [], [], []
    down, bad, bad_node, is_on, duration = 0, 0, "", True, 0.01
    for k in range(cycles):
        if time.monotonic() > deadline:
            cycles = k
            break
        clock["true"] += PERIOD
        draw = random.random(7)
        if draw[0] < 1 / 300:
            server.set({"feed.SP": random.choice([-25.0, 10.0, 20.0, 50.0]).item()})
        if draw[1] < (1 / 200 if is_on else 1 / 20):
            is_on = not is_on
        if draw[2] < 1 / 500:
            clock[random.choice(["server", "service"])] += random.choice([-3600, -40, 40, 3600])
            counts["clock steps"] += 1
        plant.advance()
        server.set({ENABLE: is_on})
        if draw[3] < 1 / 100:
            bad, bad_node = random.integers(1, 12), random.choice([*READ, ENABLE])
        if bad:
            bad -= 1
            counts["bad values"] += 1
            if bad_node != ENABLE and draw[4] < 0.3:
                server.set({str(bad_node): random.choice([np.nan, np.inf, 1e38, -9999.0]).item()})
            else:
                value = True if bad_node == ENABLE else 0.0
                server.set({str(bad_node): value}, "BadSensorFailure" if draw[4] < 0.6 else "Uncertain")
        if down:
            down -= 1
            if not down:
                server.start()
        elif draw[5] < 1 / 1000:
            server.stop()
            down = random.integers(1, 20)
            counts["server restarts"] += 1
        started = time.perf_counter()
        pipe.send(now())
        if k in kills or draw[6] < 1 / 200:
            pipe.poll(random.random() * duration)  # Somewhere in the middle of the cycle.
            if k in kills:
                life.kill()
                life.join()
            drop_connections(server)
            counts["kills" if k in kills else "dropped connections"] += 1
            if k in kills:
                life, pipe = next_life()
                continue
        if not pipe.poll(120):
            raise RuntimeError(f"the service has ended or hangs at cycle {k}")
        number, mode, troubled, wall = pipe.recv()
        duration += 0.1 * (time.perf_counter() - started - duration)
        done.append(number)
        counts[f"cycles {mode}"] += 1
        counts["cycles without a heartbeat"] += troubled
        if wall:
            errors.append(abs(wall[0] - server.value("wall.TRUE")) / wall[1])
        if (k + 1) % (cycles // 20) == 0:
            memory.append(round(psutil.Process(life.pid).memory_info().rss / 2**20, 1))
            print(f"{k + 1} cycles, {memory[-1]} MB, {dict(counts)}", file=sys.stderr, flush=True)
    pipe.send(None)
    life.join()
    server.close()
    history = folder / "soak-state" / "history.sqlite"
    with closing(sqlite3.connect(history)) as database:
        recorded = {number for (number,) in database.execute("SELECT cycle FROM cycles")}
        integrity = database.execute("PRAGMA integrity_check").fetchone()[0]
    for name, count in sorted(counts.items()):
        print(f"{name}: {count}")
    print(f"cycles: {cycles}, of which {cycles - len(recorded)} are not in the history ({integrity})")
    print(f"completed cycles that are not in the history: {len(set(done) - recorded)}")
    print(f"rows that read_log gives: {len(ie.read_log(history))}")
    print(f"the hidden state is within 3 standard deviations in {np.mean(np.array(errors) < 3):.2%}")
    print(f"memory of the last process, at each twentieth of the run: {memory[4:]} MB")


def tags(folder, sensors=480, cycles=300):
    """A plant of 500 tags. Its sensors and inputs are read, and 250 tags written with their error bars."""
    inputs = {f"u{j}": 1.0 for j in range(10)}
    model = ode(
        {f"x{j}": 1.0 for j in range(10)},
        lambda v: {f"x{j}": (v[f"u{j}"] - v[f"x{j}"]) / 5 for j in range(10)},
        inputs=inputs,
        outputs={f"y{i}": lambda v, i=i: (1 + i / 100) * v[f"x{i % 10}"] for i in range(sensors)},
        measured=[f"y{i}" for i in range(sensors)],
    )
    noise = dict.fromkeys(model.plant.config.measured, 0.01)
    model.estimator = ie.EKF(plant=model.plant, measurement_noise=noise)
    model.nmpc = ie.NMPC(plant=model.plant, horizon=5, setpoints={f"x{j}": 1.2 for j in range(10)})
    with closing(VariableServer(0)) as server:
        plant = SimulatedPlant(model.plant, model.estimator, server, print, seed=0)
        server.start()
        server.set({ENABLE: True})
        (path := folder / "tags.toml").write_text(plant.settings("tags.py", 10.0, list(inputs), 0))
        settings = read_settings(path)
        settings = replace(settings, write=dict(list(settings.write.items())[:500]))
        print(f"{len(settings.read)} nodes are read, {len(settings.write)} written and {len(inputs)} moved")
        loop, spent = bind(settings, model.estimator, model.nmpc), Counter()
        for block in (model.estimator, model.nmpc):
            block.step = timed(block.step, spent)

        async def server_time():
            return time.thread_time()

        with own_folder(settings.state), closing(OpcUaLink(loop)) as link:
            service, costs = Service(loop, link, lambda text: None), []
            for _ in range(cycles):
                plant.advance()
                spent.clear()
                before = time.process_time() - server.loop.run(server_time())
                cycle = service.cycle()
                costs.append(time.process_time() - server.loop.run(server_time()) - before - spent["steps"])
                assert cycle.mode == "controlling", cycle.troubles
            service.close()
    costs = 1000 * np.array(costs[1:])
    size = (settings.state / "history.sqlite").stat().st_size / cycles
    print(
        f"processor time beyond the estimator and controller, without the server's: "
        f"median {np.median(costs):.1f} ms, "
        f"mean {costs.mean():.1f} ms, most {costs.max():.1f} ms; history {size / 1000:.1f} kB a cycle"
    )


def timed(step, spent):
    def wrapped(*arguments, **options):
        started = time.thread_time()
        result = step(*arguments, **options)
        spent["steps"] += time.thread_time() - started
        return result

    return wrapped


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        if sys.argv[1:] == ["tags"]:
            tags(Path(temporary))
        elif sys.argv[1:2] == ["soak"]:
            soak(Path(temporary), *map(int, sys.argv[2:4]))
        else:
            sys.exit(__doc__)
