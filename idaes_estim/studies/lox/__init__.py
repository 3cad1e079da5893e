"""Training a Neural LOX network, from a plant or from records."""
