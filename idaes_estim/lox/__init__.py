"""Neural LOX: a learned observer, its block and its training."""
