"""Solving a staged nonlinear program."""
