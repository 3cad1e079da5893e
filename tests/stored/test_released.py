"""Files that earlier releases wrote must open whole."""

import json
import pkgutil
from functools import cache

import numpy as np
import pytest

import idaes_estim as ie
from tests.plants import Linear
from tests.stored.scenario import FOLDER, METHODS, SAVED_AFTER, block_for, faulty_log, go_on

# Falling back on a checkpoint's mean and covariance warns.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@cache
def continued():
    return json.loads((FOLDER / "continued_v1.json").read_text())


def assert_same(rows, expected):
    for row, then in zip(rows, expected, strict=True):
        np.testing.assert_allclose(row["mean"], then["mean"], atol=1e-3 * min(then["std"]))
        np.testing.assert_allclose(row["std"], then["std"], rtol=1e-3)


def test_every_name_in_the_first_manual_and_its_notebooks_still_imports():
    for name in (FOLDER / "names_v1.txt").read_text().split():
        pkgutil.resolve_name(name)


@pytest.mark.parametrize("method", METHODS)
def test_a_checkpoint_goes_on_as_its_own_release_did(method):
    block = block_for(method)
    block.load(FOLDER / f"{method}_v1.npz")
    rows = go_on(block, method, late=False)
    assert_same(rows, continued()[method])
    assert all(f"{faulty_log(method)[1]}: frozen" in row["status"] for row in rows)


@pytest.mark.parametrize("method", METHODS)
def test_a_checkpoint_keeps_its_history_for_late_samples(method):
    """The rows since the sample are screened again by today's rules, so today's own run is the answer."""
    block = block_for(method)
    block.run(faulty_log(method)[0].iloc[:SAVED_AFTER])
    expected = go_on(block, method, late=True)
    block.load(FOLDER / f"{method}_v1.npz")
    rows = go_on(block, method, late=True)
    assert_same(rows, expected)
    assert "late sample applied" in rows[0]["status"]


def test_tuned_options_keep_every_distribution():
    options = ie.read_options(FOLDER / "options_v1.json")
    np.testing.assert_allclose(options["prior"]["a", "b"].cov, [[0.25, 0.1], [0.1, 1.0]])
    assert options["process_noise"] == pytest.approx({"a": 0.02, "b": 0.04717452, "c": 0.03844357})
    np.testing.assert_allclose(options["measurement_noise"]["y2"].weights, [0.9, 0.1])
    m = Linear.build()
    m.filter = ie.EKF(plant=m.plant, **options)
    assert m.filter.run(Linear.log(rows=20)).ok.all()
