"""IDAES's `ExternalFunction` components, answered by this package and not by a library."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pyomo.core import Block, Constraint, Objective
from pyomo.core.base.block import BlockData
from pyomo.core.base.component import Component
from pyomo.core.base.external import AMPLExternalFunction

from idaes_estim.errors import PropertyError, suggestion
from idaes_estim.properties import helmholtz, roots
from idaes_estim.properties.fluid import load_fluid, shipped_folder
from idaes_estim.properties.function import PropertyFunction

_HELMHOLTZ, _CUBIC, _CBRT = "general_helmholtz_external", "cubic_roots", "functions"
_STAND_IN = __file__


def _library_name(component: Component) -> str | None:
    """Which of IDAES's libraries a function is in, if any. Where that is not installed, the path is None."""
    if not isinstance(component, AMPLExternalFunction):
        return None
    if component._library and component._library != _STAND_IN:
        name = Path(component._library).stem.removeprefix("lib")
        return name if name in (_HELMHOLTZ, _CUBIC, _CBRT) else None
    if component._function in roots.NAMES:
        return _CBRT if component._function == "cbrt" else _CUBIC
    return _HELMHOLTZ if component._function in helmholtz.NAMES else None


def lacks_library(component: Component) -> bool:
    """Whether this is a function of IDAES's whose library is not installed."""
    if _library_name(component) is None:
        return False
    return component._library in (None, _STAND_IN) or not Path(component._library).is_file()


def own_version(component: Component, texts: Sequence[str]) -> PropertyFunction | None:
    """Our version of a function, given its arguments that are text: the fluid, and the folder of its files.

    None if the function is not IDAES's, or if an installed library should answer: for a name that we lack, or
    for a fluid from a folder of the user's.
    """
    library = _library_name(component)
    if library is None:
        return None
    name, installed = component._function, not lacks_library(component)
    known = helmholtz.NAMES if library == _HELMHOLTZ else roots.NAMES
    if name not in known:
        if installed:
            return None
        raise PropertyError(
            f"{component.name} calls the unknown function {name!r}. {suggestion(name, known)}"
        )
    if library != _HELMHOLTZ:
        return roots.root_function(name)
    if not texts:
        raise PropertyError(f"the first argument of {component.name} must be the name of a fluid.")
    fluid, folder = [*texts, None][:2]
    if installed and folder and Path(folder).resolve() != shipped_folder():
        return None
    return helmholtz.helmholtz_function(load_fluid(str(fluid), folder), name)


class BuiltinFunction(AMPLExternalFunction):
    """Being a class of its own, it goes on working after `builtin_properties`, and in clones and pickles."""

    def _evaluate(self, args: Sequence[Any], fixed: Any, fgh: int) -> tuple[float, Any, Any]:
        function = own_version(self, [argument for argument in args if isinstance(argument, str)])
        if function is None:
            return _evaluate_in_library(self, args, fixed, fgh)
        places = [i for i, argument in enumerate(args) if not isinstance(argument, str)]
        derivatives = function.derivatives([float(args[i]) for i in places])
        by_place = {tuple(places[i] for i in term): value for term, value in derivatives.items()}
        gradient = [by_place.get((i,), 0.0) for i in range(len(args))]
        hessian = [by_place.get((i, j), 0.0) for j in range(len(args)) for i in range(j + 1)]
        return by_place[()], gradient, hessian


_declare, _evaluate_in_library = AMPLExternalFunction.__init__, AMPLExternalFunction._evaluate


def _declare_builtin(component: Component, *args: Any, **options: Any) -> None:
    component._library, component._function = options.get("library"), options.get("function")
    if not lacks_library(component):
        _declare(component, *args, **options)
        return
    # Given a path, Pyomo would search for the library and warn.
    library = None if component._library == _STAND_IN else component._library
    _declare(component, *args, **options | {"library": None})
    component.__class__, component._library = BuiltinFunction, library


def _evaluate_declared_earlier(component: Component, *arguments: Any) -> Any:
    """`cbrt` can be declared with no library, so a model built before the context may hold it."""
    if lacks_library(component):
        component.__class__ = BuiltinFunction
        return component._evaluate(*arguments)
    return _evaluate_in_library(component, *arguments)


@contextmanager
def builtin_properties() -> Iterator[None]:
    """Within it, IDAES finds its libraries available, and the functions that it declares are ours."""
    from idaes.models.properties.general_helmholtz import helmholtz_functions
    from idaes.models.properties.modular_properties.eos import ceos_common

    with ExitStack() as patches:
        patches.enter_context(patch.object(AMPLExternalFunction, "__init__", _declare_builtin))
        patches.enter_context(patch.object(AMPLExternalFunction, "_evaluate", _evaluate_declared_earlier))
        if helmholtz_functions._flib is None:
            patches.enter_context(patch.object(helmholtz_functions, "_flib", _HELMHOLTZ))
        if ceos_common.cubic_so_path is None:
            patches.enter_context(patch.object(ceos_common, "cubic_so_path", _CUBIC))
        patches.enter_context(_cbrt_available())
        yield


@contextmanager
def _cbrt_available() -> Iterator[None]:
    """`functions_available` only asks whether `functions_lib()` is a file, so any file will do."""
    from idaes.core.util import functions

    found = functions.functions_lib()
    with patch.object(functions, "find_library", lambda _: found or _STAND_IN):
        yield


def needs_builtin_functions(block: BlockData) -> bool:
    """Whether the block's problem calls a function that no solver outside this process could evaluate."""
    problem = block.component_data_objects((Constraint, Objective), active=True, descend_into=Block)
    waiting, seen = [item.expr for item in problem], set()
    while waiting:
        node = waiting.pop()
        if not hasattr(node, "is_expression_type") or not node.is_expression_type():
            continue
        if node.is_named_expression_type():
            if id(node) in seen:
                continue
            seen.add(id(node))
        elif lacks_library(getattr(node, "_fcn", None)):
            return True
        waiting += node.args
    return False
