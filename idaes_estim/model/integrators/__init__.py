"""Integrators, with sensitivities."""
