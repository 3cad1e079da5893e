from pathlib import Path

import pytest

import idaes_estim as ie
from idaes_estim.flowsheets import bioreactor
from idaes_estim.studies.scenarios import random_steps


@pytest.fixture(scope="session")
def stored():
    """A network in the first file format, which every later release must read.

    It is train_lox on the bioreactor with process_noise={}, width=12, eigenvalues=[-1, -2.5, -6], effort=0.5.
    """
    return Path(__file__).parents[1] / "stored" / "network_v1.npz"


@pytest.fixture
def network(stored):
    return ie.load_lox(stored)


@pytest.fixture(scope="session")
def reactor():
    return bioreactor.build()


@pytest.fixture(scope="session")
def run(reactor):
    """Inputs and a start that training never saw."""
    return ie.simulate(
        reactor.fs.plant,
        inputs=random_steps(reactor.fs.plant, bioreactor.INPUT_RANGES, 800, 40, seed=11),
        initial={"x1": 0.055, "x2": 0.04},
        measurement_noise={"x1": 1e-4},
        seed=12,
    )
