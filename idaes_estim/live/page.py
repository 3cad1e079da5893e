"""The read-only page. It is served on loopback, and loads nothing from anywhere else."""

import base64
import hashlib
import os
import re
import threading
from contextlib import suppress
from datetime import datetime
from functools import partial
from html import escape
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import isnan

from idaes_estim.live.samples import NORMAL
from idaes_estim.live.service import CONTROLLING, Latest, Service, describe
from idaes_estim.live.settings import is_loopback
from idaes_estim.live.trends import limits_at, plot_trends
from idaes_estim.results import html
from idaes_estim.results.text import Table, number

# Drawing takes the loop's processor, so all viewers share one picture of at most this age, in seconds.
_REDRAWN_AFTER, _OUTDATED_AFTER = 5.0, 60.0
_STYLE = """<style>
body {max-width: 96rem; margin-top: 1rem} h1 {font-size: 1.4rem; margin: .4rem 0} h3 {margin-top: 1.2rem}
.banner {padding: .6rem 1rem; border-radius: .3rem; font-weight: 600; background: #e4e7eb; max-width: none}
.good {background: #d5efe3} .doubt {background: #fdeec5} .alarm {background: #b3261e; color: #fff}
#down {position: sticky; top: 0; z-index: 1} .stale {opacity: .35; filter: grayscale(1)}
.columns {display: flex; flex-wrap: wrap-reverse; align-items: flex-end; gap: 0 2rem}
.trends {flex: 3 1 36rem} .tables {flex: 2 1 26rem; min-width: 0}
tbody th {white-space: nowrap; font-weight: 400}
</style>"""
_SCRIPT = """
const down = document.getElementById("down"), panel = document.getElementById("panel");
async function refresh() {
  try {
    const answer = await fetch("panel", {cache: "no-store", signal: AbortSignal.timeout(10000)});
    if (!answer.ok) throw new Error(answer.statusText);
    panel.innerHTML = await answer.text();
    down.hidden = true;
  } catch {
    down.hidden = false;
  }
  panel.className = down.hidden ? "" : "stale";
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
"""
_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; connect-src 'self'; "
    "frame-ancestors 'none'; "
    f"script-src 'sha256-{base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}'"
)
_DOWN = "The service is down, or does not answer. All that is shown below is old."


