"""The page's picture: recent samples and estimates, the plan, the limits and the set points."""

from collections.abc import Mapping
from datetime import datetime
from math import isfinite, nan
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from idaes_estim.live.binding import Loop
from idaes_estim.live.guard import by_tag, value_at
from idaes_estim.live.service import CONTROLLING, Latest
from idaes_estim.logs.history import read_history
from idaes_estim.results import plotting

_CYCLES, _USUAL_PANELS = 240, 12
_BLUE, _RED, _GREEN = plotting.COLOURS[:3]


def limits_at(loop: Loop, latest: Latest) -> dict[Any, tuple[float, float]]:
    """The controller's bounds at the last cycle, with NaN for an open side."""
    if loop.controller is None or loop.guard is None or latest.stamp is None:
        return {}
    found = {
        tag: (value_at(lower, latest.stamp, nan), value_at(upper, latest.stamp, nan))
        for tag, (lower, upper) in by_tag(loop.controller, "bounds").items()
    }
    for tag, (lower, upper) in loop.guard.bounds(latest.cycle.time, latest.stamp).items():
        found[tag] = lower if isfinite(lower) else nan, upper if isfinite(upper) else nan
    return found


def plot_trends(loop: Loop, latest: Latest, history: Path, units: Mapping[str, str], path: Path) -> None:
    plant, limits = loop.estimator.config.plant, limits_at(loop, latest)
    setpoints = by_tag(loop.controller, "setpoints") if loop.controller else {}
    by_interest = dict.fromkeys([*setpoints, *limits, *loop.settings.write, *plant.tags])
    tags = loop.settings.trends or [tag for tag in by_interest if tag in plant.tags][:_USUAL_PANELS]
    past = read_history(
        history, tags=plotting.choose_tags(list(dict.fromkeys(tags)), plant.tags), last=_CYCLES
    )
    now = pd.Timestamp(datetime.fromtimestamp(latest.cycle.unix_time))

    def dates(periods: np.ndarray) -> pd.DatetimeIndex:
        """Counted back from now, so that a step of the clock does not fold the axis."""
        return now + pd.to_timedelta(periods * loop.period, unit="s")

    index = dates(past.cycles["cycle"].to_numpy() - latest.cycle.number)
    plan = latest.move.prediction if latest.move is not None and latest.move.ok else pd.DataFrame()
    if len(plan) < 2:
        plan = pd.DataFrame()
    else:
        ahead = np.asarray((plan.index - plan.index[0]) / (plan.index[1] - plan.index[0]))
        plan = plan.set_axis(dates(ahead))
    figure, axes = plotting.panels(list(past.mean), units, index, path)
    for tag, panel in axes.items():
        is_input = tag in plant.config.inputs
        mean, std = past.mean[tag].set_axis(index), past.std[tag].set_axis(index)
        lines = [mean]
        if is_input:
            # What is read at a cycle has acted until then.
            panel.step(index, past.readings[tag], where="pre", color="0.2", linewidth=1.2)
        else:
            plotting.draw_band(panel, mean, std, "estimate", _BLUE)
            if tag in past.readings:
                plotting.draw_samples(panel, past.readings[tag].set_axis(index))
        if tag in plan:
            label = "plan" if latest.cycle.mode == CONTROLLING else "plan, not applied"
            style = "steps-post" if is_input else "default"
            panel.plot(plan.index, plan[tag], "--", color=_GREEN, drawstyle=style, label=label)
            lines.append(plan[tag])
        wanted = setpoints.get(tag)
        ends = wanted if isinstance(wanted, tuple) else () if isinstance(wanted, list) else (wanted,)
        targets = [value_at(end, latest.stamp, nan) for end in ends] if latest.stamp is not None else []
        for levels, label, colour in ((limits.get(tag, ()), "limit", _RED), (targets, "set point", "black")):
            for level in filter(isfinite, levels):
                panel.axhline(level, color=colour, linestyle=":", linewidth=1.3, label=label)
                lines.append(pd.Series([level]))
        panel.axvline(now, color="0.6", linewidth=0.8)
        plotting.zoom_past_start(panel, lines, [(mean, std)])
    plotting.finish(figure, path)
