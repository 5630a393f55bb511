"""Who may speak for other minions, and how much a syndic may bring at once."""

import shutil
from pathlib import Path

import pytest

from conftest import Site, saltern_only
from estate import write_files
from peer import Bus, Peer, job_return, publish, refusals

pytestmark = saltern_only
JID = "20260101120000000001"


@pytest.fixture
def site():
    with Site() as site:
        if site.postgres:
            pytest.skip("in a cluster, syndics are always named")
        yield site


def started(site, name, family):
    peer = Peer(site, name).enrolled()
    peer.pillar(grains={"id": name})
    peer.ask("_minion_event", tag=f"salt/{family}/{name}/start", data="started")
    return peer


def forward(peer, *minions, jid=JID, value=True):
    returns = {minion: {"return": value, "retcode": 0, "success": True} for minion in minions}
    return peer.ask("_syndic_return", load=[{"id": peer.id, "jid": jid, "fun": "test.ping", "return": returns}])


def forward_events(peer, *tags, **data):
    return peer.ask("_minion_event", pretag=f"syndic/{peer.id}", events=[{"tag": tag, "data": data} for tag in tags])


def test_a_minion_cannot_become_a_syndic(site):
    site.start_master(order_masters=True)
    minion = started(site, "web", "minion")
    caller = Peer(site, "caller").enrolled()
    caller.ask("_return", **job_return("req"))
    for peer in (minion, caller):
        peer.ask("_minion_event", tag=f"salt/syndic/{peer.id}/start", data="started")
        with refusals(site, peer.id, "saltern: syndics"):
            assert forward(peer, "db") is False
            assert forward_events(peer, JID, minions=["db"]) is False
            assert peer.ask("_minion_event", tag=f"syndic/x/{JID}", data={}) is False


def test_nor_can_one_that_was_salts(site):
    site.start_master()
    minion = started(site, "web", "minion")
    with refusals(site, "order_masters"):
        assert forward(minion, "db") is False
    site.stop_master()
    shutil.rmtree(Path(site.config["cachedir"], "saltern/status"))
    site.start_master(order_masters=True)
    minion.sign_in()
    minion.ask("_minion_event", tag="salt/syndic/web/start", data="started")
    assert forward(minion, "db") is False


def test_a_self_declared_syndic_speaks_only_for_minions_without_a_key_here(site):
    site.start_master(order_masters=True)
    started(site, "head", "minion")
    syndic = started(site, "branch", "syndic")
    site.restart_master()
    syndic.sign_in()
    forward(syndic, "head", "web", "../web", "branch")
    assert site.runner("jobs.lookup_jid", JID) == {"branch": True, "web": True}
    site.await_logged("head has a key here")
    with Bus(site) as bus:
        tags = ["salt/minion/web/start", "salt/minion/head/start", "salt/auth", f"salt/job/{JID}/ret/head", "own"]
        forward_events(syndic, *tags, id="web")
        forward_events(syndic, "other", id="head")
        heard = {tag for tag, _ in bus.events()}
    assert heard == {"salt/minion/web/start", "own"} | {f"syndic/branch/{tag}" for tag in [*tags, "other"]}


def test_a_self_declared_syndic_is_audited_and_ends_with_its_key(site):
    site.start_master(order_masters=True)
    assert forward(started(site, "branch", "syndic"), "web") is None
    site.await_logged("branch is a syndic from now on")
    site.key("-y", "-d", "branch")
    assert forward(started(site, "branch", "minion"), "web") is False


def test_salts_syndics_and_named_ones_speak_for_all(site):
    write_files(Path(site.config["cachedir"]), {"syndics/old": ""})
    site.start_master(order_masters=True)
    started(site, "head", "minion")
    old, named = (started(site, name, "minion") for name in ("old", "named"))
    forward(old, "head")
    assert site.runner("jobs.lookup_jid", JID) == {"head": True}
    with Bus(site) as bus:
        forward_events(old, "salt/auth", "salt/key", f"salt/job/{JID}/error", key="root key")
        heard = dict(bus.events())
    assert {"salt/auth", "syndic/old/salt/key"} < set(heard) and "salt/key" not in heard
    assert "key" not in heard[f"syndic/old/salt/job/{JID}/error"]

    site.config["saltern"] = {"syndics": ["nam*"]}
    site.write_config()
    site.master_command("reload")
    new = started(site, "new", "syndic")
    assert [forward(peer, "web") for peer in (old, new, named)] == [False, False, None]
    assert "named" not in site.runner(
        "manage.down", "removekeys=True", "tgt=named", "timeout=1", "gather_job_timeout=1"
    )


def test_a_syndic_may_bring_more_at_once_than_a_minion(site):
    site.start_master(order_masters=True)
    syndic = started(site, "branch", "syndic")
    jid = publish(site, "below*")["load"]["jid"]
    minions = [f"below{number}" for number in range(450)]
    assert forward(syndic, *minions, jid=jid, value="x" * 245_000) is None
    assert sorted(path.parent.name for path in site.job_folder(jid).glob("*/return.p")) == sorted(minions)
