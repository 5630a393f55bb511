"""A bad day on the ports. All strangers have the real minion's address, which is the hardest case."""

import contextlib
import ctypes
import random
import resource
import socket
import struct
from pathlib import Path

import msgpack
import pytest

from bad_day import MIB, REAL, CappedSite, allow_many_sockets, connect, flood, unique
from conftest import saltern_only, until
from estate import write_files
from peer import COMMAND, GREETING, MORE, Bus, Link, exchange, frame_head, job_return, publish
from swarm import ALGORITHMS

pytestmark = saltern_only

CONNECTIONS, CROWD = 2500, 3000
LIMITS = {
    "connections": CONNECTIONS,
    "pending_keys": 300,
    "sign_in_queue_bytes": 64 << 10,
    "unverified_bytes": 8 * MIB,
    "subscriber_backlog_bytes": 4 * MIB,
    "listener_backlog_bytes": 4 * MIB,
    # No test may pass by waiting for this.
    "frame_seconds": 3600,
}
SO_ATTACH_FILTER = 26


def handshake(kind):
    ready = b"\x05READY\x0bSocket-Type" + struct.pack(">I", len(kind)) + kind
    return GREETING + frame_head(len(ready), COMMAND) + ready


REQUESTER, SUBSCRIBER = handshake(b"REQ") + frame_head(0, MORE), handshake(b"SUB") + b"\x00\x01\x01"


@pytest.fixture(scope="module")
def site():
    allow_many_sockets()
    with CappedSite(96 * MIB, **LIMITS) as site:
        site.start_master()
        site.enrol({REAL: {}})
        site.ann = site.peer("ann")
        yield site


@pytest.fixture
def crowd(site):
    """Holds a test's connections. When they close, the master must let go of them all."""
    with contextlib.ExitStack() as stack:
        yield stack
    until(lambda: len(list(site.process_file("fd").iterdir())) < 100, True)


def assert_newcomers_get_in(site):
    newcomer = site.peer(unique())
    assert newcomer.pillar(grains={"long": "x" * 20_000}) == {"sea": "calm"}
    with Link(site, b"SUB") as subscriber:
        subscriber.ping()
        assert newcomer.fetch("motd") == "calm seas"
        publish(site, newcomer.id)
        assert subscriber.receive()


@pytest.mark.parametrize(
    ("port", "opening"),
    [
        pytest.param("ret_port", b"", id="nothing"),
        pytest.param("ret_port", handshake(b"REQ"), id="a_handshake"),
        pytest.param("publish_port", SUBSCRIBER, id="a_subscription"),
    ],
)
def test_more_idle_connections_than_the_limit_lock_nobody_out(site, crowd, port, opening):
    before, sign_ins = site.hits("connections"), site.metric('sign_ins_total{result="accepted"}')
    for _ in range(CROWD):
        connect(crowd, site.config[port], opening)
    until(lambda: site.hits("connections") - before >= CROWD - CONNECTIONS, True)
    site.await_line("has proved nothing", "saltern: connections")
    site.assert_served()
    # It would have signed in again had it lost its subscription.
    assert site.metric('sign_ins_total{result="accepted"}') == sign_ins
    assert_newcomers_get_in(site)


def test_one_minion_cannot_take_all_connections(site, crowd):
    before, opening = site.hits("connections"), msgpack.packb(site.ann.envelope("_file_envs", {})[0])
    for _ in range(CROWD):
        link = crowd.enter_context(Link(site))
        link.send(opening)
        link.receive()
    assert site.hits("connections") - before >= CROWD - CONNECTIONS
    site.assert_served()


@pytest.mark.parametrize("declared", [64 << 10, 50 * MIB], ids=["short", "long"])
def test_thousands_of_half_frames(site, crowd, declared):
    before, proven = site.hits("unverified_bytes"), crowd.enter_context(Link(site))
    assert site.ann.ask_on(proven, "_file_envs") == ["base"]
    # Buffers for all of them would take more than the cap.
    for _ in range(2000):
        connect(crowd, site.config["ret_port"], REQUESTER + frame_head(declared) + bytes(32 << 10))
    assert site.ann.ask_on(proven, "_return", **job_return("req", "x" * MIB)) is None
    assert site.ann.pillar(grains={"long": "x" * 20_000}) == {"sea": "calm"}
    site.assert_served()
    write_files(site.states, {"long": "x" * 200_000})
    assert site.on(REAL, "cp.get_file_str", "salt://long") == "x" * 200_000
    # None of that has waited for the crowd to be closed.
    assert site.hits("unverified_bytes") - before < 1900
    until(lambda: site.hits("unverified_bytes") > before, True)


def test_thousands_of_connections_with_garbage(site, crowd):
    dice = random.Random(7)
    for _ in range(2000):
        port, start = dice.choice(["ret_port", "publish_port"]), dice.choice([b"", GREETING, REQUESTER, SUBSCRIBER])
        connect(crowd, site.config[port], start + dice.randbytes(dice.randrange(2000)))
    site.assert_served()
    assert site.hits("small_frame_bytes") > 0


