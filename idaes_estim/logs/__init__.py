"""Reading and screening plant data."""
