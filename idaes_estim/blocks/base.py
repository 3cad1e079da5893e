"""What all blocks share: options that are checked before anything is attached, and a cache."""

import inspect
import operator
import sys
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from idaes.core import ProcessBlockData, declare_process_block_class
from idaes.core.base.process_block import ProcessBlock
from idaes.core.util.exceptions import ConfigurationError
from pyomo.common.config import ConfigDict
from pyomo.common.errors import PyomoException

from idaes_estim.errors import EstimationError, suggestion

_BLOCK_ARGUMENTS = ("name", "doc")


class OptionError(EstimationError, ConfigurationError):
    """A block's option is missing, unknown or has no meaning."""


class CheckedBlock(ProcessBlock):
    """A failure in `build()` would log a traceback and leave a broken block on the flowsheet."""

    def __new__(cls, *args: Any, **options: Any) -> Any:
        if not hasattr(cls, "__process_block__"):
            if args:
                raise OptionError(f"{cls.__name__}: give every option by name, as in plant=m.fs.plant.")
            data = cls._ComponentDataClass
            try:
                data.check_options(parse_options(data.CONFIG, options))
            except EstimationError as error:
                kind = type(error) if isinstance(error, ConfigurationError) else OptionError
                raise kind(f"{cls.__name__}: {error}") from None
        return super().__new__(cls, *args, **options)


def parse_options(declared: ConfigDict, options: Mapping[str, Any]) -> ConfigDict:
    config = declared()
    for name, value in options.items():
        if name in _BLOCK_ARGUMENTS:
            continue
        if name not in config:
            raise OptionError(f"there is no option {name!r}. {suggestion(name, config.keys())}")
        try:
            config[name] = value
        except ValueError as error:
            # Pyomo's message ends with that of the option's own check.
            raise OptionError(
                f"{name}: {str(error).splitlines()[-1].strip().removeprefix('Error: ')}"
            ) from None
    return config


class Cache:
    """Holds what cannot be copied. A clone of the block gets an empty one, and fills it on first use."""

    def __init__(self) -> None:
        self.items: dict[str, Any] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return Cache()


class CheckedBlockData(ProcessBlockData):
    CONFIG = ConfigDict()
    # For `help`: the methods that are meant for users, and inherited options that the block refuses.
    USER_METHODS: ClassVar[tuple[str, ...]] = ()
    REFUSED_OPTIONS: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def check_options(cls, config: ConfigDict) -> None:
        """Raise for options that are wrong together."""

    def build(self) -> None:
        super().build()
        self._cache = Cache()
        # Parents are weak references: without this, `build().fs.plant` would lose its flowsheet.
        self._owner = (self.model(),)

    def note_options(self) -> None:
        """Remember the options as they are, to tell later whether `options_changed`."""
        readers = [self.config.get(name).value for name in self.config]
        self._cache.items["noted"] = readers, [_copied(read()) for read in readers]

    def options_changed(self) -> bool:
        """It also sees a change inside a dict or list, and is quick enough for every step."""
        readers, noted = self._cache.items["noted"]
        try:
            return [read() for read in readers] != noted
        except (ValueError, PyomoException):
            # Only things that are no longer the same object get compared, and some of those cannot be.
            return True

    def snapshot(self) -> list[Any]:
        """The objects that the options are made of, to tell later whether they are `unchanged`."""
        if "settings" not in self._cache.items:
            self._cache.items["settings"] = [self.config.get(name) for name in self.config]
        parts: list[Any] = []
        for setting in self._cache.items["settings"]:
            value = setting.value()
            parts += (
                [*value, *value.values(), None]
                if type(value) is dict
                else [*value, None]
                if type(value) is list
                else [value]
            )
        return parts


Data = TypeVar("Data", bound=type[CheckedBlockData])


def declare_block(name: str) -> Callable[[Data], Data]:
    """IDAES's `declare_process_block_class`, with a docstring about this block in the place of Pyomo's."""

    def declare(data: Data) -> Data:
        declare_process_block_class(name, block_class=CheckedBlock)(data)
        getattr(sys.modules[data.__module__], name).__doc__ = _block_docstring(data)
        return data

    return declare


def _block_docstring(data: type[CheckedBlockData]) -> str:
    """The data class's docstring, with its options and methods put in before the example."""
    about, heading, example = inspect.cleandoc(data.__doc__ or "").partition("Example::")
    options = []
    for name, default in data.CONFIG.items():
        text = data.CONFIG.get(name)._description
        if "default" not in text and "Required" not in text:
            text += f" By default {'none' if default in (None, {}, []) else repr(default)}."
        if name not in data.REFUSED_OPTIONS:
            options.append(
                textwrap.fill(f"{name}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
            )
    methods = ", ".join(f"`{name}`" for name in data.USER_METHODS)
    usage = f"Once it is on a flowsheet, the block has {methods}. Each has a `help` of its own."
    return "\n\n".join(
        [about.strip(), textwrap.fill(usage, 100), "\n".join(["Args:", *options]), heading + example]
    )


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value


def unchanged(new: list[Any], old: list[Any] | None) -> bool:
    """By identity, since comparing Pyomo components builds an expression."""
    return old is not None and len(new) == len(old) and all(map(operator.is_, new, old))


def checked(name: str, domain: Callable[[Any], Any], value: object) -> Any:
    """A function's argument, checked as a block's option is."""
    try:
        return domain(value)
    except ValueError as error:
        raise OptionError(f"{name}: {error}") from None
