"""Model predictive control on arrays."""
