"""Pillar when git or gpg has trouble: the minion gets the last good answer or `_errors`, and the log says why."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, saltern_only, until, yaml_block
from estate import GpgHome, write_files
from peer import Peer

pytestmark = saltern_only

TOP = "base:\n  '*': [one, two]\n"
SECRET = "brine-and-pepper"


def failed(sls):
    return [f"Rendering SLS '{sls}' failed. Please see master log for details."]


def edition(number):
    return {"top.sls": TOP, "one.sls": f"one: {number}\n", "two.sls": f"two: {number}\n"}


def encrypted(home):
    return "#!yaml|gpg\none: " + yaml_block(home.encrypt(SECRET), 2)


@pytest.fixture
def site():
    with Site() as site:
        site.repo = site.git_repo("pillar")
        site.repo.commit(edition(0))
        site.config.update(ext_pillar=[{"git": [f"master {site.repo.url}"]}], git_pillar_update_interval=0.1)
        yield site


def start(site, **options):
    site.start_master(**options)
    return Peer(site, "ann").enrolled()


def test_a_broken_sls_is_logged_with_file_line_commit_and_cause(site):
    commit = site.repo.commit({"one.sls": "fine: 1\n\nbroken: {{ no_such_variable }}\n"})
    ann = start(site)
    assert ann.pillar() == {"two": 0, "_errors": failed("one")}
    site.await_logged("one.sls:3", commit[:8], "no_such_variable")


def test_a_runaway_render_ends_in_errors(site):
    site.repo.commit({"one.sls": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"})
    assert start(site, saltern={"render_steps": 100_000}).pillar()["_errors"]
    site.await_logged("one.sls", "render_steps")


def test_a_new_commit_is_swapped_in_whole(site):
    ann = start(site)
    with ThreadPoolExecutor(1) as pool:
        pushes = pool.submit(lambda: [site.repo.commit(edition(number)) for number in range(1, 31)])
        while not pushes.done():
            pillar = ann.pillar()
            assert pillar == dict.fromkeys(["one", "two"], pillar["one"])
    until(ann.pillar, {"one": 30, "two": 30})
    site.repo.git("reset", "-q", "--hard", "HEAD~30")
    site.repo.commit(edition("rewritten"))
    until(ann.pillar, {"one": "rewritten", "two": "rewritten"})


def test_an_unreachable_remote_with_no_earlier_commit_gives_errors_until_it_is_back(site):
    away = site.repo.path.rename(site.root / "away")
    ann = start(site, git_pillar_update_interval=3600)
    assert list(ann.pillar()) == ["_errors"]
    site.await_logged(f"cannot fetch {site.repo.url}")
    away.rename(site.repo.path)
    until(ann.pillar, {"one": 0, "two": 0})


def test_the_last_good_commit_is_served_through_an_outage_and_a_restart(site):
    ann = start(site)
    assert ann.pillar() == {"one": 0, "two": 0}
    away = site.repo.path.rename(site.root / "away")
    site.await_logged("serving the last good commits")
    assert ann.pillar() == {"one": 0, "two": 0}
    site.stop_master()
    since = len(site.log())
    site.start_master()
    assert ann.pillar() == {"one": 0, "two": 0}
    site.await_logged("serving the last good commits", since=since)
    away.rename(site.repo.path)
    site.repo.commit(edition(1))
    until(ann.pillar, {"one": 1, "two": 1})


def test_a_failure_is_logged_once_and_without_the_password(site):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        url = f"http://ann:{SECRET}@127.0.0.1:{server.getsockname()[1]}/pillar.git"
        site.start_master(ext_pillar=[{"git": [f"master {url}"]}], log_level="debug", pillar_safe_render_error=False)
        for _ in range(4):
            with server.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n")
        assert site.log().count("cannot fetch") == 1
        errors = str(Peer(site, "ann").enrolled().pillar()["_errors"])
    assert "503" in site.log()
    assert SECRET not in errors + site.log()


def test_a_silent_remote_holds_a_request_for_a_bounded_time(site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        remotes = [f"master {site.repo.url}", f"master http://127.0.0.1:{silent.getsockname()[1]}/pillar.git"]
        limits = {"git_first_fetch_seconds": 1, "git_silence_seconds": 3600}
        assert start(site, ext_pillar=[{"git": remotes}], saltern=limits).pillar()["_errors"]


def test_a_missing_branch_or_root_gives_errors(site):
    for remote in (f"nowhere {site.repo.url}", {f"master {site.repo.url}": [{"root": "nowhere"}]}):
        since = len(site.log()) if site.master else 0
        site.stop_master()
        assert list(start(site, ext_pillar=[{"git": [remote]}]).pillar()) == ["_errors"]
        site.await_logged("nowhere", since=since)


def test_rendering_on_the_command_line_does_not_move_what_is_served(site):
    ann = start(site, git_pillar_update_interval=3600)
    assert ann.pillar() == {"one": 0, "two": 0}
    site.repo.commit(edition(1))
    argv = [*site.master_argv("", "pillar"), "render", "ann", "--out", "json"]
    assert set(json.loads(subprocess.check_output(argv, timeout=PATIENCE))) == {"one", "two"}
    assert ann.pillar() == {"one": 0, "two": 0}


def test_a_secret_for_a_missing_key_names_it_and_an_import_mends_it(site):
    home, other = site.gpg(), GpgHome(site.root / "other")
    key_id = other.gpg("--with-colons", "--list-keys").split("pub:")[1].split(":")[3]
    site.cleanups.append(other.stop_agent)
    site.repo.commit({"one.sls": encrypted(other)})
    ann = start(site)
    assert ann.pillar() == {"two": 0, "_errors": failed("one")}
    site.await_logged("one.sls", key_id)
    home.gpg("--import", stdin=other.gpg("--armor", "--export-secret-keys"))
    assert ann.pillar() == {"one": SECRET, "two": 0}


def test_a_locked_exported_key_is_reported_at_start_and_opened_by_its_passphrase_file(site):
    other = GpgHome(site.root / "other")
    site.cleanups.append(other.stop_agent)
    write_files(other.path, {"gpg-agent.conf": "s2k-count 65537\n"})
    locked = ["--pinentry-mode", "loopback", "--passphrase", "open sesame"]
    other.gpg(*locked, "--passwd", "lab@example.invalid")
    exported = other.gpg(*locked, "--armor", "--export-secret-keys")
    write_files(site.conf_dir, {"gpgkeys/site.asc": exported, "passphrase": "open sesame\n"})
    site.repo.commit({"one.sls": encrypted(other)})
    ann = start(site)
    site.await_logged("is locked", "gpg_passphrase_file")
    assert ann.pillar()["_errors"] == failed("one")
    site.stop_master()
    site.start_master(saltern={"gpg_passphrase_file": "passphrase"})
    assert ann.pillar() == {"one": SECRET, "two": 0}


def test_a_compression_bomb_ends_at_its_limit(site):
    site.repo.commit({"one.sls": "#!yaml|gpg\none: " + yaml_block(site.gpg().encrypt("0" * (20 << 20)), 2)})
    assert start(site).pillar() == {"two": 0, "_errors": failed("one")}
    site.await_logged("one.sls", "secret_bytes")


def test_no_gpg_or_git_process_ever_starts(site, monkeypatch):
    site.repo.commit({"one.sls": encrypted(site.gpg())})
    site.gpg_home.stop_agent()
    decoys, record = site.root / "bin", site.root / "started"
    for name in ("gpg", "gpg2", "gpg-agent", "gpgconf", "git", "git-upload-pack"):
        write_files(decoys, {name: f'#!/bin/sh\necho "$0" >>{record}\n'})
        (decoys / name).chmod(0o755)
    keys = {path: path.stat().st_mtime_ns for path in site.gpg_home.path.rglob("*.k*")}
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{decoys}:{os.environ['PATH']}")
        ann = start(site, log_level="trace")
    assert ann.pillar() == {"one": SECRET, "two": 0}
    assert not record.exists()
    assert not any(path.read_text() for path in Path(f"/proc/{site.master.pid}/task").glob("*/children"))
    assert keys and keys == {path: path.stat().st_mtime_ns for path in keys}
    assert SECRET not in site.log()
