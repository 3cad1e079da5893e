"""What the server says of each node: whether it exists, and its type, permissions and unit."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from asyncua import ua

from idaes_estim.errors import LogError
from idaes_estim.live.link import LimitedMove, Reading
from idaes_estim.live.settings import Node, Settings
from idaes_estim.logs.schema import Schema
from idaes_estim.logs.units import RATIO, Conversion, UnitError, convert

STD = "_std"
ATTRIBUTES = (
    ua.AttributeIds.Value,
    ua.AttributeIds.DataType,
    ua.AttributeIds.AccessLevel,
    ua.AttributeIds.UserAccessLevel,
    ua.AttributeIds.ValueRank,
)
_READ, _WRITE = 1, 2
LARGEST = {"SByte": 2**7 - 1, "Byte": 2**8 - 1, "Int16": 2**15 - 1, "UInt16": 2**16 - 1}
LARGEST |= dict.fromkeys(("Int32", "UInt32", "Int64", "UInt64"), 2**31 - 1)
_UNREADABLE = ("BadUserAccessDenied", "BadNotReadable")
_NO_UNIT = int.from_bytes(b"C62")  # UN/CEFACT's code for a pure number.
_DASHES = "-– "
_FLOATS = ("Float", "Double")
# By role: the types that will do, their name in messages, and the access that is needed.
_NEEDS = {
    "read": ((*_FLOATS, *LARGEST, "Boolean"), "a number", _READ),
    "write": (_FLOATS, "a Float or Double", _WRITE),
    "move": (_FLOATS, "a Float or Double", _WRITE),
    "integer move": ((*_FLOATS, *LARGEST, "Boolean"), "a number", _WRITE),
    "enable": (("Boolean",), "a Boolean", _READ),
    "heartbeat": (tuple(LARGEST), "an integer", _WRITE),
}
_ABSTRACT = {ua.ObjectIds.Integer: "Int32", ua.ObjectIds.UInteger: "UInt32"}
_ABSTRACT |= dict.fromkeys((ua.ObjectIds.Number, ua.ObjectIds.BaseDataType), "Double")


@dataclass
class Variable:
    """A node in its role. While it has a `problem`, it is neither believed nor written."""

    role: str
    tag: str
    node: Node
    is_integer: bool = False
    id: ua.NodeId = field(default_factory=ua.NodeId)
    type: str = ""
    unit: str = ""
    conversion: Conversion = field(default_factory=Conversion)
    problem: str = ""
    takes_status: bool | None = None  # None until it has been tried.

    def locate(self, namespaces: Sequence[str]) -> None:
        name, self.problem, self.takes_status, self.id = self.node.id, "", None, ua.NodeId()
        if name.startswith("nsu="):
            uri, _, rest = name.removeprefix("nsu=").partition(";")
            if uri not in namespaces:
                self.problem = "the server has no such namespace"
                return
            name = f"ns={namespaces.index(uri)};{rest}"
        space, _, rest = name.partition(";") if name.startswith("ns=") else ("ns=0", "", name)
        try:
            # A name may hold semicolons, at which asyncua would cut it.
            index = int(space.removeprefix("ns="))
            found = ua.NodeId(rest[2:], index) if rest[0] == "s" else ua.NodeId.from_string(name)
            ua.ua_binary.nodeid_to_binary(found)
            self.id = found
        except Exception:
            self.problem = "that is not a valid node id"

    def inspect(self, attributes: Sequence[ua.DataValue], stated_unit: str, schema: Schema) -> None:
        """Take in the node's `ATTRIBUTES` and its engineering unit."""
        self.problem = self.problem or self._misfit(*attributes)
        self.unit = stated_unit if self.node.unit is None else self.node.unit
        self.conversion = Conversion()
        if not self.problem and self.unit.strip(_DASHES) and self.role in ("read", "write", "move"):
            self.problem = self._take_unit(schema, self.reading(attributes[0]).value)

    def _misfit(self, value: ua.DataValue, *others: ua.DataValue) -> str:
        code = others[0].StatusCode
        if code is not None and not code.is_good():
            known = {
                "BadNodeIdUnknown": "the server has no such node",
                "BadAttributeIdInvalid": "it is not a variable",
            }
            return known.get(code.name, f"the server answers {code.name}")
        data_type, access, user_access, rank = (content(attribute) for attribute in others)
        types, wanted, need = _NEEDS["integer move" if self.is_integer else self.role]
        self.type = _type_of(value, data_type)
        if isinstance(content(value), list) or (isinstance(rank, int) and rank >= 0):
            return f"it is an array, and must be {wanted}"
        if self.type not in types:
            return f"its type is {self.type}, and must be {wanted}"
        for level, who in ((access, "no client may"), (user_access, "this user may not")):
            if isinstance(level, int) and not level & need:
                return f"{who} {'read' if need == _READ else 'write'} it"
        if need == _READ and value.StatusCode is not None and value.StatusCode.name in _UNREADABLE:
            return f"this user may not read it ({value.StatusCode.name})"
        return ""

    def _take_unit(self, schema: Schema, value: float) -> str:
        is_std = self.role == "write" and self.tag not in schema.tags
        tag = self.tag.removesuffix(STD) if is_std else self.tag
        remedy = f'Give the true unit, or "" for none, as in {{ node = "{self.node.id}", unit = "..." }}'
        if not (own := schema.units.get(tag)):
            try:
                schema.check_size(
                    tag, self.node.id, self.unit, np.array([value if self.role == "read" else 0])
                )
            except LogError:
                return (
                    f"it reads {value:g} {self.unit}, far from the flowsheet's value, which has no unit. "
                    f"Name that in PlantModel(units=...). Or: {remedy}"
                )
            return ""
        try:
            found = convert(self.unit, own)
        except UnitError as error:
            its = "a ratio" if own == RATIO else f"in {own}"
            return f"it is in {self.unit}, and {tag} is {its}, but {error}. {remedy}"
        self.conversion = Conversion(factor=abs(found.factor)) if is_std else found
        return ""

    def reading(self, data: ua.DataValue) -> Reading:
        code, value = data.StatusCode, content(data)
        if self.problem:
            return Reading(fault=self.problem)
        # GoodNoData is the one good code that comes without a value.
        if code is not None and code.value and (not code.is_good() or code.name == "GoodNoData"):
            return Reading(fault=f"quality {code.name}")
        if self.role == "enable" and not isinstance(value, bool):
            return Reading(fault="not a Boolean")
        if not isinstance(value, int | float) or not math.isfinite(value := self.conversion.to_tag(value)):
            return Reading(fault="not a number")
        time = data.SourceTimestamp if is_set(data.SourceTimestamp) else data.ServerTimestamp
        return Reading(value, time.timestamp() if self.node.timestamps and time and is_set(time) else None)

    def variant(self, value: float) -> ua.Variant:
        """An estimate, in the node's unit and type."""
        value = float(self.conversion.to_flowsheet(value))
        if self.type == "Float":
            with np.errstate(over="ignore"):
                value = float(np.float32(value))
        return ua.Variant(value, ua.VariantType[self.type])

    def variant_within(self, move: LimitedMove) -> ua.Variant:
        """A move, rounded towards the inside of its range."""
        if self.type not in _FLOATS:
            whole = round(self.conversion.to_flowsheet(move.value))
            return ua.Variant(bool(whole) if self.type == "Boolean" else whole, ua.VariantType[self.type])
        kind = np.float32 if self.type == "Float" else np.float64
        lower, upper = sorted(self.conversion.to_flowsheet(end) for end in move[1:])
        value = kind(self.variant(move.value).Value)
        if not lower <= float(value) <= upper:
            value = np.nextafter(value, kind(np.inf if float(value) < lower else -np.inf))
        return ua.Variant(float(value), ua.VariantType[self.type])


