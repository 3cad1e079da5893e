"""`smooth`, for every estimator block."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from idaes_estim.arrays import Indices, Matrix
from idaes_estim.blocks.session import Session
from idaes_estim.blocks.side_run import side_run
from idaes_estim.errors import LogError
from idaes_estim.estimators.smoother import Filtered, Smoother
from idaes_estim.model.chart import Point
from idaes_estim.results.estimates import Estimates
from idaes_estim.runtime.screening import FOLLOWED, WILD
from idaes_estim.runtime.state import Cover

MOST_BYTES = 4 * 2**30
_BYTES_A_ROW = 1000


def _own_copy(point: Point, cov: Matrix) -> tuple[Point, Matrix]:
    """They may be views, which would keep all the rest of a belief alive."""
    return replace(point, x=point.x.copy(), z=point.z.copy()), cov.copy()


def smooth(session: Session, log: pd.DataFrame, progress: Callable[[], object] | None) -> Estimates:
    start = session.estimator.model.start
    most = MOST_BYTES // (8 * (len(start.x) ** 2 + len(start.z)) + _BYTES_A_ROW)
    if isinstance(log, pd.DataFrame) and len(log) > most:
        raise LogError(
            f"smooth keeps a covariance for each row, which allows {most:,} rows of this plant, not "
            f"{len(log):,}. Smooth the log in overlapping parts."
        )
    run = side_run(session, log, _own_copy, progress)
    filtered, ok = run.estimates, run.estimates.ok.to_numpy()
    # The model does not explain a failed step or a lasting change, so nothing is carried back across one.
    fresh = ~ok | filtered.status.str.contains(FOLLOWED, regex=False).to_numpy()
    innovations = filtered.innovations.to_numpy(), filtered.innovation_std.to_numpy()
    covers = [cover or Cover() for cover in run.covers]
    bounds = [
        run.runner.bounds.without(cover.released).bounds if run.estimator.keeps_bounds else None
        for cover in covers
    ]
    forward = Filtered(
        run.times, run.kept, run.believed, *innovations, fresh, [c.added_noise for c in covers], bounds
    )
    mean, std, failed = Smoother(run.estimator)(forward, progress)
    for k, cover in enumerate(covers):
        # Smoothing settles a spike. Any other doubt stands.
        if cover.added_variance is not None and WILD not in filtered.status.iloc[k]:
            std[k] = np.sqrt(std[k] ** 2 + cover.added_variance)
    outputs, smoothed = run.estimator.model.tags.outputs, (ok & np.isfinite(mean + std).all(axis=1))[:, None]
    frames = filtered.mean.copy(), filtered.std.copy()
    for frame, values in zip(frames, (mean, std), strict=True):
        frame[outputs] = np.where(smoothed, values, frame[outputs])
    status = filtered.status.mask(failed & ok, "failed: the model cannot be followed back; filtered only")
    tables = {"mean": frames[0], "std": frames[1], "status": status, "ok": filtered.ok & ~failed}
    tables |= {name: getattr(filtered, name) for name in ("samples", "innovations", "innovation_std")}
    if run.as_logged is not None:
        tables = _on_logged_rows(tables, outputs, *run.as_logged)
    if len(run.index) < len(tables["ok"]):
        tables = {name: table.loc[run.index] for name, table in tables.items()}
    return replace(filtered, method=f"{filtered.method} smoother", **tables)


def _on_logged_rows(
    felt: dict[str, pd.DataFrame], outputs: list[str], logged: Estimates, places: Indices
) -> dict[str, pd.DataFrame]:
    """With dead time, the smoothed outputs beside the inputs, readings and notes as they were logged."""
    felt = {name: table.iloc[places].set_axis(logged.mean.index) for name, table in felt.items()}
    tables = {name: getattr(logged, name).copy() for name in felt}
    for name in ("mean", "std"):
        tables[name][outputs] = felt[name][outputs]
    tables["status"] = logged.status.mask(logged.ok & ~felt["ok"], felt["status"])
    tables["ok"] = logged.ok & felt["ok"]
    return tables
