"""Renders that wait for a command, a server or Python, and the renders beside them."""

import contextlib
import fcntl
import http.server
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest

from conftest import saltern_only, until
from estate import free_port, write_files
from peer import PILLAR_REQUEST, Link, Peer
from python_site import PythonSite, pillar_of

pytestmark = saltern_only

# Each notes that it has begun, and then waits for the lock on the gate.
WAITS = {
    "command": "salt['cmd.run']('echo >> GATE.begun; flock -s GATE echo through', python_shell=True)",
    "http": "salt['http.query']('http://127.0.0.1:PORT/')['body']",
    "python": "salt['cmdb.ask']('GATE')",
}
CMDB = """
    import fcntl

    def ask(gate):
        with open(f"{gate}.begun", "a") as begun:
            begun.write("\\n")
        with open(gate) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        return "through"
"""


class Cmdb(http.server.BaseHTTPRequestHandler):
    gate: Path

    def do_GET(self):
        with self.gate.with_suffix(".begun").open("a") as begun:
            begun.write("\n")
        with self.gate.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"through")


@pytest.fixture
def site():
    with PythonSite() as site, http.server.ThreadingHTTPServer(("127.0.0.1", 0), Cmdb) as server:
        site.port = free_port()
        site.gate = Cmdb.gate = site.root / "gate"
        site.gate.with_suffix(".begun").touch()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        files = {"plain.sls": "plain: true"}
        for name, template in WAITS.items():
            call = template.replace("GATE", str(site.gate)).replace("PORT", str(server.server_port))
            files[f"{name}.sls"] = f"answer: {{{{ {call} }}}}"
        site.serve(files)
        site.add_code({"modules/cmdb.py": CMDB})
        yield site
        server.shutdown()


def start(site, worker_threads=3, **limits):
    ours = {"metrics": f"127.0.0.1:{site.port}", "render_slots": 1, "python_slots": 1, **limits}
    site.start(ours, worker_threads=worker_threads)
    return Peer(site, "ann").enrolled()


@contextlib.contextmanager
def closed_gate(site):
    with site.gate.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def metrics(site):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{site.port}/metrics"
    ) as reply:
        lines = [line.rsplit(" ", 1) for line in reply.read().decode().splitlines() if not line.startswith("#")]
    return {name.removeprefix("saltern_"): float(value) for name, value in lines}


def begun(site):
    return len(site.gate.with_suffix(".begun").read_text())


def render_threads(site):
    names = []
    for thread in Path(f"/proc/{site.master.pid}/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text())
    return names.count("render\n")


@pytest.mark.parametrize("kind", WAITS)
def test_far_more_than_worker_threads_wait_at_once(site, kind):
    ann = start(site, worker_threads=1)
    with ThreadPoolExecutor(10) as pool, closed_gate(site):
        pillars = [pool.submit(pillar_of, ann, kind) for _ in range(10)]
        until(lambda: begun(site), 10)
        assert pillar_of(ann, "plain") == {"plain": True}
    assert [pillar.result() for pillar in pillars] == [{"answer": "through"}] * 10
    until(lambda: render_threads(site), 1)


def test_a_full_waiting_room_holds_up_no_other_render_and_repeats_no_command(site):
    ann = start(site, render_wait_bytes=1, queue_seconds=1)
    with ThreadPoolExecutor(8) as pool, closed_gate(site):
        pillars = [pool.submit(pillar_of, ann, "command") for _ in range(8)]
        until(lambda: (begun(site), metrics(site)['lane_waiting{lane="render"}']), (3, 5))
        assert pillar_of(ann, "plain") == {"plain": True}
        assert metrics(site)['lane_seated{lane="render"}'] == 3

        # A minion that gives up is healed later.
        bob = Peer(site, "bob").enrolled()

        def is_marked_after_giving_up():
            with Link(site) as link:
                link.send(msgpack.packb(bob.envelope("_pillar", PILLAR_REQUEST | {"grains": {"sls": ["command"]}})[0]))
                time.sleep(1.5)
            return "The master is too slow for the pillar of bob" in site.log()

        until(is_marked_after_giving_up, True)
        assert metrics(site)["minions_with_failed_pillar"] == 1
        assert begun(site) == 3
    assert [pillar.result() for pillar in pillars] == [{"answer": "through"}] * 8
    assert begun(site) == 8


def test_the_grains_of_a_long_queue_wait_on_disk(site):
    def spilled():
        targets = []
        for descriptor in Path(f"/proc/{site.master.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                targets.append(str(descriptor.readlink()))
        return any("/saltern/" in target and target.endswith("(deleted)") for target in targets)

    write_files(site.pillar, {"echo.sls": "number: {{ grains.number }}\nlength: {{ grains.filler | length }}"})
    ann = start(site, render_waits=1)
    with ThreadPoolExecutor(24) as pool, closed_gate(site):
        pillars = [pool.submit(pillar_of, ann, "command", "echo", number=n, filler="x" * 500_000) for n in range(24)]
        until(spilled, True)
    expected = [{"answer": "through", "number": number, "length": 500_000} for number in range(24)]
    assert [pillar.result() for pillar in pillars] == expected
    until(spilled, False)
