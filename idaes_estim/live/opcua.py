"""The link to an OPC UA server."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from math import nan
from typing import Any, TypeVar

from asyncua import Client, ua

from idaes_estim.live.background import BackgroundLoop, Result, cancel_other_tasks
from idaes_estim.live.binding import Loop
from idaes_estim.live.certificates import Credentials, thumbprint
from idaes_estim.live.link import HEARTBEAT, LimitedMove, LinkError, Quality, Reading, Snapshot
from idaes_estim.live.nodes import (
    ATTRIBUTES,
    LARGEST,
    Variable,
    content,
    is_set,
    refuse_shared_nodes,
    refuse_unclear_moves,
    unit_text,
    variables_of,
)
from idaes_estim.live.settings import SettingsError

Item = TypeVar("Item")

_IDS = ua.ObjectIds
_SERVER_TIME = ua.NodeId(_IDS.Server_ServerStatus_CurrentTime)
_ABOUT_SERVER = (
    _IDS.Server_NamespaceArray,
    _IDS.Server_ServerCapabilities_OperationLimits_MaxNodesPerRead,
    _IDS.Server_ServerCapabilities_OperationLimits_MaxNodesPerWrite,
    _IDS.Server_ServerCapabilities_OperationLimits_MaxNodesPerTranslateBrowsePathsToNodeIds,
)
_MOST_AT_ONCE = 1000
# A killed service's session holds one of the server's few places for this long. A probe keeps ours alive.
_SESSION_SECONDS, _PROBE_SECONDS = 60, 20
# Some servers refresh their clock's node only every second.
_CLOCK_LAG = 1.5
_READS_BETWEEN_INSPECTIONS = 10
_REFUSED_USER = ("BadUserAccessDenied", "BadIdentityTokenRejected", "BadIdentityTokenInvalid")


class OpcUaLink:
    """A `Link` that polls. Nodes, types and units are looked up again at each new connection."""

    def __init__(self, loop: Loop) -> None:
        settings = loop.settings
        self._connection, self._schema = settings.connection, loop.estimator.config.plant.schema()
        self._credentials = Credentials(settings.connection) if settings.connection.certificate else None
        self.variables = variables_of(settings, loop.guard.integers if loop.guard else ())
        self._by_role = {(variable.role, variable.tag): variable for variable in self.variables}
        self._polled = [variable for variable in self.variables if variable.role != "write"]
        self._client: Client | None = None
        self._requests: list[ua.ReadValueId] = []
        self._at_once, self._reads, self._beat, self._is_new = _MOST_AT_ONCE, 0, 0, True
        self._clock: tuple[datetime | None, float] = None, 0.0  # What it last showed, and since when.
        self._loop = BackgroundLoop()

    def check(self) -> None:
        """Connect, and refuse any node that is not fit for its use. Nothing is written."""
        self._run(self._connect())
        if wrong := [variable for variable in self.variables if variable.problem]:
            lines = [f"{variable.node.where}: {variable.problem}." for variable in wrong[:10]]
            more = f" {len(wrong) - 10} more nodes are wrong." if len(wrong) > 10 else ""
            raise SettingsError(" ".join(lines) + more)

    def close(self) -> None:
        self._loop.run(self._disconnect())
        self._loop.close()

    def read(self) -> Snapshot:
        if self._client is not None:
            # A connection that broke while it was idle need not cost this cycle.
            with suppress(LinkError):
                return self._run(self._snapshot())
        self._run(self._connect())
        return self._run(self._snapshot())

    def read_enable(self) -> Reading:
        switch = self._by_role["enable", ""]
        return switch.reading(self._run(self._read([_request(switch.id)]))[0])

    def write_moves(self, moves: Mapping[str, LimitedMove]) -> dict[str, str]:
        targets = {tag: self._by_role["move", tag] for tag in moves}
        # The plan holds only as a whole, so one unfit node stops every move.
        if unfit := {tag: target.problem for tag, target in targets.items() if target.problem}:
            return unfit
        values = [(target, _value_only(target.variant_within(moves[tag]))) for tag, target in targets.items()]
        return {target.tag: reason for target, reason in self._run(self._write(values))}

    def publish(self, estimates: Mapping[str, float], quality: Quality, beat: bool) -> dict[str, str]:
        return self._run(self._publish(estimates, quality, beat))

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        try:
            return self._loop.run(work)
        except LinkError:
            raise
        except Exception as error:  # Whatever a broken connection or a garbled answer raises in asyncua.
            self._loop.run(self._disconnect())
            raise LinkError(f"the connection to {self._connection.url} is lost ({_cause(error)})") from None

    async def _connect(self) -> None:
        await self._disconnect()
        connection = self._connection
        client = Client(connection.url, timeout=connection.timeout, watchdog_intervall=_PROBE_SECONDS)
        client.name = client.description = "idaes-estim"
        client.session_timeout = 1000 * _SESSION_SECONDS
        if self._credentials:
            await self._credentials.secure(client)
        if connection.user is not None and connection.password is not None:
            client.set_user(connection.user)
            client.set_password(connection.password)
        try:
            await client.connect()
        except Exception as error:
            client.disconnect_socket()
            await cancel_other_tasks()
            raise LinkError(f"{connection.where}: {connection.url} {self._refusal(error)}") from None
        self._client, self._is_new = client, True
        await self._inspect()

    def _refusal(self, error: Exception) -> str:
        cause, connection = _cause(error), self._connection
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionResetError):
            return f"cannot be reached ({cause}). Check the address, and that the server is running."
        if cause in _REFUSED_USER:
            who = (
                f"the user {connection.user!r} or the password"
                if connection.user
                else "a client with no `user`"
            )
            return f"refuses {who} ({cause})."
        if self._credentials is None:
            return f"does not answer, or accepts no connection without a certificate ({cause})."
        return (
            f"did not open a secure connection ({cause}). Check that it is running, that its certificate is "
            f"{connection.server_certificate} (thumbprint {thumbprint(self._credentials.server)}), that it "
            f"trusts {connection.certificate}, and that it offers {connection.policy} with encryption."
        )

    async def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with suppress(Exception):
                await asyncio.wait_for(client.disconnect(), min(self._connection.timeout, 1))
            client.disconnect_socket()
            await cancel_other_tasks()

    def _session(self) -> Any:
        if self._client is None:
            raise LinkError(f"there is no connection to {self._connection.url}")
        return self._client.uaclient

    async def _in_parts(
        self, send: Callable[[list[Item]], Awaitable[list[Any]]], items: list[Item]
    ) -> list[Any]:
        """Servers limit the nodes in one request."""
        answers = []
        for first in range(0, len(items), self._at_once):
            answers += await send(items[first : first + self._at_once])
        if len(answers) != len(items):
            raise ValueError("an incomplete answer")
        return answers

    async def _read(self, requests: list[ua.ReadValueId]) -> list[ua.DataValue]:
        def send(part: list[ua.ReadValueId]) -> Awaitable[list[ua.DataValue]]:
            both = ua.TimestampsToReturn.Both
            return self._session().read(ua.ReadParameters(TimestampsToReturn=both, NodesToRead=part))

        return await self._in_parts(send, requests)

    async def _write(self, values: Sequence[tuple[Variable, ua.DataValue]]) -> list[tuple[Variable, str]]:
        """Returns the refusals."""
        requests = [
            ua.WriteValue(NodeId=target.id, AttributeId=ua.AttributeIds.Value, Value=value)
            for target, value in values
        ]
        codes = await self._in_parts(
            lambda part: self._session().write(ua.WriteParameters(NodesToWrite=part)), requests
        )
        return [(pair[0], code.name) for pair, code in zip(values, codes, strict=True) if not code.is_good()]

    async def _inspect(self) -> None:
        namespaces, *limits = map(content, await self._read([_request(ua.NodeId(i)) for i in _ABOUT_SERVER]))
        self._at_once = min([_MOST_AT_ONCE, *(limit for limit in limits if isinstance(limit, int) and limit)])
        for variable in self.variables:
            variable.locate(namespaces if isinstance(namespaces, list) else [])
        found = await self._read(
            [_request(v.id, attribute) for v in self.variables for attribute in ATTRIBUTES]
        )
        count = len(ATTRIBUTES)
        for k, (variable, unit) in enumerate(zip(self.variables, await self._units(), strict=True)):
            variable.inspect(found[k * count : (k + 1) * count], unit, self._schema)
        refuse_shared_nodes(self.variables)
        refuse_unclear_moves(self.variables)
        self._requests = [*(_request(variable.id) for variable in self._polled), _request(_SERVER_TIME)]
        self._reads = 0

    async def _units(self) -> list[str]:
        """The text of each variable's EngineeringUnits property, or nothing."""
        step = ua.RelativePathElement(
            ReferenceTypeId=ua.NodeId(_IDS.HasProperty),
            IsInverse=False,
            IncludeSubtypes=True,
            TargetName=ua.QualifiedName("EngineeringUnits", 0),
        )
        paths = [ua.BrowsePath(v.id, ua.RelativePath(Elements=[step])) for v in self.variables]
        results = await self._in_parts(self._session().translate_browsepaths_to_nodeids, paths)
        targets = {k: result.Targets[0].TargetId for k, result in enumerate(results) if result.Targets}
        requests = [_request(ua.NodeId(node.Identifier, node.NamespaceIndex)) for node in targets.values()]
        units = [""] * len(paths)
        for k, value in zip(targets, map(content, await self._read(requests)), strict=True):
            units[k] = unit_text(value)
        return units

    async def _snapshot(self) -> Snapshot:
        self._reads += 1
        # A server that has just started may not have all its nodes yet.
        if self._reads > _READS_BETWEEN_INSPECTIONS and any(variable.problem for variable in self.variables):
            await self._inspect()
        *values, clock = await self._read(self._requests)
        found: dict[str, dict[str, Reading]] = {"read": {}, "move": {}, "enable": {}, "heartbeat": {}}
        for variable, value in zip(self._polled, values, strict=True):
            found[variable.role][variable.tag] = variable.reading(value)
        is_first, self._is_new = self._is_new, False
        # Later reads may lag behind our writes, and the count would then stand still.
        if is_first and (beat := found["heartbeat"].get("")) and not beat.fault:
            self._beat = int(beat.value)
        now = self._server_time(content(clock))
        return Snapshot(now, found["read"], found["enable"].get("", Reading(0.0)), found["move"], is_first)

    def _server_time(self, stated: object) -> float:
        """This computer's time stands in for a clock that agrees with it, is missing or has stopped."""
        now = time.time()
        if not (isinstance(stated, datetime) and is_set(stated)):
            return now
        if stated != self._clock[0]:
            self._clock = stated, time.monotonic()
        has_stopped = time.monotonic() - self._clock[1] > _CLOCK_LAG
        return now if has_stopped or 0 <= now - stated.timestamp() <= _CLOCK_LAG else stated.timestamp()

    async def _try_statuses(self, targets: Sequence[Variable]) -> None:
        """Some servers accept a status and then show Good. So it is first tried on the old value."""
        requests = [_request(target.id) for target in targets]
        outdated, trials = _status(Quality.OUTDATED), []
        for target, data in zip(targets, await self._read(requests), strict=True):
            value = found if isinstance(found := content(data), float) else nan
            trials.append((target, ua.DataValue(ua.Variant(value, ua.VariantType[target.type]), outdated)))
        await self._write(trials)
        for target, data in zip(targets, await self._read(requests), strict=True):
            target.takes_status = data.StatusCode is not None and not data.StatusCode.is_good()

    async def _publish(self, estimates: Mapping[str, float], quality: Quality, beat: bool) -> dict[str, str]:
        targets = [self._by_role["write", tag] for tag in estimates]
        refused = {target.tag: target.problem for target in targets if target.problem}
        if quality is not Quality.GOOD:
            await self._try_statuses([t for t in targets if t.takes_status is None and not t.problem])
        status, now = _status(quality), datetime.now(UTC)
        stamped = [
            (target, ua.DataValue(target.variant(estimates[target.tag]), status, SourceTimestamp=now))
            for target in targets
            if target.takes_status is not False and not target.problem
        ]
        for target, reason in await self._write(stamped):
            if reason == "BadWriteNotSupported":
                target.takes_status = False
            else:
                refused[target.tag] = reason
        bare = []
        for target in (target for target in targets if target.takes_status is False):
            if quality is Quality.GOOD:
                bare.append((target, _value_only(target.variant(estimates[target.tag]))))
            else:
                refused[target.tag] = "the server takes no status code, so a doubted estimate is withheld"
        if beat and (heart := self._by_role["heartbeat", ""]).problem:
            refused[HEARTBEAT] = heart.problem
        elif beat:
            self._beat = max(self._beat, 0) % LARGEST[heart.type] + 1
            bare.append((heart, _value_only(ua.Variant(self._beat, ua.VariantType[heart.type]))))
        return refused | {target.tag or HEARTBEAT: reason for target, reason in await self._write(bare)}


def _request(node: ua.NodeId, attribute: ua.AttributeIds = ua.AttributeIds.Value) -> ua.ReadValueId:
    return ua.ReadValueId(NodeId=node, AttributeId=attribute)


def _status(quality: Quality) -> ua.StatusCode:
    return ua.StatusCode(getattr(ua.StatusCodes, quality.value))


def _value_only(value: ua.Variant) -> ua.DataValue:
    """Many servers refuse a write that carries a status or a time."""
    return ua.DataValue(value, None)


def _cause(error: BaseException) -> str:
    if isinstance(error, ua.UaStatusCodeError):
        return ua.StatusCode(error.code).name
    if isinstance(error, TimeoutError) or isinstance(error.__cause__, TimeoutError):
        return "no answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return str(error).rstrip(".") or type(error).__name__
