"""Security rules 8 and 9: a malformed or oversized frame costs its own connection and nothing else."""

import contextlib
import random
import re
import socket
from pathlib import Path

import msgpack
import pytest

from conftest import Site, saltern_only, until
from estate import write_files
from peer import GREETING, MORE, PILLAR_REQUEST, Bus, Link, Peer, exchange, frame_head, job_return, publish

pytestmark = saltern_only

MIB = 1 << 20
LIMITS = {"frame_bytes": 8 * MIB, "unverified_bytes": 8 * MIB, "frame_seconds": 3}
ODD_VALUES = [None, True, -1, 2**64 - 1, 1.5, "", "x" * 5000, b"\xff\0", [], [[None]], {}, {1: {}}]


@contextlib.contextmanager
def running(**limits):
    with Site() as site:
        write_files(site.states, {"motd": "calm seas"})
        site.start_master(saltern=LIMITS | limits)
        site.ann = Peer(site, "ann").enrolled()
        yield site


@pytest.fixture
def site():
    """A master for each test, since one that has been flooded holds its warnings back."""
    with running() as site:
        yield site


@pytest.fixture(autouse=True)
def bystander(site):
    """A connection that was there before the trouble must still be served after it."""
    with Link(site) as link:
        yield
        envelope, nonce = site.ann.envelope("_file_envs", {})
        link.send(msgpack.packb(envelope))
        assert site.ann.open(msgpack.unpackb(link.receive()), nonce) == ["base"]
    assert "panicked" not in site.log() and "internal error" not in site.log()


def peak_memory(site):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{site.master.pid}/status").read_text())[1])


def test_rule_8_truncated_and_random_requests(site):
    dice = random.Random(8)
    sign_in = {"cmd": "_auth", "id": "ann", "pub": site.ann.key.public_pem, "nonce": "0" * 32}
    sound = [site.ann.envelope("_pillar", PILLAR_REQUEST)[0], {"enc": "clear", "load": sign_in, "version": 3}]
    for _ in range(250):
        for request in map(msgpack.packb, sound):
            exchange(site, request[: dice.randrange(len(request))])
            exchange(site, dice.randbytes(dice.randrange(600)))
    assert publish(site, "ann")["load"]["minions"] == ["ann"]


def test_rule_8_any_value_in_any_field(site):
    requests = {
        "_pillar": {**PILLAR_REQUEST, "extra_minion_data": {}},
        "_return": {**job_return("req"), "out": "nested"},
        "_minion_event": {"tag": "shop", "data": {}, "pretag": None, "events": []},
        "_serve_file": {"path": "motd", "saltenv": "base", "loc": 0, "gzip": 1},
        "_file_list": {"saltenv": "base", "prefix": ""},
    }
    for value in ODD_VALUES:
        for cmd, load in requests.items():
            for field in [*load, "cmd", "id", "tok", "ts", "nonce"]:
                exchange(site, site.ann.envelope(cmd, {**load, field: value})[0])
        for field in ("enc", "load", "id", "version", "enc_algo", "sig_algo"):
            exchange(site, {**site.ann.envelope("_file_envs", {})[0], field: value})
        for field in ("tgt", "tgt_type", "fun", "arg", "jid", "user", "kwargs"):
            publish(site, "ann", **{field: value})
    assert site.ann.fetch("motd") == "calm seas"


def test_rule_8_noise_on_every_socket(site):
    dice = random.Random(88)
    places = [(socket.AF_INET, ("127.0.0.1", site.config[port])) for port in ("ret_port", "publish_port")]
    places += [(socket.AF_UNIX, f"{site.config['sock_dir']}/master_event_{end}.ipc") for end in ("pub", "pull")]
    for family, address in places:
        for start in [b"", b"GET / HTTP/1.1\r\n\r\n", GREETING[:11], GREETING] * 10:
            with socket.socket(family) as stranger, contextlib.suppress(ConnectionError):
                stranger.connect(address)
                stranger.sendall(start + dice.randbytes(dice.randrange(200)))
    with Bus(site) as bus:
        jid = publish(site, "ann")["load"]["jid"]
        assert f"salt/job/{jid}/new" in dict(bus.events())


def test_rule_9_a_frame_over_the_limit_closes_its_connection(site):
    site.ann.ask("_return", **job_return("req", "x" * 7 * MIB))
    for kind in (b"REQ", b"SUB"):
        for declared in (8 * MIB + 1, 1 << 40, 2**64 - 1):
            with Link(site, kind) as link:
                link.socket.sendall(frame_head(0, MORE) * (kind == b"REQ") + frame_head(declared))
                assert link.is_closed()
    site.await_logged("frame_bytes")


def test_rule_9_deep_nesting_and_declared_lengths_are_refused(site):
    for load in (b"\x91" * MIB, b"\x81\xa1a" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdb\xff\xff\xff\xffx"):
        assert exchange(site, b"\x82\xa3enc\xa5clear\xa4load" + load) in (None, "bad load")


def test_rule_9_half_sent_frames_stay_within_the_budget_and_minions_are_served():
    with running(frame_seconds=600) as site, contextlib.ExitStack() as links:
        before, sent = peak_memory(site), 0
        for _ in range(100):
            link = links.enter_context(Link(site))
            link.send(b"", declared=4 * MIB)
            link.socket.settimeout(0.05)
            with contextlib.suppress(TimeoutError, ConnectionError):
                for _ in range(48):
                    sent += link.socket.send(bytes(MIB // 16))
        assert site.ann.fetch("motd") == "calm seas"
        assert Peer(site, "ben").enrolled().pillar() == {}
        assert peak_memory(site) - before < 40 * MIB < sent


def test_rule_9_only_unfinished_handshakes_and_frames_time_out(site):
    with Link(site) as halting, socket.create_connection(("127.0.0.1", site.config["ret_port"]), 60) as mute:
        halting.send(b"half", declared=8)
        assert halting.is_closed()
        assert len(mute.makefile("rb").read()) < 200
    # The bystander has now been silent for longer than either.
    site.await_logged("frame_seconds")


def test_rule_9_connections_over_the_limit_are_turned_away():
    """`test_bad_connections.py` has strangers, who make room instead."""

    def connects(links, peer):
        try:
            return bool(peer.ask_on(links.enter_context(Link(site)), "_file_envs"))
        except ConnectionError:
            return False

    with running(connections=20) as site:
        peers = [Peer(site, f"web{number}").enrolled() for number in range(5)]
        with contextlib.ExitStack() as links:
            assert 10 < sum(connects(links, peer) for peer in peers * 6) <= 20
        site.await_logged("Turned away", "saltern: connections")
        with contextlib.ExitStack() as links:
            until(lambda: connects(links, site.ann), True)
        assert site.ann.fetch("motd") == "calm seas"
