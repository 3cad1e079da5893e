import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

import idaes_estim as ie
from idaes_estim.identification.detection import METHODS, Method, count_parameters, expect, maximise
from idaes_estim.identification.rows import Rows
from idaes_estim.identification.search import Search
from idaes_estim.identification.structure import Structure
from idaes_estim.studies.switched_examples import label_agreement, three_regimes, three_regions


def rows_of(log, order):
    scaled = (log - log.mean()) / log.std()
    structure = Structure("y", ("u",), order, (order,), (1,))
    return Rows.of(structure, scaled["y"].to_numpy(), scaled[["u"]].to_numpy())


def test_clustering_agrees_with_scikit_learn():
    rows = rows_of(three_regions()[0], 1)
    ours = Search(rows, 6, np.random.default_rng(0)).fit(Method("gmm"), 3)
    points = np.column_stack([rows.features, rows.y])
    theirs = GaussianMixture(3, n_init=5, tol=1e-7, random_state=0).fit(points)
    assert ours.log_likelihood / len(rows) == pytest.approx(theirs.score(points), abs=1e-3)
    size = count_parameters(Method("gmm"), rows, 3)
    assert -2 * ours.log_likelihood + size * np.log(len(rows)) == pytest.approx(theirs.bic(points), abs=1)


def test_markov_regression_agrees_with_statsmodels():
    tsa = pytest.importorskip("statsmodels.tsa.api")
    random = np.random.default_rng(0)
    log = three_regions(600)[0]
    second, before = np.cumsum(random.random(600) < 0.04) % 2 == 1, log["u"].shift(1)
    noise = random.normal(size=600)
    log["y"] = np.where(second, 1 + 0.8 * before + 0.9 * noise, 0.2 * before + 0.4 * noise)
    ours = ie.identify_switched(log, output="y", na=0, nb=1, modes=2, method="markov")
    theirs = tsa.MarkovRegression(
        log["y"].to_numpy()[1:], 2, exog=before.to_numpy()[1:], switching_variance=True
    ).fit()
    order = np.argsort(theirs.params[2:4])
    offsets, slopes, variances = theirs.params[2:].reshape(3, 2)[:, order]
    np.testing.assert_allclose(ours.parameters, np.column_stack([slopes, offsets]), atol=2e-3)
    np.testing.assert_allclose(ours.noise_std**2, variances, rtol=0.02)
    np.testing.assert_allclose(ours.standard_errors, theirs.bse[2:6].reshape(2, 2)[::-1, order].T, rtol=0.05)
    # The first rows differ by design: their chain starts stationary, and ours at the modes' shares.
    np.testing.assert_allclose(
        ours.probabilities[6:], theirs.smoothed_marginal_probabilities[5:, order], atol=0.02
    )


@pytest.mark.parametrize("method", [Method(name) for name in METHODS], ids=METHODS)
def test_no_iteration_lowers_the_likelihood(method):
    rows = rows_of(three_regimes(400)[0], 2)
    fit = maximise(method, rows, np.random.default_rng(0).dirichlet([0.3] * 3, len(rows)).T)
    likelihoods = []
    for _ in range(15):
        fit = expect(method, rows, fit)
        likelihoods.append(fit.log_likelihood)
        fit = maximise(method, rows, fit.probabilities, fit)
    # The priors on the switching rule may cost a trace of likelihood.
    assert np.diff(likelihoods).min() > -0.05
    assert likelihoods[-1] > likelihoods[0] + 50


def test_the_published_variants_are_selectable():
    log, truth = three_regions()
    options = {"output": "y", "na": 1, "nb": 1, "modes": 3, "method": "gmm"}
    soft, hard, bayes = (
        ie.identify_switched(log, **options, **more) for more in ({}, {"hard": True}, {"naive_bayes": True})
    )
    assert (
        set(np.unique(hard.probabilities.dropna())) == {0, 1} != set(np.unique(soft.probabilities.dropna()))
    )
    assert min(label_agreement(each.labels, truth) for each in (soft, hard)) > 0.99
    assert 0.9 < label_agreement(bayes.labels, truth) < label_agreement(soft.labels, truth)


@pytest.mark.parametrize("criterion", ["aic", "bic"])
def test_an_information_criterion_picks_its_own_minimum(criterion):
    log = three_regimes(500)[0]
    found = ie.identify_switched(log, output="y", method="gmm", criterion=criterion, modes=range(1, 5))
    table = found.selection.query("remark == ''")
    assert found.n_modes == table.loc[table[criterion].idxmin(), "modes"] > 1
