"""Three nodes act as one. Peers play the minions."""

import json
import time
from pathlib import Path

import pytest

from cluster import Cluster, moved
from conftest import saltern_only, until
from estate import write_files
from peer import Bus, Link, Peer, Refused, in_clear, job_return, publish
from swarm import unpack

pytestmark = saltern_only

COUNTED = "note:\n  runner.event.send:\n    - args:\n      - tag: counted/{{ tag }}\n"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3, {"rotation_hold_seconds": 1}) as cluster:
        cluster.repo = cluster.nodes[0].git_repo("pillar")
        cluster.repo.commit({"top.sls": "base: {'*': [tide]}", "tide.sls": "tide: {{ 'low water' }}{{ grains.fine }}"})
        write_files(cluster.states, {"counted.sls": COUNTED})
        yield cluster.start(
            ext_pillar=[{"git": [f"master {cluster.repo.url}"]}],
            reactor=[{"salt/minion/*/start": ["salt://counted.sls"]}, {"own/*": ["salt://counted.sls"]}],
            schedule={"tick": {"function": "event.send", "args": ["tick"], "seconds": 1}},
            runner_returns=True,
            sharedsecret="slack water",
            external_auth={"sharedsecret": {"mara": ["@runner"]}},
        )


def enrol(cluster, name):
    """Asks on the first node, is accepted on the second, and signs in on the third."""
    first, second, third = cluster.nodes
    peer = Peer(first, name)
    assert peer.sign_in()["ret"] is True
    until(lambda: second.key_states(name), ["minions_pre"])
    second.key("-y", "-a", name)
    peer = moved(peer, third)
    assert "aes" in peer.sign_in()
    return peer


def pillar_of(peer, **load):
    return peer.pillar(grains={"id": peer.id, "fine": "", "role": peer.id}, **load)


def next_job(link, peer, jid):
    """Skips the jobs of other scenarios."""
    while True:
        job = peer.publish_key.open(unpack(link.receive())["load"])
        if job["jid"] == jid:
            return job


def test_a_job_reaches_every_node_in_one_order_and_its_return_the_caller(cluster):
    first, second, third = cluster.nodes
    ann = enrol(cluster, "ann")
    with Link(second, b"SUB") as one, Link(third, b"SUB") as other, Bus(first) as bus:
        one.ping()
        other.ping()
        jids = [publish(node, "ann")["load"]["jid"] for node in cluster.nodes * 2]
        assert [jid[-2:] for jid in jids[:3]] == [jid[-2:] for jid in jids[3:]] and len({jid[-2:] for jid in jids}) == 3
        serials = [[next_job(link, ann, jid)["serial"] for jid in jids] for link in (one, other)]
        assert serials[0] == serials[1] == sorted(set(serials[0]))
        assert moved(ann, second).ask("_return", **job_return(jids[0], "pong")) is None
        assert [node.runner("jobs.lookup_jid", jids[0]) for node in cluster.nodes] == [{"ann": "pong"}] * 3
        tags = [tag for tag, _ in bus.events()]
        assert [tags.count(f"salt/job/{jid}/new") for jid in jids] == [1] * 6
        assert tags.count(f"salt/job/{jids[0]}/ret/ann") == 1


def test_grains_pillar_and_the_mine_are_shared_and_sealed(cluster):
    first, second, _ = cluster.nodes
    bob = enrol(cluster, "bob")
    assert pillar_of(bob) == {"tide": "low water"}
    bob.ask("_mine", data={"depth": 7}, clear=False)
    until(lambda: first.runner("cache.pillar", "bob"), {"bob": {"tide": "low water"}})
    until(lambda: moved(bob, second).ask("_mine_get", tgt="role:bob", tgt_type="grain", fun="depth"), {"bob": 7})
    # The runner's result above is in the job cache, which is not sealed.
    for words, kinds in [("low water", [["job"], ["return"]]), (bob.key.public_pem.splitlines()[2], [])]:
        found = f"select distinct kind from saltern_records where position('{words}'::bytea in body) > 0 order by 1"
        assert cluster.postgres.sql(found) == kinds


def test_odd_ids_tags_and_returns_are_kept_whole_and_shown_to_reporting_tools(cluster):
    first, second, _ = cluster.nodes
    odd = enrol(cluster, "o'dd\"; drop table é")
    jid = publish(first, "o*")["load"]["jid"]
    odd.ask("_return", **job_return(jid, {"nul": "a\0b", "raw": b"\xff\xfe", "quote": "'\""}))
    second.runner("jobs.list_jobs")
    kept = (second.job_folder(jid) / odd.id / "return.p").read_bytes()
    assert unpack(kept)["return"] == {"nul": "a\0b", "raw": b"\xff\xfe", "quote": "'\""}
    ((name, function, success, shown),) = cluster.postgres.sql(
        f"select id, fun, success, return from salt_returns where jid = '{jid}' and full_ret ->> 'jid' = jid"
    )
    assert (name, function, success) == (odd.id, "test.ping", "true")
    assert json.loads(shown) == {"nul": "a\ufffdb", "raw": "\ufffd\ufffd", "quote": "'\""}
    assert cluster.postgres.sql(f"select load ->> 'tgt' from jids where jid = '{jid}'") == [["o*"]]
    with Bus(first) as bus:
        odd.ask("_minion_event", tag="it's\0odd", data=b"\xff")
        heard = []
        until(lambda: heard.extend(bus.events()) or dict(heard).get("it's\0odd", {}).get("data"), b"\xff")


