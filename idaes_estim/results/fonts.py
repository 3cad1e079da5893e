"""Finding installed fonts for names in any script."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@cache
def _characters(path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(map(chr, FT2Font(path).get_charmap()))
    except (OSError, RuntimeError):  # Matplotlib's list of fonts outlives their files.
        return frozenset()


def families_for(texts: Iterable[str]) -> tuple[list[str], set[str]]:
    """Font families that between them draw `texts`, and the characters that no installed font has."""
    from matplotlib import font_manager, rcParams

    families = list(rcParams["font.family"])
    usual = font_manager.findfont(font_manager.FontProperties())
    missing = {character for text in texts for character in text if character.isprintable()} - _characters(
        usual
    )
    for font in sorted(
        font_manager.fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name)
    ):
        # The Last Resort font claims every character, and draws a box for each.
        if missing and font.style == "normal" and "lastresort" not in font.name.replace(" ", "").lower():
            found = missing & _characters(font.fname)
            families += [font.name] * bool(found)
            missing -= found
    return families, missing


def use_families(figure: "Figure", families: list[str]) -> None:
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_fontfamily(families)
