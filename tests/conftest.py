import gc
import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

# Parallel workers inherit this, and would otherwise each start a thread for every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
matplotlib.use("Agg")
gc.set_threshold(100_000)  # Each full collection walks through all of IDAES.
settings.register_profile("repeatable", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and os.environ.get("IDAES_ESTIM_SLOW") != "1":
        pytest.skip("set IDAES_ESTIM_SLOW=1")


@pytest.fixture(scope="session")
def measured_data():
    """Find a folder of measured data, which the project may not redistribute; skip if it is absent."""
    root = Path(os.environ.get("IDAES_ESTIM_DATA", Path(__file__).parents[2] / "shared" / "data"))

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"measured data '{name}' not found; set IDAES_ESTIM_DATA")
        return root / name

    return find
