"""Fitting noise levels and parameters to logs."""
