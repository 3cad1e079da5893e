"""The TOML file of `idaes-estim serve`. Every refusal names its line."""

import ipaddress
import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from idaes_estim.errors import EstimationError, listing, suggestion

POLICIES = ("Basic256Sha256", "Aes128Sha256RsaOaep", "Aes256Sha256RsaPss")
MOST_NODES = 20_000
_MOST_BYTES, _LARGEST = 10**7, 1e9
_CERTIFICATES = ("certificate", "private_key", "server_certificate")
_NODE_ID = re.compile(r"(ns=\d{1,5};|nsu=[^;]+;)?(i=\d{1,10}|s=.+|g=[0-9a-fA-F-]{36}|b=.+)")
_KINDS = {
    str: "text in quotes",
    bool: "true or false",
    dict: "a table",
    list: "a list",
    int: "a whole number",
}


class SettingsError(EstimationError):
    """The service's file is wrong, or does not fit the flowsheet or the server."""


@dataclass(frozen=True)
class Node:
    """`where` names its line and key for messages. `unit` overrules the one that the server states."""

    id: str
    where: str
    unit: str | None = None
    timestamps: bool = True


@dataclass(frozen=True)
class Connection:
    """The three certificate files are all given or all None."""

    url: str
    where: str
    certificate: Path | None = None
    private_key: Path | None = None
    server_certificate: Path | None = None
    policy: str = POLICIES[0]
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    timeout: float = 5.0


@dataclass(frozen=True)
class Control:
    enable: Node
    heartbeat: Node
    moves: dict[str, Node]
    required: list[str]


@dataclass(frozen=True)
class Settings:
    """`period` and `max_age` are in seconds, and None where the plant's sample time decides them."""

    source: "Source"
    case: str
    state: Path
    period: float | None
    max_age: float | None
    keep_days: float
    method: str | None
    options: Path | None
    connection: Connection
    read: dict[str, Node]
    write: dict[str, Node]
    control: Control | None
    port: int | None
    trends: list[str] | None


