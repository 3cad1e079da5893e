"""Reading and screening plant data."""

from idaes_estim.logs.columns import match_columns
from idaes_estim.logs.history import read_history
from idaes_estim.logs.reader import read_log
from idaes_estim.logs.screening import screen_log
from idaes_estim.logs.stream import follow_log
from idaes_estim.logs.tidy import tidy_log

__all__ = ["follow_log", "match_columns", "read_history", "read_log", "screen_log", "tidy_log"]
