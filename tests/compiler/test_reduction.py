import numpy as np
from scipy import sparse

from idaes_estim.compiler.reduction import left_null_space


def test_small_singular_values_count_as_zero_only_past_a_gap():
    # As in a tube of 200 cells, whose energy balances give the smooth run of small ones.
    values = np.concatenate([np.geomspace(1, 3e-8, 60), [1e-9, 0.0]])
    null = left_null_space(sparse.diags_array(values))
    np.testing.assert_allclose(null @ null.T, np.diag(values < 1e-8), atol=1e-6)
