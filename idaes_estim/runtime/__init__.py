"""Running any estimator: screening, late samples and checkpoints."""
