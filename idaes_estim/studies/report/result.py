"""What `plant.report()` returns: fields to read, and a text to print."""

import math
import textwrap
from dataclasses import dataclass

import numpy as np
import pandas as pd

from idaes_estim.arrays import Vector
from idaes_estim.errors import listing
from idaes_estim.results.text import paragraph, table

MEASURED, OBSERVABLE, FORGETS, NEVER, GIVEN = "measured", "observable", "forgets", "never", "given"

_MOST_LINES = 12
_MEANINGS = {
    FORGETS: "forgets: unobservable, but the plant forgets its start, so the estimate converges at the "
    "plant's own pace, and is only as good as the model.",
    NEVER: "never: unobservable, and an error in the prior stays for good. Add a sensor, or fix a parameter.",
    GIVEN: "given: follows from inputs and constants alone.",
}


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """A flowsheet's states and time scales, and what its sensors can determine.

    Print it, or read its fields. Times are in the flowsheet's unit.

    Attributes:
        states: The independent states that were chosen.
        not_states: Each other differentiated variable, with the reason.
        assumed: Variables with no initial condition, which start at their stored values.
        tags: A row for each tag, with its verdict and its error bar with and without the sensors.
        ranking: With `narrow`, the candidate sensors, the best first.

    Example::

        report = m.fs.plant.report()
        print(report.n_states, report.verdicts)
    """

    name: str
    states: list[str]
    not_states: dict[str, str]  # For each other differentiated variable, the reason.
    assumed: list[str]  # Variables with no initial condition, which start at their stored values.
    jumps: list[str]  # Inputs whose change moves the states at once.
    timed: list[str]  # Given values and equations that change with time.
    inputs: list[str]
    parameters: list[str]
    n_variables: int
    n_equations: int
    n_derivatives: int
    sample_time: float
    time_unit: str
    eigenvalues: np.ndarray  # At the start, the fastest first.
    tags: pd.DataFrame  # verdict, forgets_in, std_without_sensors, std, unit, note.
    hidden_states: dict[str, str]  # The verdict on each state that is not observable.
    rank: int  # How many combinations of the states and parameters the sensors determine.
    narrow: str | None
    ranking: pd.DataFrame | None  # By candidate, the best first: noise, std, narrowing.
    notes: list[str]

    @property
    def n_states(self) -> int:
        return len(self.states)

    @property
    def degrees_of_freedom(self) -> int:
        """At one time point, once the inputs and parameters are given."""
        given = len(self.inputs) + len(self.parameters)
        return self.n_variables - self.n_equations - self.n_derivatives - given

    @property
    def time_constants(self) -> Vector:
        """Of the modes that decay at the start, the shortest first."""
        return np.sort(-1 / self.eigenvalues.real[self.eigenvalues.real < 0])

    @property
    def stiffness(self) -> float:
        """The longest time constant over the shortest."""
        times = self.time_constants
        return float(times[-1] / times[0]) if len(times) else 1.0

    @property
    def verdicts(self) -> dict[str, str]:
        """By tag: 'measured', 'observable', 'forgets', 'never' or 'given'."""
        return self.tags["verdict"].to_dict()

    @property
    def observable(self) -> list[str]:
        return [tag for tag, verdict in self.verdicts.items() if verdict not in (FORGETS, NEVER)]

    @property
    def unobservable(self) -> list[str]:
        return [tag for tag, verdict in self.verdicts.items() if verdict in (FORGETS, NEVER)]

    def __repr__(self) -> str:
        sections = {
            f"States of {self.name}: {self.n_states}": self._states(),
            f"Degrees of freedom: {self.degrees_of_freedom}, once the inputs are given": self._freedom(),
            f"Time scales at the start, with samples every {self._time(self.sample_time)}": self._modes(),
            "What the sensors determine": self._sensors(),
            f"One more sensor, to narrow {self.narrow}": self._ranking(),
            "Notes": [paragraph(note) for note in self.notes],
        }
        return "\n\n".join(
            title + "\n" + textwrap.indent("\n".join(lines), "  ")
            for title, lines in sections.items()
            if lines
        )

    def _time(self, time: float) -> str:
        return f"{float(f'{time:.3g}'):g} {self.time_unit}".strip()

    def _states(self) -> list[str]:
        lines = _cut(self.states, "states")
        if self.not_states:
            lines.append(f"Differentiated, but not states: {len(self.not_states)}")
            reasons = [paragraph(f"{name} {reason}") for name, reason in self.not_states.items()]
            lines += [textwrap.indent(line, "  ") for line in _cut(reasons, "not_states")]
        if self.jumps:
            lines.append(paragraph(f"A step in {listing(self.jumps)} makes the holdups jump at once."))
        if self.timed:
            lines.append(
                paragraph(
                    f"These change with time as the flowsheet says: {listing(self.timed)}. A profile keeps "
                    "its last value. List it in `inputs` if the log is to give its values instead."
                )
            )
        if self.assumed:
            lines.append(
                paragraph(
                    f"No initial condition is given for {listing(self.assumed)}, so the stored value is "
                    "assumed. Fix it at the first time point if that is not meant."
                )
            )
        return lines

    def _freedom(self) -> list[str]:
        inputs, parameters = (
            f" ({listing(tags)})" if tags else "" for tags in (self.inputs, self.parameters)
        )
        return [
            paragraph(
                f"At each time point: variables {self.n_variables}, less equations {self.n_equations}, "
                f"derivatives {self.n_derivatives}, inputs {len(self.inputs)}{inputs} and parameters "
                f"{len(self.parameters)}{parameters}."
            )
        ]

    def _modes(self) -> list[str]:
        modes, times, lines = self.eigenvalues, self.time_constants, []
        if len(times):
            ends = dict.fromkeys(
                f"{self._time(t)} ({t / self.sample_time:.3g} samples)" for t in times[[0, -1]]
            )
            stiff = "stiff" if self.stiffness > 1000 else "not stiff"
            lines.append(
                f"Time constants: {' to '.join(ends)}. Stiffness ratio {self.stiffness:.3g}: {stiff}."
            )
        if fast := int((times < self.sample_time / 3).sum()):
            advice = " Sample faster to see any dynamics." if fast == len(modes) else ""
            lines.append(f"Modes that die out within one sample: {fast} of {len(modes)}.{advice}")
        if still := int((modes == 0).sum()):
            lines.append(f"Modes that integrate, and so never settle: {still}.")
        if (growth := modes.real.max()) > 0:
            lines.append(f"Unstable here: a deviation doubles in {self._time(math.log(2) / growth)}.")
        if len(ringing := modes.imag[modes.imag > 2 * np.abs(modes.real)]):
            period = 2 * math.pi / ringing.max()
            aliased = " That is under two samples: sample faster." if period < 2 * self.sample_time else ""
            lines.append(f"It oscillates with a period of {self._time(period)}.{aliased}")
        return lines

    def _sensors(self) -> list[str]:
        if self.tags.empty:
            return []
        rows = [
            [
                tag,
                row["verdict"]
                + (f" in {self._time(row['forgets_in'])}" if row["verdict"] == FORGETS else ""),
                f"{row['std_without_sensors']:.2g}",
                f"{row['std']:.2g}",
                row["unit"],
                row["note"],
            ]
            for tag, row in self.tags.iterrows()
        ]
        lines = [table(["tag", "verdict", "std, no sensors", "std", "unit", ""], rows)]
        lines.append(f"Rank {self.rank} of {self.n_states + len(self.parameters)} states and parameters.")
        for verdict in (FORGETS, NEVER):
            if names := [name for name, found in self.hidden_states.items() if found == verdict]:
                lines.append(paragraph(f"States with the verdict '{verdict}': {listing(names, 4)}."))
        used = {*self.verdicts.values(), *self.hidden_states.values()}
        return lines + [paragraph(meaning) for verdict, meaning in _MEANINGS.items() if verdict in used]

    def _ranking(self) -> list[str]:
        if self.ranking is None:
            return []
        rows = [
            [name, f"{row['noise']:.2g}", f"{row['std']:.2g}", f"{row['narrowing']:.0%}"]
            for name, row in self.ranking.iterrows()
        ]
        header, *lines = table(
            ["candidate", "its noise", f"std of {self.narrow}", "narrower by"], rows
        ).split("\n")
        return [header, *_cut(lines, "ranking")]


def _cut(lines: list[str], field: str) -> list[str]:
    if len(lines) <= _MOST_LINES + 1:
        return list(lines)
    return [*lines[:_MOST_LINES], f"... and {len(lines) - _MOST_LINES} more, in the report's `{field}`"]
