"""Many minions ask for the same at once: the work is done once, and nothing is read that is not needed."""

import hashlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest

from conftest import Site, saltern_only, until
from estate import write_files
from peer import Peer, Refused, publish

pytestmark = saltern_only

MIB = 1 << 20
FLEET = [f"web{number:02}" for number in range(40)]
CROWD = 12
NOTE = "x" * 20_000


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.ann = Peer(site, "ann")
        write_files(Path(site.config["pki_dir"], "minions"), dict.fromkeys(FLEET, site.ann.key.public_pem))
        for name in FLEET:
            cache(site, name, "db" if name in FLEET[:2] else "web")
        site.large = b"\xff" + random.Random(1).randbytes(8 * MIB)
        write_files(site.states, {"on-disk": site.large})
        repo = site.git_repo("states")
        repo.commit({"in-git": site.large})
        peers = "{{ salt.saltutil.runner('mine.get', tgt='role:db', fun='address', tgt_type='grain') | json }}"
        write_files(site.pillar, {"top.sls": "base: {'*': [peers]}", "peers.sls": f"peers: {peers}"})
        limits = {"salt_version": "3007", "mine_reply_bytes": MIB, "mine_answer_bytes": MIB, "runner_memory_bytes": MIB}
        site.start_master(fileserver_backend=["roots", "gitfs"], gitfs_remotes=[repo.url], saltern=limits)
        assert site.ann.enrolled().fetch("absent") is None
        yield site


def cache(site, name, role):
    """Writes in place, as no Salt does."""
    data = {"grains": {"role": role}, "pillar": {"key": "k" * MIB}}
    mine = {"address": name, "note": NOTE, "copy": NOTE}
    write_files(
        Path(site.config["cachedir"], "minions", name), {"data.p": msgpack.packb(data), "mine.p": msgpack.packb(mine)}
    )


def bytes_read(site):
    return int(Path(f"/proc/{site.master.pid}/io").read_text().split()[1])


def at_once(ask):
    with ThreadPoolExecutor(CROWD) as pool:
        return list(pool.map(lambda _: ask(), range(CROWD)))


def test_jobs_minions_and_templates_share_one_reading_of_the_grains_and_see_each_change(site):
    def from_minion():
        return site.ann.ask("_mine_get", tgt="role:db", tgt_type="grain", fun="address")

    def assert_databases(names):
        expected = {name: name for name in names}
        assert at_once(from_minion) == [expected] * CROWD
        assert site.ann.pillar(clean_cache=True) == {"peers": expected}
        assert publish(site, "role:db", tgt_type="grain")["load"]["minions"] == names

    before = bytes_read(site)
    assert_databases(FLEET[:2])
    assert bytes_read(site) - before < len(FLEET) * MIB / 10
    cache(site, FLEET[0], "mx")
    cache(site, FLEET[5], "db")
    assert_databases([FLEET[1], FLEET[5]])


def test_long_answers_of_the_mine_take_turns_and_one_past_the_limit_is_an_error(site):
    answers = at_once(lambda: site.ann.ask("_mine_get", tgt="*", fun="note"))
    assert answers == [dict.fromkeys(FLEET, NOTE)] * CROWD
    with pytest.raises(Refused):
        site.ann.ask("_mine_get", tgt="*", fun="note,copy")
    site.await_logged("saltern: mine_answer_bytes")


def test_runners_give_more_than_they_may_hold(site):
    assert site.runner("cache.pillar", "web0*") == {name: {"key": "k" * MIB} for name in FLEET[:10]}
    assert site.runner("mine.get", "*", "note,copy") == dict.fromkeys(["note", "copy"], dict.fromkeys(FLEET, NOTE))


@pytest.mark.parametrize("path", ["on-disk", "in-git"])
def test_a_large_file_is_hashed_once_and_copied_once(site, path):
    # The digest of a file that has only just changed is not kept.
    until(lambda: time.time() - (site.states / "on-disk").stat().st_ctime > 2, True)
    before = bytes_read(site)
    digests = at_once(lambda: site.ann.ask("_file_hash", path=path, saltenv="base")["hsum"])
    assert digests == [hashlib.sha256(site.large).hexdigest()] * CROWD
    assert bytes_read(site) - before < 1.5 * len(site.large)
    spool = Path(site.config["cachedir"], "saltern/spool")
    copies = len(list(spool.glob("*")))
    assert at_once(lambda: site.ann.fetch(path)) == [site.large[:MIB]] * CROWD
    # Copies are numbered as they are begun.
    assert max(int(copy.name) for copy in spool.iterdir()) == copies + 1
