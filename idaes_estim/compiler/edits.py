"""Noticing that some Pyomo model may have been edited.

Looking at every variable would take longer than a filter's whole step. So Pyomo's setters are wrapped to
clear the `in_use` flag of each compilation, and the flowsheet is compared with its record only after that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any
from weakref import ref

from pyomo.common.config import ConfigValue
from pyomo.core import Param
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import ActiveComponent, ActiveComponentData
from pyomo.core.base.constraint import ConstraintData
from pyomo.core.base.expression import NamedExpressionData
from pyomo.core.base.indexed_component import IndexedComponent
from pyomo.core.base.param import ParamData
from pyomo.core.base.var import VarData

from idaes_estim.compiler.pipeline import Compilation

_SETTERS = {
    VarData: ("set_value", "fixed", "lower", "upper", "domain"),
    ParamData: ("set_value",),
    Param: ("store_values",),
    ConstraintData: ("set_value",),
    NamedExpressionData: ("set_value",),
    ActiveComponent: ("activate", "deactivate"),
    ActiveComponentData: ("activate", "deactivate"),
    BlockData: ("add_component", "del_component"),
    IndexedComponent: ("__delitem__", "clear"),
    ConfigValue: ("set_value",),
}

# The compilations that have seen no edit, of any model, since they were last checked.
_unedited: set["ref[Compilation]"] = set()
_unwatched = ContextVar("unwatched", default=False)


def _announcing(setter: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(setter)
    def announced(*arguments: Any, **options: Any) -> Any:
        result = setter(*arguments, **options)
        if _unedited and not _unwatched.get():
            for link in _unedited.copy():
                _unedited.discard(link)
                if (compilation := link()) is not None:
                    compilation.in_use = False
        return result

    return announced


@cache
def _wrap_setters() -> None:
    for owner, names in _SETTERS.items():
        for name in names:
            member = getattr(owner, name)
            if isinstance(member, property) and member.fset is not None:
                setattr(owner, name, member.setter(_announcing(member.fset)))
            else:
                setattr(owner, name, _announcing(member))


def mark_checked(compilation: Compilation) -> None:
    """It is `in_use` until the next edit."""
    _wrap_setters()
    compilation.in_use = True
    _unedited.add(ref(compilation))


@contextmanager
def unwatched() -> Iterator[None]:
    """For edits to a model that is no flowsheet, such as a horizon problem."""
    token = _unwatched.set(True)
    try:
        yield
    finally:
        _unwatched.reset(token)
