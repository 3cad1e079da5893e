"""The filters, as IDAES blocks."""

from functools import partial
from typing import TYPE_CHECKING, Any

from idaes.core import declare_process_block_class
from pyomo.common.config import ConfigDict, ConfigValue

from idaes_estim.blocks.base import CheckedBlock, OptionError, number, one_of, whole
from idaes_estim.blocks.estimator import EstimatorBlockData, Recipe
from idaes_estim.estimators.ags_ekf import AbridgedGaussianSumFilter
from idaes_estim.estimators.ags_ekf_published import SampledAbridgedFilter
from idaes_estim.estimators.ekf import ExtendedKalmanFilter
from idaes_estim.estimators.enkf import EnsembleKalmanFilter
from idaes_estim.estimators.gsf import GaussianSumFilter
from idaes_estim.estimators.particle_filter import BootstrapFilter
from idaes_estim.estimators.ukf import UnscentedKalmanFilter


def _seed() -> ConfigValue:
    return ConfigValue(0, whole(0, 2**53), "Runs with one seed are identical. None picks a new one.")


def _require(config: ConfigDict, *names: str) -> None:
    """Pyomo lets None past an option's own check."""
    for name in names:
        if config[name] is None:
            raise OptionError(f"{name} cannot be None. Leave it out to get the default.")


@declare_process_block_class(
    "EKF", block_class=CheckedBlock, doc="Extended Kalman filter. It ignores bounds."
)
class EKFData(EstimatorBlockData):
    METHOD = "EKF"

    def recipe(self) -> Recipe:
        return ExtendedKalmanFilter


@declare_process_block_class("AGSEKF", block_class=CheckedBlock, doc="An EKF with bounds and mixture noise.")
class AGSEKFData(EstimatorBlockData):
    CONFIG = EstimatorBlockData.CONFIG()
    CONFIG.declare(
        "variant",
        ConfigValue(
            "closed-form",
            one_of("closed-form", "published"),
            "'published' samples the prediction, fits a mixture, and uses only the noise's overall moments.",
        ),
    )
    CONFIG.declare("n_samples", ConfigValue(500, whole(10, 100_000), "For the published variant."))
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


@declare_process_block_class("GSF", block_class=CheckedBlock, doc="Gaussian sum filter, with bounds.")
class GSFData(EstimatorBlockData):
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


@declare_process_block_class(
    "UKF", block_class=CheckedBlock, doc="Unscented Kalman filter. It ignores bounds."
)
class UKFData(EstimatorBlockData):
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
        ConfigValue(2.0, number("a number from 0 up", 0), "2 suits a Gaussian belief."),
    )
    CONFIG.declare("kappa", ConfigValue(0.0, number("a number"), "A second scale."))

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        _require(config, "beta", "kappa")
        super().check_options(config)

    def recipe(self) -> Recipe:
        config = self.config
        return partial(UnscentedKalmanFilter, alpha=config.alpha, beta=config.beta, kappa=config.kappa)


@declare_process_block_class(
    "ParticleFilter", block_class=CheckedBlock, doc="Bootstrap particle filter, with bounds."
)
class ParticleFilterData(EstimatorBlockData):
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


@declare_process_block_class("EnKF", block_class=CheckedBlock, doc="Ensemble Kalman filter, with bounds.")
class EnKFData(EstimatorBlockData):
    """For plants too large for a dense covariance. It has every estimator's options, and these.

    `n_members` (100) is the size of the ensemble, and `seed` (0) fixes its draws. With `localisation` (True),
    a reading corrects only the states near its sensor, as far as the ensemble shows a correlation beyond
    chance. A number fixes that distance, in links of the equations' graph, and False turns it off.

    Example: `m.fs.enkf = ie.EnKF(plant=m.fs.plant, measurement_noise={"T": 0.5}, n_members=50)`.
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
