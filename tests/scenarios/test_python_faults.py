"""A site's Python that leaks, hangs, exits, prints or keeps what it has seen."""

import os
import signal
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from conftest import PATIENCE, saltern_only, until
from estate import free_port, wait_for, write_files
from peer import Peer
from python_site import PythonSite, is_running, pillar_of

pytestmark = saltern_only

MODULE = """\
import builtins, ctypes, os, signal, subprocess, sys, time

def fine():
    return __grains__["id"]

def pid():
    return os.getpid()

def raises():
    raise RuntimeError("the inventory is away")

def quits():
    sys.exit(3)

def exits():
    os._exit(4)

def crashes():
    ctypes.string_at(0)

def killed():
    os.kill(os.getpid(), signal.SIGKILL)

def prints():
    print("hello")

def writes():
    subprocess.run(["echo", "from below"])

def opaque():
    return object()

def swells():
    hoard = b"x" * 400_000_000; time.sleep(600)

def hangs():
    time.sleep(600)

def waits():
    sleeper = subprocess.Popen(["sleep", "600"])
    while not os.path.exists(__grains__["gate"]):
        open(f"{__grains__['gate']}.{__grains__['id']}", "w").close()
        time.sleep(0.05)
    return "through"

def leaks():
    sys.warnoptions.append(b"x" * 1_000_000)
    return len(sys.warnoptions)

def asks():
    return __salt__["saltutil.runner"]("git_pillar.update")

def hoards():
    place = {"builtins": vars(builtins), "environment": os.environ, "opts": __opts__["shared"]}
    if __grains__["place"] == "salt":
        from salt.exceptions import SaltException
        SaltException.first_seen = getattr(SaltException, "first_seen", __grains__["id"])
        return SaltException.first_seen
    if __grains__["place"] == "logger":
        import logging
        place["logger"] = vars(logging.getLogger("salt"))
    if __grains__["place"] == "library":
        from keeper import KEPT
        place["library"] = KEPT
    return place[__grains__["place"]].setdefault("FIRST_SEEN", __grains__["id"])
"""


def line_of(words):
    return next(number for number, line in enumerate(MODULE.splitlines(), 1) if words in line)


def prepare(site, ours=None, **options):
    site.add_code({"modules/odd.py": MODULE, "modules/garbled.py": "def fine():\n    return (\n"})
    site.serve(
        {
            "call.sls": "first: 1\nresult: {{ salt[grains['call']]() }}\n",
            "plain.sls": "plain: true\n",
            "script.sls": "#!py\n\ndef run():\n    return {'a': 1 / 0}\n",
        }
    )
    site.start(ours, pillar_safe_render_error=False, **options)
    return Peer(site, "ann").enrolled()


def call(peer, function, **grains):
    return pillar_of(peer, "call", "plain", call=function, **grains)


@pytest.fixture(scope="module")
def site():
    with PythonSite() as site, pytest.MonkeyPatch.context() as patch:
        write_files(site.root / "site-packages", {"keeper.py": "KEPT = {}\n"})
        patch.setenv("PYTHONPATH", str(site.root / "site-packages"))
        site.port = free_port()
        limits = {"python_slots": 2, "render_slots": 1, "python_memory_bytes": 20 << 20}
        limits |= {"python_call_memory_bytes": 200 << 20, "metrics": f"127.0.0.1:{site.port}"}
        site.ann = prepare(site, limits, shared={})
        patch.undo()
        site.bob = Peer(site, "bob").enrolled()
        yield site


@pytest.mark.parametrize(
    ("function", "line", "cause"),
    [
        ("raises", "raise RuntimeError", "RuntimeError: the inventory is away"),
        ("quits", "sys.exit(3)", "SystemExit: 3"),
        ("exits", "os._exit(4)", "Python exited with status 4"),
        ("crashes", "string_at", "Python was ended by a signal: Segmentation fault"),
        ("killed", "def killed", "Python was ended by a signal: Killed"),
        ("prints", 'print("hello")', "stray output, which belongs in the log: 'hello'"),
        ("writes", "def writes", "stray output, which belongs in the log: 'from below'"),
        ("opaque", "def opaque", "TypeError: object values cannot be sent as data"),
        ("asks", "git_pillar", "Barred: the runner git_pillar.update cannot be called while a file is rendered"),
        ("swells", "hoard = ", "Python took more than 209715200 bytes of memory (saltern: python_call_memory_bytes)"),
    ],
)
def test_a_fault_fails_that_one_call_with_its_file_and_line(site, function, line, cause):
    pillar = call(site.ann, f"odd.{function}")
    (error,) = pillar.pop("_errors")
    assert f"call.sls:2: odd.{function}: {site.root}/code/modules/odd.py:{line_of(line)}: {cause}" in error
    assert pillar == {"plain": True}
    assert call(site.ann, "odd.fine") == {"first": 1, "result": "ann", "plain": True}


def test_what_does_not_load_or_does_not_exist_is_named(site):
    (error,) = call(site.ann, "garbled.fine")["_errors"]
    assert "garbled.py:2: the module 'garbled' did not load: SyntaxError" in error
    assert "neither Salt nor the site has 'odd.none'" in call(site.ann, "odd.none")["_errors"][0]
    assert "script.sls:4: ZeroDivisionError: division by zero" in pillar_of(site.ann, "script")["_errors"][0]


