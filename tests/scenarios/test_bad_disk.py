"""A bad day on the disk and the clock, and `kill -9`. After a restart 3006 minions carry on; later ones sign in."""

import contextlib
import errno
import itertools
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest

from bad_day import MIB, REAL, CappedSite, unique
from conftest import saltern_only, until
from estate import write_files
from peer import Bus, Link, Peer, Refused, job_return, publish
from swarm import unpack

pytestmark = saltern_only

OLD = "old"
YEAR = 365 * 86_400


class SmallDisk:
    """A tmpfs in a mount namespace of its own, which others reach through /proc."""

    def __init__(self, site):
        self.point = Path(site.config["root_dir"], "mount")
        self.point.mkdir(parents=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._shell = subprocess.Popen(["unshare", "-Urm", "sh"], text=True, **pipes)
        site.cleanups.append(self._shell.communicate)
        # The master puts `root_dir` before any path outside it.
        self.path = Path(site.config["root_dir"], "disk")
        self.path.symlink_to(f"/proc/{self._shell.pid}/root{self.point}")
        self.enter = ["nsenter", "-t", str(self._shell.pid), "-U", "-m", "--preserve-credentials"]
        self.is_mounted = False
        with contextlib.suppress(BrokenPipeError):
            self.is_mounted = self._run("mount -t tmpfs -o size=128m none")

    def _run(self, command):
        print(f"{command} {self.point}; echo $?", file=self._shell.stdin, flush=True)
        return self._shell.stdout.readline() == "0\n"

    @contextlib.contextmanager
    def full(self):
        def fill():
            with open(self.path / "filler", "ab", buffering=0) as filler, pytest.raises(OSError) as refusal:
                for _ in range(200):
                    filler.write(bytes(MIB))
            assert refusal.value.errno == errno.ENOSPC

        # A write that was under way may give some room back.
        fill()
        time.sleep(0.1)
        fill()
        try:
            yield "No space left on device"
        finally:
            (self.path / "filler").unlink()

    @contextlib.contextmanager
    def read_only(self):
        # A file system with open files cannot be remounted, but it can be covered.
        assert self._run(f"mount --bind -o ro {self.point}")
        try:
            yield "Read-only file system"
        finally:
            assert self._run("umount --lazy")


@pytest.fixture(scope="module")
def site():
    with CappedSite(64 * MIB) as site:
        site.small_disk = SmallDisk(site)
        if site.small_disk.is_mounted:
            site.config["cachedir"] = str(site.small_disk.path / "cache")
        site.start_master()
        site.enrol({REAL: {}, OLD: {"version": "3006.29"}})
        site.ann = site.peer("ann")
        yield site


def assert_all_served(site):
    site.await_answers(REAL, OLD)
    site.assert_served(REAL)
    site.assert_served(OLD)


def restart(site, meanwhile=lambda: None):
    site.stop_master()
    meanwhile()
    site.start_master()
    assert "aes" in site.ann.sign_in()


def stored_return(site, jid, minion_id):
    return unpack((site.job_folder(jid) / minion_id / "return.p").read_bytes())["return"]


def serial_of_a_job(site):
    with Link(site, b"SUB") as subscriber:
        # Once this is answered, the subscription before it counts.
        subscriber.ping()
        publish(site, "ann")
        return site.ann.publish_key.open(unpack(subscriber.receive())["load"])["serial"]


def targeted(site, target):
    return set(publish(site, target, tgt_type="compound")["load"]["minions"] or [])


def state_records(site):
    with open(site.cachedir / "saltern/state", "rb") as state:
        return list(msgpack.Unpacker(state))


@pytest.mark.parametrize("trouble", ["full", "read_only"])
def test_a_cachedir_that_cannot_be_written(site, trouble):
    if not site.small_disk.is_mounted:
        pytest.skip("this user cannot mount a tmpfs")
    earlier, start = publish(site, "ann")["load"]["jid"], len(site.log())
    assert site.ann.ask("_return", **job_return(earlier, "before")) is None
    with getattr(site.small_disk, trouble)() as cause:
        with Bus(site) as bus:
            job = publish(site, "ann")["load"]
            assert cause in job["warning"]
            # It is announced, but not acknowledged.
            assert site.ann.ask("_return", **job_return(job["jid"], "x" * 20_000)) is False
            assert f"salt/job/{job['jid']}/ret/ann" in dict(bus.events())
        site.await_logged(f"The return of ann for job {job['jid']} is not stored", cause, since=start)
        assert site.peer(unique()).pillar() == {"sea": "calm"}
        site.assert_served()
        restart(site)
        assert_all_served(site)
        # Nothing of that run is saved, and the next must not repeat its serials under the same key.
        restart(site)
        assert_all_served(site)
    assert stored_return(site, earlier, "ann") == "before"
    assert site.ann.ask("_return", **job_return(job["jid"], "after")) is None
    assert stored_return(site, job["jid"], "ann") == "after"
    publish_key = site.ann.decrypt(site.ann.sign_in()["aes"]).decode()
    until(lambda: state_records(site)[1]["publish_key"], publish_key)


def test_a_request_for_rotation_that_cannot_be_removed_is_heeded_once(site):
    if not site.small_disk.is_mounted:
        pytest.skip("this user cannot mount a tmpfs")
    site.stop_master()
    (site.cachedir / ".dfn").touch()
    with site.small_disk.read_only():
        site.start_master()
        assert "aes" in site.ann.sign_in()
        with Bus(site) as bus:
            assert len({serial_of_a_job(site) for _ in range(3)}) == 3
            assert "key" not in dict(bus.events())
        site.await_logged("new publish key is heeded, but stays")


def test_a_full_pki_dir_loses_no_key():
    with CappedSite(64 * MIB) as site:
        disk = SmallDisk(site)
        if not disk.is_mounted:
            pytest.skip("this user cannot mount a tmpfs")
        site.start_master(pki_dir=str(disk.path / "pki"), auto_accept=True)
        ann, ben = site.peer("ann"), Peer(site, "ben")
        with disk.full():
            assert "aes" in ann.sign_in()
            with pytest.raises(Refused, match="could not serve"):
                ben.sign_in()
            assert os.listdir(disk.path / "pki/minions") == ["ann"]
        assert "aes" in ben.sign_in()


@pytest.mark.parametrize("trouble", ["full", "read_only"])
def test_git_serves_its_last_commits_from_a_cachedir_that_cannot_be_written(trouble):
    with CappedSite(96 * MIB) as site:
        disk = SmallDisk(site)
        if not disk.is_mounted:
            pytest.skip("this user cannot mount a tmpfs")
        # libgit2 resolves links, so this master runs in the disk's namespace.
        site.master_argv = lambda _: [*disk.enter, site.master_kind, "-c", site.conf_dir]
        repo = site.git_repo("both")
        repo.commit({"top.sls": "base:\n  '*': [tide]\n", "tide.sls": "tide: low\n"})
        git = {"ext_pillar": [{"git": [f"master {repo.url}"]}], "git_pillar_update_interval": 1}
        git |= {"fileserver_backend": ["gitfs"], "gitfs_remotes": [repo.url], "gitfs_update_interval": 1}
        site.start_master(cachedir=str(disk.point / "cache"), **git)
        site.ann = site.peer("ann")

        def served():
            return site.ann.pillar(), site.ann.fetch("tide.sls")

        low, high = (({"sea": "calm", "tide": tide}, f"tide: {tide}\n") for tide in ("low", "high"))
        assert served() == low
        with getattr(disk, trouble)():
            repo.commit({"tide.sls": "tide: high\n"})
            site.await_logged(repo.url)
            assert served() == low
            restart(site)
            assert served() == low
        until(served, high)


def test_truncated_cache_files_of_every_kind(site):
    def fill_the_cache():
        assert site.ann.ask("_mine", data={"ore": "gold"}) is True
        assert site.ann.pillar(grains={"role": "cook"}, clean_cache=True, extra_minion_data={"a": 1}) == {"sea": "calm"}
        assert site.ann.ask("_return", **job_return("req"), out="nested") is None

    def truncate(length):
        files = [path for path in site.cachedir.rglob("*") if path.is_file()]
        of_salt = {"data.p", "mine.p", "jid", ".load.p", ".minions.p", "return.p", "out.p"}
        assert of_salt | {"state", "fleet", "ann", "sick"} <= {path.name for path in files}
        for path in files:
            with contextlib.suppress(FileNotFoundError):
                os.truncate(path, length(path.stat().st_size))

    def assert_mended():
        fill_the_cache()
        assert site.ann.ask("_mine_get", tgt="ann", fun="ore") == {"ann": "gold"}
        assert {"ann", REAL} <= targeted(site, f"G@role:cook or G@id:{REAL}")
        jid = publish(site, "ann")["load"]["jid"]
        assert jid in site.runner("jobs.list_jobs")
        status = [site.master_kind, "-c", site.conf_dir, "status"]
        until(lambda: subprocess.run(status, capture_output=True, check=False).returncode, 0)

    assert "aes" in site.ann.sign_in()
    fill_the_cache()
    sick = site.peer("sick")
    assert sick.pillar() == {"sea": "calm"}
    with pytest.raises(Refused):
        sick.pillar(grains=None)
    until((site.cachedir / "saltern/pillar_errors/sick").exists, True)
    root_key = site.cachedir / f".{site.config['user']}_key"
    whole = root_key.read_bytes()
    truncate(lambda size: size // 2)
    until(root_key.read_bytes, whole)
    site.assert_served()
    assert_mended()
    for length in (lambda size: max(size - 1, 0), lambda _: 0):
        start = len(site.log())
        restart(site, lambda length=length: truncate(length))
        site.await_logged("pillar of sick renders", "saltutil.refresh_pillar to list 'sick'", since=start)
        assert_mended()
    site.await_logged("is damaged, so every minion will sign in again", "The mine of ann starts anew")
    assert_all_served(site)


def test_the_clock_stepping_back(site):
    """The clock cannot be set for one process, so the master gets the files of a run that was a year ahead."""
    ahead = time.time() + YEAR
    serial = int(ahead * 1e6)

    def date_ahead():
        heading, secrets, *members = state_records(site)
        secrets |= {"publish_key_made": int(ahead), "serials_reserved": serial}
        (site.cachedir / "saltern/state").write_bytes(b"".join(map(msgpack.packb, [heading, secrets, *members])))
        # In the layout that is not written now.
        write_files(site.cachedir, {"grains/ann.p": msgpack.packb({"role": "stale"})})
        for path in [*site.cachedir.rglob("*"), *site.pillar.iterdir(), *site.states.iterdir()]:
            os.utime(path, (ahead, ahead))

    earlier = publish(site, "ann")["load"]["jid"]
    assert site.ann.ask("_return", **job_return(earlier, "before")) is None
    restart(site, date_ahead)
    assert serial_of_a_job(site) >= serial
    assert state_records(site)[1]["publish_key_made"] <= time.time()
    assert_all_served(site)
    assert site.ann.pillar(grains={"role": "cook"}) == {"sea": "calm"}
    assert "ann" in targeted(site, "G@role:cook") - targeted(site, "G@role:stale")
    for text in ("wild seas", "calm seas"):
        write_files(site.states, {"motd": text})
        assert site.ann.fetch("motd") == text
    assert stored_return(site, earlier, "ann") == "before"


def drafts_outside_jobs(site):
    drafts = (path for top in ("pki_dir", "cachedir") for path in Path(site.config[top]).rglob(".draft-*"))
    return [path for path in drafts if not path.is_relative_to(site.cachedir / "jobs")]


def test_kill_9_at_random_moments_200_times(site):
    dice, numbers = random.Random(9), itertools.count()
    keys, returns, serials = [], {}, []
    pki_dir = Path(site.config["pki_dir"])
    newcomer = Peer(site, "")

    def sign_in_under_new_ids():
        newcomer.id = f"new-{next(numbers)}"
        assert "aes" in newcomer.sign_in()
        keys.append(newcomer.id)

    def send_returns():
        jid = f"2030{next(numbers):016}"
        # With the session key that it got before the first kill.
        assert site.ann.ask("_return", **job_return(jid, jid)) is None
        returns[jid] = jid
        assert site.ann.pillar(grains={"changing": jid}) == {"sea": "calm"}

    def keep_on(work, master):
        while master.poll() is None:
            try:
                work()
            except ConnectionError:
                pass
            except Refused as refusal:
                assert refusal.args == (None,), "only a killed master may fail to answer"

    site.config["auto_accept"] = True
    restart(site)
    site.await_answers(REAL, OLD)
    with ThreadPoolExecutor(2) as pool:
        for kill in range(200):
            if kill % 20 == 0:
                serials.append(serial_of_a_job(site))
            done = len(keys) + len(returns)
            master = site.master.process
            workers = [pool.submit(keep_on, work, master) for work in (sign_in_under_new_ids, send_returns)]
            try:
                until(lambda done=done: len(keys) + len(returns) > done, True)
                time.sleep(dice.uniform(0, 0.03))
            finally:
                site.stop_master(signal.SIGKILL)
            for worker in workers:
                worker.result()
            if kill % 4 == 0:
                # Some kills come while it starts.
                starting = site.daemon(site.master_argv("salt-master"), "master.out")
                time.sleep(dice.uniform(0, 0.05))
                starting.stop(signal.SIGKILL)
            if kill == 199:
                write_files(pki_dir, {f"minions/.draft-{starting.pid}-0": "half a key"})
            site.start_master()
    assert keys and returns and serials == sorted(set(serials))
    assert {(pki_dir / "minions" / name).read_text().strip() for name in keys} == {newcomer.key.public_pem.strip()}
    assert {jid: stored_return(site, jid, "ann") for jid in returns} == returns
    until(lambda: drafts_outside_jobs(site), [])
    assert_all_served(site)