class Source:
    """Finds the line of a key, which `tomllib` does not keep."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self._lines: dict[tuple[str, ...], int] = {}
        table: tuple[str, ...] = ()
        for number, line in enumerate(text.split("\n"), 1):
            if header := re.match(r"\s*\[+([^\]]+)\]", line):
                table = _parts(header[1])
                self._lines.setdefault(table, number)
            elif key := re.match(r"""\s*((?:"[^"]*"|'[^']*'|[^=#"'])+)=""", line):
                parts = _parts(key[1])
                for count in range(1, len(parts) + 1):
                    self._lines.setdefault(table + parts[:count], number)

    def where(self, *keys: str) -> str:
        lines = (self._lines.get(keys[:count]) for count in range(len(keys), 0, -1))
        line = next(filter(None, lines), None)
        return f"{self.path}, line {line}" if line else str(self.path)

    def error(self, keys: tuple[str, ...], problem: str) -> SettingsError:
        return SettingsError(f"{self.where(*keys)}: {problem}")


def _parts(key: str) -> tuple[str, ...]:
    return tuple(part.strip("\"'") for part in re.findall(r""""[^"]*"|'[^']*'|[^.\s]+""", key))


class _Table:
    def __init__(
        self, source: Source, keys: tuple[str, ...], values: dict[str, Any], known: Collection[str] | None
    ) -> None:
        self.source, self.keys, self.values = source, keys, values
        self.name = f"[{'.'.join(keys)}]" if keys else "the top of the file"
        for key in values:
            if key == "password" and known is not None:
                raise self.error(
                    key,
                    "a password does not belong in a file. Put it in an environment variable, and name that "
                    "in [opcua] with `password_env`.",
                )
            if known is not None and key not in known:
                raise self.error(key, f"{self.name} has no setting {key!r}. {suggestion(key, known)}")

    def error(self, key: str, problem: str) -> SettingsError:
        return self.source.error((*self.keys, key), problem)

    def get(self, key: str, kind: type, required: bool = False) -> Any:
        value = self.values.get(key)
        if value is None and required:
            raise self.error(key, f"{self.name} needs `{key}`.")
        if value is not None and (type(value) is not kind or value == ""):
            raise self.error(key, f"`{key}` must be {_KINDS[kind]}.")
        return value

    def number(self, key: str, least: float) -> float | None:
        value = self.values.get(key)
        if value is not None and (type(value) not in (int, float) or not least <= value <= _LARGEST):
            raise self.error(key, f"`{key}` must be a number from {least:g} to {_LARGEST:g}, not {value!r}.")
        return value

    def path(self, key: str, required: bool = False) -> Path | None:
        name = self.get(key, str, required)
        return name and self.source.path.parent / Path(name).expanduser()

    def tags(self, key: str) -> list[str] | None:
        tags = self.get(key, list)
        if tags is not None and not all(isinstance(tag, str) for tag in tags):
            raise self.error(key, f"`{key}` must be a list of tags in quotes.")
        return tags

    def table(self, key: str, known: Collection[str] | None, required: bool = False) -> "_Table":
        if required and key not in self.values:
            raise self.error(key, f"the table [{'.'.join((*self.keys, key))}] is missing.")
        return _Table(self.source, (*self.keys, key), self.get(key, dict) or {}, known)

    def node(self, key: str) -> Node:
        unit, timestamps = None, None
        if isinstance(self.values.get(key), dict):
            entry = self.table(key, ("node", "unit", "timestamps"))
            name, timestamps = entry.get("node", str, required=True), entry.get("timestamps", bool)
            unit = "" if entry.values.get("unit") == "" else entry.get("unit", str)
        else:
            name = self.get(key, str, required=True)
        if not _NODE_ID.fullmatch(name):
            raise self.error(key, f"{key}: {name!r} is not a node id. Write it as in 'ns=2;s=TI101.PV'.")
        where = f"{self.source.where(*self.keys, key)}: {key} ({name})"
        return Node(name, where, unit, timestamps is not False)

    def nodes(self) -> dict[str, Node]:
        if len(self.values) > MOST_NODES:
            raise self.source.error(self.keys, f"{self.name} is past the limit of {MOST_NODES} nodes.")
        return {tag: self.node(tag) for tag in self.values}


def read_settings(path: Path) -> Settings:
    """All that can be checked without the flowsheet or the server."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise SettingsError(f"{path} is past the limit of 10 MB.")
        text = path.read_text(encoding="utf-8-sig")
        values = tomllib.loads(text)
    except OSError as error:
        raise SettingsError(f"{path} cannot be read: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text, as TOML must be. Save it so.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}.") from None
    own = ("case", "state", "period", "max_age", "keep_days", "method", "options")
    top = _Table(Source(path, text), (), values, (*own, "opcua", "read", "write", "control", "page"))
    case, page = top.get("case", str, required=True), top.table("page", ("port", "trends"))
    port = page.get("port", int, required="page" in values)
    if port is not None and not 0 <= port < 2**16:
        raise page.error("port", f"`port` must be from 0 to 65535, not {port}.")
    if (state := top.path("state") or path.with_name(f"{path.stem}-state")).is_file():
        raise top.error("state", f"`state` must be a folder, and {state} is a file.")
    return Settings(
        source=top.source,
        case=str(top.path("case")) if case.lower().endswith(".py") else case,
        state=state,
        period=top.number("period", 0.001),
        max_age=top.number("max_age", 0.001),
        keep_days=top.number("keep_days", 0.001) or 30.0,
        method=top.get("method", str),
        options=top.path("options"),
        connection=_connection(top),
        read=top.table("read", None, required=True).nodes(),
        write=top.table("write", None).nodes(),
        control=_control(top) if "control" in values else None,
        port=port,
        trends=page.tags("trends"),
    )


def is_loopback(host: str) -> bool:
    """Judged by the text alone, since what a name resolves to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _connection(top: _Table) -> Connection:
    known = ("url", *_CERTIFICATES, "policy", "user", "password_env", "timeout")
    table = top.table("opcua", known, required=True)
    url = table.get("url", str, required=True)
    if "@" in url:
        raise table.error("url", "`url` must hold no user or password. Give `user` and `password_env`.")
    try:
        parts = urlsplit(url)
        host = parts.hostname if parts.scheme == "opc.tcp" and parts.port else None
    except ValueError:
        host = None
    if not host:
        raise table.error("url", f"{url!r} is not an address like 'opc.tcp://127.0.0.1:4840'.")
    missing = [key for key in _CERTIFICATES if key not in table.values]
    if missing and (len(missing) < len(_CERTIFICATES) or "policy" in table.values or not is_loopback(host)):
        cause = "an encrypted connection" if is_loopback(host) else f"{host} is another machine, so the link"
        need = "needs" if is_loopback(host) else "must be signed and encrypted. That needs"
        raise table.error(
            "url",
            f"{cause} {need} {listing(missing)} in [opcua]. `idaes-estim certificate` makes the client's "
            "two files, and the server's administrator has its certificate.",
        )
    policy = table.get("policy", str) or POLICIES[0]
    if policy not in POLICIES:
        raise table.error("policy", f"there is no policy {policy!r}. {suggestion(policy, POLICIES)}")
    user = table.get("user", str, required="password_env" in table.values)
    variable = table.get("password_env", str, required=user is not None)
    if variable and variable not in os.environ:
        # Its value is not shown, in case the password itself was typed there.
        raise table.error("password_env", "the environment variable that `password_env` names is not set.")
    return Connection(
        url,
        top.source.where("opcua", "url"),
        certificate=table.path("certificate"),
        private_key=table.path("private_key"),
        server_certificate=table.path("server_certificate"),
        policy=policy,
        user=user,
        password=variable and os.environ[variable],
        timeout=table.number("timeout", 0.01) or Connection.timeout,
    )


def _control(top: _Table) -> Control:
    table = top.table("control", ("enable", "heartbeat", "moves", "required"))
    moves = table.table("moves", None, required=True).nodes()
    return Control(table.node("enable"), table.node("heartbeat"), moves, table.tags("required") or [])
