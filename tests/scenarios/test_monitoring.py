"""Metrics, health, systemd's notifications, and the audit log."""

import contextlib
import json
import os
import re
import select
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import msgpack
import pytest

from conftest import PATIENCE, Site, saltern_only, until
from estate import free_port, write_files
from peer import PILLAR_REQUEST, Bus, Link, Peer, exchange, job_return, publish

pytestmark = saltern_only
REPOSITORY = Path(__file__).parents[2]


@pytest.fixture
def site():
    with Site() as site:
        site.port = free_port()
        site.config["saltern"] = {"metrics": f"127.0.0.1:{site.port}"}
        yield site


def get(site, path, method="GET"):
    request = urllib.request.Request(f"http://127.0.0.1:{site.port}{path}", method=method)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.read().decode()


def metrics(site):
    lines = (line.rsplit(" ", 1) for line in get(site, "/metrics")[1].splitlines() if not line.startswith("#"))
    return {name.removeprefix("saltern_"): float(value) for name, value in lines}


def promtool(*args, stdin=None):
    program = subprocess.check_output([REPOSITORY / "tests/lab/find-promtool"], text=True).strip()
    done = subprocess.run([program, *args], input=stdin, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_metrics_count_what_happened_and_name_no_minion(site):
    repo = site.git_repo("pillar")
    repo.commit({"top.sls": "base: {'*': [a], bob: [absent]}", "a.sls": "a: {{ 1 }}"})
    site.config["saltern"]["frame_bytes"] = 100_000
    site.start_master(ext_pillar=[{"git": [f"master {repo.url}"]}])
    ann, bob = Peer(site, "ann").enrolled(), Peer(site, "bob").enrolled()
    Peer(site, "cyd").sign_in()
    assert [ann.pillar(), ann.pillar()] == [{"a": 1}] * 2 and "_errors" in bob.pillar()
    ann.ask("ann_made_this_up")
    ann.ask("_return", **job_return(publish(site, "ann")["load"]["jid"]))
    assert exchange(site, bytes(200_000)) is None
    expected = {
        'sign_ins_total{result="accepted"}': 2,
        'sign_ins_total{result="pending"}': 1,
        'keys{state="accepted"}': 2,
        'keys{state="pending"}': 1,
        "minions_connected": 1,
        'connections{kind="subscriber"}': 1,
        'connections{kind="listener"}': 1,
        'connections{kind="request"}': 0,
        'request_duration_seconds_count{command="_pillar"}': 3,
        'request_duration_seconds_count{command="other"}': 1,
        'pillar_renders_total{result="ok"}': 2,
        'pillar_renders_total{result="failed"}': 1,
        "minions_with_failed_pillar": 1,
        'jobs_total{result="ok"}': 1,
        'returns_total{result="ok"}': 1,
        'limit_hits_total{limit="frame_bytes"}': 1,
        f'git_failing{{remote="{repo.url}"}}': 0,
        "ready": 1,
    }
    with Link(site, b"SUB"), Bus(site):
        until(lambda: {name: value for name, value in metrics(site).items() if name in expected}, expected)
    now, text = metrics(site), get(site, "/metrics")[1]
    assert now['cache_hits_total{cache="template"}'] > 0 < now['cache_bytes{cache="template"}']
    assert now["resident_memory_bytes"] > 1e6 and 5 < now["open_descriptors"] < now["max_descriptors"]
    assert not re.search(r'"(ann|bob|cyd)', text)
    promtool("check", "metrics", stdin=text)

    served = set(re.findall(r"^# TYPE saltern_(\w+)", text, re.MULTILINE))
    rules, manual = ((REPOSITORY / name).read_text() for name in ("conf/alerts.yml", "docs/monitoring.md"))
    assert set(re.findall(r"\bsaltern_(\w+)", rules)) <= served
    panels = json.loads((REPOSITORY / "conf/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert set(re.findall(r"\bsaltern_(\w+)", " ".join(queries))) <= served
    recorded = [{"record": "panel", "expr": query, "labels": {"place": str(n)}} for n, query in enumerate(queries)]
    promtool("check", "rules", "/dev/stdin", stdin=json.dumps({"groups": [{"name": "all", "rules": recorded}]}))
    assert [name for name in served if f"`{name}`" not in manual] == []
    promtool("check", "rules", REPOSITORY / "conf/alerts.yml")


def test_not_ready_until_each_required_remote_has_been_fetched(site):
    site.start_master(fileserver_backend=["gitfs"], gitfs_remotes=[f"file://{site.root}/git/late"])
    assert get(site, "/healthz") == (200, "ok\n")
    status, reason = get(site, "/readyz")
    assert status == 503 and "git/late has not been fetched" in reason
    site.git_repo("late").commit({"motd": "hello"})
    site.runner("fileserver.update")
    assert get(site, "/readyz") == (200, "ok\n")
    assert [get(site, "/")[0], get(site, "/metrics", "POST")[0]] == [404, 405]


@contextlib.contextmanager
def held_up_renders(site):
    """A render that began under a long time limit outstays the short one that a reload brings."""
    gate, ann = site.root / "gate", Peer(site, "ann").enrolled()
    os.mkfifo(gate)
    write_files(site.pillar, {"top.sls": "base: {'*': [a]}", "a.sls": f"a: {{{{ salt['cmd.run']('cat {gate}') }}}}"})
    with Link(site) as first, Link(site) as second:
        for link in (first, second):
            link.send(msgpack.packb(ann.envelope("_pillar", PILLAR_REQUEST)[0]))
        with gate.open("w"):
            site.config["saltern"]["render_seconds"] = 1
            write_files(site.conf_dir, {"master": json.dumps(site.config)})
            site.master_command("reload")
            yield
            write_files(site.pillar, {"a.sls": "a: 1"})


def test_a_stuck_lane_fails_healthz_and_starves_the_watchdog(site, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{site.root}")
        systemd.settimeout(PATIENCE)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{site.root}")
        monkeypatch.setenv("WATCHDOG_USEC", "2000000")
        site.config["saltern"] |= {"render_waits": 1, "render_seconds": 600, "stuck_seconds": 1}
        site.start_master(worker_threads=1)

        def await_notice(start):
            while not systemd.recv(4096).decode().startswith(start):
                pass

        await_notice("READY=1\nSTATUS=listening")
        await_notice("WATCHDOG=1")
        with held_up_renders(site):
            await_notice("RELOADING=1\nMONOTONIC_USEC=")
            await_notice("READY=1")
            until(lambda: get(site, "/healthz"), (503, "the render lane is stuck (saltern: stuck_seconds)\n"))
            assert metrics(site)['lane_stuck{lane="render"}'] == 1
            site.await_logged("watchdog is not fed")
            while select.select([systemd], [], [], 0)[0]:
                systemd.recv(4096)
            site.await_logged("watchdog is not fed", since=len(site.log()))
            assert select.select([systemd], [], [], 0)[0] == []
        until(lambda: get(site, "/healthz")[0], 200)
        await_notice("WATCHDOG=1")
        site.stop_master()
        await_notice("STOPPING=1")


def test_audit_lines_in_json_say_who_did_what(site):
    site.config["saltern"]["log_format"] = "json"
    write_files(site.conf_dir, {"autosign": "auto\n"})
    site.start_master(autosign_file=str(site.conf_dir / "autosign"), log_level="error")
    for name in ("auto", "ann", "bob", "cyd"):
        Peer(site, name).sign_in()
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("SUDO_USER", "ops")
        site.key("-y", "-a", "ann")
        jid = site.cli("salt", "--async", "-L", "ann,auto", "user.add", "password=hunter2").stdout.split()[-1]
        assert site.stock("salt-key", "-y", "-r", "bob").returncode == 0
        publish(site, "ann", fun='x"\n\x1b[2Jé')
        site.stop_master()
        site.key("-y", "-d", "cyd")
    log = Path(site.config["log_file"]).read_text()
    entries = [json.loads(line) for line in log.splitlines()]
    assert "hunter2" not in log and all(entry["time"].endswith("Z") for entry in entries)
    said = [(entry["user"].split(" (")[0], entry["action"], entry.get("minion") or entry["tgt"]) for entry in entries]
    assert said == [
        ("autosign", "accept", "auto"),
        ("sudo_ops", "accept", "ann"),
        ("sudo_ops", "publish", "ann,auto"),
        (f"uid {os.geteuid()}", "reject", "bob"),
        (site.config["user"], "publish", "ann"),
        ("sudo_ops", "delete", "cyd"),
    ]
    assert {"level": "audit", "function": "user.add", "minions": 2, "jid": jid}.items() <= entries[2].items()