def test_frames_that_declare_a_terabyte(site, crowd):
    before = site.hits("frame_bytes")
    for _ in range(1000):
        connect(crowd, site.config["ret_port"], REQUESTER + frame_head(1 << 40) + bytes(1000))
    until(lambda: site.hits("frame_bytes") - before, 1000)
    site.assert_served()


def test_deeply_nested_msgpack_in_clear_and_sealed(site):
    nested = []
    for _ in range(400):
        nested = [nested]
    assert exchange(site, site.ann.envelope("_return", job_return("req", nested))[0]) == "bad load"
    for load in (b"\x91" * 20 * MIB, b"\x81\xa1a" * MIB):
        assert exchange(site, b"\x82\xa3enc\xa5clear\xa4load" + load) == "bad load"
    assert site.hits("msgpack_depth") == 3
    site.await_logged("nested deeper than 256 levels")
    site.assert_served()


def test_a_flood_of_sign_ins_under_new_ids(site):
    def sign_in():
        load = {"cmd": "_auth", "id": unique(), "pub": site.ann.key.public_pem, "nonce": unique(), **ALGORITHMS}
        return {"enc": "clear", "load": load, "version": 3}

    with flood(site, sign_in, connections=1000):
        site.await_logged("saltern: pending_keys", "saltern: sign_in_queue_bytes")
        # The full queue sheds the flood's, never these.
        for _ in range(100):
            assert "aes" in site.ann.sign_in()
        assert site.salt_call(REAL, "pillar.get", "sea") == "calm"
        site.assert_served()
    assert len(list(Path(site.config["pki_dir"], "minions_pre").iterdir())) == LIMITS["pending_keys"]
    assert site.hits("pending_keys") > 0


def test_subscribers_and_listeners_that_never_read(site, crowd):
    for _ in range(50):
        connect(crowd, site.config["publish_port"], SUBSCRIBER)
        crowd.enter_context(socket.socket(socket.AF_UNIX)).connect(f"{site.config['sock_dir']}/master_event_pub.ipc")
    until(lambda: site.metric('connections{kind="subscriber"}'), 51)
    with Bus(site) as bus:
        for _ in range(12):
            jid = publish(site, REAL, fun="test.arg_type", arg=["x" * 900_000])["load"]["jid"]
            until(lambda tag=f"salt/job/{jid}/ret/{REAL}": tag in dict(bus.events()), True)
        # More than the cap, were it kept for them.
        for number in range(200):
            bus.fire("bulk", {"number": number, "filler": bytes(900_000)})
            assert [data["number"] for tag, data in bus.events() if tag == "bulk"] == [number]
    until(lambda: [site.hits(f"{reader}_backlog_bytes") for reader in ("subscriber", "listener")], [50, 50])
    site.assert_served()


def test_a_crowd_on_the_metrics_port_does_not_keep_monitors_out(site, crowd):
    for _ in range(1000):
        connect(crowd, site.metrics_port)
    assert site.hits("metrics_connections") > 900
    connect(crowd, site.metrics_port, b"GET / HTTP/1.1\r\nlong: " + b"x" * 20_000)
    until(lambda: site.hits("metrics_head_bytes"), 1)


def test_other_fixed_limits_are_named_and_counted(site):
    site.ann.ask("_minion_event", tag="x" * 5000, data={})
    exchange(site, {"enc": "clear", "load": {"cmd": "_auth", "pub": "x" * 70_000}, "version": 3})
    before = site.hits("request_fields")
    exchange(site, {str(number): 0 for number in range(300)})
    assert [site.hits("event_tag_bytes"), site.hits("sign_in_bytes"), site.hits("request_fields") - before] == [1, 1, 1]
    site.await_line("from ann", "longer than 4096 bytes")
    site.await_logged("longer than 65536 bytes")


def test_running_out_of_descriptors(site, crowd):
    usual = resource.prlimit(site.master.pid, resource.RLIMIT_NOFILE)
    crowd.callback(resource.prlimit, site.master.pid, resource.RLIMIT_NOFILE, usual)
    resource.prlimit(site.master.pid, resource.RLIMIT_NOFILE, (600, usual[1]))
    for _ in range(1000):
        connect(crowd, site.config["ret_port"], handshake(b"REQ"))
    site.await_logged("Too many open files")
    site.assert_served()
    assert_newcomers_get_in(site)
    assert site.hits("open_files") > 0
    assert site.metric('returns_total{result="not_stored"}') == 0


def vanish(end):
    """From now on the socket drops every packet, so its peer gets no answer, not even a reset."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    end.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop_all)))


def test_peers_that_vanish_without_closing(site, crowd):
    site.restart_master(saltern=site.config["saltern"] | {"keepalive_seconds": 3})
    quiet = crowd.enter_context(Link(site))
    for kind in [b"REQ", b"SUB"] * 100:
        link = crowd.enter_context(Link(site, kind))
        # Nothing may be left unacknowledged, or the kernel would go on sending it.
        link.ping()
        link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        vanish(link.socket)
    # The subscribers now have a job that they do not acknowledge, and the others are idle.
    site.assert_served()
    until(lambda: site.hits("keepalive_seconds"), 200)
    site.await_logged("vanished", "saltern: keepalive_seconds")
    assert site.ann.ask_on(quiet, "_file_envs") == ["base"]