@pytest.mark.parametrize("place", ["builtins", "environment", "opts", "salt", "library", "logger"])
def test_nothing_that_a_render_keeps_reaches_the_next(site, place):
    for peer in [site.ann, site.bob] * 3:
        assert call(peer, "odd.hoards", place=place)["result"] == peer.id


def test_no_process_serves_two_renders(site):
    assert len({call(peer, "odd.pid")["result"] for peer in [site.ann, site.bob] * 5}) == 10


def test_a_worker_that_has_leaked_too_much_is_replaced_within_its_render(site):
    site.serve({"leaky.sls": "megabytes: [{% for _ in range(100) %}{{ salt['odd.leaks']() }}, {% endfor %}]"})
    assert 5 < max(pillar_of(site.ann, "leaky")["megabytes"]) < 40

    def restarts():
        return max((child["restarts"] for child in site.children() if child["name"] == "pillar"), default=0)

    until(lambda: restarts() >= 2, True)
    assert next(child for child in site.children() if child["name"] == "parent")["memory_bytes"] > 10 << 20
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{site.port}/metrics", timeout=PATIENCE) as reply:
        metrics = dict(line.rsplit(" ", 1) for line in reply.read().decode().splitlines())
    assert float(metrics['saltern_python_restarts_total{child="pillar"}']) >= 2
    assert float(metrics['saltern_python_resident_memory_bytes{child="parent"}']) > 10 << 20


def test_a_pillar_without_python_does_not_wait_for_it(site):
    gate, waiting = site.root / "gate", [Peer(site, f"slow-{number}").enrolled() for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        try:
            held = [pool.submit(call, peer, "odd.waits", gate=str(gate)) for peer in waiting]
            until(lambda: len(list(site.root.glob("gate.*"))), 4)
            assert pillar_of(Peer(site, "plain").enrolled(), "plain") == {"plain": True}
            assert not any(request.done() for request in held)
        finally:
            gate.touch()
        assert [request.result()["result"] for request in held] == ["through"] * 4


def test_a_hang_is_ended_and_idle_children_end():
    with PythonSite() as site:
        ann = prepare(site, {"python_seconds": 5, "python_idle_seconds": 2})
        assert pillar_of(ann, "plain") == {"plain": True}
        assert site.descendants() == []
        until(lambda: call(ann, "odd.fine").get("result"), "ann")
        cause = f"odd.py:{line_of('def hangs') + 1}: Python did not answer within 5 s (saltern: python_seconds)"
        until(lambda: cause in call(ann, "odd.hangs")["_errors"][0], True)
        # Healing would render the failed pillar again and again.
        until(lambda: ann.pillar(grains={"call": "odd.fine", "sls": ["call"]}, clean_cache=True).get("result"), "ann")
        until(site.descendants, [])


def test_children_and_theirs_end_with_a_daemon_that_is_killed():
    with PythonSite() as site, ThreadPoolExecutor(1) as pool:
        pool.submit(call, prepare(site), "odd.waits", gate=str(site.root / "gate"))
        wait_for((site.root / "gate.ann").exists, "the call", PATIENCE)
        family = site.descendants()
        site.master.process.send_signal(signal.SIGKILL)
        assert len(family) == 4  # the parent, the worker and its program, and the next worker
        until(lambda: [pid for pid in family if is_running(pid)], [])


def test_without_python_each_use_names_the_option():
    with PythonSite() as site:
        write_files(site.states, {"page.sls": "a:\n  runner.pager.send:\n    - to: {{ salt.rota.on_call() }}\n"})
        options = {"engines": [{"shipper": {}}], "event_return": "mysql", "reactor": [{"alarm": ["salt://page.sls"]}]}
        ann = prepare(site, {"python": False}, **options)
        site.add_code({"renderers/json.py": ""})
        site.serve({"filter.sls": "a: {{ '/' | is_empty }}\n", "data.sls": "#!json\n{}\n"})
        named = "is not supported without `saltern: python`"
        for sls in ("call", "script", "filter", "data"):
            until(lambda sls=sls: named in str(pillar_of(ann, sls, call="odd.fine").get("_errors")), True)
        checked = site.command("check").stdout
        for use in ("page.sls:2: the runner pager.send", "page.sls:3: the function rota.on_call", "1: the renderer py"):
            assert f"{use} needs `saltern: python`" in checked
        assert named in site.command("run", "network.wol").stderr
        site.await_logged(f"engines: shipper {named}", f"event_return {named}")
        assert site.descendants() == []


@pytest.mark.parametrize(
    ("program", "cause"),
    [("/nowhere/python", "cannot run it"), ("/bin/true", "it is no Python 3"), ("bare", "it has no Salt")],
)
def test_a_wrong_interpreter_is_reported_at_the_start_and_by_check(program, cause):
    with PythonSite() as site:
        if program == "bare":
            write_files(site.root, {"bare": f'#!/bin/sh\nexec {sys.executable} -S "$@"\n'})
            program = str(site.root / "bare")
            os.chmod(program, 0o755)
        ann = prepare(site, {"python": program})
        site.await_logged(f"saltern: python names {program}, but {cause}")
        assert f"saltern: python names {program}" in call(ann, "odd.fine")["_errors"][0]
        assert pillar_of(ann, "plain") == {"plain": True}
        checked = site.command("check")
        assert checked.returncode == 1 and f"names {program}, but {cause}" in checked.stdout
