"""The passes that turn a flowsheet into a compiled model."""
