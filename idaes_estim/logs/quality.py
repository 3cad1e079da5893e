"""Historians' quality flags: which columns hold them, and which flags vouch for a sample.

An OPC DA code has 16 bits: eight of the vendor's, then QQSSSSLL for quality, substatus and limit. QQ is
11 for good, 01 for uncertain and 00 for bad. An OPC UA code has 32, of which the top two are 00 for good.
"""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from idaes_estim.errors import LogError
from idaes_estim.logs.cells import Kind, quoted, read_cell
from idaes_estim.logs.names import CONFIDENCE, IS_BAD, IS_GOOD, OPC_DA, QUALITY, STATUS, plain
from idaes_estim.logs.options import option

_PREFIX = re.compile(r"^(status ?code\W*|opc_quality_|ihopc|\d+\W+(?=good|bad|uncertain))")
_GOOD = re.compile(r"good(?![ _]?no ?data).*|ok|valid|normal|gut")
_OPC_WORD = re.compile(r"good|bad|uncertain")
_SHORT = {"g": True, "b": False, "u": False, "doubtful": False, "schlecht": False}
_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)
_CONFIDENCES = {"100": True, "0": False, "-1": False}
# Notations of a code, with their bases.
_NOTATIONS = (
    (re.compile(r"(?:0b|2#)([01_]{1,40})"), 2),
    (re.compile(r"([01]{8})"), 2),
    (re.compile(r"(?:0x|(?:d?w#|b#)?16#|&h|\$)([0-9a-f]{1,8})"), 16),
    (re.compile(r"([0-9a-f]{2,8})h"), 16),
    (re.compile(r"((?:00)?[cd][0-9a-f]|(?:00)?[0-5]c)"), 16),
)
_DA_GOOD = range(192, 220)
_DA_NOT_GOOD = frozenset([*range(4, 36), *range(64, 92)])
_DA_BAD_REASONS = range(0, 32, 4)
_MOST_CODES = 12
_UA_NOT_GOOD, _UA_NO_DATA, _UA_DATA_VALUE = 2**30, 0x00A5, 0x0400


def _word(text: str) -> str:
    return _PREFIX.sub("", unicodedata.normalize("NFKC", text).strip().casefold())


def is_flag(text: str) -> bool:
    """Whether a cell can only be a quality flag."""
    word = _word(text)
    return bool(_GOOD.fullmatch(word) or _OPC_WORD.match(word)) or read_cell(word)[1] == Kind.STATUS


def _code(text: str) -> int | None:
    """Databases store codes as signed integers, and pandas as floats."""
    text = text.strip().casefold()
    for notation, base in _NOTATIONS:
        if found := notation.fullmatch(text):
            return int(found[1].replace("_", "") or "0", base)
    value = read_cell(re.sub(r"[.,]0+$", "", text))[0] if re.search(r"\d", text) else 0.5
    if not (value.is_integer() and -(2**31) <= value < 2**32):
        return None
    return int(value) % (2**16 if -(2**15) <= value < 0 else 2**32)


def _is_da_good(code: int) -> bool:
    # UA reserves bits 5 and 6, so none of its codes ends like this.
    return code < _UA_NOT_GOOD and code & 0xFF in _DA_GOOD


def _is_ua(code: int) -> bool:
    """Whether a code other than zero has UA's form: a subcode, the bits of a data value, or both."""
    low = code & 0xFFFF
    return code >= _UA_NOT_GOOD or (code > 0 and (low == 0 or low & 0x0C60 == _UA_DATA_VALUE))


def unclear_zero(source: str, column: str) -> LogError:
    """Readings that move show that quality 0 is good, since OPC DA holds a bad one still."""
    return LogError(
        f"{source}, column {column!r}: no reading moves, and quality 0 is good in OPC UA but bad in OPC DA. "
        f"Name the good flags, as in {option('good_quality', 0)} or {option('good_quality', 192)}."
    )


@dataclass(frozen=True)
class FlagColumn:
    """A column that is named like a quality column. `kind` is one of `names.FLAGS`.

    `alone` says that its name has no tag in it, in a wide log. `certain` ones hold flags whatever is in them.
    """

    name: str
    kind: str
    alone: bool = False
    certain: bool = False


