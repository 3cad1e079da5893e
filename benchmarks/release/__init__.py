"""This checkout's speed beside that of another, such as an earlier release."""
