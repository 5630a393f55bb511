"""What the daemon does on SIGTERM, SIGUSR1 and SIGUSR2, and under a flood of warnings."""

import signal
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from conftest import Site, saltern_only, until
from estate import write_files
from peer import Link, Peer, publish

pytestmark = saltern_only


@pytest.fixture
def site():
    with Site() as site:
        site.mark = site.root / "rendering"
        slow = f"a: x{{{{ salt['cmd.run']('touch {site.mark}; sleep 1', python_shell=True) }}}}"
        write_files(site.pillar, {"top.sls": "base: {'*': [a]}", "a.sls": slow})
        site.start_master()
        yield site


def test_a_request_that_was_taken_is_answered_before_the_end(site):
    with ThreadPoolExecutor(1) as pool:
        pillar = pool.submit(Peer(site, "ann").enrolled().pillar)
        until(site.mark.exists, True)
        site.stop_master()
    assert pillar.result() == {"a": "x"}


def test_the_user_signals_report_and_end_nothing(site):
    ann = Peer(site, "ann").enrolled()
    site.master.process.send_signal(signal.SIGUSR1)
    site.master.process.send_signal(signal.SIGUSR2)
    site.await_logged("The work under way", "'render'", "'healer'", "SIGUSR2 has no effect")
    assert ann.pillar() == {"a": "x"}


def test_a_second_report_in_one_second_gets_a_file_of_its_own(monkeypatch):
    with Site() as site:
        monkeypatch.setenv("TMPDIR", str(site.root))
        site.start_master()
        Peer(site, "ann").enrolled()

        def reports():
            return sum("The work under way" in file.read_text() for file in site.root.glob("salt-debug-*.log"))

        for count in (1, 2, 3):
            site.master.process.send_signal(signal.SIGUSR1)
            until(reports, count)


def test_a_flood_of_refusals_hides_no_other_senders_and_is_counted(site):
    def refused(source, ids):
        with Link(site, source=source) as link:
            for name in ids:
                link.send(msgpack.packb({"enc": "clear", "load": {"cmd": "_auth", "id": name, "pub": "no key"}}))
                link.receive()

    refused("127.0.0.2", [f"flood{number}" for number in range(1000)])
    refused("127.0.0.3", ["honest"])
    site.await_logged("honest", "were left out")
    assert site.log().count("flood") < 500


def test_a_flood_hides_no_user_or_known_minion_at_the_same_address():
    with Site() as site:
        site.start_master(publisher_acl_blacklist={"modules": ["cmd.*"]})
        Peer(site, "known").enrolled()
        for number in range(300):
            publish(site, "*", fun=f"cmd.flood{number}")
        publish(site, "*", fun="cmd.run", user="sudo_bob")
        with Link(site) as link:
            for name in [*(f"flood{number}" for number in range(300)), "known"]:
                link.send(msgpack.packb({"enc": "clear", "load": {"cmd": "_auth", "id": name, "pub": "no key"}}))
                link.receive()
        site.await_logged("Refused a job of sudo_bob", "Refused the sign-in of 'known'", "were left out")
