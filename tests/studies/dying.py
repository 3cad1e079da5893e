"""Apart from the tests, so that a worker can load it without IDAES."""

import os

from idaes_estim.estimators.ekf import ExtendedKalmanFilter


def die_once(marker, parent, model, setting):
    """A recipe that ends the first worker to call it, as if its machine had gone."""
    if os.getpid() != parent and not marker.exists():
        marker.touch()
        os._exit(1)
    return ExtendedKalmanFilter(model, setting)
