"""Mirrors mend themselves, stay small, and keep one remote's trouble from the others."""

import contextlib
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, saltern_only, until
from estate import wait_for
from git_servers import Backend, git_server
from peer import Peer

pytestmark = saltern_only

NEVER = 3600


def edition(number):
    return {"top.sls": "base:\n  '*': [one]\n", "one.sls": f"one: {number}\n"}


@pytest.fixture
def site():
    with Site() as site:
        site.repo = site.git_repo("pillar")
        site.repo.commit(edition(0))
        site.mirrors = Path(site.config["cachedir"], "saltern/git/v1")
        site.config["git_pillar_update_interval"] = 0.02
        yield site


def start(site, *remotes, **options):
    site.stop_master()
    site.start_master(ext_pillar=[{"git": list(remotes or [f"master {site.repo.url}"])}], **options)
    return Peer(site, f"minion-{next(site.serial_numbers)}").enrolled()


def push(site, minion, number, files=None):
    site.repo.commit(edition(number) | (files or {}))
    wait_for(lambda: minion.pillar() == {"one": number}, f"edition {number}", PATIENCE, 0.01)


def stores(site):
    return sorted(site.mirrors.glob("*/*.git"))


def rewrite(pattern, change):
    def damage(mirrors):
        assert (paths := list(mirrors.glob(pattern)))
        for path in paths:
            path.chmod(0o600)
            path.write_bytes(change(path.read_bytes()))

    return damage


def delete(pattern):
    def damage(mirrors):
        assert (paths := list(mirrors.glob(pattern)))
        for path in paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    return damage


