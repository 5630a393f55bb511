"""The master finds all that earlier builds left on disk and in PostgreSQL. fixture.py says how that was recorded."""

import json
from pathlib import Path

import pytest

from cluster import Cluster
from conftest import Site, saltern_only, until
from fixture import FIXTURES, HIGHSTATE, configure, returning_minion, unpack_files
from peer import Link, Refused, in_clear, publish
from swarm import unpack

pytestmark = [saltern_only, pytest.mark.parametrize("release", sorted(path.name for path in FIXTURES.iterdir()))]

KEYS = {"minions": ["ann", "bob"], "minions_pre": ["cat"], "minions_rejected": ["dan"], "minions_denied": ["eve"]}


def reported(site, *command):
    return json.loads(site.command(*command, "--out", "json").stdout)


def check_shared_records(site, facts):
    """What a master of its own and every node of a cluster must have."""
    assert site.key("-L") == KEYS
    assert site.runner("cache.grains", "ann") == {"ann": {"id": "ann", "depth": 7}}
    assert site.runner("cache.pillar", "ann") == {"ann": {"tide": 7}}
    assert site.runner("jobs.lookup_jid", facts["jid"])["ann"] == HIGHSTATE
    job = site.runner("jobs.list_job", facts["jid"])
    assert (job["Function"], job["Minions"]) == ("state.highstate", ["ann", "bob"])
    assert facts["commit"] in json.dumps(job)
    assert "jid" in in_clear(site, cmd="runner", fun="test.arg", token=facts["token"])
    assert [minion["id"] for minion in reported(site, "status")["minions"] if minion["pillar_failed"]] == ["bob"]
    assert "tide.sls" in json.dumps(reported(site, "pillar", "errors"))
    last_request = unpack(Path(site.config["cachedir"], "saltern/minions/ann").read_bytes())
    assert (last_request["saltenv"], last_request["extra_minion_data"]) == ("base", {"berth": 4})

    # The minion does not sign in again: both of its keys still hold.
    ann = returning_minion(site, facts)
    assert ann.ask("_mine_get", tgt="ann", fun="draught") == {"ann": 3}
    with Link(site, b"SUB") as link:
        link.ping()
        jid = publish(site, "ann")["load"]["jid"]
        until(lambda: ann.publish_key.open(unpack(link.receive())["load"])["jid"], jid)


def check_own_records(site, facts):
    """What only the master that wrote the files has."""
    status = reported(site, "status")
    assert [remote["commit"] for remote in status["remotes"]] == [facts["commit"]]
    highstate = status["minions"][0]["last_highstate"]
    assert (highstate["jid"], highstate["changed"]) == (facts["jid"], 1)
    # She has used version 3 of the protocol, and so may not go back.
    ann = returning_minion(site, facts)
    ann.version = 2
    with pytest.raises(Refused):
        ann.sign_in()
    # The remote is gone, so this comes from the mirror.
    assert returning_minion(site, facts).pillar(grains={"depth": 8}) == {"tide": 8}


def test_the_disk_of_an_earlier_build_is_read(release):
    folder = FIXTURES / release / "disk"
    facts = json.loads((folder / "facts.json").read_text())
    with Site() as site:
        site.use_store("disk")
        unpack_files(folder, site)
        configure(site, facts)
        site.start_master()
        check_shared_records(site, facts)
        check_own_records(site, facts)
        if "root" in facts:
            with pytest.raises(Refused):
                returning_minion(site, facts).fetch("motd", "mounted")
            site.await_logged(f"{facts['root']} has served files")


def test_the_database_of_an_earlier_build_is_read_by_its_node_and_by_a_new_one(release):
    folder = FIXTURES / release / "postgresql"
    facts = json.loads((folder / "facts.json").read_text())
    with Cluster(2) as cluster:
        old, new = cluster.nodes
        cluster.postgres.sql((folder / "dump.sql").read_text())
        unpack_files(folder, old)
        for name in ("master.pem", "master.pub"):
            Path(new.config["pki_dir"], name).write_bytes(Path(old.config["pki_dir"], name).read_bytes())
        position = Path(old.config["cachedir"], "saltern/store")
        epoch = unpack(position.read_bytes())["epoch"]

        # The new node starts first, so that all it knows has come from the database.
        configure(new, facts)
        new.start_master()
        until(lambda: new.runner("jobs.lookup_jid", facts["jid"]), {"ann": HIGHSTATE})
        check_shared_records(new, facts)

        configure(old, facts)
        old.start()
        check_shared_records(old, facts)
        check_own_records(old, facts)
        assert unpack(position.read_bytes())["epoch"] == epoch
        # These two had waited on the old node's disk.
        until(lambda: new.runner("jobs.lookup_jid", facts["jid"]).get("bob"), "late")
        until(lambda: returning_minion(new, facts).ask("_mine_get", tgt="bob", fun="draught"), {"bob": 5})
