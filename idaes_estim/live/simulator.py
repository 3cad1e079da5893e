"""A flowsheet standing in for the plant and its control system, behind an OPC UA server."""

import json
import math
from collections.abc import Callable, Sequence

import numpy as np

from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.options import parse_distributions, parse_sensor_noise, uncertain
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.errors import EvaluationError
from idaes_estim.live.server import VariableServer, node_id
from idaes_estim.studies.simulated_plant import Process

ENABLE, HEARTBEAT = "APC.ON", "APC.BEAT"
# The samples without a heartbeat after which the control system turns the switch off.
WATCHDOG = 10


class SimulatedPlant:
    """Each tag has the nodes `.TRUE`, `.EST` and `.STD`. A sensor has `.PV`, and an input `.PV` and `.SP`.

    The noise is that which `estimator` states, or none.
    """

    def __init__(
        self,
        plant: PlantModelData,
        estimator: EstimatorBlockData | None,
        server: VariableServer,
        say: Callable[[str], None],
        seed: int | None = None,
    ) -> None:
        self.server, self._say = server, say
        compilation, units = plant.compilation(up_to_date=True), plant.units()
        model = compilation.model
        process_noise, sensor_noise = (
            (estimator.config[name] if estimator else None) or {}
            for name in ("process_noise", "measurement_noise")
        )
        self._process = Process(
            model,
            model.start,
            float(plant.time_set().first()),
            uncertain(
                compilation, "process_noise", *parse_distributions(plant, "process_noise", process_noise)
            ),
            parse_sensor_noise(plant, sensor_noise, required=False),
            seed,
        )
        self._tags, self._sample_time, self._u = model.tags, model.sample_time, model.start.u
        for tag, value in zip(self._tags.inputs, self._u.tolist(), strict=True):
            server.add(f"{tag}.PV", value, units.get(tag, ""))
            server.add(f"{tag}.SP", value, units.get(tag, ""), writable=True)
        for tag in self._tags.outputs:
            for ending in ("TRUE", "EST", "STD", *(["PV"] if tag in self._tags.measured else [])):
                server.add(f"{tag}.{ending}", 0.0, units.get(tag, ""), writable=ending in ("EST", "STD"))
        server.add(ENABLE, False, writable=True)
        server.add(HEARTBEAT, 0, writable=True)
        self._beat, self._silence, self._has_failed = server.value(HEARTBEAT), 0, False
        self._show()

    def advance(self, samples: int = 1) -> None:
        """Move on under the set points as they are now."""
        wanted = [self.server.value(f"{tag}.SP") for tag in self._tags.inputs]
        self._u = np.array(
            [
                new if new is not None and math.isfinite(new) else old
                for new, old in zip(wanted, self._u, strict=True)
            ]
        )
        try:
            self._process.advance(self._u, samples * self._sample_time)
            self._show()
            self._has_failed = False
        except EvaluationError as error:
            self.server.set({f"{tag}.PV": 0.0 for tag in self._tags.measured}, "BadDeviceFailure")
            if not self._has_failed:
                self._say(f"The plant cannot be simulated under these inputs: {error}.")
            self._has_failed = True
        beat = self.server.value(HEARTBEAT)
        self._beat, self._silence = beat, self._silence + 1 if beat == self._beat else 0
        if beat and self._silence >= WATCHDOG and self.server.value(ENABLE):
            self.server.set({ENABLE: False})
            self._say(
                f"The watchdog has turned the switch off, after {WATCHDOG} samples without a heartbeat."
            )

    def switch(self, on: bool) -> None:
        """What the operator does."""
        self._silence = 0
        self.server.set({ENABLE: on})
        self._say(f"The operator has turned the switch {'on' if on else 'off'}.")

    def _show(self) -> None:
        truth, readings = self._process.read()
        tags = self._tags
        shown = dict(zip((f"{tag}.TRUE" for tag in tags.outputs), truth.tolist(), strict=True))
        measured = zip([*tags.measured, *tags.inputs], [*readings.tolist(), *self._u.tolist()], strict=True)
        self.server.set(shown | {f"{tag}.PV": value for tag, value in measured})

    def settings(self, case: str, period: float, moved: Sequence[str], port: int) -> str:
        """The TOML file of a service on this plant, with its page on `port`."""

        def entry(key: str, value: str) -> str:
            name = key if key.isascii() and key.isidentifier() else json.dumps(key, ensure_ascii=False)
            return f"{name} = {json.dumps(value, ensure_ascii=False)}"

        tags = self._tags
        lines = [entry("case", case), f"period = {period!r}", "", "[opcua]", entry("url", self.server.url)]
        lines += ["", "[read]", *(entry(tag, node_id(f"{tag}.PV")) for tag in (*tags.measured, *tags.inputs))]
        lines += ["", "[write]"]
        for tag in tags.outputs:
            lines += [entry(tag, node_id(f"{tag}.EST")), entry(f"{tag}_std", node_id(f"{tag}.STD"))]
        if moved:
            lines += [
                "",
                "[control]",
                entry("enable", node_id(ENABLE)),
                entry("heartbeat", node_id(HEARTBEAT)),
            ]
            lines += ["", "[control.moves]", *(entry(tag, node_id(f"{tag}.SP")) for tag in moved)]
        return "\n".join([*lines, "", "[page]", f"port = {port}", ""])
