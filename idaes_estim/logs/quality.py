"""Historians' quality flags."""

import re
from collections.abc import Collection, Sequence

from idaes_estim.errors import LogError
from idaes_estim.logs.cells import Kind, quoted, read_cell
from idaes_estim.logs.options import option

_GOOD = re.compile(r"good.*|ok|valid|normal|g")
_OPC_DA_GOOD = range(192, 220)
_OPC_UA_NOT_GOOD = 2**30


def is_flag(text: str) -> bool:
    """Whether a cell can only be a quality flag."""
    return bool(_GOOD.fullmatch(text.strip().casefold())) or read_cell(text)[1] == Kind.STATUS


def _code(text: str) -> int | None:
    match = re.fullmatch(r"(-?[0-9]{1,10})(?:[.,]0+)?|(0x[0-9a-f]{1,8})", text.strip().casefold())
    return None if not match else int(match[1]) if match[1] else int(match[2], 16)


def is_good(flag: str, flags: Collection[str], good: Sequence[str | int], where: str) -> bool:
    """Whether `flag` vouches for its sample. The column's other `flags` show which codes are in use."""
    word, code = flag.strip().casefold(), _code(flag)
    if not word:
        return True
    if good:
        return word in good or str(code) in good
    if is_flag(word) or word in ("b", "u"):
        return bool(_GOOD.fullmatch(word))
    if code is not None:
        # Zero is bad in OPC DA, but good in OPC UA and PI.
        codes = {other for other in map(_code, flags) if other is not None}
        if any(other in _OPC_DA_GOOD for other in codes):
            return code in _OPC_DA_GOOD
        if all(other == 0 or other >= _OPC_UA_NOT_GOOD for other in codes):
            return code == 0
    raise LogError(
        f"{where}: it is not clear whether quality {quoted(flag)} is good or bad. "
        f"Name the good flags, as in {option('good_quality', flag.strip()[:40])}."
    )
