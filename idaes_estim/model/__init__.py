"""The compiled model: steps, outputs and their Jacobians on arrays."""
