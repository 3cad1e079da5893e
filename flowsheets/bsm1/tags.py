"""The plant's tags. A suffix gives the place: 0 influent, 1 to 5 the tanks, e effluent, u underflow."""

from collections.abc import Iterable
from typing import Any

from . import reactions
from .evaluation import RATES
from .properties import COMPONENTS, SOLUBLES, concentration
from .settler import BOTTOM, TOP
from .sewage import PRESENT

_ALWAYS = slice(None)


def has_pi_loops(fs: Any) -> bool:
    return fs.component("oxygen_loop") is not None


def knows_influent(fs: Any) -> bool:
    return fs.component("sewage") is None


def _influent(fs: Any, components: Iterable[str]) -> dict[str, Any]:
    return {f"{j}_0": concentration(fs.influent, j, _ALWAYS) for j in components}


def composition_tags(fs: Any) -> dict[str, Any]:
    """The influent's concentrations, if they are given from outside."""
    return _influent(fs, COMPONENTS if knows_influent(fs) else ())


def _handles(fs: Any) -> dict[str, Any]:
    return {f"KLa_{k}": tank.KLa for k, tank in fs.tank.items()} | {
        "Q_a": fs.recycle_splitter.recycle_state[:].flow_vol,
        "Q_r": fs.sludge_splitter.recycle_state[:].flow_vol,
        "Q_w": fs.sludge_splitter.waste_state[:].flow_vol,
    }


def _moved_by_loops(fs: Any) -> tuple[str, ...]:
    return (f"KLa_{fs.tanks.last()}", "Q_a") if has_pi_loops(fs) else ()


def input_tags(fs: Any) -> dict[str, Any]:
    tags = {"Q_0": fs.influent.flow_vol} | composition_tags(fs)
    tags |= {tag: handle for tag, handle in _handles(fs).items() if tag not in _moved_by_loops(fs)}
    if has_pi_loops(fs):
        for name, loop in (("S_O", fs.oxygen_loop), ("S_NO", fs.nitrate_loop)):
            tags |= {f"{name}_setpoint": loop.setpoint, f"{name}_noise": loop.noise}
    return tags


def output_tags(fs: Any) -> dict[str, Any]:
    tags: dict[str, Any] = {}
    settler = fs.settler
    for k, tank in fs.tank.items():
        tags |= {f"{j}_{k}": concentration(tank, j, _ALWAYS) for j in COMPONENTS}
        tags[f"TSS_{k}"] = tank.outlet_state[:].TSS
    for place, layer, stream in (("e", TOP, settler.effluent_state), ("u", BOTTOM, settler.underflow_state)):
        for j in COMPONENTS:
            held = j in SOLUBLES
            tags[f"{j}_{place}"] = (
                concentration(settler, j, _ALWAYS, layer) if held else stream[:].conc_mass_comp[j]
            )
        tags[f"TSS_{place}"] = settler.solids[:, layer]
    tags |= {f"TSS_layer_{layer}": settler.solids[:, layer] for layer in range(TOP + 1, BOTTOM)}
    effluent, influent = settler.effluent_state, fs.influent.properties
    tags |= {"Q_e": effluent[:].flow_vol, "COD_e": effluent[:].COD, "TKN_e": effluent[:].TKN}
    tags |= {"N_tot_e": effluent[:].N_tot, "TSS_0": influent[:].TSS, "COD_0": influent[:].COD}
    tags |= {name: fs.component(name) for name in ("BOD5_e", *RATES, "solids_wasted", "solids_held")}
    tags |= _influent(fs, () if knows_influent(fs) else PRESENT)
    return tags | {tag: _handles(fs)[tag] for tag in _moved_by_loops(fs)}


def constant_tags(fs: Any) -> dict[str, Any]:
    kinetics = {name: fs.reactions.component(name) for name in reactions.CONSTANTS}
    return kinetics | {name: fs.settler.component(name) for name in ("v_0", "r_h", "r_p", "f_ns")}
