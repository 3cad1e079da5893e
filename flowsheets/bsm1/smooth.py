"""Kinks rounded off over `width`, which is in the unit of the other arguments."""

from typing import Any

import pyomo.environ as pyo


def smaller(a: Any, b: Any, width: Any) -> Any:
    return (a + b - pyo.sqrt((a - b) ** 2 + width**2)) / 2


def smaller_unbiased(a: Any, b: Any, width: Any, reach: Any) -> Any:
    """`smaller`, rounded off further over `reach`, which adds no error where `a` equals `b`."""
    square = (a - b) ** 2 + width**2
    return (a + b - square / pyo.sqrt(square + reach**2)) / 2


def positive(a: Any, width: Any) -> Any:
    return (a + pyo.sqrt(a**2 + width**2)) / 2


def clipped(a: Any, top: Any, width: Any) -> Any:
    """`a`, kept between zero and `top`."""
    return (top + pyo.sqrt(a**2 + width**2) - pyo.sqrt((a - top) ** 2 + width**2)) / 2


def switch(a: Any, width: Any) -> Any:
    """One where `a` is positive, and zero where it is negative."""
    return (1 + a / pyo.sqrt(a**2 + width**2)) / 2
