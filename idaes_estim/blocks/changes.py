"""Noticing that the flowsheet has been edited since it was compiled."""

from typing import Any, NamedTuple

from pyomo.core import Block, Constraint, Expression, Param, Var

from idaes_estim.compiler.edits import mark_checked
from idaes_estim.compiler.pipeline import Compilation


class _Setting(NamedTuple):
    """What the user has said of one variable or mutable Param. A free variable has no `value`."""

    free: bool
    value: Any
    bounds: Any = None
    continuous: bool = True


class FlowsheetWatch:
    """Tells whether a running estimator or controller needs the flowsheet to be compiled again.

    Initial conditions, and the values of inputs and of estimated parameters, do not count: they only say
    where a run starts, and `to_flowsheet` writes them at every sample.

    `revision` counts the other edits too, such as those to inequalities, which need no compiling.
    """

    def __init__(self, compilation: Compilation) -> None:
        self._compilation, self._outdated = compilation, False
        self.revision = 0
        self._settings = self._read_settings()
        self._formulas, self._inequalities = self._read_structure()
        mark_checked(self._compilation)

    def is_current(self) -> bool:
        if not (self._compilation.in_use or self._outdated):
            settings, (formulas, inequalities) = self._read_settings(), self._read_structure()
            edited = {key for key, old in self._settings.items() if settings.get(key) != old}
            self._outdated = (
                # A new Expression changes nothing until an equation or an option uses it.
                not self._formulas.keys() <= formulas.keys()
                or any(is_equation for key, (is_equation, _) in formulas.items() if key not in self._formulas)
                or self._is_compiled_in(edited, settings)
            )
            self.revision += bool(edited) or inequalities.keys() != self._inequalities.keys()
            self._settings, self._formulas, self._inequalities = settings, formulas, inequalities
            if not self._outdated:
                mark_checked(self._compilation)
        return not self._outdated

    def _is_compiled_in(self, edited: set[int], settings: dict[int, _Setting]) -> bool:
        reading, known = self._compilation.reading, self._compilation.slice.known
        for address, by_time in reading.elements.items() if edited else ():
            for t, element in by_time.items():
                if id(element) not in edited or t == reading.first:
                    continue
                old, new = self._settings[id(element)], settings.get(id(element))
                if new is None or (t in (None, reading.second) and old.bounds != new.bounds):
                    return True
                if address not in known and (old.free, old.value) != (new.free, new.value):
                    return True
        return False

    def _read_settings(self) -> dict[int, _Setting]:
        model = self._compilation.reading.model
        settings = {
            id(v): _Setting(
                not v.fixed, _comparable(v.value) if v.fixed else None, v.bounds, v.is_continuous()
            )
            for v in model.component_data_objects(Var, descend_into=Block)
        }
        for parameter in model.component_objects(Param, descend_into=Block):
            for p in parameter.sparse_values() if parameter.mutable else ():
                settings[id(p)] = _Setting(False, _comparable(p(exception=False)))
        return settings

    def _read_structure(self) -> tuple[dict[tuple[int, int], tuple[bool, Any]], dict[int, Any]]:
        """Equations and Expressions, and then inequalities, by id. Holding each keeps its id unique."""
        model = self._compilation.reading.model
        formulas: dict[tuple[int, int], tuple[bool, Any]] = {}
        inequalities = {}
        for named in model.component_data_objects(Expression, descend_into=Block):
            formulas[id(named), id(named.arg(0))] = False, named.arg(0)
        for constraint in model.component_data_objects(Constraint, active=True, descend_into=Block):
            expression = constraint.expr
            if constraint.equality:
                formulas[id(constraint), id(expression)] = True, expression
            else:
                inequalities[id(expression)] = expression
        return formulas, inequalities


def _comparable(value: Any) -> Any:
    """NaN differs from itself, and would count as an edit for ever."""
    return value if value == value else None
