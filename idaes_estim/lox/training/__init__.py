"""Training Neural LOX."""
