import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from idaes_estim.solvers.kkt_condensed import Condensed

STATES, CHOICES, INEQUALITIES = 6, 4, 2
VARIABLES = STATES + CHOICES
SIZE = VARIABLES + STATES + INEQUALITIES


def conditions(random):
    """A matrix [[H, J'], [J, 0]] with an indefinite H, and its condensed form."""
    hessian, slopes = (random.normal(size=(rows, VARIABLES)) for rows in (VARIABLES, SIZE - VARIABLES))
    slopes[:STATES, :STATES] += 6 * np.eye(STATES)
    matrix = np.block([[hessian + hessian.T, slopes.T], [slopes, np.zeros((len(slopes), len(slopes)))]])
    implied = np.arange(STATES)
    return matrix, Condensed(sparse.csr_array(matrix), implied, VARIABLES + implied, VARIABLES)


@given(st.integers(0, 10_000), st.sets(st.sampled_from([STATES, STATES + 2, SIZE - 2, SIZE - 1])))
def test_solves_as_the_whole_matrix_does(seed, places):
    random = np.random.default_rng(seed)
    matrix, condensed = conditions(random)
    held, rhs = np.isin(np.arange(SIZE), list(places)), random.normal(size=SIZE)
    whole = np.where(np.outer(~held, ~held), matrix, np.diag(1.0 * held))
    solve, sign = condensed.holding(held)
    assert solve(rhs) == pytest.approx(np.linalg.solve(whole, rhs), rel=1e-6, abs=1e-8)
    assert sign == np.linalg.slogdet(whole)[0]


@given(st.integers(0, 10_000))
def test_a_saddle_and_only_a_saddle_is_made_a_minimum(seed):
    matrix, condensed = conditions(np.random.default_rng(seed))
    condensed.convexify_if_needed(np.zeros(SIZE, dtype=bool))
    changed = matrix + np.array([condensed.added_times(column) for column in np.eye(SIZE)])
    before, after = (np.count_nonzero(np.linalg.eigvalsh(each) < 0) for each in (matrix, changed))
    assert after == SIZE - VARIABLES
    assert condensed.convexified == (before > after)
