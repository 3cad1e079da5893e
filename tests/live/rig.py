"""The heater's service on a plant in memory, driven cycle by cycle on a simulated clock."""

import os

import numpy as np
import pytest
from scipy.linalg import expm

from idaes_estim.live.binding import bind
from idaes_estim.live.link import LinkError, Reading, Snapshot
from idaes_estim.live.service import Clocks, Service
from idaes_estim.live.settings import read_settings

PASSWORD = "correct horse"
SETTINGS = """case = "heater.py"
state = "state"

[opcua]
url = "opc.tcp://127.0.0.1:4840"

[read]
T = "ns=2;s=T.PV"
C = "ns=2;s=C.PV"
heat = "ns=2;s=heat.SP"
feed = "ns=2;s=feed.PV"

[write]
wall = "ns=2;s=wall.EST"
wall_std = "ns=2;s=wall.STD"

[control]
enable = "ns=2;s=ON"
heartbeat = "ns=2;s=BEAT"
moves = { heat = "ns=2;s=heat.SP" }
"""
NODES = [
    dict(zip(("name", "value", "unit", "writable", "kind"), node, strict=True))
    for node in [
        ("T.PV", 86.0, "°F", True, "Double"),
        ("C.PV", 3.0, "", True, "Double"),
        ("feed.PV", 20, "", False, "Int16"),
        ("heat.SP", 10_000.0, "W", True, "Float"),
        ("wall.EST", 0.0, "°F", True, "Double"),
        ("wall.STD", 0.0, "°F", True, "Double"),
        ("ON", False, "", True, "Boolean"),
        ("BEAT", 0, "", True, "Int16"),
        ("text", "hot", "", True, "String"),
        ("pressure", 1.0, "bar", False, "Double"),
        ("bare", 10_000.0, "", True, "Double"),
        ("locked", 1.0, "", False, "Double"),
    ]
]
# The heater's T, wall, C, heat and feed over one sample, in closed form.
_RATES = [[-0.02, 0.01, 0, 0, 0.01], [0.02, -0.02, 0, 0.02, 0], [0.0005, 0, -0.005, 0, 0], [0] * 5, [0] * 5]
STEP = expm(10 * np.array(_RATES))


def skip_or_fail(reason):
    """`.ci/run` installs what these tests need, so there they must not be skipped."""
    (pytest.fail if os.environ.get("IDAES_ESTIM_LIVE_TOOLS") else pytest.skip)(reason)


def settings_in(folder, text=SETTINGS):
    (folder / "loop.toml").write_text(text, encoding="utf-8")
    return read_settings(folder / "loop.toml")


class Rig:
    """It is the service's link too. `forced` readings take the place of the plant's."""

    def __init__(self, model, folder, text=SETTINGS):
        self.model, self.folder, self.text = model, folder, text
        self.x, self.random = np.array([30.0, 40.0, 3.0, 10.0, 20.0]), np.random.default_rng(1)
        self.monotonic, self.epoch, self.server_offset = 0.0, 1.8e9, 0.0
        self.enable, self.enable_at_write, self.setpoint = Reading(0.0), None, None
        self.forced, self.refused, self.is_down, self.is_new = {}, {}, False, True
        self.moves, self.published, self.beats, self.said = [], [], 0, []
        (folder / "state").mkdir(exist_ok=True)
        self.start()

    def start(self):
        self.model.estimator.reset()
        self.model.nmpc.reset()
        self.is_new = True
        loop = bind(settings_in(self.folder, self.text), self.model.estimator, self.model.nmpc)
        clocks = Clocks(lambda: self.epoch + self.monotonic, lambda: self.monotonic)
        self.service = Service(loop, self, self.said.append, clocks)

    def close(self):
        """As a kill: nothing more is saved."""
        self.service.state.recorder.close()

    @property
    def now(self):
        return 1.8e9 + self.monotonic + self.server_offset

    def wait(self, periods):
        self.x = np.linalg.matrix_power(STEP, periods) @ self.x
        self.monotonic += 10.0 * periods

    def run(self, count=1):
        for _ in range(count):
            self.wait(1)
            cycle = self.service.cycle()
        return cycle

    def read(self):
        if self.is_down:
            self.is_new = True
            raise LinkError("down")
        T, _, C, heat, feed = self.x + self.random.normal(size=5) * [0.1, 0, 0.02, 0, 0]
        readings = {"T": Reading(T, self.now), "C": Reading(C, self.now)}
        readings |= {"heat": Reading(heat, 0.0), "feed": Reading(feed, 0.0)}
        node = Reading(heat if self.setpoint is None else self.setpoint)
        is_first, self.is_new = self.is_new, False
        return Snapshot(self.now, readings | self.forced, self.enable, {"heat": node}, is_first)

    def read_enable(self):
        return self.enable_at_write or self.enable

    def write_moves(self, moves):
        if not self.refused:
            self.moves.append(moves["heat"].value)
            self.x[3], self.setpoint = self.moves[-1], None
        return self.refused

    def publish(self, estimates, quality, beat):
        self.published.append((dict(estimates), quality))
        self.beats += beat
        return {}
