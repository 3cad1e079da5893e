"""A controller's running state, and the file that holds it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.blocks.nmpc_changes import Changes
from idaes_estim.blocks.saving import read_clock, stored_clock
from idaes_estim.control.nmpc import Memory
from idaes_estim.control.offset_free import Learnt
from idaes_estim.errors import StorageError, listing
from idaes_estim.logs.clock import Clock
from idaes_estim.model.compiled import CompiledModel
from idaes_estim.model.dead_time import InputHistory
from idaes_estim.storage import PathLike, read_archive, write_archive

KIND, VERSION = "controller", 1
_LEARNT = "learnt_"


@dataclass(frozen=True)
class RunningState:
    """`last` is the time, the inputs and the clock of the last move."""

    memory: Memory
    changes: Changes
    last: tuple[float, Vector, Clock] | None


def save(path: PathLike, state: RunningState, model: CompiledModel) -> None:
    memory, last, learnt = state.memory, state.last, state.memory.learnt
    facts = {
        "inputs": memory.inputs,
        "sensors": model.tags.measured,
        "units": {tag: model.tags.units.get(tag) for tag in (*memory.inputs, *model.tags.measured)},
        "sample_time": model.sample_time,
        "states": learnt and learnt.states,
        "last": last and {"time": last[0], "clock": stored_clock(last[2])},
        "changes": state.changes.stored(stored_clock),
    }
    arrays = {"applied": memory.applied, "to_come": memory.to_come}
    arrays |= {_LEARNT + name: array for name, array in learnt.arrays.items()} if learnt else {}
    if memory.history is not None:
        arrays |= {"history_times": memory.history.times, "history_values": memory.history.values}
    write_archive(path, KIND, VERSION, facts, arrays)


def load(path: PathLike, model: CompiledModel) -> RunningState:
    _, facts, arrays = read_archive(path, KIND, VERSION)
    try:
        if reason := _misfit(facts, model):
            raise StorageError(
                f"{path} is from another plant: {reason}. Load it where it was saved, or start afresh."
            )
        learnt, last, count = None, facts["last"], len(model.tags.inputs)
        if facts["states"] is not None:
            own = {name.removeprefix(_LEARNT): a for name, a in arrays.items() if name.startswith(_LEARNT)}
            learnt = Learnt(facts["states"], facts["sensors"], own)
        applied = np.reshape(arrays["applied"], count)
        memory = Memory(facts["inputs"], applied, np.reshape(arrays["to_come"], (-1, count)), learnt)
        if "history_times" in arrays:
            values = np.reshape(arrays["history_values"], (len(arrays["history_times"]), count))
            memory = replace(memory, history=InputHistory(arrays["history_times"], values))
        last = last and (float(last["time"]), applied, read_clock(last["clock"]))
        return RunningState(memory, Changes.from_stored(facts["changes"], read_clock), last)
    except (KeyError, TypeError, ValueError):
        raise StorageError(f"{path} is damaged, or is not an idaes-estim {KIND}.") from None


def _misfit(facts: dict[str, Any], model: CompiledModel) -> str:
    tags = model.tags
    if facts["inputs"] != tags.inputs or facts["sensors"] != tags.measured:
        return f"its inputs and sensors are {listing([*facts['inputs'], *facts['sensors']])}"
    if other := [tag for tag, unit in facts["units"].items() if unit != tags.units.get(tag)]:
        return f"it has {listing(other)} in another unit"
    if facts["sample_time"] != model.sample_time:
        return f"its sample time is {facts['sample_time']:g}"
    if unknown := [name for name in facts["states"] or () if name not in model.variables.names]:
        return f"it has the states {listing(unknown)}"
    return ""
