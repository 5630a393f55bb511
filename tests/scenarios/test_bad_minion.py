"""One accepted minion sends too much. It is slowed or refused, by name; the real minion is not."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from bad_day import MIB, REAL, CappedSite, allow_many_sockets, flood
from conftest import PATIENCE, saltern_only, until
from estate import write_files
from peer import PILLAR_REQUEST, Bus, Link, Refused, job_return, publish

pytestmark = saltern_only

HEADROOM = 160 * MIB
BULK = "x" * 500_000


@pytest.fixture(scope="module")
def site():
    allow_many_sockets()
    with CappedSite(HEADROOM, job_cache_bytes=8 * MIB, minion_bytes_per_second=MIB // 4) as site:
        site.start_master()
        site.enrol({REAL: {}})
        yield site
        assert not [line for line in site.log().splitlines() if "(saltern: " in line and f" {REAL}:" in line]


def flood_by(site, minion_id, cmd, load, connections):
    peer = site.peer(minion_id)
    return flood(site, lambda: peer.envelope(cmd, load)[0], connections)


@contextlib.contextmanager
def pausing_listener(site):
    """It reads nothing meanwhile, and must then still get all that was fired."""
    with Bus(site) as bus:
        yield
        assert any(tag.endswith(f"/ret/{REAL}") for tag, _ in bus.events())


def test_a_flood_of_events_cuts_off_no_listener(site):
    with pausing_listener(site), flood_by(site, "chatty", "_minion_event", {"tag": "noise", "data": BULK}, 150):
        site.await_line("Slowing chatty", "events", "saltern: minion_bytes_per_second")
        site.await_line("Refused '_minion_event' from chatty", "saltern: minion_bytes_per_second")
        site.assert_served()
    assert site.hits("minion_bytes_per_second") > 0


def test_a_batch_that_grows_on_its_way_to_the_bus(site):
    # 2 MB that would make 400 MB of events.
    batch = {"pretag": "p" * 4000, "events": [{"tag": "t", "data": {}}] * 100_000}
    with pausing_listener(site):
        assert site.peer("batcher").ask("_minion_event", **batch) is False
        site.assert_served()
    site.await_line("from batcher", "saltern: minion_bytes_per_second")


def test_a_minion_that_waits_for_its_replies_is_slowed_and_loses_nothing(site):
    steady = site.peer("steady")
    with Bus(site) as bus:
        for number in range(200):
            assert steady.ask("_minion_event", tag="noise", data=BULK, number=number) is None
            assert [data["number"] for tag, data in bus.events() if tag == "noise"] == [number]
            if "Slowing steady" in site.log():
                break
    assert "Slowing steady" in site.log()


def test_a_flood_of_returns_pushes_out_no_other_job(site):
    jid = publish(site, REAL)["load"]["jid"]
    kept = site.job_folder(jid) / REAL / "return.p"
    until(kept.exists, True)
    with flood_by(site, "eager", "_return", job_return("req", BULK), 100):
        site.await_line("Refused '_return' from eager", "saltern: minion_bytes_per_second")
        site.await_line("oldest returns of eager", "saltern: job_cache_bytes")
        site.assert_served()
    assert kept.exists()
    assert "oldest jobs" not in site.log()


def test_a_flood_of_mine_data(site):
    with flood_by(site, "miner", "_mine", {"data": {"ore": BULK}}, 100):
        site.await_line("Refused '_mine' from miner", "saltern: minion_bytes_per_second")
        assert site.on(REAL, "mine.send", "test.ping") is True
        until(lambda: site.on(REAL, "mine.get", REAL, "test.ping"), {REAL: True})
        site.assert_served()


def test_a_mine_of_millions_of_names(site):
    # An index of the names would take more than the cap.
    assert site.peer("namer").ask("_mine", data=dict.fromkeys(map("{:x}".format, range(3_700_000)))) is False
    site.await_line("from namer", "saltern: mine_bytes")
    site.assert_served()


def test_a_flood_of_pillar_requests(site):
    slow = "{% if grains.slow is defined %}{% for _ in range(50000) %}{% endfor %}{% endif %}"
    write_files(site.pillar, {"sea.sls": f"{slow}sea: calm\n"})
    load = {**PILLAR_REQUEST, "grains": {"slow": "x" * 50_000}}
    with flood_by(site, "needy", "_pillar", load, 1000):
        site.await_line("Refused '_pillar' from needy", "saltern: minion_requests")
        site.assert_served()
    assert site.hits("minion_requests") > 0


def test_100_mb_of_grains(site):
    grainy = site.peer("grainy")
    envelope, nonce = grainy.envelope("_pillar", {**PILLAR_REQUEST, "grains": {"sand": "x" * 100_000_000}})
    request = msgpack.packb(envelope)

    def ask():
        with Link(site) as link:
            link.send(request)
            return grainy.open(msgpack.unpackb(link.receive()), nonce)

    # Room for one such request, sealed and opened, and for `unverified_bytes`; not for three.
    site.cap(HEADROOM + 320 * MIB)
    with ThreadPoolExecutor(3) as pool:
        pillars = [pool.submit(ask) for _ in range(3)]
        site.assert_served()
        for pillar in pillars:
            assert isinstance(pillar.exception(PATIENCE), Refused)
    site.await_line("_pillar from grainy", "saltern: grains_bytes")
    assert not list(site.cachedir.glob("*/grainy/data.p")) + list(site.cachedir.glob("grains/grainy.p"))
    assert site.hits("grains_bytes") == 3
    assert grainy.pillar() == {"sea": "calm"}


def test_the_cap_ends_a_master_that_passes_it():
    """Or no test of a bad day would say anything about memory."""
    with CappedSite(16 * MIB) as site:
        site.start_master()
        with Link(site) as link, contextlib.suppress(ConnectionError):
            link.send(bytes(64 * MIB))
        assert site.master.process.wait(PATIENCE) != 0
        assert "memory allocation" in site.log()
