"""Ready-made flowsheets. Each module's `build()` returns a model with its blocks attached."""
