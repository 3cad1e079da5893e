"""The estimators in a comparison: their labels, their recipes, and what each was told."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from idaes_estim.arrays import Vector
from idaes_estim.blocks.base import OptionError
from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.methods import sibling
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.distributions import Distribution
from idaes_estim.estimators.mhe import MovingHorizonEstimator
from idaes_estim.lox.block import NeuralLOXData
from idaes_estim.lox.network import LOXNetwork
from idaes_estim.lox.spacing import check_spacing
from idaes_estim.studies.comparison.runs import Entrant
from idaes_estim.uncertainty.setting import Spread

MOST_ESTIMATORS = 50

Noise = dict[tuple[str, ...], Distribution]


@dataclass(frozen=True)
class Entry:
    block: Any
    entrant: Entrant

    @property
    def plant(self) -> PlantModelData:
        return self.block.config.plant

    @property
    def knows_noise(self) -> bool:
        return knows_noise(self.block)

    def check_times(self, times: Vector) -> None:
        """A trained network works at one sample time only."""
        if isinstance(self.block, NeuralLOXData):
            sample_time = self.entrant.model.sample_time
            check_spacing(np.diff(times) / sample_time, sample_time)

    def told(self, sensor_truth: Noise | None, process_truth: Noise | None) -> dict[str, str]:
        """The truths are None for a real log."""
        setting, options = self.entrant.setting, self.entrant.options
        sensors = by_name(self.entrant.model.tags.measured, setting.sensor_noise)
        if sensor_truth is not None:
            own = set().union(*sensors)
            sensor_truth = {names: d for names, d in sensor_truth.items() if own.intersection(names)}
        trusted = f", but not {', '.join(options.trusted)}" if options.trusted else ""
        screened = {"screened": f"yes{trusted}" if options.screening else "no"}
        if not self.knows_noise:
            return _trained_with(self.block.config.network, sensor_truth) | screened
        moments_only, process = getattr(self.block, "MOMENTS_ONLY", False), "the default"
        if (given := setting.process_noise) is not None:
            process = _described(by_name(given.quantities.names, given.spread), process_truth, moments_only)
        return {
            "sensor_noise": _described(sensors, sensor_truth, moments_only),
            "process_noise": process,
            "bounds": "ignored" if getattr(self.block, "IGNORES_BOUNDS", False) else "used",
        } | screened


def knows_noise(block: Any) -> bool:
    """Whether its noise is among its options. A network's was settled in training."""
    return not isinstance(block, NeuralLOXData)


def by_name(names: list[str], spread: Spread) -> Noise:
    return {tuple(names[i] for i in places): distribution for places, distribution in spread.groups}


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


def _trained_with(network: LOXNetwork, truth: Noise | None) -> dict[str, str]:
    """A network keeps only the size of its sensors' noise, as sampled in training."""
    sensors = "as in training"
    if truth is not None:
        stds = {
            tag: std
            for tags, noise in truth.items()
            for tag, std in zip(tags, np.sqrt(np.atleast_2d(noise.cov).diagonal()), strict=True)
        }
        alike = all(
            math.isclose(std, stds.get(tag, 0), rel_tol=0.1) for tag, std in network.sensor_noise.items()
        )
        sensors = "trained on the true size" if alike else "trained on another size"
    return {
        "sensor_noise": sensors,
        "process_noise": f"trained on {network.design['disturbances']}",
        "bounds": "used",
    }


def entries(estimators: Any) -> dict[str, Entry]:
    """From a list or a dict of blocks and method names. A name takes the options of the first block."""
    if not isinstance(estimators, Mapping | list | tuple):
        estimators = [estimators]
    given = list(estimators.values() if isinstance(estimators, Mapping) else estimators)
    if not 0 < len(given) <= MOST_ESTIMATORS:
        raise OptionError(f"give from 1 to {MOST_ESTIMATORS} estimators, not {len(given)}.")
    for item in given:
        if isinstance(item, str):
            continue
        if not isinstance(item, EstimatorBlockData):
            raise OptionError(
                "give a list of estimator blocks and method names, such as [m.fs.estimator, 'ekf'], "
                f"not a {type(item).__name__}."
            )
        item.construct()
    first = next((item for item in given if not isinstance(item, str) and knows_noise(item)), None)
    if first is None and any(isinstance(item, str) for item in given):
        raise OptionError(
            "a method's name takes its prior and noise from a block in the list, and there is none with "
            "those options. Add one, as in [m.fs.estimator, 'ekf']."
        )
    blocks = [sibling(first, item) if isinstance(item, str) else item for item in given]  # type: ignore[arg-type]
    labels = list(map(str, estimators)) if isinstance(estimators, Mapping) else _labels(blocks)
    return {label: Entry(block, _entrant(block)) for label, block in zip(labels, blocks, strict=True)}


def _labels(blocks: list[Any]) -> list[str]:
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


def _entrant(block: Any) -> Entrant:
    # Making it once here refuses bad options before any run, and leaves the block's running state alone.
    session = block.session(up_to_date=True)
    estimator = session.estimator
    if isinstance(estimator, MovingHorizonEstimator):
        refuse_additions(block, estimator.parts(estimator.model.start.chart, False).problem)
    return Entrant(block.recipe(), estimator.model, estimator.setting, session.runner.options)


def refuse_additions(block: Any, problem: Any) -> None:
    if problem.is_extended():
        raise OptionError(
            f"{block.name}: each run builds its own horizon problem, which would lack what you added to "
            "problem(). State it in `bounds`, or use ie.simulate."
        )
