"""The errors that a user can cause."""

from collections.abc import Iterable
from difflib import get_close_matches


class EstimationError(Exception):
    """Base of every error that a change to the model, the options or the data can cure.

    Example::

        try:
            m.fs.estimator.run(log)
        except ie.EstimationError as error:
            print(error)
    """


class DistributionError(EstimationError, ValueError):
    """The numbers given do not describe a probability distribution.

    Example::

        ie.Gaussian(mean=0, std=-1)  # Raises DistributionError.
    """


class LogError(EstimationError):
    """A log cannot be read, or lacks what a run needs.

    Example::

        ie.read_log("absent.csv")  # Raises LogError.
    """


class TagError(EstimationError, LookupError):
    """A name is neither a tag nor a component of the flowsheet.

    Example::

        estimate["no such tag"]  # Raises TagError.
    """


class FlowsheetError(EstimationError):
    """The flowsheet cannot be compiled.

    Example::

        m.fs.tank.volume.unfix()
        m.fs.plant.report()  # Raises FlowsheetError.
    """


class EvaluationError(EstimationError):
    """The model's equations cannot be solved at the given state and inputs.

    Example::

        try:
            ie.simulate(m.fs.plant, steps=100)
        except ie.EvaluationError as error:
            print(error)
    """


class PropertyError(EvaluationError, ValueError):
    """A fluid or one of its properties is unknown, or a state is outside the fluid's range.

    Example::

        try:
            pyo.value(steam[0].temperature)
        except ie.PropertyError as error:
            print(error)
    """


class StorageError(EstimationError):
    """A stored file is missing, damaged, of another kind, or does not fit what it is loaded into.

    Example::

        m.fs.estimator.load("another-plant.npz")  # Raises StorageError.
    """


class TrainingError(EstimationError):
    """No trustworthy network can be trained from this plant or these records.

    Example::

        ie.train_lox(record.head(10), inputs=["u"], measured=["y"])  # Raises TrainingError.
    """


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    names = [str(name) for name in names]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists them."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(str(name).casefold(), by_folded, n=3, cutoff=0.5)
    if nearest:
        return f"Did you mean {' or '.join(repr(by_folded[match]) for match in nearest)}?"
    return f"Choose from {listing(by_folded.values(), most=20)}." if by_folded else "There are none."
