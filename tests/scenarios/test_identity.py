"""Security rules 1 to 7: who may say what. docs/testing.md lists the rules."""

import base64
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from conftest import Site, saltern_only, until
from estate import write_files
from peer import (
    PILLAR_REQUEST,
    SIGN_IN_AGAIN,
    Bus,
    Link,
    Peer,
    Refused,
    exchange,
    in_clear,
    job_return,
    publish,
    refusals,
)
from swarm import Sealer, unpack

JID = "20260101120000123456"
FILE = {"saltenv": "base", "path": "motd", "loc": 0}
COMMANDS = {
    **dict.fromkeys(["_file_envs", "_file_list", "_dir_list", "_file_list_emptydirs", "_symlink_list"], FILE),
    **dict.fromkeys(["_file_hash", "_file_hash_and_stat", "_file_find", "_serve_file", "_master_opts"], FILE),
    "_file_recv": {"path": ["upload"], "loc": 0, "data": "x", "size": 1},
    "_master_tops": {"opts": {}, "grains": {}},
    "_pillar": {**PILLAR_REQUEST, "grains": {"forged": True}},
    "_return": job_return(JID),
    "_minion_event": {"tag": "shop/opened", "data": {}, "pretag": None},
    "_mine": {"data": {"forged": True}, "clear": True},
    "_mine_get": {"tgt": "*", "tgt_type": "glob", "fun": "network.ip_addrs"},
    "_mine_delete": {"fun": "network.ip_addrs"},
    "_mine_flush": {},
    "_register_resources": {"resources": {}},
    "minion_pub": {"fun": "test.ping", "arg": [], "tgt": "*", "ret": ""},
    "pub_ret": {"jid": JID},
    "minion_runner": {"fun": "test.arg", "arg": []},
    "revoke_auth": {},
}
RESERVED_TAGS = [
    *(f"salt/{name}" for name in ("auth", "key", "run/1/new", "wheel/1/ret", "netapi/hook", "presence/present")),
    *(f"salt/{name}" for name in ("cloud/x/created", "cluster/x", "minion/ben/start", "beacon/ben/load/")),
    *(f"salt/job/{JID}/{end}" for end in ("new", "publish", "ret/ann", "ret/ben", "prog/ben/1", "start/ben")),
    *(f"salt/state_result/{JID}/ben/x", "salt/minion/anna/start", "minion/refresh/ann", "key", JID),
]


def started(site, **options):
    write_files(site.states, {"motd": "calm seas"})
    names = ("ann", "ben", "old")
    write_files(site.pillar, {f"{name}.sls": f"owner: {name}\n" for name in names})
    write_files(site.pillar, {"top.sls": "base:\n" + "".join(f"  G@id:{name}: [{name}]\n" for name in names)})
    site.start_master(log_level="info", **options)
    site.ann, site.ben = Peer(site, "ann").enrolled(), Peer(site, "ben").enrolled()
    assert site.ann.fetch("motd") == site.ben.fetch("motd") == "calm seas"
    return site


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        yield started(site, request_server_ttl=600)


@pytest.fixture(scope="module")
def lenient():
    with Site() as site:
        yield started(site, minimum_auth_version=2)


def assert_refused(peer, cmd, **load):
    with pytest.raises(Refused) as refusal:
        peer.ask(cmd, **load)
    assert refusal.value.args == (SIGN_IN_AGAIN,), cmd


def test_rule_1_nothing_is_done_for_a_stranger(site):
    assert site.ann.fetch("motd") == "calm seas"
    stranger = Peer(site, "ann")
    stranger.session = Sealer(base64.b64encode(os.urandom(56)))
    with refusals(site):
        for cmd, load in {**COMMANDS, "_prep_auth_info": {}, "_send_pub": COMMANDS["minion_pub"], "nil": {}}.items():
            reply = in_clear(site, cmd=cmd, id="ann", tok=site.ann.key.token, **load)
            assert not reply or reply == SIGN_IN_AGAIN, cmd
            assert_refused(stranger, cmd, **load)


@saltern_only
def test_rule_1_publishing_needs_the_root_key(site):
    assert publish(site, "ben")["load"]["minions"] == ["ben"]
    with refusals(site):
        for key in ("", "wrong", None, True):
            assert "error" in publish(site, "*", key=key)