def variables_of(settings: Settings, integers: Collection[str]) -> list[Variable]:
    found = [Variable("read", tag, node) for tag, node in settings.read.items()]
    found += [Variable("write", tag, node) for tag, node in settings.write.items()]
    if control := settings.control:
        found += [Variable("move", tag, node, tag in integers) for tag, node in control.moves.items()]
        found += [Variable("enable", "", control.enable), Variable("heartbeat", "", control.heartbeat)]
    return found


def refuse_shared_nodes(variables: Sequence[Variable]) -> None:
    """A node that we write has no other use, except that an input may be read where it is moved."""
    users: dict[ua.NodeId, list[Variable]] = {}
    for variable in variables:
        if not variable.problem:
            users.setdefault(variable.id, []).append(variable)
    for shared in users.values():
        for writer in (variable for variable in shared if _NEEDS[variable.role][2] == _WRITE):
            for other in shared:
                is_read_back = (writer.role, other.role, other.tag) == ("move", "read", writer.tag)
                if other is not writer and not is_read_back:
                    writer.problem = f"it would overwrite the node of {other.tag or other.role}"


def refuse_unclear_moves(variables: Sequence[Variable]) -> None:
    """A set point is usually in the unit of its reading, so beside a converted one it cannot go unstated."""
    converted = {v.tag: v.unit for v in variables if v.role == "read" and v.conversion.changes}
    for move in (v for v in variables if v.role == "move" and v.tag in converted and not v.problem):
        if move.node.unit is None and not move.unit.strip(_DASHES):
            move.problem = (
                f"it states no unit, and {move.tag} is read in {converted[move.tag]}. Give its unit, as in "
                f'{{ node = "{move.node.id}", unit = "{converted[move.tag]}" }}'
            )


def unit_text(stated: object) -> str:
    """Of an EngineeringUnits property. One that has only a code must not pass for none."""
    if not isinstance(stated, ua.EUInformation):
        return stated if isinstance(stated, str) else ""
    if stated.DisplayName.Text or stated.UnitId <= 0 or stated.UnitId == _NO_UNIT:
        return stated.DisplayName.Text or ""
    return stated.Description.Text or f"UnitId {stated.UnitId}"


def content(data: ua.DataValue) -> object:
    return None if data.Value is None else data.Value.Value


def is_set(time: object) -> bool:
    """OPC UA's empty time is in the year 1601."""
    return getattr(time, "year", 0) > 1601


def _type_of(value: ua.DataValue, data_type: object) -> str:
    """The value's own type also stands for those that a server derives from it."""
    is_standard = isinstance(data_type, ua.NodeId) and data_type.NamespaceIndex == 0
    number = getattr(data_type, "Identifier", None) if is_standard else None
    if isinstance(number, int) and 1 <= number <= ua.VariantType.LocalizedText.value:
        return ua.VariantType(number).name
    if value.Value is not None and value.Value.Value is not None:
        return value.Value.VariantType.name
    return _ABSTRACT.get(number, "unknown")
