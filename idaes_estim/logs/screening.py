"""`screen_log`: what is wrong with a log, found without a model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from idaes_estim.arrays import Mask, Vector
from idaes_estim.errors import listing
from idaes_estim.logs import faults
from idaes_estim.logs.clock import Stamp
from idaes_estim.logs.codes import error_codes
from idaes_estim.logs.names import SET_POINT, plain
from idaes_estim.logs.tidy import tidy_log

# Tags are compared in pairs on this many cells at most, from rows spread evenly over the log.
_MOST_COMPARED = 2_000_000
_SUM_TOLERANCE = 0.02
# A log with this many live signals, all at zero together, has lost its connection.
_BLACKOUT = 4


class Finding(NamedTuple):
    tag: str
    fault: str
    samples: int
    longest: int = 0
    first: Stamp = None
    last: Stamp = None
    detail: str = ""


@dataclass(frozen=True, repr=False)
class Screening:
    """The faults that `screen_log` found.

    `findings` has a row for each tag and fault. `cleaned` is the log with NaN for each faulty sample.

    Example::

        print(ie.screen_log(log).tags("frozen"))
    """

    findings: pd.DataFrame
    cleaned: pd.DataFrame

    def tags(self, fault: str) -> list[str]:
        """The tags that have a fault, such as "outage at zero"."""
        return self.findings.loc[self.findings["fault"] == fault, "tag"].tolist()

    def __repr__(self) -> str:
        head = f"{len(self.cleaned)} rows, {self.cleaned.shape[1]} tags"
        if self.findings.empty:
            return f"{head}: no faults found."
        lines = [f"{head}:"]
        for fault, found in self.findings.groupby("fault", sort=False):
            if fault in ("never sampled", "always zero"):
                lines += [f"{fault}:", f"  {', '.join(found['tag'])}"]
                continue
            lines.append(f"{fault}:")
            for row in found.itertuples():
                where = f", up to {row.longest} in a row, from {row.first}" if row.longest else ""
                detail = f" ({row.detail})" if row.detail else ""
                lines.append(f"  {row.tag}: {row.samples}{where}{detail}")
        return "\n".join(lines)


def screen_log(log: pd.DataFrame) -> Screening:
    """Look for dead, frozen, clipped, spiky and mislabelled signals, in hindsight and without a model.

    Estimators screen their data themselves, so this is for a first look at an export.

    It takes a `log`, as from `read_log`, and returns a `Screening`.

    Example::

        print(ie.screen_log(ie.read_log("export.csv")))
    """
    frame = tidy_log(log)
    cleaned, findings = frame.copy(), list(_gaps(frame.index))
    findings += [
        Finding(name, "text, left out", len(frame), detail=cell)
        for name, cell in frame.attrs.get("text_columns", {}).items()
    ]
    words = frame.attrs.get("status_words", {})
    marks = {tag: _marks(frame[tag].to_numpy()) for tag in frame}
    _join_outages(frame, marks)
    _excuse_stops(frame, marks)
    for tag, found in marks.items():
        values = frame[tag].to_numpy()
        said = ", ".join(words.get(tag, ()))
        if np.isnan(values).all():
            findings.append(Finding(tag, "never sampled", len(values), detail=said))
        elif said:
            findings.append(Finding(tag, "status word", sum(words[tag].values()), detail=said))
        left = values[~np.isnan(values) & ~np.any(list(found.values()), axis=0)]
        if faults.constant(left) and not found["outage at zero"].any() and not SET_POINT.search(plain(tag)):
            findings.append(Finding(tag, "constant", len(left), detail=f"at {left[0]:g}"))
        for fault, mask in found.items():
            if mask.any():
                shown = fault in ("error code", "clipped", "frozen")
                detail = "at " + listing((f"{v:g}" for v in np.unique(values[mask])), 3) if shown else ""
                findings.append(_finding(frame[tag], fault, mask, detail))
                cleaned.loc[mask, tag] = np.nan
    findings += [*_copies(cleaned), *_broken_sums(frame)]
    return Screening(pd.DataFrame(findings, columns=Finding._fields), cleaned)


def _marks(values: Vector) -> dict[str, Mask]:
    """Each sample gets one fault at most, and later tests see only the samples that passed earlier ones."""
    marks, left = {"infinite": np.isinf(values)}, np.isfinite(values)
    for fault, test in (
        ("error code", error_codes),
        ("always zero", lambda kept: np.full(len(kept), len(kept) > 1 and not kept.any())),
        ("outage at zero", faults.outages),
        ("clipped", faults.clipped),
        ("frozen", faults.frozen),
        ("spike", faults.spikes),
    ):
        marks[fault] = np.zeros(len(values), dtype=bool)
        if left.any():
            marks[fault][left] = test(values[left])
        left &= ~marks[fault]
    return marks


def _join_outages(frame: pd.DataFrame, marks: dict[str, dict[str, Mask]]) -> None:
    """A signal that runs near zero makes no jump, but it is out when its fellows are."""
    shared = sum((found["outage at zero"] for found in marks.values()), np.zeros(len(frame), dtype=int)) >= 3
    for tag, found in marks.items():
        zero = frame[tag].to_numpy() == 0
        if shared.any() and found["outage at zero"].any() and zero[shared].mean() > 0.9:
            found["outage at zero"] |= zero & shared
            found["spike"] &= ~found["outage at zero"]


def _excuse_stops(frame: pd.DataFrame, marks: dict[str, dict[str, Mask]]) -> None:
    """Zeros are true readings where a relay or a set point shows that the equipment was off."""
    out = {tag: found["outage at zero"] for tag, found in marks.items() if found["outage at zero"].any()}
    if not out:
        return
    held = frame.ffill()
    switches = {tag: offs for tag in frame if (offs := _off_states(held[tag].to_numpy()))}
    live = [tag for tag in frame if tag not in switches and frame[tag].nunique() > 2]
    # When the logger itself fails, relays go to zero with everything else.
    blackout = (held[live] == 0).all(axis=1).to_numpy() & (len(live) >= _BLACKOUT)
    for tag, mask in out.items():
        values = frame[tag].to_numpy()
        running = (values != 0) & ~np.isnan(values)
        for off in (off for other, offs in switches.items() if other != tag for off in offs):
            if off[running].mean() < 0.1:
                off = off & ~blackout
                starts, ends = faults.runs(mask)
                for start, end in zip(starts[mask[starts]], ends[mask[starts]], strict=True):
                    # A relay and its motor may be logged a row or two apart.
                    if off[start:end].mean() >= 0.6:
                        mask[start:end] = False


def _off_states(values: Vector) -> list[Mask]:
    """The rows on which a signal that moves in rare steps may mean "off": zero, or either of two states."""
    seen = values[~np.isnan(values)]
    levels = np.unique(seen)
    if len(levels) == 2:
        return [values == level for level in levels]
    is_stepwise = len(levels) > 2 and 0 in levels and np.mean(np.diff(seen[seen != 0]) != 0) < 0.1
    return [values == 0] if is_stepwise else []


def _finding(signal: pd.Series, fault: str, mask: Mask, detail: str) -> Finding:
    sampled = mask[signal.notna().to_numpy()]
    starts, ends = faults.runs(sampled)
    times, longest = signal.index[mask], int((ends - starts)[sampled[starts]].max())
    return Finding(str(signal.name), fault, len(times), longest, times[0], times[-1], detail)


def _gaps(index: pd.Index) -> Iterator[Finding]:
    steps = pd.Series(index[1:] - index[:-1])
    if len(steps) and len(long := np.flatnonzero(steps > 10 * steps.quantile(0.9, "lower"))):
        detail = f"the longest is {steps.max()}, after {index[int(steps.argmax())]}"
        yield Finding("time", "gap", len(long), 0, index[long[0]], index[long[-1]], detail)


def _copies(cleaned: pd.DataFrame) -> Iterator[Finding]:
    """Two tags that agree even in their noise are one sensor under two names."""
    some = cleaned.iloc[:: cleaned.size // _MOST_COMPARED + 1]
    levels, changes = (table.corr(min_periods=50).to_numpy() for table in (some, some.diff()))
    moves = some.diff()
    noisy = ((moves * moves.shift() < 0).sum() > 0.2 * moves.count()).to_numpy()
    for i, j in zip(*np.nonzero(np.triu((levels > 0.9995) & (changes > 0.99), 1)), strict=True):
        if noisy[i]:
            one, other = cleaned.columns[[i, j]]
            both = int(cleaned[[one, other]].notna().all(axis=1).sum())
            yield Finding(one, "copy", both, detail=f"tracks {other}, correlation {levels[i, j]:.4f}")


def _broken_sums(frame: pd.DataFrame) -> Iterator[Finding]:
    """Among tags whose names start alike, one that is usually the sum of the rest, but not always."""
    families: dict[str, list[str]] = {}
    usable = frame.replace([np.inf, -np.inf], np.nan)
    for tag in usable.columns[usable.notna().any()]:
        families.setdefault(re.split(r"[\W\d_]", tag.casefold())[0], []).append(tag)
    for tags in (tags for tags in families.values() if len(tags) >= 3):
        total = usable[tags].median().idxmax()
        parts = [tag for tag in tags if tag != total]
        imbalance = (usable[total] - usable[parts].sum(axis=1, skipna=False)).abs()
        size = usable[total].abs().median()
        limit = _SUM_TOLERANCE * size
        if imbalance.count() and imbalance.median() < limit / 10 and (off := (imbalance > limit)).any():
            detail = (
                f"usually {' + '.join(parts)} to within {imbalance.median():.2g}, "
                f"but off by over {limit:.3g} in {off.sum() / imbalance.count():.0%} of rows"
            )
            yield _finding(usable[total], "sum does not close", off.to_numpy(), detail)