def test_rule_1_a_minion_cannot_give_an_operators_commands(site):
    with refusals(site):
        for cmd in ("publish", "runner", "wheel", "_prep_auth_info", "destroy"):
            assert not site.ann.ask(cmd, **COMMANDS["minion_pub"])


@saltern_only
def test_rule_2_a_minion_cannot_speak_for_another(site):
    assert [site.ann.pillar(grains={"id": "ben"}), site.ben.pillar()] == [{"owner": "ann"}, {"owner": "ben"}]
    with refusals(site):
        for cmd, load in COMMANDS.items():
            assert_refused(site.ann, cmd, **load, id="ben")
            assert_refused(site.ann, cmd, **load, id="ben", tok=site.ben.key.token)
            assert_refused(site.ann, cmd, **load, tok=site.ben.key.token)
            envelope, _ = site.ann.envelope(cmd, {**load, "id": "ben"})
            assert exchange(site, {**envelope, "id": "ben"}) == SIGN_IN_AGAIN


@saltern_only
def test_rule_2_version_2_proves_only_membership(lenient):
    old, other = Peer(lenient, "old", 2).enrolled(), Peer(lenient, "other", 2).enrolled()
    assert old.ask("_serve_file", **FILE, id=..., tok=...)["data"] == "calm seas"
    assert old.pillar(tok=...) == {"owner": "old"}
    with refusals(lenient):
        for name in ("ben", "unknown"):
            for cmd in ("_pillar", "_return"):
                assert_refused(old, cmd, **COMMANDS[cmd], id=name, tok=...)
        for tok in (old.key.token, ...):
            assert_refused(old, "_minion_event", **COMMANDS["_minion_event"], id=other.id, tok=tok)


def test_rule_3_version_2_is_refused_by_default(site):
    old = Peer(site, "old", 2).file_key()
    old.session = site.ann.publish_key
    with refusals(site, "minimum_auth_version"):
        with pytest.raises(Refused):
            old.sign_in()
        for cmd, load in COMMANDS.items():
            assert_refused(old, cmd, **load)


@saltern_only
def test_rule_3_an_id_seen_on_version_3_stays_there_until_its_key_is_deleted():
    with Site() as site:
        started(site, minimum_auth_version=2).await_logged("minimum_auth_version", "forge")
        site.stop_master(signal.SIGKILL)
        site.start_master()
        site.ann.version, site.ann.session = 2, site.ann.publish_key
        with refusals(site, "ann"):
            assert_refused(site.ann, "_pillar", **PILLAR_REQUEST)
            with pytest.raises(Refused):
                site.ann.sign_in()
        site.key("-y", "-d", "ann")
        until(lambda: site.ann.sign_in().get("ret"), True)
        site.key("-y", "-a", "ann")
        assert site.ann.enrolled().pillar() == {"owner": "ann"}


def test_rule_4_an_old_request_is_refused(site):
    assert site.ann.ask("_file_envs", ts=int(time.time()) - 60) == ["base"]
    with refusals(site, "request_server_ttl"):
        assert_refused(site.ann, "_return", **job_return(JID), ts=int(time.time()) - 3600)


def test_rule_4_a_return_is_stored_once(site):
    jid = publish(site, "ann")["load"]["jid"]
    envelope, nonce = site.ann.envelope("_return", job_return(jid, "first"))
    site.ann.open(exchange(site, envelope), nonce)
    assert unpack((site.job_folder(jid) / "ann/return.p").read_bytes())["return"] == "first"
    stored = site.disk()
    exchange(site, envelope)
    site.ann.ask("_return", **job_return(jid, "second"))
    assert site.disk() == stored


def test_rule_5_every_verdict_is_signed_and_echoes_the_nonce(site):
    # `sign_in` checks both. Real minions check each of these replies in test_core.py.
    assert Peer(site, "pending").sign_in()["ret"] is True
    assert Peer(site, "rejected").file_key("minions_rejected").sign_in()["ret"] is False
    assert Peer(site, "ben").sign_in()["ret"] is False
    assert site.ben.sign_in()["enc"] == "pub"


def test_rule_5_pillar_opens_only_with_the_accepted_key(site):
    envelope, nonce = site.ann.envelope("_pillar", {**PILLAR_REQUEST, "pub": site.ben.key.public_pem})
    reply = exchange(site, envelope)
    assert site.ann.open(reply, nonce) == {"owner": "ann"}
    with pytest.raises(ValueError, match="ecryption"):
        site.ben.open(reply, nonce)


