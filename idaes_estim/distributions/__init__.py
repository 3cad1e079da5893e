"""Gaussians, their mixtures, and the moments of a truncated normal distribution."""

from idaes_estim.distributions.gaussian import Distribution, Gaussian, GaussianMixture
from idaes_estim.distributions.moments import overall_moments

__all__ = ["Distribution", "Gaussian", "GaussianMixture", "overall_moments"]
