"""Comparing estimators and controllers."""