def test_rule_6_a_reply_fits_only_its_own_request(site):
    envelope, nonce = site.ann.envelope("_serve_file", FILE)
    reply = exchange(site, envelope)
    assert site.ann.open(reply, nonce)["data"] == "calm seas"
    with pytest.raises(ValueError, match="nonce"):
        site.ann.open(reply, site.ann.envelope("_serve_file", FILE)[1])


def serials_of(site, count):
    """Publishes `count` jobs at once, and gives their serials in the order that a subscriber gets them."""
    with Link(site, b"SUB") as subscriber, ThreadPoolExecutor(8) as pool:

        def hear():
            return site.ann.publish_key.open(unpack(subscriber.receive())["load"])

        first = pool.submit(hear)
        until(lambda: first.done() or not publish(site, "ben"), True)
        waiting = {reply["load"]["jid"] for reply in pool.map(lambda _: publish(site, "ann"), range(count))}
        assert len(waiting) == count
        serials = [first.result()["serial"]]
        while waiting:
            waiting.discard((job := hear())["jid"])
            serials.append(job["serial"])
        return serials


@saltern_only
def test_rule_6_serials_rise_under_concurrent_publishing_and_through_a_crash(site):
    serials = serials_of(site, 100)
    site.stop_master(signal.SIGKILL)
    site.start_master()
    serials += serials_of(site, 10)
    assert serials == sorted(set(serials))


@saltern_only
def test_rule_7_a_minion_cannot_use_the_masters_tags(site):
    with refusals(site, "ann"):
        for tag in [*RESERVED_TAGS, "key\n\n\x80"]:
            site.ann.ask("_minion_event", tag=tag, data={}, pretag=None)
            site.ann.ask("_minion_event", events=[{"tag": tag, "data": {}}], pretag=None)
    with Bus(site) as bus:
        # Salt fires an event of a batch twice: under its own tag, and again behind `pretag`.
        site.ann.ask("_minion_event", events=[{"tag": f"job/{JID}/ret/ben", "data": {}}], pretag="salt")
        assert [tag for tag, _ in bus.events()] == [f"job/{JID}/ret/ben"]


@saltern_only
def test_rule_7_a_minions_own_events_arrive_under_its_id(site):
    own = ["shop/opened", "salt/minion/ann/start", "salt/beacon/ann/load/", f"salt/job/{JID}/prog/ann/1"]
    with Bus(site) as bus:
        for tag in own:
            site.ann.ask("_minion_event", tag=tag, data={"id": "ben"}, pretag=None)
        batch = [{"tag": tag, "data": {"id": "ben"}} for tag in ["salt/auth", *own]]
        site.ann.ask("_minion_event", events=batch, pretag=None)
        assert [(tag, data["id"]) for tag, data in bus.events()] == [(tag, "ann") for tag in own + own]


@saltern_only
def test_rule_7_no_event_starts_a_job(site):
    job = {"fun": "test.echo", "arg": ["x"], "tgt": "*", "tgt_type": "glob", "jid": JID, "ret": ""}
    with Bus(site) as bus, Link(site, b"SUB") as subscriber:
        start = serials_of(site, 1)[-1]
        for tag in (f"salt/job/{JID}/publish", f"salt/job/{JID}/new", f"cluster/event/x/salt/job/{JID}/publish"):
            bus.fire(tag, job)
        assert len([data for _, data in bus.events() if data.get("jid") == JID]) == 3
        last, heard = publish(site, "ann")["load"]["jid"], []
        while last not in heard:
            sent = site.ann.publish_key.open(unpack(subscriber.receive())["load"])
            heard += [sent["jid"]] * (sent["serial"] > start)
        assert heard == [last]


def test_a_deleted_minion_loses_its_session_and_the_publish_key():
    with Site() as site:
        started(site).key("-y", "-d", "ben")
        before = site.ann.publish_key.seal("x")

        def old_key_opens():
            site.ann.sign_in()
            try:
                return site.ann.publish_key.open(before) == "x"
            except ValueError:
                return False

        until(old_key_opens, False)
        assert site.ann.fetch("motd") == "calm seas"
        assert_refused(site.ben, "_serve_file", **FILE)
