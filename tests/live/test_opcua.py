"""Against two independent servers on loopback."""

import logging
import signal
import socket
import sys
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from asyncua import Client, ua

import idaes_estim as ie
from idaes_estim.cli.main import main
from idaes_estim.live.background import BackgroundLoop
from idaes_estim.live.binding import bind
from idaes_estim.live.link import LimitedMove, LinkError, Quality
from idaes_estim.live.nodes import unit_text
from idaes_estim.live.opcua import OpcUaLink
from idaes_estim.live.server import VariableServer
from idaes_estim.live.service import Service
from idaes_estim.live.settings import POLICIES, SettingsError
from idaes_estim.live.simulator import ENABLE, HEARTBEAT, WATCHDOG, SimulatedPlant
from tests.live import heater
from tests.live.rig import NODES, PASSWORD, SETTINGS, settings_in


class Operator:
    """A second client, which sets and reads the nodes."""

    def __init__(self, url):
        self.loop, self.client = BackgroundLoop(), Client(url, timeout=60, watchdog_intervall=600)
        self.loop.run(self.client.connect())

    def set(self, name, value, status="Good", age=0):
        kind = ua.VariantType[next(node["kind"] for node in NODES if node["name"] == name)]
        code, taken = (
            ua.StatusCode(getattr(ua.StatusCodes, status)),
            datetime.now(UTC) - timedelta(seconds=age),
        )
        data = ua.DataValue(ua.Variant(value, kind), code, SourceTimestamp=taken)
        self.loop.run(self.client.get_node(f"ns=2;s={name}").write_value(data))

    def get(self, name):
        return self.loop.run(self.client.get_node(f"ns=2;s={name}").read_data_value(False))

    def value(self, name):
        return self.get(name).Value.Value

    def close(self):
        self.loop.run(self.client.disconnect())
        self.loop.close()


@pytest.fixture
def operator(server):
    with closing(Operator(server[0])) as operator:
        for node in NODES:
            if node["writable"]:
                operator.set(node["name"], node["value"])
        yield operator


def text_for(url, extra=""):
    return SETTINGS.replace('opc.tcp://127.0.0.1:4840"', f'{url}"\n{extra or "timeout = 60"}')


def secured(keys, pinned, policy=POLICIES[0], timeout=60):
    files = {
        "certificate": keys / "client.der",
        "private_key": keys / "client-key.pem",
        "server_certificate": pinned,
    }
    lines = [f"{key} = '{path}'" for key, path in files.items()]
    return "\n".join(
        [*lines, f"policy = '{policy}'\nuser = 'apc'\npassword_env = 'APC'\ntimeout = {timeout}"]
    )


@pytest.fixture
def connect(model, tmp_path, monkeypatch):
    monkeypatch.setenv("APC", PASSWORD)
    with ExitStack() as stack:

        def connect(text):
            loop = bind(settings_in(tmp_path, text), model.estimator, model.nmpc)
            link = stack.enter_context(closing(OpcUaLink(loop)))
            link.check()
            loop.settings.state.mkdir(exist_ok=True)
            return loop, link

        yield connect


