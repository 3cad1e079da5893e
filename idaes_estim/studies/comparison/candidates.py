"""The estimators in a comparison: their labels, their recipes, and what each was told."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.methods import sibling
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.distributions import Distribution
from idaes_estim.estimators.base import Estimator
from idaes_estim.studies.comparison.runs import EstimatorSpec
from idaes_estim.uncertainty.setting import JointDistribution

MOST_ESTIMATORS = 50

Noise = dict[tuple[str, ...], Distribution]


@dataclass(frozen=True)
class Entry:
    block: EstimatorBlockData
    spec: EstimatorSpec

    @property
    def plant(self) -> PlantModelData:
        return self.block.config.plant

    def told(self, sensor_truth: Noise | None, process_truth: Noise | None) -> dict[str, str]:
        """The truths are None for a real log."""
        setting, options = self.spec.setting, self.spec.options
        sensors = by_name(self.spec.model.tags.measured, setting.sensor_noise)
        if sensor_truth is not None:
            own = set().union(*sensors)
            sensor_truth = {names: d for names, d in sensor_truth.items() if own.intersection(names)}
        trusted = f", but not {', '.join(options.trusted)}" if options.trusted else ""
        screened = {"screened": f"yes{trusted}" if options.screening else "no"}
        if not self.block.KNOWS_NOISE:
            return self.block.trained_on(None if sensor_truth is None else _stds(sensor_truth)) | screened
        estimator = self.block.session(up_to_date=True).estimator
        moments_only, process = not estimator.uses_mixtures, "the default"
        if (given := setting.process_noise) is not None:
            process = _described(
                by_name(given.quantities.names, given.distribution), process_truth, moments_only
            )
        return {
            "sensor_noise": _described(sensors, sensor_truth, moments_only),
            "process_noise": process,
            "bounds": "used" if estimator.keeps_bounds else "ignored",
        } | screened


def by_name(names: list[str], joint: JointDistribution) -> Noise:
    return {tuple(names[i] for i in places): distribution for places, distribution in joint.groups}


def kind_of(noise: Noise) -> str:
    return "mixture" if any(len(d.weights) > 1 for d in noise.values()) else "Gaussian" if noise else ""


def _described(told: Noise, truth: Noise | None, moments_only: bool) -> str:
    kind = kind_of(told) or "none"
    lead = "moments of " if kind == "mixture" and moments_only else ""
    if truth is None:
        return lead + kind
    if told != truth:
        return f"{lead}{kind}, not the truth"
    return f"{lead}the true {kind}" if told else "none, rightly"


def _stds(noise: Noise) -> dict[str, float]:
    return {tag: std for tags, part in noise.items() for tag, std in zip(tags, part.std, strict=True)}


def entries(estimators: Any) -> dict[str, Entry]:
    """From a list or a dict of blocks and methods. A name or class takes the first block's options."""
    if not isinstance(estimators, Mapping | list | tuple):
        estimators = [estimators]
    given = list(estimators.values() if isinstance(estimators, Mapping) else estimators)
    if not 0 < len(given) <= MOST_ESTIMATORS:
        raise OptionError(f"give from 1 to {MOST_ESTIMATORS} estimators, not {len(given)}.")
    for item in given:
        if _is_method(item):
            continue
        if not isinstance(item, EstimatorBlockData):
            raise OptionError(
                "give a list of estimator blocks and method names, such as [m.fs.estimator, 'ekf'], "
                f"not a {type(item).__name__}."
            )
        item.construct()
    first = next((item for item in given if not _is_method(item) and item.KNOWS_NOISE), None)
    if first is None and any(_is_method(item) for item in given):
        raise OptionError(
            "a method's name takes its prior and noise from a block in the list, and there is none with "
            "those options. Add one, as in [m.fs.estimator, 'ekf']."
        )
    blocks = [sibling(first, item) if _is_method(item) else item for item in given]  # type: ignore[arg-type]
    labels = list(map(str, estimators)) if isinstance(estimators, Mapping) else _labels(blocks)
    return {label: Entry(block, _spec(block)) for label, block in zip(labels, blocks, strict=True)}


def _is_method(item: object) -> bool:
    return isinstance(item, str) or (isinstance(item, type) and issubclass(item, Estimator))


def _labels(blocks: list[EstimatorBlockData]) -> list[str]:
    """The method; for several of one method, the block's own name, or else a number."""
    methods = Counter(block.METHOD for block in blocks)
    names = [
        block.local_name if methods[block.METHOD] > 1 and block.parent_block() is not None else block.METHOD
        for block in blocks
    ]
    return [
        f"{name} {names[: i + 1].count(name)}" if names.count(name) > 1 else name
        for i, name in enumerate(names)
    ]


def _spec(block: EstimatorBlockData) -> EstimatorSpec:
    # Making it once here refuses bad options before any run, and leaves the block's running state alone.
    session = block.session(up_to_date=True)
    estimator = session.estimator
    block.check_portable()
    return EstimatorSpec(block.recipe(), estimator.model, estimator.setting, session.runner.options)
