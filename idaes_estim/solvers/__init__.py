"""Solving a multi-stage nonlinear program."""
