"""Moments of a scalar normal distribution restricted to an interval."""

import math

from numpy.polynomial.legendre import leggauss

from idaes_estim.model.machine.loops import compiled, entry_point

_NODES, _WEIGHTS = leggauss(8)
_FAR_TAIL = 4.0
_OUT_OF_REACH = 38.0  # The standard normal density underflows beyond this.


@entry_point
def truncated_moments(mean: float, std: float, lo: float, hi: float) -> tuple[float, float]:
    """The mean and *variance* of N(mean, std²) given that it lies in [lo, hi]; either end may be infinite.

    With `std` zero or `lo` equal to `hi`, the result is the limit: the nearest point, with no variance.
    """
    if std == 0 or lo == hi:
        return min(max(mean, lo), hi), 0.0
    edge, inward = (hi, -std) if hi - mean < mean - lo else (lo, std)
    start, width = (edge - mean) / inward, (hi - lo) / std
    if start < -_OUT_OF_REACH:
        return mean, std * std
    if width * max(1.0, start) < 1:
        excess, variance = _narrow_interval(start, width)
    else:
        excess, variance = _wide_interval(start, width)
    return edge + inward * excess, std * std * variance


@compiled
def _narrow_interval(start: float, width: float) -> tuple[float, float]:
    """Mean above `start`, and variance, by quadrature: the closed form cancels where the density is flat."""
    half = width / 2
    mass = first = second = 0.0
    for i in range(len(_NODES)):
        offset = half * _NODES[i]
        density = _WEIGHTS[i] * math.exp(-offset * (start + half + offset / 2))
        mass += density
        first += density * offset
        second += density * offset * offset
    shift = first / mass
    return half + shift, second / mass - shift * shift


@compiled
def _wide_interval(start: float, width: float) -> tuple[float, float]:
    """Mean above `start`, and variance, as the tail beyond `start` less the tail beyond the other end."""
    excess, variance = _tail(start)
    end = start + width
    log_density_ratio = -width * (start + width / 2)
    if end == math.inf or (end > _OUT_OF_REACH and log_density_ratio < -50):
        return excess, variance
    far_excess, far_variance = _tail(end)
    if start < _FAR_TAIL:
        share = math.erfc(end / math.sqrt(2)) / math.erfc(start / math.sqrt(2))
    else:
        share = math.exp(log_density_ratio) * (start + excess) / (end + far_excess)
    gap, kept = width + far_excess - excess, 1 - share
    return excess - share * gap / kept, (variance - share * far_variance) / kept - share * (gap / kept) ** 2.0


@compiled
def _tail(start: float) -> tuple[float, float]:
    """Mean above `start`, and variance, of a standard normal variable that exceeds `start`."""
    if not start >= _FAR_TAIL:
        mean = math.sqrt(2 / math.pi) * math.exp(-start * start / 2) / math.erfc(start / math.sqrt(2))
        return mean - start, 1 - mean * (mean - start)
    # Laplace's continued fraction gives both moments without subtracting nearly equal numbers.
    rest = 0.0
    for term in range(10 + int(140 / start), 1, -1):
        rest = term / (start + rest)
    excess = 1 / (start + rest)
    return excess, excess * (rest - excess)
