"""What becomes of keys, what is signed, and security rules 20 and 21 for `publisher_acl`."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from conftest import MINION_IS_READY, PATIENCE, Site, saltern_only, until
from estate import write_files
from peer import Bus, Link, Peer, Refused, frame_head, in_clear, job_return, publish, refusals
from swarm import unpack

pytestmark = saltern_only

JID = "20260101120000123456"
NOBODY = 65534
ACL = {
    "carol": [
        "test.version",
        {"web*": ["test.ping", "pkg.list", {"cmd.run": {"args": ["uptime"], "kwargs": {"runas": "app"}}}]},
    ],
    "nob.*": [{"web*": ["test.*"]}],
}


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        orders = {"sign": "# db9\r\nedge-*\r\nnode\\d+\r\n", "reject": "edge-bad*\n", "grains/uuid": "\n4711\n"}
        write_files(Path(site.config["root_dir"]), orders)
        site.start_master(
            autosign_file="/sign",
            autoreject_file="/reject",
            autosign_grains_dir="/grains",
            master_sign_pubkey=True,
            require_minion_sign_messages=True,
            drop_messages_signature_fail=True,
            zmq_filtering=True,
            publisher_acl=ACL,
            publisher_acl_blacklist={"users": ["sudo_mallory"], "modules": ["system.*"]},
            sudo_acl=True,
        )
        site.web, site.db = Peer(site, "web1").enrolled(), Peer(site, "db1").enrolled()
        yield site


def pki(site, name):
    return Path(site.config["pki_dir"], name)


def subscriber(site, *topics):
    """Gives the link once the master has read its subscriptions."""
    link = Link(site, b"SUB")
    changes = [b"\x00", *(b"\x01" + topic for topic in topics)] if topics else []
    link.socket.sendall(b"".join(frame_head(len(change)) + change for change in changes))
    link.socket.sendall(frame_head(7, 4) + b"\x04PING\x00\x00")
    assert link._frame()[1].startswith(b"\x04PONG")
    return link


def next_job(link, peer):
    return peer.publish_key.open(unpack(link.receive())["load"])


def assert_endorsed(site, verdict):
    signer = serialization.load_pem_public_key(pki(site, "master_sign.pub").read_bytes())
    signer.verify(base64.b64decode(verdict["pub_sig"]), verdict["pub_key"].encode(), padding.PKCS1v15(), hashes.SHA1())


def as_carol(site, target, **job):
    return publish(site, target, user="sudo_carol", **job)


def test_standing_orders_accept_and_reject_keys(site):
    write_files(pki(site, "minions_autosign"), {"once": "", "late": ""})
    os.utime(pki(site, "minions_autosign/late"), (0, time.time() - 121 * 60))
    cases = {
        "edge-1": ({}, "minions"),
        "node12": ({}, "minions"),
        "node12x": ({}, "minions_pre"),
        "edge-bad1": ({}, "minions_rejected"),
        "once": ({}, "minions"),
        "late": ({}, "minions_pre"),
        "known": ({"uuid": 4711}, "minions"),
        "blank": ({"uuid": ""}, "minions_pre"),
    }
    for name, (grains, state) in cases.items():
        assert ("aes" in Peer(site, name).sign_in(autosign_grains=grains)) == (state == "minions"), name
        assert site.key_states(name) == [state]
    assert not list(pki(site, "minions_autosign").iterdir())
    assert Peer(site, "edge-1").sign_in()["ret"] is False

    Path(site.config["root_dir"], "sign").chmod(0o666)
    assert Peer(site, "edge-2").sign_in()["ret"] is True
    site.await_logged("others than its owner may write it")


def test_a_filtering_minion_hears_only_jobs_that_may_be_for_it(site):
    site.web.sign_in()
    with subscriber(site, b"broadcast", hashlib.sha1(b"web1").hexdigest().encode()) as link:
        jobs = [publish(site, "db1"), publish(site, "web*"), publish(site, "db1", tgt_type="compound")]
        assert [next_job(link, site.web)["jid"] for _ in jobs[1:]] == [job["load"]["jid"] for job in jobs[1:]]


def test_returns_must_be_signed(site):
    assert site.web.ask("_file_envs")
    with refusals(site, "require_minion_sign_messages", "drop_messages_signature_fail"):
        assert site.web.ask("_return", **job_return(JID)) is False
        assert site.web.ask("_return", **job_return(JID), sig=bytes(256)) is False


def test_rule_20_a_grant_must_cover_every_target(site):
    site.web.sign_in()
    with subscriber(site) as link:
        assert as_carol(site, "w*")["load"]["minions"] == ["web1"]
        job = next_job(link, site.web)
    assert (job["tgt"], job["tgt_type"]) == (["web1"], "list")
    assert as_carol(site, "db1", fun="test.version")["load"]["minions"] == ["db1"]
    assert as_carol(site, "web1", fun="saltutil.find_job")["load"]["minions"] == ["web1"]
    with refusals(site, "publisher_acl does not let carol", "matches no minion"):
        for target, kind in [("db1", "glob"), (["web1", "db1"], "list"), ("nothing*", "glob")]:
            assert as_carol(site, target, tgt_type=kind)["error"]["name"] == "AuthorizationError"
        assert "error" in as_carol(site, "db1", fun=["test.version", "test.ping"], arg=[[], []])
        assert "error" in publish(site, "web1", user="sudo_dave")


def test_rule_21_grants_match_whole_names_and_bound_arguments(site):
    def runas(user):
        return {"__kwarg__": True, "runas": user}

    assert "load" in as_carol(site, "web1", fun="pkg.list")
    assert "load" in as_carol(site, "web1", fun="cmd.run", arg=["uptime", runas("app")])
    forbidden = [
        ["uptime; id", runas("app")],
        ["uptime", runas("apple")],
        ["uptime"],
        ["uptime", runas("root"), runas("app")],
        ["uptime", runas("app"), "runas=root"],
    ]
    with refusals(site, "publisher_acl does not let carol"):
        assert "error" in as_carol(site, "web1", fun="pkg.list_pkgs")
        for arguments in forbidden:
            assert "error" in as_carol(site, "web1", fun="cmd.run", arg=arguments), arguments


def test_a_grant_does_not_let_a_user_rewrite_an_old_job(site):
    jid = publish(site, "db1")["load"]["jid"]
    with refusals(site, f"job {jid} exists"):
        assert "error" in as_carol(site, "web1", jid=jid)
    assert as_carol(site, "web1", jid="20260101120000654321")["load"]["jid"] == "20260101120000654321"


def test_the_blacklist_binds_everyone_and_a_grant_gives_no_runner(site):
    with refusals(site, "'system.halt' is on the", "'sudo_mallory' is on the", "no right to runners"):
        assert "error" in publish(site, "web1", fun=["test.ping", "system.halt"], arg=[[], []])
        assert "error" in publish(site, "web1", user="sudo_mallory")
        assert "error" in as_carol(site, "", cmd="runner", fun="test.arg")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_listed_user_publishes_with_a_key_of_their_own(site):
    def as_nobody(*argv):
        options = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "timeout": PATIENCE}
        return subprocess.run(argv, capture_output=True, text=True, check=False, **options)

    site.root.chmod(0o755)
    cache = Path(site.config["cachedir"])
    command = [shutil.copy(site.master_kind, site.out), "-c", site.conf_dir, "cmd", "--async"]
    sent = as_nobody(*command, "web1", "test.ping")
    assert sent.returncode == 0, sent.stderr
    assert as_nobody(*command, "db1", "test.ping").returncode != 0
    Path(command[0]).unlink()
    readable = [cache / ".nobody_key", site.job_folder(sent.stdout.split()[-1]) / ".load.p"]
    hidden = [cache / ".root_key", site.job_folder(publish(site, "db1")["load"]["jid"]) / ".load.p"]
    assert [as_nobody("test", "-r", path).returncode for path in readable + hidden] == [0, 0, 1, 1]
    key = readable[0].read_text()
    with refusals(site):
        for user in ("root", "sudo_carol", "carol"):
            assert publish(site, "db1", key=key, user=user)["error"]["name"] == "AuthenticationError"
        assert "error" in in_clear(site, cmd="runner", fun="test.arg", key=key, user="nobody")


def test_real_minions_check_the_masters_signature_and_sign_their_returns():
    versions = {"old": "3006.9", "new": "3008.4"}
    strict = {"require_minion_sign_messages": True, "drop_messages_signature_fail": True}
    with Site() as site:
        site.start_master(
            auto_accept=True, master_sign_pubkey=True, minimum_auth_version=2, zmq_filtering=True, **strict
        )
        for name, version in versions.items():
            folder = site.home(name) / "pki"
            write_files(folder, {"master_sign.pub": pki(site, "master_sign.pub").read_text()})
            signing = {"verify_master_pubkey_sign": True, "always_verify_signature": True, "minion_sign_messages": True}
            site.launch(name, version, pki_dir=str(folder), zmq_filtering=True, **signing)
        for name in versions:
            site.await_log(name, MINION_IS_READY)
        site.await_answers(*versions)
        words = "naïve " * 9 + "words"
        assert site.salt("*", "test.echo", words) == dict.fromkeys(versions, words)


def test_delete_publish_delete_publish_loses_no_job():
    with Site() as site, ThreadPoolExecutor() as pool:
        site.start_master(saltern={"rotation_hold_seconds": PATIENCE})
        slow, second, *first = (Peer(site, name).enrolled() for name in ("slow", "second", "a1", "a2", "a3"))
        with Bus(site) as bus, subscriber(site) as link:
            site.key("-y", "-d", ",".join(peer.id for peer in first))
            early = publish(site, "slow")["load"]["jid"]
            assert [tag for tag, _ in bus.events()].count("key") == 1
            second.sign_in()
            site.key("-y", "-d", "second")
            late = pool.submit(publish, site, "slow")
            with pytest.raises(Refused):
                second.ask("_file_envs")
            slow.sign_in()
            assert next_job(link, slow)["jid"] == early
            jid = late.result()["load"]["jid"]
            slow.sign_in()
            assert next_job(link, slow)["jid"] == jid
            assert [tag for tag, _ in bus.events()].count("key") == 1


def test_max_minions_counts_subscribers_that_give_no_name():
    with Site() as site:
        site.start_master(max_minions=1)
        web, db = Peer(site, "web1").enrolled(), Peer(site, "db1").enrolled()
        web.ask("_file_envs")
        with subscriber(site):
            assert db.sign_in()["ret"] == "full"
            assert "aes" in web.sign_in()
        site.await_logged("max_minions")
        until(lambda: "aes" in db.sign_in(), True)


def test_a_minion_revokes_only_its_own_key(site):
    leaver, _ = Peer(site, "l*").enrolled(), Peer(site, "lee").enrolled()
    with Bus(site) as bus:
        assert leaver.ask("revoke_auth") is True
        assert [(data["act"], data["id"]) for tag, data in bus.events() if tag == "salt/key"] == [("delete", "l*")]
    assert [site.key_states("l*"), site.key_states("lee")] == [[], ["minions"]]


def test_generated_keys_and_a_stored_signature_serve_an_open_master():
    with Site() as site:
        write_files(site.conf_dir, {"master": json.dumps(site.config)})
        make = ["--gen-keys", "master", "--gen-keys-dir", site.config["pki_dir"]]
        assert site.key(*make)["return"] == site.key("-f", "master.pub")["local"]["master.pub"]
        assert "never overwritten" in site.cli("salt-key", *make).stderr
        assert "--auto-create" in site.cli("salt-key", "--gen-signature").stderr
        site.key("--gen-signature", "--auto-create")
        pki(site, "master_sign.pem").unlink()
        signing = {"master_sign_pubkey": True, "master_use_pubkey_signature": True}
        site.start_master(open_mode=True, allow_minion_key_revoke=False, **signing)
        for peer in (Peer(site, "web1"), Peer(site, "web1")):
            assert_endorsed(site, peer.sign_in())
        peer.ask("revoke_auth")
        assert site.key("-p", "web*")["minions"]["web1"].strip() == peer.key.public_pem.strip()


@pytest.mark.skipif(not Path("/proc/net/if_inet6").exists(), reason="this kernel has no IPv6")
def test_with_ipv6_the_same_ports_serve_ipv4():
    with Site() as site:
        site.start_master(ipv6=True, interface="::ffff:127.0.0.1")
        assert Peer(site, "web1").enrolled().ask("_file_envs")


def test_a_rollout_is_bound_by_publisher_acl_and_its_blacklist(site):
    def refusal(user, target):
        key = Path(site.config["cachedir"], f".{site.config.get('user', 'root')}_key").read_text()
        call = {"fun": "saltern.rollout", "arg": [target, "test.ping"], "kwarg": {}, "wait": True}
        return in_clear(site, cmd="runner", key=key, user=user, **call)["return"]

    assert "publisher_acl does not let carol" in refusal("sudo_carol", "db1")
    assert "is on the publisher_acl_blacklist" in refusal("sudo_mallory", "web1")
