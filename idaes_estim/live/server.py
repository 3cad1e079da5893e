"""An OPC UA server on loopback, with variables by name, for a simulated plant."""

import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

from asyncua import Server, ua

from idaes_estim.errors import EstimationError
from idaes_estim.live.background import BackgroundLoop

NAMESPACE = "urn:idaes-estim:plant"
Value = float | int | bool
_TYPES = {float: ua.VariantType.Double, int: ua.VariantType.Int32, bool: ua.VariantType.Boolean}


def node_id(name: str) -> str:
    return f"ns=2;s={name}"


class VariableServer:
    """Port 0 takes any that is free. `clock` gives the server's time, in seconds since 1970."""

    def __init__(self, port: int, clock: Callable[[], float] = time.time) -> None:
        self.port, self._clock, self.loop = port, clock, BackgroundLoop()
        self.server: Server = self.loop.run(self._create())
        self._is_running = False

    @property
    def url(self) -> str:
        return f"opc.tcp://127.0.0.1:{self.port}"

    async def _create(self) -> Server:
        server = Server()
        await server.init()
        server.set_server_name("idaes-estim simulated plant")
        server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        server.allow_remote_admin(False)
        server.disable_clock()
        server.set_attribute_value_callback(
            ua.NodeId(ua.ObjectIds.Server_ServerStatus_CurrentTime),
            lambda *_: ua.DataValue(ua.Variant(datetime.fromtimestamp(self._clock(), UTC))),
        )
        await server.register_namespace(NAMESPACE)
        return server

    def add(
        self, name: str, value: Value, unit: str = "", writable: bool = False, kind: str | None = None
    ) -> None:
        """`kind` is an OPC UA type, by default that of `value`."""

        async def add() -> None:
            variant = ua.Variant(value, ua.VariantType[kind] if kind else _TYPES[type(value)])
            node = await self.server.nodes.objects.add_variable(
                ua.NodeId(name, 2), ua.QualifiedName(name, 2), variant
            )
            await node.set_writable(writable)
            if unit:
                await node.add_property(
                    ua.NodeId(f"{name}.EngineeringUnits", 2),
                    ua.QualifiedName("EngineeringUnits", 0),
                    ua.EUInformation(UnitId=-1, DisplayName=ua.LocalizedText(unit)),
                )

        self.loop.run(add())

    def get(self, name: str) -> ua.DataValue:
        return self.server.read_attribute_value(ua.NodeId(name, 2))

    def value(self, name: str) -> Value | None:
        """None unless its quality is good."""
        data = self.get(name)
        is_good = data.StatusCode is None or data.StatusCode.is_good()
        return data.Value.Value if is_good and data.Value is not None else None

    def set(self, values: Mapping[str, Value], status: str = "Good", age: float = 0.0) -> None:
        """New values, which were taken `age` seconds ago."""
        code = ua.StatusCode(getattr(ua.StatusCodes, status))
        taken = datetime.fromtimestamp(self._clock() - age, UTC)

        async def write() -> None:
            for name, value in values.items():
                data = ua.DataValue(ua.Variant(value, _TYPES[type(value)]), code, SourceTimestamp=taken)
                await self.server.write_attribute_value(ua.NodeId(name, 2), data)

        self.loop.run(write())

    def start(self) -> None:
        self.server.set_endpoint(self.url)
        try:
            self.loop.run(self.server.start())
        except OSError as error:
            raise EstimationError(f"port {self.port} cannot be used: {error.strerror or error}.") from None
        assert self.server.bserver is not None
        self.port, self._is_running = self.server.bserver.port, True

    def stop(self) -> None:
        """Drop every connection, and take no more until `start`."""
        if self._is_running:
            self._is_running = False
            self.loop.run(self.server.stop())

    def close(self) -> None:
        self.stop()
        self.loop.close()
