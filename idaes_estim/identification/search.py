"""Many short runs from different starts, since expectation-maximisation finds only a local optimum."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import uniform_filter1d

from idaes_estim.arrays import Mask, Matrix
from idaes_estim.identification.detection import (
    Detection,
    Method,
    expect,
    iterate,
    maximise,
    one_hot,
    relabel_by_naive_bayes,
)
from idaes_estim.identification.rows import Rows

_SHORT_RUN, _LONG_RUN, _FINALISTS = 8, 50, 2
_SAMPLE_ROWS, _SAMPLE_STRETCH = 2500, 100


def fewest_rows(rows: Rows) -> int:
    """A mode with fewer can fit its rows almost exactly by chance."""
    return 2 * rows.regressors.shape[1] + 4


class Search:
    """Fits to one set of rows. Each also starts from those made before it."""

    def __init__(self, rows: Rows, starts: int, random: np.random.Generator) -> None:
        self.rows, self._starts, self._random = rows, starts, random
        self._sample = rows.take(_stretches(len(rows)))
        self._found: dict[tuple[str, int], Detection] = {}

    def fit(self, method: Method, modes: int, hints: Sequence[Detection] = ()) -> Detection:
        """`hints` are fits by the same method to other rows."""
        sample = self._sample

        def merit(fit: Detection) -> tuple[bool, float]:
            return fit.sizes.min() >= fewest_rows(sample), fit.log_likelihood

        starts = [*hints, *(maximise(method, sample, weights) for weights in self._guesses(method, modes))]
        short_run = _SHORT_RUN * (2 if method.name == "gmm" else 1)
        runs = sorted((iterate(method, sample, start, short_run) for start in starts), key=merit)
        best = max((iterate(method, sample, run, _LONG_RUN) for run in runs[-_FINALISTS:]), key=merit)
        self._found[method.name, modes] = best
        if len(sample) < len(self.rows):
            # A hint may hold a rare mode that the sample misses.
            rivals = [expect(method, self.rows, fit) for fit in (best, *hints)]
            best = iterate(method, self.rows, max(rivals, key=lambda fit: fit.log_likelihood), _LONG_RUN // 2)
        return relabel_by_naive_bayes(method, self.rows, best) if method.naive_bayes else best

    def _guesses(self, method: Method, modes: int) -> Iterator[Matrix]:
        if modes == 1:
            yield np.ones((1, len(self._sample)))
            return
        for (_, count), larger in self._found.items():
            for dropped in range(count) if count == modes + 1 else ():
                yield np.delete(larger.probabilities, dropped, axis=0)
        if method.name == "gmm":
            yield from (self._clusters(modes) for _ in range(self._starts))
            return
        yield from [fit.probabilities for (_, count), fit in self._found.items() if count == modes]
        if smaller := self._found.get((method.name, modes - 1)):
            yield from self._grown(method, smaller)
        for i in range(-(-self._starts // 2)):
            if method.name == "regions":
                yield self._clusters(modes)
            else:
                length = (10, 40, 160)[i % 3] if method.name == "markov" else 1
                yield self._blocks(modes, length)

    def _clusters(self, modes: int) -> Matrix:
        from sklearn.cluster import kmeans_plusplus

        points, seed = self._sample.joint, int(self._random.integers(2**31))
        centres = kmeans_plusplus(points, modes, random_state=seed, n_local_trials=1)[0]
        return one_hot((np.square(centres).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1), modes)

    def _blocks(self, modes: int, length: int) -> Matrix:
        rows = len(self._sample)
        blocks = np.arange(rows) // max(1, min(length, rows // (2 * modes)))
        return one_hot((self._random.permutation(blocks[-1] + 1) % modes)[blocks], modes)

    def _grown(self, method: Method, smaller: Detection) -> Iterator[Matrix]:
        """The fit with one mode fewer: with a new mode where it fits worst, and with its worst mode split."""
        weights, squares = smaller.probabilities, np.square(smaller.residuals(self._sample))
        misfit = (weights * squares).sum(axis=0)
        if method.name == "markov":
            misfit = uniform_filter1d(misfit, 15)
        worst = misfit > np.quantile(misfit, 0.88)
        yield np.vstack([weights * ~worst, worst])
        loosest = np.argmax((weights * squares).sum(axis=1))
        points = self._sample.joint
        side = points @ self._random.normal(size=points.shape[1])
        if method.name == "markov":
            side = uniform_filter1d(smaller.residuals(self._sample)[loosest] * weights[loosest], 15)
        moved = weights[loosest] * (side > np.average(side, weights=weights[loosest]))
        split = np.vstack([weights, moved])
        split[loosest] -= moved
        yield split


def _stretches(rows: int) -> Mask:
    """Stretches spread evenly over a long record, which stand in for it until the last iterations."""
    share = min(1.0, max(_SAMPLE_ROWS / rows, 0.2))
    return np.arange(rows) % round(_SAMPLE_STRETCH / share) < _SAMPLE_STRETCH
