"""Salt, saltern, Salt and saltern again on one estate, under minions that are never restarted.

Each master changes keys, grains, the mine and the jobs, and the next must find all that. Peers keep quiet
in between, so what a master knows of them comes from the disk.
"""

import os
import pwd
import select
import signal
from pathlib import Path

import msgpack
import pytest

from conftest import Site, master_under_test, saltern_only, until
from estate import write_files
from peer import Link, Peer, job_return, publish
from swarm import unpack

pytestmark = saltern_only

# A minion may not be newer than Salt's master.
MINIONS = {"3006.9": ["3006.9"], "3007.16": ["3006.9", "3007.16"], "3008.4": ["3006.29", "3008.4"]}
# Where Salt deletes no key, saltern comes back with the publish key of its first turn.
DELETES_NO_KEY = "stock:3007.16"


class Journey:
    def __init__(self, site, release):
        self.site, self.release, self.turn = site, release, 0
        self.cache = Path(site.config["cachedir"])
        self.live = {f"live-{version}": {"version": version} for version in MINIONS[release]}
        self.ebb, self.flood = self.peer("ebb"), self.peer("flood")
        self.guests, self.expelled, self.jids = [], [], []

    def peer(self, name):
        return Peer(self.site, name, version=2 if self.release == "3006.9" else 3)

    def start(self):
        site = self.site
        write_files(site.pillar, {"top.sls": "base:\n  '*': [own]\n", "own.sls": "seen: {{ grains.get('turn') }}\n"})
        self.repo = site.git_repo("states")
        self.repo.commit({"turn": "0"})
        site.start_master(minimum_auth_version=2, fileserver_backend=["gitfs"], gitfs_remotes=[self.repo.url])
        site.enrol(self.live)
        self.ebb.file_key()
        self.flood.file_key()
        self.peer("waiting").file_key("minions_pre")
        self.peer("refused").file_key("minions_rejected")
        self.master_key = Path(site.config["pki_dir"], "master.pub").read_text()

    def order(self, function, *args):
        """Runs a job on the live minions, and waits for what they return."""
        folder = self.site.job_folder(publish(self.site, "live-*", fun=function, arg=list(args))["load"]["jid"])
        until(lambda: {path.parent.name for path in folder.glob("*/return.p")}, set(self.live))
        return [unpack((folder / name / "return.p").read_bytes())["return"] for name in self.live]

    def matching(self, kind, target):
        """Whom the master expects to answer, by its cache."""
        return set(publish(self.site, target, tgt_type=kind, fun="test.true")["load"]["minions"])

    def mine(self, name):
        return self.ebb.ask("_mine_get", tgt="*", tgt_type="glob", fun=name)

    def tides(self):
        """The peer that fills its mine in this turn, and the one that flushes it."""
        return (self.ebb, self.flood) if self.turn % 2 else (self.flood, self.ebb)

    def change_everything(self):
        site, turn = self.site, self.turn
        guest = self.peer(f"guest-{turn}")
        assert guest.sign_in()["ret"] is True
        site.key("-y", "-a", guest.id)
        self.guests.append(guest)
        for peer in (self.ebb, self.flood, guest):
            assert "aes" in peer.sign_in()
            assert peer.pillar(grains={"turn": turn}) == {"seen": turn}
            peer.ask("_mine", data={"tide": turn, "dropped": turn})
            peer.ask("_mine_delete", fun="dropped")
        self.tides()[1].ask("_mine_flush")
        guest.ask("_mine_flush")
        # No return may be under way at the switch: a 3006.9 minion waits for its reply for ever, with Salt too.
        self.order("grains.setval", "turn", turn)
        self.order("mine.send", "word", {"__kwarg__": True, "mine_function": "test.echo", "text": f"turn {turn}"})
        until(lambda: self.mine("word"), dict.fromkeys(self.live, f"turn {turn}"))
        until(lambda: self.order("match.pillar", f"seen:{turn}"), [True] * len(self.live))

        # One minion answers this job to this master, and the others to the next.
        wait = f"touch {site.out}/$$; for _ in $(seq 3000); do [ -e {site.root}/gate-{turn} ] && break; sleep .2; done"
        running = len(list(site.out.iterdir())) + len(self.live)
        job = {"tgt_type": "list", "fun": "cmd.shell", "arg": [f"{wait}; echo late"]}
        self.jids.append(publish(site, [*self.live, "ebb"], **job)["load"]["jid"])
        self.ebb.ask("_return", **{**job_return(self.jids[-1], "early"), "fun": "cmd.shell"})
        until(lambda: len(list(site.out.iterdir())), running)
        until((site.job_folder(self.jids[-1]) / "ebb/return.p").exists, True)

        if turn > 0 and site.master_kind != DELETES_NO_KEY:
            self.expelled.append(self.guests.pop(-2))
            site.key("-y", "-d", self.expelled[-1].id)

    def switch(self, master, how):
        site = self.site
        site.stop_master(how)
        # The next master must see for itself that a key has gone.
        (self.cache / ".dfn").unlink(missing_ok=True)
        if how == signal.SIGKILL:
            assert Path(site.config["pidfile"]).exists() and Path(site.config["sock_dir"], "publish_pull.ipc").exists()
        self.repo.commit({"turn": str(self.turn)})
        site.master_kind = master
        site.start_master()
        site.await_answers(*self.live)
        (site.root / f"gate-{self.turn}").touch()
        self.find_everything()
        self.turn += 1

    def find_everything(self):
        site, turn = self.site, self.turn
        assert [minion.process.poll() for minion in site.minions.values()] == [None] * len(self.live)
        assert Path(site.config["pki_dir"], "master.pub").read_text() == self.master_key
        current = {*self.live, "ebb", "flood", f"guest-{turn}"}
        assert site.key("-L") == {
            "minions": sorted(current | {guest.id for guest in self.guests}),
            "minions_pre": ["waiting"],
            "minions_rejected": ["refused"],
            "minions_denied": [],
        }
        # A minion of which nothing is cached would match both.
        assert (self.matching("grain", f"turn:{turn}"), self.matching("grain", "turn:99")) == (current, set())
        assert (self.matching("pillar", f"seen:{turn}"), self.matching("pillar", "seen:99")) == (current, set())

        assert "aes" in self.ebb.sign_in()
        assert self.mine("word") == dict.fromkeys(self.live, f"turn {turn}")
        assert (self.mine("tide"), self.mine("dropped")) == ({self.tides()[0].id: turn}, {})

        folder = site.job_folder(self.jids[-1])
        until(lambda: {path.parent.name for path in folder.glob("*/return.p")}, {*self.live, "ebb"})
        for jid in self.jids:
            assert site.runner("jobs.lookup_jid", jid) == {**dict.fromkeys(self.live, "late"), "ebb": "early"}
        if not site.stock_version:
            until(lambda: self.ebb.fetch("turn"), str(turn))

    def leave_what_salt_may_leave(self):
        """Locks of a fetch that was killed, and the cache of a release with the other layout."""
        work = list(self.cache.glob("gitfs/work/*/*/"))
        assert work
        for folder in work:
            (folder / "update.lk").write_text(f"{os.getpid()}\n")
        grains, pillar, mine = {"turn": 99}, {"seen": 99}, {"tide": 99, "dropped": 99}
        files = {"grains/ebb.p": grains, "pillar/ebb.p": pillar, "mine/ebb.p": mine}
        if self.release == "3008.4":
            files = {"minions/ebb/data.p": {"grains": grains, "pillar": pillar}, "minions/ebb/mine.p": mine}
        for name, content in files.items():
            write_files(self.cache, {name: msgpack.packb(content)})
            os.utime(self.cache / name, (1e9, 1e9))

    def readers_of_a_publication(self, peers):
        with Link(self.site, b"SUB") as listener:
            # Nothing says when the subscription has taken effect.
            until(lambda: bool(publish(self.site, "ebb") and has_input(listener.socket)), True)
            sealed = unpack(listener.receive())["load"]
        return [peer.id for peer in peers if opens(peer.publish_key, sealed)]