@pytest.mark.parametrize("tool", ["master", "salt-key"])
def test_a_deleted_key_holds_everywhere_before_the_next_job(cluster, tool):
    first, second, third = cluster.nodes
    stays, goes = enrol(cluster, f"stays-{tool}"), enrol(cluster, f"goes-{tool}")
    with Link(third, b"SUB") as link:
        link.ping()
        if tool == "master":
            second.key("-y", "-d", goes.id)
        else:
            assert first.stock("salt-key", "-y", "-d", goes.id).returncode == 0
        reply = publish(first, f"*-{tool}")["load"]
        assert reply["minions"] == [stays.id]
        sealed = unpack(link.receive())["load"]
        with pytest.raises(Refused):
            pillar_of(goes)
    with pytest.raises(ValueError, match="bad HMAC"):
        goes.publish_key.open(sealed)
    assert "aes" in moved(stays, second).sign_in() and "aes" in stays.sign_in()
    assert stays.publish_key.open(sealed)["jid"] == reply["jid"]
    assert [node.key_states(goes.id) for node in cluster.nodes] == [[]] * 3


def test_a_reaction_runs_once_even_for_an_event_told_to_every_node(cluster):
    cat = enrol(cluster, "cat")
    with Bus(cluster.nodes[0]) as bus:
        for node in cluster.nodes:
            moved(cat, node).ask("_minion_event", tag="salt/minion/cat/start", data=f"started for {node.address}")
            moved(cat, node).ask("_minion_event", tag="own/same", data={"depth": 7})
        # Each node reacts in the order of a minion's events, so these come after any reaction to its start.
        for number, node in enumerate(cluster.nodes):
            moved(cat, node).ask("_minion_event", tag=f"own/{number}", data="")
        heard = []

        def counted():
            heard.extend(tag for tag, _ in bus.events() if tag.startswith("counted/"))
            return sorted(heard)

        until(counted, [*(f"counted/own/{number}" for number in (0, 1, 2, "same")), "counted/salt/minion/cat/start"])


def test_only_the_leader_runs_the_schedule(cluster):
    until(lambda: [(node["up"], node["leader"]) for node in cluster.nodes[1].status()["nodes"]].count((True, True)), 1)
    ticks = "from saltern_records where kind = 'job' and report like '%\"tick\"%'"
    until(lambda: cluster.postgres.sql(f"select count(*) > 3 {ticks}"), [["t"]])
    assert cluster.postgres.sql(f"select count(distinct node) {ticks}") == [["1"]]


def test_an_update_on_one_node_fetches_on_all_and_heals_once(cluster):
    first, second, third = cluster.nodes
    dan = enrol(cluster, "dan")
    assert "_errors" in dan.pillar(grains={"id": "dan"})
    until(lambda: [minion["pillar_failed"] for minion in second.status()["minions"] if minion["id"] == "dan"], [True])
    cluster.repo.commit({"tide.sls": "tide: low water\nnew: true"})
    third.runner("git_pillar.update")
    eve = enrol(cluster, "eve")
    assert [pillar_of(moved(eve, node))["new"] for node in cluster.nodes] == [True] * 3
    head = cluster.repo.git("rev-parse", "HEAD").strip()
    until(lambda: [node["remotes"][0]["commit"] for node in first.status()["nodes"]], [head] * 3)

    healers = "select count(distinct node) from saltern_records where kind = 'job' and report like '%refresh_pillar%'"
    until(lambda: cluster.postgres.sql(healers), [["1"]])
    assert "_errors" not in moved(dan, second).pillar(grains={"id": "dan"}, clean_cache=True)
    marks = [Path(node.config["cachedir"], "saltern/pillar_errors/dan") for node in cluster.nodes]
    until(lambda: [mark for mark in marks if mark.exists()], [])
    cluster.repo.commit({"tide.sls": "tide: low water"})
    third.runner("git_pillar.update")


def test_a_token_is_good_on_every_node(cluster):
    first, second, _ = cluster.nodes
    token = in_clear(first, cmd="mk_token", eauth="sharedsecret", username="mara", password="slack water")["token"]
    assert "jid" in in_clear(second, cmd="runner", fun="test.arg", token=token)


def test_copies_of_an_event_get_one_reaction_and_a_recurrence_gets_another():
    with Cluster(2) as cluster:
        (first, second), log = cluster.nodes, cluster.nodes[0].root / "reactions"
        command = f"'echo ' ~ data.get('data', data).state ~ ' >> {log}'"
        write_files(first.root, {"note.sls": f"{{% do salt['cmd.run']({command}, python_shell=True) %}}", log.name: ""})
        cluster.start(auto_accept=True, reactor=[{"app/*": [str(first.root / "note.sls")]}])
        here = Peer(first, "web").enrolled()
        until(lambda: second.key_states("web"), ["minions"])
        there, now, expected = moved(here, second), int(time.time()), ["deploy"]
        for peer, sent in ((here, now), (there, now + 1)):
            peer.ask("_minion_event", tag="app/deploy", data={"state": "deploy"}, pretag=None, ts=sent)
        # A minion looks at its beacons once a second.
        for sent, (peer, state) in enumerate([(here, "down"), (here, "up"), (there, "down"), (there, "up")], now):
            until(lambda: log.read_text().split(), expected)
            peer.ask("_minion_event", events=[{"tag": "app/health", "data": {"state": state}}], pretag=None, ts=sent)
            expected.append(state)
        until(lambda: log.read_text().split(), expected)
