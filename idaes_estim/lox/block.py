"""Neural LOX, as an IDAES block."""

import math
import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.arrays import Vector
from idaes_estim.blocks.base import OptionError, declare_block
from idaes_estim.blocks.estimator import EstimatorBlockData, Recipe
from idaes_estim.blocks.methods import METHODS
from idaes_estim.blocks.options import EstimatorOptions
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.errors import EstimationError, StorageError, listing
from idaes_estim.logs.schema import BoundLog
from idaes_estim.logs.units import differ
from idaes_estim.lox.estimator import LearnedObserver
from idaes_estim.lox.network import METHOD, LOXNetwork
from idaes_estim.lox.spacing import check_spacing, check_step
from idaes_estim.results.estimate import Estimate
from idaes_estim.results.estimates import Estimates

_TRAINED_IN = ("prior", "process_noise", "measurement_noise", "bounds")


def network_option(value: object) -> LOXNetwork:
    if isinstance(value, str | os.PathLike):
        try:
            return LOXNetwork.load(value)
        except StorageError as error:
            raise ValueError(str(error)) from None
    if not isinstance(value, LOXNetwork):
        raise ValueError(f"give the result of ie.train_lox, or its file, not a {type(value).__name__}.")
    return value


def check_tags(network: LOXNetwork, plant: PlantModelData) -> None:
    config, differences = plant.config, []
    for role, trained in (("inputs", network.inputs), ("measured", network.measured)):
        if set(trained) != set(config[role]):
            differences.append(f"{role} {listing(trained) or 'none'}, not {listing(config[role]) or 'none'}")
    if unknown := [tag for tag in plant.tags if tag not in (*network.inputs, *network.tags)]:
        differences.append(f"no {listing(unknown)}")
    if differences:
        raise OptionError(
            f"the network was trained for other tags: it has {'; '.join(differences)}. Train one on this "
            "plant."
        )
    attached = plant.parent_block() is not None
    ours, theirs = plant.seconds_per_time_unit() if attached else None, network.terms.seconds
    trained_for = network.sample_time * (theirs / ours if ours and theirs else 1.0)
    if not math.isclose(trained_for, config.sample_time, rel_tol=0.01):
        raise OptionError(
            f"the network was trained for a sample time of {trained_for:g}, and the plant's is "
            f"{config.sample_time:g}. Train one on this plant."
        )


def check_units(network: LOXNetwork, plant: PlantModelData) -> None:
    units, trained = plant.units(), network.terms.units
    for tag in plant.tags:
        if differ(units[tag], trained.get(tag)):
            raise OptionError(
                f"the network was trained with {tag} in {trained[tag]}, and the plant has it in "
                f"{units[tag]}. Set the plant's `units` to match, or train one on this plant."
            )


@declare_block("NeuralLOX")
class NeuralLOXData(EstimatorBlockData):
    """A learned observer, which estimates with a network from `ie.train_lox` and integrates nothing.

    It is a Kazantzis-Kravaris/Luenberger (KKL) observer. Its start, noise and bounds were settled in
    training. The flowsheet serves only to find the whole state from the tags, when that is asked for.

    Example::

        m.fs.lox = ie.NeuralLOX(plant=m.fs.plant, network="network.npz")
        estimates = m.fs.lox.run(log)
    """

    METHOD = METHOD
    KNOWS_NOISE = False

    USER_METHODS = ("step", "run", "follow", "save", "load", "reset")
    REFUSED_OPTIONS = _TRAINED_IN

    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare(
        "network", ConfigValue(domain=network_option, description="From ie.train_lox, or its file. Required.")
    )

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        if config.plant is None:
            raise OptionError("give `plant`, the flowsheet's ie.PlantModel. With none, use network.run(log).")
        if config.network is None:
            raise OptionError("give `network`, the result of ie.train_lox or the file that it was saved to.")
        if any(config.plant.config.delays.values()):
            raise OptionError("a network knows nothing of dead time. Give it a plant without `delays`.")
        if given := [name for name in _TRAINED_IN if config[name]]:
            raise OptionError(
                f"{listing(given)}: a network has learned its start, noise and bounds. Leave this out here, "
                "and state priors and noise to ie.train_lox."
            )
        cls.checked_options(config)

    @classmethod
    def checked_options(cls, config: ConfigDict) -> EstimatorOptions:
        """Screening is told the noise of training, or a trace of it where there was none."""
        network = config.network
        check_tags(network, config.plant)
        stds = network.validation["spread"]
        noise = {tag: max(std, 1e-6 * stds[tag]) for tag, std in network.sensor_noise.items()}
        return EstimatorOptions(config(dict(config.items()) | {"measurement_noise": noise}))

    def recipe(self) -> Recipe:
        check_units(self.config.network, self.config.plant)
        return partial(LearnedObserver, observer=self.config.network.observer)

    def step(
        self, *, u_prev: Mapping[str, float], y: Mapping[str, float], dt: Any = None, **options: Any
    ) -> Estimate:
        """As for every estimator, but `dt` is a whole number of samples."""
        if dt is not None:
            plant = self.config.plant
            seconds = plant.seconds_per_time_unit()
            span = dt.total_seconds() / seconds if seconds and hasattr(dt, "total_seconds") else dt
            if isinstance(span, int | float | np.number) and 0 < span < math.inf:
                check_step(float(span), plant.config.sample_time)
        return super().step(u_prev=u_prev, y=y, dt=dt, **options)

    def run(self, log: pd.DataFrame, **options: Any) -> Estimates:
        """As for every estimator, but the log's rows must usually be one sample apart."""
        self.check_times(BoundLog(self.config.plant.schema(), log).times)
        return super().run(log, **options)

    def check_times(self, times: Vector) -> None:
        sample_time = self.config.plant.config.sample_time
        check_spacing(np.diff(times) / sample_time, sample_time)

    def trained_on(self, true_stds: Mapping[str, float] | None) -> dict[str, str]:
        """A network keeps only the size of its sensors' noise, as sampled in training."""
        network, sensors = self.config.network, "as in training"
        if true_stds is not None:
            trained = network.sensor_noise.items()
            alike = all(math.isclose(std, true_stds.get(tag, 0), rel_tol=0.1) for tag, std in trained)
            sensors = "trained on the true size" if alike else "trained on another size"
        process = f"trained on {network.design['disturbances']}"
        return {"sensor_noise": sensors, "process_noise": process, "bounds": "used"}

    def smooth(self, log: pd.DataFrame, **options: Any) -> Estimates:
        raise EstimationError(
            f"{self.name}: a network looks only at the past, so it cannot smooth. Use an EKF, AGSEKF or MHE "
            "block."
        )

    def _design(self, checked: EstimatorOptions) -> str:
        return f"{self.METHOD} (network {self.config.network.fingerprint})"


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class NeuralLOX(NeuralLOXData):
        def __init__(self, **config: Any) -> None: ...


METHODS["neural-lox"] = NeuralLOX, {}
