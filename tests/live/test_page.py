import os
import shutil
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from idaes_estim.live.link import Reading
from idaes_estim.live.page import Page
from tests.live.rig import skip_or_fail

MARKUP = "<img src=x onerror=alert(1)>$x_$"


@pytest.fixture
def page(rig):
    rig.enable = Reading(1.0)
    rig.run(30)
    rig.forced["C"] = Reading(fault=MARKUP)
    rig.run()
    with closing(Page(rig.service, 0)) as page:
        yield page


def request(page, method, path, **headers):
    with closing(HTTPConnection(urlsplit(page.url).netloc)) as connection:
        connection.request(method, path, headers=headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def test_it_only_shows_and_only_under_a_loopback_name(page, rig):
    status, text = request(page, "GET", "/")
    assert status == 200 and "Controlling the plant" in text and "0.1 to 60.3" in text and "image/png" in text
    assert MARKUP not in text and "&lt;img" in text and "://" not in text
    assert request(page, "POST", "/")[0] == 501
    assert request(page, "GET", "/state/history.sqlite")[0] == 404
    assert request(page, "GET", "/", Host="plant.invalid")[0] == 403
    rig.wait(10)
    assert "The loop has stalled for 100 s" in request(page, "GET", "/panel")[1]


def test_in_chromium_it_refreshes_and_then_shows_that_the_service_is_down(page, rig, tmp_path, monkeypatch):
    if not (chromium := shutil.which("chromium")):
        skip_or_fail("needs chromium")
    if hasattr(psutil, "RLIMIT_AS") and psutil.Process().rlimit(psutil.RLIMIT_AS)[0] != psutil.RLIM_INFINITY:
        skip_or_fail("chromium does not start under a limit on its address space (ulimit -v)")
    panel, asked = page.panel, []

    def change_and_then_stop():
        asked.append(panel())
        if len(asked) == 1:
            rig.service.journal.tell("Told after the page was loaded.")
        else:
            page.close()
        return asked[-1]

    monkeypatch.setattr(page, "panel", change_and_then_stop)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update no-proxy-server virtual-time-budget=7000 dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'browser'}"]
    command.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    shown = subprocess.run([*command, page.url], capture_output=True, encoding="utf-8", timeout=300).stdout
    assert 'role="alert" hidden' in page.whole() and 'role="alert">The service is down' in shown
    assert 'id="panel" class="stale"' in shown and "Told after the page was loaded." in shown
    assert shown.count("<img") == 1 and "&lt;img src=x" in shown