class Page:
    """Serves from threads of its own until it is closed. Port 0 takes any that is free."""

    def __init__(self, service: Service, port: int) -> None:
        self._service, self._drawing = service, threading.Lock()
        self._units = service.loop.estimator.config.plant.units()
        self._picture: tuple[Latest | None, float, str] = None, -float("inf"), ""
        try:
            self._server = _Server(self, port)
        except OSError as error:
            raise service.loop.settings.source.error(
                ("page", "port"), f"port {port} cannot be used: {error.strerror or error}. Choose another."
            ) from None
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=[0.2], name="page", daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        with self._drawing:  # Python must not end while a thread is inside Matplotlib.
            self._server.server_close()

    def whole(self) -> str:
        down = f'<p id="down" class="banner alarm" role="alert" hidden>{_DOWN}</p>'
        parts = [_STYLE, down, f'<div id="panel">{self.panel()}</div>', f"<script>{_SCRIPT}</script>"]
        return html.page(f"idaes-estim: {self._service.loop.settings.source.path.stem}", parts)

    def panel(self) -> str:
        latest, events = self._service.latest, self._service.journal.recent
        rows = [[_clock_time(event.unix_time), event.text] for event in reversed(events)]
        told = html.table(Table("Events", ["Time", "Event"], rows))
        if latest is None:
            return _banner("", "Starting.") + told
        banners = self._banners(latest)  # Before the drawing, whose time is no stall of the loop.
        sensors, inputs, estimates = (html.table(one) if one.rows else "" for one in self._tables(latest))
        trends = f'<div class="trends">{self._trends(latest)}{estimates}</div>'
        tables = f'<div class="tables">{sensors}{inputs}{told}</div>'
        return "\n".join([*banners, f'<div class="columns">{trends}{tables}</div>'])

    def _banners(self, latest: Latest) -> list[str]:
        service, cycle = self._service, latest.cycle
        silence = service.clocks.monotonic() - latest.at
        when = f"The last cycle was at {_clock_time(cycle.unix_time)}, and took {cycle.seconds:.2f} s."
        if silence > 3 * service.loop.period + 2:
            return [_banner("alarm", f"The loop has stalled for {silence:.0f} s. {when}")]
        is_well = cycle.mode == CONTROLLING and not cycle.troubles
        banners = [_banner("good" if is_well else "", f"{describe(cycle.mode)} {when}")]
        if cycle.troubles:
            lead = (
                "The heartbeat has stopped." if service.loop.controller else "The estimates are not trusted."
            )
            banners.append(_banner("alarm", " ".join([lead, *cycle.troubles])))
        if doubts := service.journal.lasting("doubts"):
            banners.append(_banner("doubt", f"The estimates are in doubt. {'; '.join(doubts[:10])}"))
        faults = service.journal.lasting("disk") + service.journal.lasting("writing")
        return banners + [_banner("doubt", text) for text in (*faults, *service.loop.remarks)]

    def _tables(self, latest: Latest) -> list[Table]:
        cycle, loop = latest.cycle, self._service.loop
        tracker, limits = self._service.state.tracker, limits_at(loop, latest)
        notes = {tag: note for tag, _, note in (note.rpartition(": ") for note in cycle.status.split("; "))}

        def name(tag: str) -> str:
            return f"{tag} [{self._units[tag]}]" if self._units.get(tag) else tag

        def read(tag: str) -> list[str]:
            sample = cycle.samples[tag]
            state = notes.get(tag, sample.state) if sample.state in NORMAL else sample.state
            return [name(tag), number(sample.value, 5), state]

        def bounds(tag: str) -> str:
            lower, upper = limits.get(tag, (float("nan"),) * 2)
            if isnan(lower):
                return "" if isnan(upper) else f"≤ {upper:g}"
            return f"≥ {lower:g}" if isnan(upper) else f"{lower:g} to {upper:g}"

        sensors = sorted(map(read, tracker.sensors), key=lambda row: row[2] in NORMAL)
        moved = {tag: number(value, 5) for tag, value in cycle.moves.items()}
        inputs = [[*read(tag), moved.get(tag, "-"), bounds(tag)] for tag in tracker.inputs]
        estimates = [
            [name(tag), number(mean, 5), number(2 * std, 2), bounds(tag)]
            for tag, (mean, std) in cycle.estimates.items()
            if tag not in tracker.inputs
        ]
        note = f"Controller: {cycle.move_status}" if cycle.move_status else ""
        return [
            Table("Sensors", ["Tag", "Sample", "State"], sensors),
            Table("Inputs", ["Tag", "Value", "State", "Move", "Limits"], inputs, note),
            Table("Estimates", ["Tag", "Estimate", "± 2σ", "Limits"], estimates),
        ]

    def _trends(self, latest: Latest) -> str:
        """A recent picture is shown while the next is drawn, so that a busy computer answers in time."""
        drawn, at, _ = self._picture
        age = self._service.clocks.monotonic() - at
        if drawn is not latest and age >= _REDRAWN_AFTER and self._drawing.acquire(blocking=False):
            drawing = threading.Thread(target=self._draw, args=[latest], name="trends", daemon=True)
            drawing.start()
            drawing.join(_OUTDATED_AFTER if age >= _OUTDATED_AFTER else 0)
        return self._picture[2]

    def _draw(self, latest: Latest) -> None:
        service = self._service
        plot = partial(plot_trends, service.loop, latest, service.state.recorder.path, self._units)
        try:
            picture = html.picture("Trends", plot)
        except Exception as error:  # The rest of the page is still of use.
            picture = html.paragraph(f"There are no trends: {error}")
        self._picture = latest, service.clocks.monotonic(), picture
        self._drawing.release()


class _Server(ThreadingHTTPServer):
    # On Windows, reuse would let a second service take the same port.
    allow_reuse_address = os.name != "nt"

    def __init__(self, page: Page, port: int) -> None:
        self.page = page
        super().__init__(("127.0.0.1", port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 20

    def do_GET(self) -> None:
        # A site that points its own name at this machine must not be able to read the page.
        host = re.sub(r":\d+$", "", self.headers.get("Host", "")).strip("[]")
        views = {"/": self.server.page.whole, "/panel": self.server.page.panel}
        view = views.get(self.path.partition("?")[0])
        with suppress(ConnectionError):
            if not is_loopback(host) or view is None:
                self.send_error(HTTPStatus.NOT_FOUND if is_loopback(host) else HTTPStatus.FORBIDDEN)
                return
            content = view().encode()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Content-Security-Policy", _POLICY)
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_: object) -> None:
        """Requests would drown the service's events."""


def _banner(kind: str, text: str) -> str:
    return f'<p class="banner {kind}">{escape(text)}</p>'


def _clock_time(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time):%Y-%m-%d %H:%M:%S}"
