"""The filters, as IDAES blocks."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.blocks.base import OptionError, declare_block
from idaes_estim.blocks.domains import number, one_of, whole
from idaes_estim.blocks.estimator import EstimatorBlockData, Recipe
from idaes_estim.estimators.ags_ekf import AbridgedGaussianSumFilter
from idaes_estim.estimators.ags_ekf_published import SampledAbridgedFilter
from idaes_estim.estimators.base import Estimator
from idaes_estim.estimators.ekf import ExtendedKalmanFilter
from idaes_estim.estimators.enkf import EnsembleKalmanFilter
from idaes_estim.estimators.gsf import GaussianSumFilter
from idaes_estim.estimators.particle_filter import BootstrapFilter
from idaes_estim.estimators.ukf import UnscentedKalmanFilter


def _seed() -> ConfigValue:
    return ConfigValue(0, whole(0, 2**53), "Runs with the same seed are identical, and None picks a new one.")


class _FilterData(EstimatorBlockData):
    """A block whose own options are the keyword arguments of its `ESTIMATOR`."""

    ESTIMATOR: ClassVar[Callable[..., Estimator]]

    @classmethod
    def _own_options(cls, config: ConfigDict) -> dict[str, Any]:
        return {name: config[name] for name in cls.CONFIG if name not in EstimatorBlockData.CONFIG}

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        for name, value in cls._own_options(config).items():
            # Pyomo lets None past an option's own check.
            if value is None and cls.CONFIG[name] is not None and name != "seed":
                raise OptionError(f"{name} cannot be None. Leave it out to get the default.")
        super().check_options(config)

    def recipe(self) -> Recipe:
        return partial(type(self).ESTIMATOR, **self._own_options(self.config))


@declare_block("EKF")
class EKFData(_FilterData):
    """The extended Kalman filter, which predicts with the flowsheet and corrects with the sensors.

    It linearises the model at each sample, and is the fastest estimator. It ignores bounds, and uses only
    the mean and variance of the noise. Where either matters, use `AGSEKF`.

    Example::

        m.fs.estimator = ie.EKF(plant=m.fs.plant, measurement_noise={"T": 0.1})
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD, ESTIMATOR = "EKF", ExtendedKalmanFilter


@declare_block("AGSEKF")
class AGSEKFData(_FilterData):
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

    @property
    def METHOD(self) -> str:  # type: ignore[override]
        return "AGS-EKF (published)" if self.config.variant == "published" else "AGS-EKF"

    def recipe(self) -> Recipe:
        if self.config.variant == "published":
            return partial(SampledAbridgedFilter, n_samples=self.config.n_samples, seed=self.config.seed)
        return AbridgedGaussianSumFilter


@declare_block("GSF")
class GSFData(_FilterData):
    """The Gaussian sum filter, which runs a weighted set of extended Kalman filters within the bounds.

    Use it where several explanations must stay alive for many samples, as with a prior of two modes.

    Example::

        m.fs.estimator = ie.GSF(plant=m.fs.plant, measurement_noise={"T": 0.1}, max_components=4)
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD, ESTIMATOR = "GSF", GaussianSumFilter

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


@declare_block("UKF")
class UKFData(_FilterData):
    """The unscented Kalman filter, which passes a few chosen points through the model.

    It needs no linearisation, so it suits a plant that is strongly nonlinear within the error bars.
    It ignores bounds.

    Example::

        m.fs.estimator = ie.UKF(plant=m.fs.plant, measurement_noise={"T": 0.1})
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD, ESTIMATOR = "UKF", UnscentedKalmanFilter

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


@declare_block("ParticleFilter")
class ParticleFilterData(_FilterData):
    """The bootstrap particle filter, which follows many weighted simulations within the bounds.

    It assumes no shape of distribution, and serves as a reference on a plant with few states.
    Raise `n_particles` until the result stops changing.

    Example::

        m.fs.estimator = ie.ParticleFilter(plant=m.fs.plant, measurement_noise={"T": 0.1}, n_particles=5000)
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD, ESTIMATOR = "Particle filter", BootstrapFilter

    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare(
        "n_particles", ConfigValue(1000, whole(10, 1_000_000), "Each costs one integration per sample.")
    )
    CONFIG.declare("seed", _seed())


def _localisation(value: object) -> bool | int:
    return value if isinstance(value, bool) else whole(1)(value)


@declare_block("EnKF")
class EnKFData(_FilterData):
    """The ensemble Kalman filter, for plants with too many states for a dense covariance.

    It follows `n_members` simulations within the bounds. With `localisation`, a reading corrects only the
    states near its sensor, as far as the ensemble shows a correlation beyond chance. A number fixes that
    distance, in links between variables that share an equation, and False turns it off.

    Example::

        m.fs.estimator = ie.EnKF(plant=m.fs.plant, measurement_noise={"T": 0.1}, n_members=50)
        estimate = m.fs.estimator.step(u_prev={"duty": 5e3}, y={"T": 31.7})
    """

    METHOD, ESTIMATOR = "EnKF", EnsembleKalmanFilter

    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare(
        "n_members", ConfigValue(100, whole(10, 100_000), "Each costs one integration per sample.")
    )
    CONFIG.declare("seed", _seed())
    CONFIG.declare("localisation", ConfigValue(True, _localisation, "True, False, or a distance in links."))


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
