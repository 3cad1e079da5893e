"""Nothing here opens a connection."""

import pytest

from idaes_estim.live.binding import bind
from idaes_estim.live.settings import SettingsError
from tests.live.rig import SETTINGS, settings_in

URL = 'url = "opc.tcp://127.0.0.1:4840"'
FILES = '\ncertificate = "a.der"\nprivate_key = "a.pem"\nserver_certificate = "b.der"'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("state =", "stat =", "line 2: .* no setting 'stat'. Did you mean 'state'"),
        ("[write]", "[wirte]", "line 13: .*Did you mean 'write'"),
        ("heartbeat =", "hartbeat =", r"line 19: \[control\] has no setting"),
        ('enable = "ns=2;s=ON"', "", r"line 17: \[control\] needs `enable`"),
        ('state = "state"', "period = -1", "line 2: `period` must be a number"),
        ('state = "state"', "period = true", "line 2: `period` must be a number"),
        ('state = "state"', "keep_days = 1e308", "line 2: `keep_days` must be a number"),
        ('"state"', '"loop.toml"', "line 2: `state` must be a folder"),
        ("[write]", "[[write]]", "line 13: `write` must be a table"),
        ('state = "state"', "max_age = 5", "line 2: `max_age` is in seconds"),
        ('"state"', "state", "not valid TOML.*line 2"),
        ('"ns=2;s=C.PV"', '"C.PV"', "line 9: C: 'C.PV' is not a node id"),
        ('"ns=2;s=C.PV"', '{ node = "i=5", units = "K" }', "line 9: .*Did you mean 'unit'"),
        ('C = "ns=2;s=C.PV"', "", r"line 7: \[read\] has no node for C"),
        ("feed =", "Feed =", "line 11: 'Feed' is not a sensor or an input. Did you mean 'feed'"),
        ("wall_std =", "wal_std =", "line 15: .*Did you mean 'wall_std'"),
        ("{ heat =", "{ feed =", "line 20: 'feed' is not an input that the controller moves"),
        ('{ heat = "ns=2;s=heat.SP" }', "{}", "line 20: `moves` has no node for heat"),
        ("opc.tcp:", "http:", "line 5: .* is not an address"),
        (URL, URL + '\ncertificate = "a.der"', "needs private_key, server_certificate"),
        (URL, URL + '\nuser = "apc"', "needs `password_env`"),
    ],
)
def test_a_mistake_is_named_with_its_line(model, tmp_path, old, new, message):
    with pytest.raises(SettingsError, match=message):
        bind(settings_in(tmp_path, SETTINGS.replace(old, new)), model.estimator, model.nmpc)


@pytest.mark.parametrize(
    "host", ["192.0.2.1", "plant.invalid", "127.0.0.1.invalid", "[2001:db8::1]", "0.0.0.0"]
)
def test_another_host_needs_encryption_and_a_pinned_certificate(tmp_path, host):
    url = URL.replace("127.0.0.1", host)
    for given in ("", FILES.rpartition("\n")[0]):
        with pytest.raises(SettingsError, match=r"line 5: .*signed and encrypted.*server_certificate"):
            settings_in(tmp_path, SETTINGS.replace(URL, url + given))
    connection = settings_in(tmp_path, SETTINGS.replace(URL, url + FILES)).connection
    assert connection.server_certificate == tmp_path / "b.der"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]"])
def test_loopback_needs_no_certificate(tmp_path, host):
    assert settings_in(tmp_path, SETTINGS.replace("127.0.0.1", host)).connection.certificate is None


@pytest.mark.parametrize(
    "line",
    [
        URL + '\npassword = "hunter2"',
        URL + '\nuser = "a"\npassword_env = "hunter2"',
        URL.replace("//", "//a:hunter2@"),
    ],
)
def test_a_password_in_the_file_is_refused_and_not_shown(tmp_path, line):
    with pytest.raises(SettingsError, match="password_env") as caught:
        settings_in(tmp_path, SETTINGS.replace(URL, line))
    assert "hunter2" not in str(caught.value)


def test_a_file_from_notepad_and_the_default_period(model, tmp_path):
    loop = bind(settings_in(tmp_path, "\ufeff" + SETTINGS.replace("\n", "\r\n")), model.estimator, model.nmpc)
    assert (loop.period, loop.settings.case, loop.remarks) == (10, str(tmp_path / "heater.py"), [])
    assert (
        "simulated"
        in bind(settings_in(tmp_path, "period = 1\n" + SETTINGS), model.estimator, model.nmpc).remarks[0]
    )