def has_input(connection):
    return select.select([connection], [], [], 1)[0]


def opens(key, sealed):
    try:
        return "jid" in key.open(sealed)
    except ValueError:
        return False


@pytest.mark.parametrize("release", MINIONS)
def test_nothing_is_lost_in_taking_over_going_back_and_taking_over_again(release):
    salt, saltern = f"stock:{release}", master_under_test()
    with Site(salt) as site:
        journey = Journey(site, release)
        journey.start()
        journey.change_everything()
        journey.leave_what_salt_may_leave()
        journey.switch(saltern, signal.SIGKILL)
        journey.change_everything()
        journey.switch(salt, signal.SIGKILL)
        journey.change_everything()
        journey.switch(saltern, signal.SIGTERM)
        assert journey.readers_of_a_publication([journey.ebb, *journey.expelled]) == ["ebb"]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_what_root_left_goes_to_the_user_but_nothing_behind_a_link():
    with Site() as site:
        site.root.chmod(0o755)
        site.start_master()
        ann = Peer(site, "ann").enrolled()
        ann.pillar()
        ann.ask("_mine", data={"old": 1})
        publish(site, "ann")
        site.stop_master(signal.SIGKILL)
        cache, pki = Path(site.config["cachedir"]), Path(site.config["pki_dir"])
        (pki / "minions/ann").chmod(0o600)
        write_files(site.out, {"file": "", "twin": "", "folder/file": ""})
        (cache / "saltern/file").symlink_to(site.out / "file")
        (cache / "saltern/twin").hardlink_to(site.out / "twin")
        (cache / "grains").symlink_to(site.out / "folder")

        site.start_master(user="nobody")
        ann.ask("_mine", data={"new": 2})
        assert ann.ask("_mine_get", tgt="*", fun="old,new") == {"old": {"ann": 1}, "new": {"ann": 2}}
        job = site.job_folder(publish(site, "ann")["load"]["jid"])
        site.stop_master()
        for_salt = [*pki.rglob("*"), *cache.glob("minions/**/*"), *job.iterdir(), job.parent, cache / ".nobody_key"]
        assert {path.stat().st_uid for path in for_salt} == {pwd.getpwnam("nobody").pw_uid}
        assert {path.stat().st_uid for path in site.out.rglob("*")} == {0}
