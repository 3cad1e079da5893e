"""Identifying switched linear models from data, on arrays."""
