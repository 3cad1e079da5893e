"""Between a log's times and a model's."""

from dataclasses import dataclass
from math import isfinite
from numbers import Real
from typing import Any

import pandas as pd

from idaes_estim.errors import LogError

# A time as a log has it: a number, a date or a duration. Arithmetic on one needs its own kind.
Stamp = Any


@dataclass(frozen=True)
class Clock:
    """Turns the flowsheet's time back into the log's: a number, a date or a duration."""

    origin: Stamp = 0.0
    tick: Any = 1.0  # One unit of the flowsheet's time.

    def __call__(self, time: float) -> Stamp:
        return self.origin + time * self.tick

    def time_of(self, stamp: Stamp, what: str) -> Any:
        """The reverse, for one time or an index of them."""
        try:
            if isinstance(stamp, pd.Index):
                if (stamp.dtype.kind in "Mm") == isinstance(self.tick, pd.Timedelta):
                    return ((stamp - self.origin) / self.tick).to_numpy(dtype=float)
            elif isinstance(self.origin, pd.Timestamp):
                if not isinstance(stamp, Real) and isfinite(
                    time := (pd.Timestamp(stamp) - self.origin) / self.tick
                ):
                    return float(time)
            elif isfinite(time := (stamp - self.origin) / self.tick):
                return float(time)
        except (TypeError, ValueError):
            pass
        example = stamp[0] if isinstance(stamp, pd.Index) else stamp
        raise LogError(
            f"{what} is {example}, but the estimator's times so far are like {self(0.0)}. "
            "Give it in the same form: a number, a date with a zone, or a date without one."
        )
