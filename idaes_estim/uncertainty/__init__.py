"""Priors, noise and bounds, mapped to the states."""
