"""`train_lox`: a Neural LOX network from a flowsheet, or from records of the true states."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from math import comb
from typing import Any

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.blocks.base import OptionError, checked
from idaes_estim.blocks.domains import flag, number, one_of, whole
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.errors import TrainingError, listing
from idaes_estim.lox.calibration import calibrate
from idaes_estim.lox.network import LOXNetwork
from idaes_estim.lox.observer import Observer
from idaes_estim.lox.records import Scaling
from idaes_estim.lox.training.data import Material, check_records
from idaes_estim.lox.training.episodes import Lesson
from idaes_estim.lox.training.from_plant import simulated
from idaes_estim.lox.training.from_records import REMEDY, recorded
from idaes_estim.lox.training.search import Choices, Search

# A tag whose error is more than this share of its spread has not been learned.
UNLEARNED = 0.5
_MEASURED_IMPORTANCE = 0.3
_MOST_EIGENVALUES, _MOST_TERMS = 12, 2000


def train_lox(
    source: Any,
    *,
    input_ranges: Mapping[str, tuple[float, float]] | None = None,
    measurement_noise: Mapping[Any, Any] | None = None,
    process_noise: Mapping[Any, Any] | None = None,
    prior: Mapping[Any, Any] | None = None,
    samples: int | None = None,
    inputs: Sequence[str] | None = None,
    measured: Sequence[str] | None = None,
    inferred: Sequence[str] | None = None,
    eigenvalues: Sequence[float] | None = None,
    degree: int | None = None,
    inverse: str = "polynomial",
    width: int = 32,
    effort: float = 1.0,
    input_term: bool = True,
    allow_unobservable: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> LOXNetwork:
    """Train an observer that needs no model at run time. Print the result for its validation errors.

    Args:
        source: An `ie.PlantModel`; or records, as one or a list of DataFrames or results of `ie.simulate`.
        input_ranges: For a plant, (lowest, highest) of each input.
        measurement_noise: As for an estimator. For a plant, by default that of an estimator on it. For
            records, it is added to the sensors' columns, which by default are taken as they are.
        process_noise: For a plant, disturbances to train with, by default those of an estimator on it.
        prior: For a plant, the spread of the runs' starts and of its parameters.
        samples: For a plant, how many to simulate. By default 40,000 to 250,000, by its response time.
        inputs, measured, inferred: For records, their columns. By default all others are inferred.
        eigenvalues: Of the filter, for each sensor, per unit of time. By default they are chosen.
        degree: Of the polynomial inverse map. By default it is chosen.
        inverse: "network" suits plants with too many states for the default, "polynomial".
        width: The units in each hidden layer. By default 32.
        effort: Multiplies the number of steps of descent. By default 1.
        input_term: False leaves it out, for comparison. By default True.
        allow_unobservable: Accept tags that the sensors cannot determine. By default False.
        seed: The same seed gives the same network on the same machine. By default 0.
        progress: Whether to report each stage on standard error. By default True.

    Example::

        network = ie.train_lox(m.fs.plant, input_ranges={"u": (0.05, 0.6)})
        network.save("network.npz")
    """
    _require_extra()
    from threadpoolctl import threadpool_limits

    random = np.random.default_rng(checked("seed", whole(0), seed))
    allow = checked("allow_unobservable", flag, allow_unobservable)
    rates = None if eigenvalues is None else checked("eigenvalues", _rates, eigenvalues)
    settled = {
        "degree": None if degree is None else checked("degree", whole(1, 9), degree),
        "inverse_network": checked("inverse", one_of("polynomial", "network"), inverse) == "network",
        "input_term": checked("input_term", flag, input_term),
        "width": checked("width", whole(2, 256), width),
        "effort": checked("effort", number("a number above 0, up to 100", 1e-300, 100), effort),
    }
    if degree is not None and settled["inverse_network"]:
        raise OptionError("degree: a network has none. Leave out `degree`, or `inverse`.")
    for_plants = {
        "input_ranges": input_ranges,
        "process_noise": process_noise,
        "prior": prior,
        "samples": None if samples is None else checked("samples", whole(1), samples),
    }
    roles = {"inputs": inputs, "measured": measured, "inferred": inferred}
    is_plant = isinstance(source, PlantModelData)
    if misplaced := [
        name for name, value in (roles if is_plant else for_plants).items() if value is not None
    ]:
        kind = "records, and a PlantModel has its own tags" if is_plant else "a PlantModel, not from records"
        raise OptionError(f"{listing(misplaced)}: this is for training from {kind}. Leave it out.")

    def say(message: str) -> None:
        if progress:
            print(message, file=sys.stderr, flush=True)

    # The matrices are small, and BLAS threads would only fight jax's for the cores.
    with threadpool_limits(1):
        if is_plant:
            material = simulated(
                source, for_plants | {"measurement_noise": measurement_noise}, allow, random, say
            )
        else:
            material = recorded(source, roles, measurement_noise, random)
        time_scale = check_records(
            material.names, material.forced, "Raise `samples`." if is_plant else REMEDY
        )
        per_sample = rates and [rate * material.terms.sample_time for rate in rates]
        network = _trained(material, time_scale, Choices(per_sample, **settled), random, say)
    _check_learned(network, material, allow or not input_term)
    say(repr(network))
    return network


def _require_extra() -> None:
    try:
        for module in ("jax", "optax"):
            import_module(module)
    except ImportError:
        raise TrainingError(
            'training needs jax and optax. In your clone of idaes-estim, run: pip install ".[learn]"'
        ) from None


def _rates(eigenvalues: Any) -> list[float]:
    try:
        rates = sorted(-float(value) for value in eigenvalues)
    except (TypeError, ValueError):
        rates = []
    if not 0 < len(set(rates)) == len(rates) <= _MOST_EIGENVALUES or not all(
        0 < rate < np.inf for rate in rates
    ):
        raise ValueError(f"give up to {_MOST_EIGENVALUES} different negative numbers, not {eigenvalues!r}.")
    return rates


def _trained(
    material: Material,
    time_scale: float,
    choices: Choices,
    random: np.random.Generator,
    say: Callable[[str], None],
) -> LOXNetwork:
    names, sample_time = material.names, material.terms.sample_time
    sensors = len(names.measured)
    size = sensors * (len(choices.rates) if choices.rates else 2)
    if choices.degree and comb(size + choices.degree, size) > _MOST_TERMS:
        raise OptionError(
            f"degree: {choices.degree} in {size} filter states is past the limit of {_MOST_TERMS} terms. "
            "Lower it, or use inverse='network'."
        )
    scaling = Scaling.of(material.forced, material.nominal)
    varies = scaling.x[1] > 0
    importance = (
        np.where(
            [i >= sensors and tag in material.tags for i, tag in enumerate(names.tags)],
            1.0,
            _MEASURED_IMPORTANCE,
        )
        * varies
    )
    unknown = (material.tag_noise / np.where(varies, scaling.x[1], np.inf)) ** 2
    parts = scaling(material.forced).split()
    training, validation = (
        Lesson(
            part,
            material.added_noise / scaling.y[1],
            time_scale,
            importance / importance.sum(),
            1e-6 + unknown,
        )
        for part in parts
    )

    def report(stage: str, errors: Vector) -> None:
        worst = int(np.argmax(errors[: len(material.tags)]))
        say(f"{stage}: validation error up to {errors[worst]:.1%} of a tag's spread ({names.tags[worst]}).")

    unforced = parts if material.unforced is None else scaling(material.unforced).split()
    design, weights = Search(training, validation, unforced, material.direct, choices, random).run(report)
    calibration = calibrate(weights, training, validation, unknown, random)
    noise = np.hypot(material.added_noise.std(axis=0), material.logged_noise)
    chosen = {
        "eigenvalues": [-rate / sample_time for rate in design.rates],
        "dimension": len(weights.decay),
        "degree": None if choices.inverse_network else design.degree,
        "slack": design.slack,
        "nominal": dict(zip(names.inputs, material.nominal.tolist(), strict=True)),
        "samples": len(material.forced),
        "disturbances": material.disturbances,
    }
    return LOXNetwork(
        Observer(names, weights, scaling, calibration, material.bounds),
        material.terms,
        list(material.tags),
        dict(zip(names.measured, noise.tolist(), strict=True)),
        chosen,
        list(material.notes),
    )


def _check_learned(network: LOXNetwork, material: Material, allow: bool) -> None:
    shares = network.validation["relative"].drop(network.measured)
    poor = shares[~(shares <= UNLEARNED)]
    found = listing(f"{tag} ({share:.0%})" for tag, share in poor.items())
    if not allow and set(poor.index) - set(material.optional):
        raise TrainingError(
            f"the sensors ({listing(network.measured)}) and inputs do not tell {found} well enough: that is "
            "the validation error, as a share of the tag's spread. Add a sensor or a quieter one, give "
            "more data, leave the tag out of `inferred`, or pass allow_unobservable=True to accept error "
            "bars that wide."
        )
    if len(poor):
        network.notes.append(
            f"Hardly better than a guess, by the error's share of the tag's spread: {found}."
        )