@pytest.mark.parametrize("policy", [None, *POLICIES])
def test_a_loop_with_units_qualities_and_a_lab(server, operator, connect, keys, policy, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    loop, link = connect("max_age = 600\n" + text_for(server[0], policy and secured(keys, server[1], policy)))
    operator.set("BEAT", 2**15 - 2)
    operator.set("T.PV", 86.0, age=-60)
    with closing(Service(loop, link, print)) as service:
        cycle = service.cycle()
        assert cycle.samples["T"].value == pytest.approx(30) and cycle.mode == "standby"
        mean, std = cycle.estimates["wall"]
        assert (operator.value("wall.EST"), operator.value("wall.STD")) == pytest.approx(
            (1.8 * mean + 32, 1.8 * std)
        )
        assert (operator.value("heat.SP"), operator.value("BEAT")) == (10_000, 2**15 - 1)
        operator.set("ON", True)
        operator.set("T.PV", 500.0, "Uncertain")
        assert service.cycle(40).samples["T"].state == "quality Uncertain"
        assert operator.value("heat.SP") == pytest.approx(12_100) and operator.value("BEAT") == 1
        assert operator.get("wall.EST").StatusCode.name == "Uncertain"
        operator.set("ON", True, "UncertainLastUsableValue")
        operator.set("T.PV", float("nan"))
        operator.set("C.PV", 3.01, age=200)
        cycle = service.cycle()
        assert 200 <= cycle.samples["C"].age < 300 and cycle.samples["T"].state == "not a number"
        assert operator.value("heat.SP") == pytest.approx(12_100) and operator.value("BEAT") == 1
    assert operator.get("wall.EST").StatusCode.name == "UncertainLastUsableValue"
    assert PASSWORD not in caplog.text
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_rounding_to_a_float_stays_inside_the_bounds(server, operator, connect):
    _, link = connect(text_for(server[0]).replace("ns=2;", "nsu=urn:idaes-estim:plant;"))
    for end in (1 / 3, 1 / 7, 60.3001):
        link.write_moves({"heat": LimitedMove(end, 0, end)})
        assert 0 <= 1000 * end - operator.value("heat.SP") < 0.01
        link.write_moves({"heat": LimitedMove(end, end, 100)})
        assert 0 <= operator.value("heat.SP") - 1000 * end < 0.01


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("T.PV", "T.PX", r"line 9: T \(ns=2;s=T.PX\): the server has no such node"),
        ("ns=2;s=T.PV", "i=85", "it is not a variable"),
        ("T.PV", "text", "its type is String, and must be a number"),
        ("T.PV", "pressure", "it is in bar, and T is in .* measure different things"),
        ('{ heat = "ns=2;s=heat.SP" }', '{ heat = "ns=2;s=bare" }', "states no unit, and heat is read in W"),
        ("s=ON", "s=locked", "must be a Boolean"),
        ("BEAT", "locked", "must be an integer"),
        ("wall.EST", "locked", "wall .* write it"),
        ("wall.EST", "T.PV", "it would overwrite the node of T"),
    ],
)
def test_an_unfit_node_is_named(server, connect, old, new, message):
    with pytest.raises(SettingsError, match=message):
        connect(text_for(server[0]).replace(old, new))


def test_a_wrong_certificate_or_password_is_refused(server, connect, keys, monkeypatch):
    with pytest.raises(LinkError, match=r"did not open a secure connection.*other\.der"):
        connect(text_for(server[0], secured(keys, keys / "other.der", timeout=1)))
    monkeypatch.setenv("APC", "wrong horse")
    with pytest.raises(LinkError, match="refuses the user 'apc'") as caught:
        connect(text_for(server[0], secured(keys, server[1])))
    assert "horse" not in str(caught.value)


def test_a_server_that_takes_no_status_gets_no_doubted_estimate(server, operator, connect, monkeypatch):
    _, link = connect(text_for(server[0]))
    write = link._write

    async def values_only(values):
        refused = [(target, "BadWriteNotSupported") for target, data in values if data.SourceTimestamp]
        return refused or await write(values)

    monkeypatch.setattr(link, "_write", values_only)
    assert link.publish({"wall": 100.0}, Quality.GOOD, beat=False) == {}
    assert "withheld" in link.publish({"wall": 0.0}, Quality.DOUBTED, beat=False)["wall"]
    assert operator.value("wall.EST") == pytest.approx(212)


def test_a_server_that_drops_the_status_gets_no_doubted_estimate(server, operator, connect, monkeypatch):
    _, link = connect(text_for(server[0]))
    write = link._write
    monkeypatch.setattr(link, "_write", lambda values: write([(t, ua.DataValue(v.Value)) for t, v in values]))
    link.publish({"wall": 100.0}, Quality.GOOD, beat=False)
    assert "withheld" in link.publish({"wall": 0.0}, Quality.DOUBTED, beat=False)["wall"]
    assert operator.value("wall.EST") == pytest.approx(212)


def test_the_heartbeat_rises_though_its_node_lags(server, operator, connect):
    _, link = connect(text_for(server[0]))
    for _ in range(3):
        operator.set("BEAT", 0)
        link.read()
        link.publish({}, Quality.GOOD, beat=True)
    assert operator.value("BEAT") == 3


def test_a_unit_that_has_only_a_code_does_not_pass_for_none():
    assert unit_text(ua.EUInformation(UnitId=int.from_bytes(b"FAH"))) == "UnitId 4604232"
    assert unit_text(ua.EUInformation(UnitId=int.from_bytes(b"C62"))) == unit_text(None) == ""


