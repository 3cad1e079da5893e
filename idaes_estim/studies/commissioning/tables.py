"""A trial's rows as a `Simulation`, labelled by tag and time."""

import numpy as np
import pandas as pd

from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.nmpc import NMPCData
from idaes_estim.results.estimates import Estimates
from idaes_estim.results.simulation import Simulation
from idaes_estim.studies.commissioning.trial import Trial
from idaes_estim.studies.simulation import control_record


def as_simulation(
    trial: Trial, estimator: EstimatorBlockData | None, controller: NMPCData | None
) -> Simulation:
    """The log has the inputs as commanded, and each reading at the time when it was sampled."""
    conditions, rows = trial.conditions, trial.rows
    index, tags = conditions.index[: len(rows)], conditions.plant.model.tags

    def frame(field: str, columns: list[str]) -> pd.DataFrame:
        values = np.reshape([getattr(row, field) for row in rows], (len(rows), len(columns)))
        if field in ("commanded", "applied") and len(rows):
            ramped = conditions.plant.model.ramped  # A log has these where they are, not where they go.
            values[:, ramped] = np.vstack([conditions.start.u, values[:-1]])[:, ramped]
        return pd.DataFrame(values, index, columns)

    log = frame("commanded", tags.inputs).join(frame("readings", tags.measured))
    outputs = conditions.plant.original.model.tags.outputs
    truth = frame("truth", tags.outputs)[outputs].join(frame("applied", tags.inputs))
    control = None
    if controller is not None:
        moves = [row.move for row in rows if row.move is not None]
        statuses, good = [move.status for move in moves], [move.ok for move in moves]
        control = control_record(
            controller, index, conditions.times[: len(rows)], statuses, np.array(good, bool)
        )
    estimates = None if estimator is None else _estimates(trial, estimator, log)
    return Simulation(log, truth, tags.inputs, conditions.plant.plant.units(), estimates, control)


def _estimates(trial: Trial, estimator: EstimatorBlockData, log: pd.DataFrame) -> Estimates:
    plant = estimator.config.plant
    tags = plant.compiled.tags
    records = [row.estimate.record for row in trial.rows if row.estimate is not None]

    def frame(field: str, columns: list[str]) -> pd.DataFrame:
        values = [np.broadcast_to(getattr(record, field), len(columns)) for record in records]
        return pd.DataFrame(np.reshape(values, (len(records), len(columns))), log.index, columns)

    return Estimates(
        mean=frame("mean", tags.outputs).join(log[tags.inputs]),
        std=frame("std", tags.outputs).join(0 * log[tags.inputs]),
        status=pd.Series([record.status for record in records], log.index, str, "status"),
        ok=pd.Series([record.ok for record in records], log.index, bool, "ok"),
        samples=log[tags.measured],
        innovations=frame("innovation", tags.measured),
        innovation_std=frame("innovation_std", tags.measured),
        inputs=tags.inputs,
        units=plant.units(),
        method=estimator.METHOD,
        screened=estimator.config.screening,
    )
