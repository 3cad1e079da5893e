"""Box-Jenkins coefficients by AM-MI-GELS, checked against a direct search for the least forecast error.

The recursion can settle far from the best fit, above all on plants that are slow beside their sampling.
"""

from dataclasses import replace

import numpy as np

from idaes_estim.arrays import Matrix, Vector
from idaes_estim.errors import LogError
from idaes_estim.identification import gels
from idaes_estim.identification.auxiliary import AuxiliaryModel, is_admissible
from idaes_estim.identification.forecaster import DIVERGED, Forecaster
from idaes_estim.identification.model import SwitchedModel

# The search replaces the recursion's result only if it lowers the log of the error variance by this much.
_CLEAR_GAIN = 0.05
_MOST_STEPS, _CHECK_ROWS = 40, 1500


def fit_box_jenkins(
    record: AuxiliaryModel, arx: SwitchedModel, innovations: int, scaled: Matrix
) -> tuple[SwitchedModel, list[str]]:
    """The model with `arx`'s modes, and any note for the user. `scaled` holds the record's signals."""
    coefficients, notes = gels.estimate(record, innovations), []
    searches = [_descend(record, start) for start in (coefficients, _from_arx(record, arx.coefficients))]
    least, best = min(searches, key=lambda search: search[0])
    gain = min(_evaluate(record, coefficients)[0] - least, 100)
    if gain > _CLEAR_GAIN:
        coefficients = best
        notes.append(
            f"AM-MI-GELS stopped at {np.exp(gain / 2):.3g} times the least forecast error, "
            "so the parameters are those of a Gauss-Newton search."
        )
    _, regressors, errors = _evaluate(record, coefficients)
    variances, jacobian = record.variances(errors), record.jacobian(coefficients, regressors)
    by_row = record.active @ variances
    # Each estimate makes the errors orthogonal to some instruments, which gives a sandwich covariance.
    # The recursion's P is no covariance: it counts each sample several times.
    instruments = jacobian * _precisions(record, errors)[:, None] if notes else record.by_mode(regressors)
    ridge = (1.0 if notes else variances.max()) * np.eye(coefficients.size)
    bread = np.linalg.inv(instruments.T @ jacobian + ridge)
    whole = bread @ ((instruments.T * by_row) @ instruments + ridge @ ridge) @ bread.T
    blocks = np.einsum("kikj->kij", whole.reshape(*coefficients.shape, *coefficients.shape))
    model = replace(
        arx,
        structure=record.structure,
        coefficients=coefficients,
        covariances=blocks.copy(),
        variances=variances,
    )
    _check_forecasts(model, arx, scaled[: np.flatnonzero(record.active.any(axis=1))[:_CHECK_ROWS][-1] + 1])
    return model, notes


def _check_forecasts(model: SwitchedModel, arx: SwitchedModel, scaled: Matrix) -> None:
    """The fit knew each row's mode. A forecast does not, and a wrong guess lingers in x and w."""

    def error(model: SwitchedModel) -> float:
        statuses, (weights, means, _, _) = Forecaster(model).sweep(scaled, np.full(len(scaled), -1))
        squares = np.square(scaled[:, 0] - (weights * means).sum(axis=1))
        return np.inf if (statuses == DIVERGED).any() else float(np.sqrt(np.nanmean(squares)))

    # Without C the model does not follow the measured output, so it need only stay within its range.
    if not error(model) < (max(2 * error(arx), 0.01) if model.structure.nc else 2.0):
        raise LogError(
            f"A Box-Jenkins model of these orders forecasts {model.structure.output!r} far worse than ARX. "
            "Raise nc to na, ask for fewer modes, or leave out nc and nd to get ARX."
        )


def _from_arx(record: AuxiliaryModel, arx: Matrix) -> Matrix:
    """ARX is the Box-Jenkins model with C = A and D = 1. Unstable poles are drawn in."""
    structure = record.structure
    start, shared = np.pad(arx, ((0, 0), (0, structure.nc + structure.nd))), structure.na <= structure.nc
    for row in start:
        if shared:
            row[structure.n_plant :][: structure.na] = row[: structure.na]
        while not is_admissible(structure, row):
            row[: structure.na] *= 0.99 ** np.arange(1, structure.na + 1)
    return start


def _evaluate(record: AuxiliaryModel, coefficients: Matrix) -> tuple[float, Matrix, Vector]:
    with np.errstate(all="ignore"):  # Switching among stable modes can still diverge.
        regressors, errors = record.sweep(coefficients)
        loss = np.average(np.log(record.variances(errors)), weights=record.active.sum(axis=0))
    return float(loss) if np.isfinite(loss) else np.inf, regressors, errors


def _precisions(record: AuxiliaryModel, errors: Vector) -> Vector:
    return record.active @ (1 / record.variances(errors))


def _descend(record: AuxiliaryModel, coefficients: Matrix) -> tuple[float, Matrix]:
    """Levenberg-Marquardt steps on the likelihood."""
    (loss, regressors, errors), damping = _evaluate(record, coefficients), 1e-8
    for _ in range(_MOST_STEPS if np.isfinite(loss) else 0):
        jacobian = record.jacobian(coefficients, regressors)
        weighted = jacobian.T * _precisions(record, errors)
        normal, gradient, before = weighted @ jacobian, weighted @ errors, loss
        while damping < 1e3 and loss == before:
            step = np.linalg.solve(normal + np.diag(damping * normal.diagonal() + 1e-9), gradient)
            trial, damping = coefficients + step.reshape(coefficients.shape), damping * 10
            if all(is_admissible(record.structure, row) for row in trial):
                outcome = _evaluate(record, trial)
                if outcome[0] < loss:
                    (loss, regressors, errors), coefficients, damping = outcome, trial, damping / 100
        if before - loss < 1e-4:
            break
    return loss, coefficients