DAMAGE = {
    "pack cut short": rewrite("**/*.pack", lambda _: b""),
    "pack scrambled": rewrite("**/*.pack", lambda old: old[:12] + old[:11:-1]),
    "index cut short": rewrite("**/*.idx", lambda _: b""),
    "config": rewrite("*/*.git/config", lambda _: b"[\0"),
    "record cut short": rewrite("*/served", lambda old: old[: old.index(b"\n") + 1]),
    "no packs": delete("**/pack-*"),
    "no HEAD": delete("**/HEAD"),
    "nothing": delete("*"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_mirror_mends_itself(site, damage):
    assert start(site).pillar() == {"one": 0}
    site.stop_master()
    DAMAGE[damage](site.mirrors)
    ann = start(site, git_pillar_update_interval=0.5)
    assert ann.pillar() == {"one": 0}
    push(site, ann, 1)
    site.master.process.send_signal(signal.SIGSTOP)
    DAMAGE[damage](site.mirrors)
    time.sleep(0.1)  # the master looks at its packs at most every 50 ms
    site.master.process.send_signal(signal.SIGCONT)
    push(site, ann, 2)
    until(lambda: len(stores(site)), 1)


def test_damage_that_a_request_meets_is_mended_before_the_next_poll(site):
    ann = start(site, git_pillar_update_interval=NEVER)
    until(lambda: len(list(site.mirrors.glob("*/fetched"))), 1)
    delete("**/pack-*")(site.mirrors)
    assert ann.pillar()["_errors"]
    assert ann.pillar() == {"one": 0}
    site.await_logged("was damaged")


def test_a_damaged_mirror_of_an_unreachable_remote_gives_errors_until_it_is_back(site):
    assert start(site).pillar() == {"one": 0}
    site.stop_master()
    DAMAGE["pack scrambled"](site.mirrors)
    away = site.repo.path.rename(site.root / "away")
    ann = start(site)
    assert list(ann.pillar()) == ["_errors"]
    site.await_logged("damaged mirror")
    away.rename(site.repo.path)
    until(ann.pillar, {"one": 0})


class Stalling(Backend):
    """While the server is `stalling`, sends half of each large reply and then nothing."""

    def send_body(self, body):
        if self.server.stalling and len(body) > 100_000:
            self.wfile.write(body[: len(body) // 2])
            self.rfile.read(1)
        else:
            self.wfile.write(body)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_fetch_that_is_killed_leaves_nothing_behind(site, is_first):
    def unfinished():
        return [path for path in site.mirrors.glob("**/objects/pack/*") if path.suffix not in (".pack", ".idx")]

    with git_server(site, handler=Stalling, stalling=True) as server:
        remote = f"master {server.url}"
        if not is_first:
            assert start(site, remote).pillar() == {"one": 0}
            site.stop_master()
        site.repo.commit(edition(1) | {"ballast": os.urandom(400_000)})
        start(site, remote)
        wait_for(unfinished, "half a pack", PATIENCE)
        site.stop_master(signal.SIGKILL)
        server.stalling = False
        until(start(site, remote).pillar, {"one": 1})
    assert not unfinished()


def test_a_stalled_fetch_ends_at_its_deadline(site):
    with git_server(site, handler=Stalling, stalling=True) as server:
        ann = start(site, f"master {server.url}", saltern={"git_fetch_seconds": 3, "git_silence_seconds": 5})
        until(ann.pillar, {"one": 0})
        site.repo.commit(edition(1) | {"ballast": os.urandom(400_000)})
        site.await_logged("git_fetch_seconds", "serving the last good commits")
        assert ann.pillar() == {"one": 0}
        server.stalling = False
        until(ann.pillar, {"one": 1})


def test_silent_remotes_hold_up_no_other(site):
    with socket.create_server(("127.0.0.1", 0)) as server:
        silent = [f"http://127.0.0.1:{server.getsockname()[1]}/{number}.git" for number in range(4)]
        ours = {"git_fetches": 2, "git_silence_seconds": NEVER, "git_first_fetch_seconds": 1}
        remotes = [f"master {url}" for url in (*silent, site.repo.url)]
        ann = start(site, *remotes, saltern=ours | {"optional_remotes": silent})
        until(ann.pillar, {"one": 0})
        push(site, ann, 1)


def test_only_an_optional_remote_may_be_missing(site):
    lost = {f"master file://{site.root}/lost": [{"name": "extras"}]}
    remotes = [lost, f"master {site.repo.url}"]
    assert start(site, *remotes, saltern={"optional_remotes": ["typo"]}).pillar()["_errors"]
    site.await_logged("optional_remotes lists 'typo'")
    assert start(site, *remotes, saltern={"optional_remotes": ["extras"]}).pillar() == {"one": 0}
    site.await_logged("it is left out")


def test_a_changed_url_is_fetched_afresh_and_only_the_daemon_deletes_the_old_mirror(site):
    assert start(site).pillar() == {"one": 0}
    site.stop_master()
    (old,) = site.mirrors.iterdir()
    moved = site.git_repo("moved")
    moved.commit(edition("moved"))
    config = site.conf_dir / "master"
    config.write_text(config.read_text().replace(site.repo.url, moved.url))
    argv = [*site.master_argv("", "pillar"), "render", "minion-0"]
    assert "moved" in subprocess.check_output(argv, text=True, timeout=PATIENCE)
    assert old.exists()
    assert start(site, f"master {moved.url}").pillar() == {"one": "moved"}
    until(old.exists, False)


def test_moved_tags_and_deleted_branches_are_followed(site):
    site.repo.git("tag", "-a", "-m", "release", "v1")
    site.repo.git("branch", "dev")
    subprocess.run([b"git", b"branch", b"caf\xe9"], cwd=site.repo.path, check=True)
    ann = start(site, f"__env__ {site.repo.url}")
    assert ann.pillar() == {"one": 0}
    site.repo.commit({"top.sls": "'{{ saltenv }}':\n  '*': [one]\n", "one.sls": "one: 1\n"})
    site.repo.git("tag", "-f", "-a", "-m", "again", "v1")
    site.repo.git("branch", "-D", "dev")
    site.repo.git("branch", "dev/x")
    until(lambda: [ann.pillar(pillarenv=name) for name in ("v1", "dev/x")], [{"one": 1}] * 2)
    assert list(ann.pillar(pillarenv="dev")) == ["_errors"]


def test_refspecs_choose_and_rename_what_is_served(site):
    for number, ref in enumerate(["refs/tags/early", "refs/pull/7/head", "refs/tags/late", "refs/heads/other"]):
        commit = site.repo.commit({"top.sls": "'{{ saltenv }}':\n  '*': [one]\n", "one.sls": f"one: {number}\n"})
        site.repo.git("update-ref", ref, commit)
    refspecs = ["+refs/pull/*/head:refs/remotes/origin/pr/*"]
    ann = start(site, {f"__env__ {site.repo.url}": [{"refspecs": refspecs}]})
    served = {name: ann.pillar(pillarenv=name).get("one") for name in ("early", "pr/7", "late", "other")}
    assert served == {"early": 0, "pr/7": 1, "late": None, "other": None}


@contextlib.contextmanager
def reading(store):
    """Holds a store as a command-line tool does."""
    lease = os.open(store, os.O_RDONLY)
    try:
        fcntl.flock(lease, fcntl.LOCK_SH)
        yield
    finally:
        os.close(lease)


def test_packs_are_merged_and_a_store_outlives_its_last_reader(site):
    ann = start(site)
    assert ann.pillar() == {"one": 0}
    (first,) = stores(site)
    with reading(first):
        for number in range(1, 70):
            push(site, ann, number)
        until(lambda: len(stores(site)), 2)
        assert len(list(first.glob("objects/pack/*.pack"))) == 33
    until(first.exists, False)
    assert len(list(site.mirrors.glob("**/*.pack"))) <= 32
    site.stop_master()
    subprocess.run(["git", "-C", *stores(site), "fsck", "--strict"], check=True, capture_output=True)
    assert "damaged" not in site.log()


def packed_bytes(site):
    return sum(pack.stat().st_size for pack in site.mirrors.glob("*/*.git/objects/pack/*.pack"))


@pytest.mark.parametrize("scheme", ["file://", ""])
def test_a_local_fetch_copies_only_what_is_new_and_selected(site, scheme):
    site.repo.git("update-ref", "refs/pull/1/head", site.repo.commit({"unwanted": os.urandom(300_000)}))
    site.repo.git("reset", "-q", "--hard", "HEAD~")
    site.repo.commit({"ballast": os.urandom(100_000)})
    site.repo.git("tag", "-a", "-m", "release", "v1")
    site.repo.git("tag", "of-a-file", "HEAD:ballast")
    ann = start(site, f"master {scheme}{site.repo.path}")
    assert ann.pillar() == {"one": 0}
    for number in (1, 2):
        push(site, ann, number)
    site.stop_master()
    assert 100_000 < packed_bytes(site) < 150_000
    subprocess.run(["git", "-C", *stores(site), "fsck", "--strict"], check=True, capture_output=True)


def test_what_force_pushes_leave_behind_is_dropped(site):
    ann = start(site)
    for number in range(1, 11):
        push(site, ann, number, {"ballast": os.urandom(2 << 20)})
        if number < 10:
            site.repo.git("reset", "-q", "--hard", "HEAD~")
    push(site, ann, 11, {"ballast": os.urandom(2 << 20)})
    until(lambda: len(stores(site)), 1)
    site.stop_master()
    assert packed_bytes(site) < 12 << 20
