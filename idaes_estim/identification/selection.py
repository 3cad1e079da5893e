"""Choosing the method and the number of modes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from idaes_estim.arrays import Mask, Vector
from idaes_estim.errors import LogError
from idaes_estim.identification.detection import Detection, Method, count_parameters
from idaes_estim.identification.rows import Rows
from idaes_estim.identification.scoring import forecast_losses
from idaes_estim.identification.search import Search, fewest_rows

CRITERIA = ("held-out", "aic", "bic")
# Gains in log density per row below these do not earn another mode, or a more elaborate rule.
_MODE_GAIN, _METHOD_GAIN = 0.02, 0.01
_ROTATE_BELOW = 900


@dataclass
class Candidate:
    """One method with one number of modes. `flaw` says why it cannot be chosen."""

    method: Method
    modes: int
    fits: list[Detection]
    aic: float
    bic: float
    losses: Vector = field(default_factory=lambda: np.full(1, np.nan))
    squares: Vector = field(default_factory=lambda: np.full(1, np.nan))
    flaw: str = ""

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


def select(
    rows: Rows,
    methods: Sequence[Method],
    counts: Sequence[int],
    *,
    criterion: str,
    starts: int,
    random: np.random.Generator,
    progress: Callable[[], None],
) -> tuple[Detection, Candidate, list[Candidate]]:
    """The chosen candidate's fit to all rows, that candidate, and all that were tried."""
    validating = criterion == "held-out" and len(methods) * len(counts) > 1
    whole = Search(rows, starts, random)
    held = _held_out(len(rows)) if validating else []
    searches = [Search(rows.take(~mask), starts, random) for mask in held] or [whole]
    table: dict[tuple[Method, int], Candidate] = {}

    def assess(method: Method, modes: int) -> None:
        table[method, modes] = candidate = _assess(method, modes, rows, searches, held)
        if validating and modes > 1 and (single := table.get((methods[0], 1))):
            _set_against_one_mode(candidate, single, rows)
        progress()

    def favourite() -> Candidate | None:
        sound = [candidate for candidate in table.values() if not candidate.flaw]
        return _simplest(sound, methods) if validating and sound else None

    for modes in counts:
        # Clustering goes first, because its result is a good start for the rest.
        for method in methods[:1] if modes == 1 else sorted(methods, key=lambda m: m.name != "gmm"):
            assess(method, modes)
        if (best := favourite()) and best.modes <= modes - 2:
            break
    # A spare mode helps a search out of a local optimum, so try again without it.
    for modes in reversed(counts[:-1]):
        if (best := favourite()) and best.modes == modes + 1 and modes > 1:
            for method in methods:
                if method == best.method or method.name == "markov":
                    assess(method, modes)

    tried = list(table.values())
    while sound := [candidate for candidate in tried if not candidate.flaw]:
        if validating:
            chosen = _simplest(sound, methods)
            fit = whole.fit(chosen.method, chosen.modes, chosen.fits)
        else:
            chosen = min(sound, key=lambda candidate: candidate.aic if criterion == "aic" else candidate.bic)
            fit = chosen.fits[0]
        chosen.flaw = _size_flaw(fit, rows)
        if not chosen.flaw:
            return fit.in_order_of_appearance(), chosen, tried
    raise LogError(
        f"No fit with {counts[0]} modes was found: {tried[0].flaw}. "
        "Ask for fewer modes, lower orders or another method, or give a longer log."
    )


def _held_out(rows: int) -> list[Mask]:
    """Every third block, so that an early or late mode is on both sides. Short logs use all three."""
    thirds = np.arange(rows) // int(np.clip(rows // 60, 1, 20)) % 3
    return [thirds == third for third in ((0, 1, 2) if rows < _ROTATE_BELOW else (2,))]


def _assess(method: Method, modes: int, rows: Rows, searches: list[Search], held: list[Mask]) -> Candidate:
    fits = [search.fit(method, modes) for search in searches]
    fitted, size = searches[0].rows, count_parameters(method, rows, modes)
    deviance = -2 * fits[0].log_likelihood
    candidate = Candidate(method, modes, fits, deviance + 2 * size, deviance + size * np.log(len(fitted)))
    if modes > 1:
        candidate.flaw = _size_flaw(max(fits, key=lambda fit: fit.sizes.min()), rows)
    if held:
        scores = [
            np.array(forecast_losses(fit, search.rows, rows))[:, mask]
            for fit, search, mask in zip(fits, searches, held, strict=True)
        ]
        candidate.losses, candidate.squares = np.hstack(scores)
    return candidate


def _size_flaw(fit: Detection, rows: Rows) -> str:
    sizes = fit.in_order_of_appearance().sizes
    if sizes.min() >= fewest_rows(rows):
        return ""
    return f"mode {sizes.argmin()} has {sizes.min()} rows and needs {fewest_rows(rows)}"


def _standard_error(differences: Vector) -> float:
    return float(differences.std() / np.sqrt(len(differences)))


def _set_against_one_mode(candidate: Candidate, single: Candidate, rows: Rows) -> None:
    if candidate.method.name == "mixture" and _is_parallel(candidate.fits[0], rows):
        # Parallel models drawn at random are one model with oddly shaped noise, so it takes their score.
        candidate.flaw = "only shapes the noise of one mode"
        single.losses = min(single.losses, candidate.losses, key=np.mean)
    elif not candidate.flaw and _forecasts_worse(candidate, single):
        candidate.flaw = "forecasts worse than one mode"


def _is_parallel(fit: Detection, rows: Rows) -> bool:
    """Whether the modes' forecasts differ by constants, as far as the noise lets one tell."""
    residuals, shares = fit.residuals(rows), fit.switching.shares
    return bool(shares @ (residuals - shares @ residuals).var(axis=1) < 0.05 * (shares @ residuals).var())


def _forecasts_worse(candidate: Candidate, single: Candidate) -> bool:
    """Whether its RMSE is surely 2% above one mode's, or 25% above on however few rows."""
    excess = (candidate.squares - single.squares) / max(single.squares.mean(), 1e-14)
    return bool(excess.mean() > np.clip(2 * _standard_error(excess), 1.02**2 - 1, 1.25**2 - 1))


def _simplest(sound: list[Candidate], methods: Sequence[Method]) -> Candidate:
    """The fewest modes that no larger candidate clearly beats, and then the simplest rule that is as good."""

    def beaten(candidate: Candidate, rival: Candidate) -> bool:
        gain = candidate.losses - rival.losses
        return bool(gain.mean() > _MODE_GAIN + 2 * _standard_error(gain))

    counts = sorted({candidate.modes for candidate in sound})
    leaders = [min((c for c in sound if c.modes == modes), key=lambda c: c.loss) for modes in counts]
    leader = next(c for i, c in enumerate(leaders) if not any(beaten(c, rival) for rival in leaders[i + 1 :]))
    equals = [c for c in sound if c.modes == leader.modes and c.loss <= leader.loss + _METHOD_GAIN]
    return min(equals, key=lambda candidate: methods.index(candidate.method))