def test_a_servers_clock_that_has_stopped_is_not_believed(model, tmp_path, monkeypatch):
    with closing(OpcUaLink(bind(settings_in(tmp_path), model.estimator, model.nmpc))) as link:
        stated = datetime.now(UTC) - timedelta(hours=1)
        assert link._server_time(stated) == stated.timestamp()
        monkeypatch.setattr("idaes_estim.live.opcua._CLOCK_LAG", -1)
        assert link._server_time(stated) >= stated.timestamp() + 3600


def test_the_simulated_plant_a_restart_and_its_watchdog(model, connect):
    with closing(VariableServer(0)) as server:
        plant = SimulatedPlant(model.plant, model.estimator, server, print, seed=0)
        server.start()
        plant.switch(True)
        loop, link = connect(
            plant.settings("heater.py", 10.0, ["heat"], 0).replace("[opcua]", "[opcua]\ntimeout = 60")
        )
        with closing(Service(loop, link, print)) as service:

            def modes(count):
                return {plant.advance() or service.cycle().mode for _ in range(count)}

            assert modes(5) == {"controlling"}
            server.stop()
            assert modes(2) == {"holding"}
            server.start()
            assert modes(5) == {"controlling"} and server.value(HEARTBEAT) == 10
            assert server.value("heat.SP") == pytest.approx(10 + 10 * heater.RATE)
            assert abs(server.value("wall.EST") - server.value("wall.TRUE")) < 3 * server.value("wall.STD")
        for _ in range(WATCHDOG + 1):
            plant.advance()
        assert server.value(ENABLE) is False


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("heater.py").write_text("from tests.live.heater import build")

    def command(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["idaes-estim", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, err
        return out + err

    return command


def test_check_writes_nothing_and_serve_resumes(server, operator, command):
    Path("loop.toml").write_text("period = 0.05\n" + text_for(server[0]))
    operator.set("ON", True)
    assert "All 9 nodes are fit" in command("serve", "loop.toml", "--check")
    assert [operator.value(name) for name in ("heat.SP", "BEAT", "wall.EST")] == [10_000, 0, 0]
    assert not Path("state").exists()
    command("serve", "loop.toml", "--cycles", "3")
    assert "Resuming" in command("serve", "loop.toml", "--cycles", "2")
    assert len(ie.read_log("state/history.sqlite")) == 5 and operator.value("wall.EST") > 0


def test_a_second_signal_does_not_cut_the_closing_short(server, operator, command, monkeypatch):
    def signalled(method):
        return lambda *given: signal.raise_signal(signal.SIGINT) or method(*given)

    for name in ("cycle", "close"):
        monkeypatch.setattr(Service, name, signalled(getattr(Service, name)))
    Path("loop.toml").write_text(text_for(server[0]))
    assert "Stopped." in command("serve", "loop.toml")
    assert operator.get("wall.EST").StatusCode.name == "UncertainLastUsableValue"


def test_a_server_that_is_down_gets_one_line(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        Path("loop.toml").write_text(text_for(f"opc.tcp://127.0.0.1:{unused.getsockname()[1]}"))
        said = command("serve", "loop.toml", fails=True)
    assert "line 5" in said and "cannot be reached" in said and said.count("\n") == 1


def test_the_certificate_command_replaces_nothing(command):
    assert 'private_key = "client-key.pem"' in command("certificate")
    key = Path("client-key.pem").read_bytes()
    assert sys.platform == "win32" or not Path("client-key.pem").stat().st_mode & 0o077
    assert "exists" in command("certificate", fails=True) and Path("client-key.pem").read_bytes() == key


def test_the_plant_command_writes_settings_that_fit(command, model, tmp_path):
    command("plant", "heater.py", "--port", "0", "--period", "0.01", "--cycles", "2", "--out", "made.toml")
    loop = bind(settings_in(tmp_path, Path("made.toml").read_text()), model.estimator, model.nmpc)
    assert list(loop.settings.control.moves) == ["heat"]


def test_the_demo_takes_control(command, monkeypatch):
    monkeypatch.setattr("idaes_estim.live.pacing.ticks", lambda period: iter(lambda: 1, None))
    monkeypatch.setattr("idaes_estim.live.binding._USUAL_MAX_AGE", 600)
    said = command("serve", "--demo", "--cycles", "20")
    assert "The page is at http://127.0.0.1:" in said and "Controlling the plant." in said
