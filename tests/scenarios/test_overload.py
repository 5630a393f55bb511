"""The daemon with more work than room, with readers that fall behind, and with rarer settings."""

import os
import pwd
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest

from conftest import Site, saltern_only, until
from estate import write_files
from peer import Bus, Link, Peer, Refused, job_return, publish

pytestmark = saltern_only

ENDLESS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
MEGABYTE = "x" * 1_000_000


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        write_files(site.states, {"motd": "calm seas"})
        write_files(site.pillar, {"top.sls": "base:\n  '*': [endless]\n", "endless.sls": ENDLESS})
        small = dict.fromkeys(("render_queue_bytes", "subscriber_backlog_bytes", "listener_backlog_bytes"), 1000)
        site.start_master(saltern={"render_slots": 1, "render_seconds": 2, "render_steps": 10**12, **small})
        site.ann = Peer(site, "ann").enrolled()
        yield site


def test_a_full_render_lane_fails_the_request_and_holds_up_no_file(site):
    with ThreadPoolExecutor(6) as pool:
        pillars = [pool.submit(site.ann.pillar) for _ in range(6)]
        site.await_logged("ann", "render_queue_bytes")
        assert site.ann.fetch("motd") == "calm seas"
    assert any(isinstance(pillar.exception(), Refused) for pillar in pillars)
    assert all("render_seconds" in pillar.result()["_errors"][-1] for pillar in pillars if not pillar.exception())


def test_readers_that_fall_behind_are_cut_off_and_jobs_go_on(site):
    def is_logged_after_a_job(option):
        assert publish(site, "ann", arg=[MEGABYTE])["load"]["minions"] == ["ann"]
        site.ann.ask("_minion_event", tag="long", data=MEGABYTE[::2], pretag=None)
        return option in site.log()

    with Link(site, b"SUB"), Bus(site):
        until(lambda: is_logged_after_a_job("listener_backlog_bytes"), True)
        until(lambda: is_logged_after_a_job("subscriber_backlog_bytes"), True)
    assert site.ann.fetch("motd") == "calm seas"


@pytest.mark.parametrize("result", ["short", MEGABYTE], ids=["short", "long"])
def test_a_return_is_stored_though_its_minion_has_stopped_waiting(site, result):
    jids = [publish(site, "ann")["load"]["jid"] for _ in range(20)]
    for jid in jids:
        with Link(site) as link:
            # Held back, so that the end of the request and of the connection arrive together.
            link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
            link.send(msgpack.packb(site.ann.envelope("_return", job_return(jid, result))[0]))
    until(lambda: [jid for jid in jids if not (site.job_folder(jid) / "ann/return.p").exists()], [])


def test_unsupported_requests_fail_and_are_logged_by_name(site):
    assert site.ann.ask("_file_recv") is False
    site.await_logged("Refused a file from ann", "file_recv")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_as_another_user_it_serves_a_minion_that_filters_and_refuses_sha1():
    with Site() as site:
        site.root.chmod(0o755)
        write_files(site.pillar, {"top.sls": "base:\n  '*': [motd]\n", "motd.sls": "motd: calm seas\n"})
        site.start_master(user="nobody", publish_signing_algorithm="PKCS1v15-SHA224")
        strict = {"encryption_algorithm": "OAEP-SHA224", "signing_algorithm": "PKCS1v15-SHA224"}
        site.enrol({"strict": {"version": "3008.4", "zmq_filtering": True, "sign_pub_messages": True, **strict}})
        assert list(site.on("strict", "pillar.ls")) == ["motd"]
        written = [path for folder in ("pki_dir", "cachedir") for path in Path(site.config[folder]).rglob("*")]
        assert {path.stat().st_uid for path in written} == {pwd.getpwnam("nobody").pw_uid}
