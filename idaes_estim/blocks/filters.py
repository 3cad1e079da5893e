"""The filters, as IDAES blocks."""

from functools import partial
from typing import TYPE_CHECKING, Any

from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.blocks.base import OptionError, declare_block, number, one_of, whole
from idaes_estim.blocks.estimator import EstimatorBlockData, Recipe
from idaes_estim.estimators.ags_ekf import AbridgedGaussianSumFilter
from idaes_estim.estimators.ags_ekf_published import SampledAbridgedFilter
from idaes_estim.estimators.ekf import ExtendedKalmanFilter
from idaes_estim.estimators.enkf import EnsembleKalmanFilter
from idaes_estim.estimators.gsf import GaussianSumFilter
from idaes_estim.estimators.particle_filter import BootstrapFilter
from idaes_estim.estimators.ukf import UnscentedKalmanFilter


def _seed() -> ConfigValue:
    return ConfigValue(0, whole(0, 2**53), "Runs with the same seed are identical, and None picks a new one.")


def _require(config: ConfigDict, *names: str) -> None:
    """Pyomo lets None past an option's own check."""
    for name in names:
        if config[name] is None:
            raise OptionError(f"{name} cannot be None. Leave it out to get the default.")


@declare_block("EKF")
class EKFData(EstimatorBlockData):
    """The extended Kalman filter, which predicts with the flowsheet and corrects with the sensors.

    It linearises the model at each sample, and is the fastest estimator. It ignores bounds, and uses only
    the mean and variance of the noise. Where either matters, use `AGSEKF`.

    Example::

        m.fs.estimator = ie.EKF(plant=m.fs.plant, measurement_noise={"T": 0.1})
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD = "EKF"

    def recipe(self) -> Recipe:
        return ExtendedKalmanFilter


@declare_block("AGSEKF")
class AGSEKFData(EstimatorBlockData):
    """The abridged Gaussian sum filter: an extended Kalman filter with bounds and mixture noise.

    Start with this estimator. It costs little more than the EKF, recovers better from a poor first guess,
    and copes with outliers and skewed noise that you describe with a `GaussianMixture`.

    Example::

        m.fs.estimator = ie.AGSEKF(plant=m.fs.plant, measurement_noise={"T": 0.1})
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare(
        "variant",
        ConfigValue(
            "closed-form",
            one_of("closed-form", "published"),
            "'published' samples the prediction, fits a mixture, and uses only the noise's overall moments.",
        ),
    )
    CONFIG.declare(
        "n_samples", ConfigValue(500, whole(10, 100_000), "The samples that the published variant draws.")
    )
    CONFIG.declare("seed", _seed())

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        _require(config, "variant", "n_samples")
        super().check_options(config)

    @property
    def METHOD(self) -> str:  # type: ignore[override]
        return "AGS-EKF (published)" if self.config.variant == "published" else "AGS-EKF"

    def recipe(self) -> Recipe:
        if self.config.variant == "published":
            return partial(SampledAbridgedFilter, n_samples=self.config.n_samples, seed=self.config.seed)
        return AbridgedGaussianSumFilter


