"""Gaussians, mixtures and truncated moments."""
