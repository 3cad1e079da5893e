import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from idaes_estim.identification import chain


def problem(seed, modes, length):
    random = np.random.default_rng(seed)
    return random.dirichlet([1] * modes), random.dirichlet([1] * modes, modes), random.random((modes, length))


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 7))
def test_smoothing_equals_the_sum_over_all_paths(seed, modes, length):
    start, transition, likelihood = problem(seed, modes, length)
    marginals, counts, times = np.zeros((modes, length)), np.zeros((modes, modes)), np.arange(length)
    for path in map(np.array, itertools.product(range(modes), repeat=length)):
        weight = start[path[0]] * transition[path[:-1], path[1:]].prod() * likelihood[path, times].prod()
        marginals[path, times] += weight
        np.add.at(counts, (path[:-1], path[1:]), weight)
    total = marginals[:, 0].sum()
    expected = marginals / total, counts / total, np.log(total)
    for found, wanted in zip(chain.smooth(start, transition, likelihood), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)


@given(st.integers(0, 999), st.integers(1, 900))
def test_pieces_join_up_to_the_plain_filter_even_for_sharp_likelihoods(seed, length):
    belief, transition, likelihood = problem(seed, 3, length)
    likelihood = (likelihood / likelihood.max(axis=0)) ** 60
    found = chain.predicted(belief, transition, likelihood)
    for t in range(length):
        assert np.allclose(found[:, t], belief, rtol=1e-9, atol=0)
        belief = (belief * likelihood[:, t]) @ transition / (belief @ likelihood[:, t])
