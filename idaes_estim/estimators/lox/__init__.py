"""Neural LOX: a learned KKL observer. Only `descent` and `rollout` need jax."""
