import json
import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from asyncua import ua
from asyncua.crypto.permission_rules import User, UserRole

from idaes_estim.live.certificates import make_certificate
from idaes_estim.live.server import VariableServer
from tests.live import heater
from tests.live.rig import NODES, PASSWORD, Rig, skip_or_fail


@pytest.fixture(scope="session")
def compiled_heater():
    return heater.build()


@pytest.fixture
def model(compiled_heater):
    compiled_heater.estimator.reset()
    compiled_heater.nmpc.reset()
    return compiled_heater


@pytest.fixture
def rig(model, tmp_path):
    with closing(Rig(model, tmp_path)) as rig:
        yield rig


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("client", "server", "other"):
        make_certificate(folder / f"{name}.der", folder / f"{name}-key.pem", days=2)
    return folder


class Users:
    def get_user(self, iserver, username=None, password=None, certificate=None):
        return User(UserRole.User) if username is None or (username, password) == ("apc", PASSWORD) else None


def asyncua_server(keys):
    with closing(VariableServer(0)) as plant:
        plant.server.iserver.set_user_manager(Users())
        plant.loop.run(plant.server.load_certificate(keys / "server.der"))
        plant.loop.run(plant.server.load_private_key(keys / "server-key.pem"))
        plant.server.set_security_policy(
            [policy for policy in ua.SecurityPolicyType if not policy.name.endswith("_Sign")]
        )
        for node in NODES:
            plant.add(**node)
        plant.start()
        yield plant.url, keys / "server.der"


def node_server(folder):
    """node-opcua is found through NODE_PATH."""
    paths = os.environ.get("NODE_PATH", "").split(os.pathsep)
    if not shutil.which("node") or not any(path and Path(path, "node-opcua").is_dir() for path in paths):
        skip_or_fail("node-opcua is not on NODE_PATH")
    command = ["node", Path(__file__).with_name("server.js"), folder, json.dumps(NODES), PASSWORD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stdout if line.startswith("ready "))
            yield tuple(json.loads(ready.removeprefix("ready ")))
        finally:
            process.kill()


@pytest.fixture(scope="session", params=["asyncua", "node-opcua"])
def server(request, keys, tmp_path_factory):
    """The address and the certificate's file of a server on loopback that has `NODES`."""
    if request.param == "asyncua":
        yield from asyncua_server(keys)
    else:
        yield from node_server(tmp_path_factory.mktemp("node"))