class Flags:
    """Judges a table's flags, in the light of all those that it has been shown."""

    def __init__(self, source: str, columns: Mapping[int, FlagColumn], good: Sequence[str | int]) -> None:
        self._source, self._columns = source, columns
        self._good = {*good, *(code for word in good if (code := _code(str(word))) is not None)}
        # The columns that have turned out to hold flags, and the codes in each.
        self.codes: dict[int, set[int]] = {k: set() for k, column in columns.items() if column.certain}

    def show(self, cells: Mapping[int, Collection[str]]) -> None:
        """Take in the different cells of each column. The second pass lets one column vouch for another."""
        for _ in range(2):
            for k, some in cells.items():
                if k in self.codes or self._holds_flags(self._columns[k], [cell for cell in some if cell]):
                    self.codes.setdefault(k, set()).update(c for c in map(_code, some) if c is not None)

    def _holds_flags(self, column: FlagColumn, cells: list[str]) -> bool:
        """A "quality" may be a product's and a "status" a pump's, so the cells must bear the name out."""
        words = [_word(cell) for cell in cells]
        if not words:
            return False
        codes = [code for code in map(_code, words) if code is not None]
        numbers = sum(
            read_cell(word)[1] >= Kind.PLAIN and word not in _TRUTH for word in words if _code(word) is None
        )
        if column.kind in (IS_GOOD, IS_BAD):
            return not column.alone and all(word in _TRUTH for word in words)
        if numbers:
            return False
        if self._good.intersection([*words, *codes]) and not (column.alone and column.kind == STATUS):
            return True
        if column.kind == CONFIDENCE:
            return "100" in words and set(words) <= _CONFIDENCES.keys()
        is_named = column.kind != STATUS and not column.alone
        if not codes:
            # A dead sensor's own column says Bad too, so a vague name needs a word of approval.
            is_vague = (column.alone and column.kind == STATUS) or plain(column.name).endswith(" q")
            if is_vague and not (any(map(_GOOD.fullmatch, words)) or self._has_fellow(column)):
                return False
            return is_named or any(map(_OPC_WORD.match, words)) or all(map(is_flag, words))
        if any(code >= _UA_NOT_GOOD or _is_da_good(code) for code in codes):
            valid = (0, *_DA_GOOD, *_DA_NOT_GOOD)
            if all(code & 0xFF in valid or _is_ua(code) for code in codes):
                return is_named or any(code >= _UA_NOT_GOOD or code & 0xFF in (192, 216) for code in codes)
            # Vendors add codes of their own, but a product's quality has many more values than that.
            return is_named and (len(set(codes)) <= _MOST_CODES or max(codes) >= _UA_NOT_GOOD)
        if not all(code <= 1 or code & 0xFF in _DA_NOT_GOOD or _is_ua(code) for code in codes):
            return False
        if column.alone and column.kind != STATUS:
            return bool(any(codes) or self._good) and all(code in _DA_BAD_REASONS for code in codes)
        return is_named or (1 not in codes and self._has_fellow(column))

    def _has_fellow(self, column: FlagColumn) -> bool:
        return not column.alone and any(self._columns[k].kind == column.kind for k in self.codes)

    def _others(self, kind: str) -> set[int]:
        return {code for k, codes in self.codes.items() if self._columns[k].kind == kind for code in codes}

    def zero_is_good(self, k: int) -> bool | None:
        """Zero is bad in OPC DA, but good in OPC UA and PI. Its column's codes decide, then the others'."""
        kind = self._columns[k].kind
        for codes in (self.codes[k], self._others(kind)):
            if any(map(_is_da_good, codes)):
                return False
            if codes - {0} and all(map(_is_ua, codes - {0})):
                return True
        if kind != OPC_DA and codes - {0}:
            return None
        return kind != OPC_DA

    def awaits_code(self, k: int, flag: str) -> bool:
        """Whether `flag` is a zero that only later rows can show to be DA's or UA's."""
        column = self._columns[k]
        if self._good or column.kind != QUALITY or not re.fullmatch(r"0|0\.0|0x0{1,4}", flag.strip()):
            return False
        return not (self._others(QUALITY) - {0} or re.search(r"(?i)status.?code|opc.?ua", column.name))

    def is_good(self, k: int, flag: str, row: int) -> bool:
        """Whether `flag`, in column `k`, vouches for its sample."""
        if (verdict := self._verdict(k, _word(flag))) is not None:
            return verdict
        raise LogError(
            f"{self._source}, row {row}, column {self._columns[k].name!r}: it is not clear whether quality "
            f"{quoted(flag)} is good or bad. Name the good flags, as in "
            f"{option('good_quality', flag.strip()[:40])}, or give the column a name with columns (--column) "
            "if it holds no flags."
        )

    def _verdict(self, k: int, word: str) -> bool | None:
        kind, code = self._columns[k].kind, _code(word)
        truth = _TRUTH.get(word if code is None else str(code))
        if not word:
            return True
        if kind == IS_BAD:
            return None if truth is None else not truth
        if self._good:
            return word in self._good or code in self._good or (kind == IS_GOOD and word == "true")
        if kind == CONFIDENCE:
            return _CONFIDENCES.get(word.removesuffix(".0"))
        if is_flag(word) or word in _SHORT:
            return _SHORT.get(word, bool(_GOOD.fullmatch(word)))
        if truth is not None and (kind == IS_GOOD or (kind == QUALITY and code is None)):
            return truth
        if code is None:
            return None
        if code == 0:
            return self.zero_is_good(k)
        if _is_da_good(code) or code >= _UA_NOT_GOOD:
            return code < _UA_NOT_GOOD
        if any(map(_is_da_good, self._others(kind))) or kind == OPC_DA:
            return False
        if _is_ua(code):
            return code >> 16 != _UA_NO_DATA
        return False if code & 0xFF in _DA_NOT_GOOD else None
