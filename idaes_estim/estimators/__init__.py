"""State estimators on arrays, one algorithm a file."""