@declare_block("GSF")
class GSFData(EstimatorBlockData):
    """The Gaussian sum filter, which runs a weighted set of extended Kalman filters within the bounds.

    Use it where several explanations must stay alive for many samples, as with a prior of two modes.

    Example::

        m.fs.estimator = ie.GSF(plant=m.fs.plant, measurement_noise={"T": 0.1}, max_components=4)
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD = "GSF"

    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare(
        "max_components",
        ConfigValue(8, whole(1, 1000), "More are merged. Each costs about one EKF step per sample."),
    )
    CONFIG.declare(
        "min_weight",
        ConfigValue(
            1e-6,
            number("a weight from 0 up to 1", 0, 1 - 1e-16),
            "Lighter components are dropped after each update.",
        ),
    )

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        _require(config, "max_components", "min_weight")
        super().check_options(config)

    def recipe(self) -> Recipe:
        config = self.config
        return partial(GaussianSumFilter, max_components=config.max_components, min_weight=config.min_weight)


@declare_block("UKF")
class UKFData(EstimatorBlockData):
    """The unscented Kalman filter, which passes a few chosen points through the model.

    It needs no linearisation, so it suits a plant that is strongly nonlinear within the error bars.
    It ignores bounds.

    Example::

        m.fs.estimator = ie.UKF(plant=m.fs.plant, measurement_noise={"T": 0.1})
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD = "UKF"

    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare(
        "alpha",
        ConfigValue(
            None,
            number("a number from 1e-4 to 10", 1e-4, 10),
            "Scales the sigma points. By default they lie within √3 standard deviations.",
        ),
    )
    CONFIG.declare(
        "beta",
        ConfigValue(2.0, number("a number from 0 up", 0), "The centre point's weight in the covariance."),
    )
    CONFIG.declare(
        "kappa", ConfigValue(0.0, number("a number"), "Added to the number of states in the scaling.")
    )

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        _require(config, "beta", "kappa")
        super().check_options(config)

    def recipe(self) -> Recipe:
        config = self.config
        return partial(UnscentedKalmanFilter, alpha=config.alpha, beta=config.beta, kappa=config.kappa)


@declare_block("ParticleFilter")
class ParticleFilterData(EstimatorBlockData):
    """The bootstrap particle filter, which follows many weighted simulations within the bounds.

    It assumes no shape of distribution, and serves as a reference on a plant with few states.
    Raise `n_particles` until the result stops changing.

    Example::

        m.fs.estimator = ie.ParticleFilter(plant=m.fs.plant, measurement_noise={"T": 0.1}, n_particles=5000)
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD = "Particle filter"

    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare(
        "n_particles", ConfigValue(1000, whole(10, 1_000_000), "Each costs one integration per sample.")
    )
    CONFIG.declare("seed", _seed())

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        _require(config, "n_particles")
        super().check_options(config)

    def recipe(self) -> Recipe:
        return partial(BootstrapFilter, n_particles=self.config.n_particles, seed=self.config.seed)


def _localisation(value: object) -> bool | int:
    return value if isinstance(value, bool) else whole(1)(value)


@declare_block("EnKF")
class EnKFData(EstimatorBlockData):
    """The ensemble Kalman filter, for plants with too many states for a dense covariance.

    It follows `n_members` simulations within the bounds. With `localisation`, a reading corrects only the
    states near its sensor, as far as the ensemble shows a correlation beyond chance. A number fixes that
    distance, in links between variables that share an equation, and False turns it off.

    Example::

        m.fs.estimator = ie.EnKF(plant=m.fs.plant, measurement_noise={"T": 0.1}, n_members=50)
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD = "EnKF"

    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare(
        "n_members", ConfigValue(100, whole(10, 100_000), "Each costs one integration per sample.")
    )
    CONFIG.declare("seed", _seed())
    CONFIG.declare("localisation", ConfigValue(True, _localisation, "True, False, or a distance in links."))

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        _require(config, "n_members", "localisation")
        super().check_options(config)

    def recipe(self) -> Recipe:
        return partial(
            EnsembleKalmanFilter,
            **{name: self.config[name] for name in ("n_members", "seed", "localisation")},
        )


if TYPE_CHECKING:  # The decorator creates these names at import, where type checkers cannot see them.

    class EKF(EKFData):
        def __init__(self, **config: Any) -> None: ...

    class AGSEKF(AGSEKFData):
        def __init__(self, **config: Any) -> None: ...

    class EnKF(EnKFData):
        def __init__(self, **config: Any) -> None: ...

    class GSF(GSFData):
        def __init__(self, **config: Any) -> None: ...

    class UKF(UKFData):
        def __init__(self, **config: Any) -> None: ...

    class ParticleFilter(ParticleFilterData):
        def __init__(self, **config: Any) -> None: ...
