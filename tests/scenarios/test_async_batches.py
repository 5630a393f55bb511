"""Salt 3008's `salt --async --batch` publishes the first batch, and leaves the rest to the master."""

import time

import pytest

from conftest import Site, saltern_only, until
from peer import Bus
from steering import ended, show

RELEASE = "3008.4"
IDS = ["a", "b", "c"]


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        if site.stock_version:
            site.master_kind = f"stock:{RELEASE}"
        site.start_master(saltern={"salt_version": RELEASE})
        site.enrol({name: {"version": RELEASE} for name in IDS})
        yield site


def salt(site, *args):
    done = site.stock("salt", "-t", "60", *args, version=RELEASE)
    assert done.returncode == 0, done.stdout + done.stderr


def start_run(site, name, last_words="true", *flags):
    """Each minion adds a line to a file, and waits at a gate. Gives those two paths and the run's id."""
    log, gate = site.out / name, site.out / f"{name}-gate"
    script = f"echo ran >> {log}; for i in $(seq 1800); do [ -e {gate} ] && break; sleep 0.1; done; {last_words}"
    salt(site, "--async", "--batch", "1", *flags, "*", "cmd.run", script, "python_shell=True")
    site.await_file(log)
    (run,) = site.runner("batch.list_active")
    return log, gate, run["jid"]


def status(site, jid, *fields):
    return [site.runner("batch.status", jid)[field] for field in fields]


def test_every_batch_runs_once_even_across_a_restart(site):
    log, gate, jid = start_run(site, "whole")
    assert status(site, jid, "total", "active", "pending") == [3, 1, 2]
    # Salt's own master does not finish a run that it was restarted in.
    if not site.stock_version:
        site.restart_master()
    with Bus(site) as bus:
        gate.touch()
        until(lambda: site.runner("batch.list_active"), [])
        tags = [tag for tag, _ in bus.events() if tag.startswith("salt/batch/")]
    assert set(tags[:-1]) == {f"salt/batch/{jid}/progress"} and tags[-1] == f"salt/batch/{jid}/complete"
    assert log.read_text().split() == ["ran"] * 3
    assert sorted(site.runner("jobs.lookup_jid", jid)) == IDS


@saltern_only
def test_after_a_restart_no_batch_is_sent_before_its_minions_are_back(site):
    log, gate, jid = start_run(site, "late", "true", "--batch-wait", "5")
    gate.touch()
    until(lambda: status(site, jid, "active", "pending"), [0, 2])
    site.stop_master()
    time.sleep(5)
    site.start_master()
    until(lambda: site.runner("batch.list_active"), [], 120)
    assert log.read_text().split() == ["ran"] * 3


@pytest.mark.parametrize("reason", ["stop", "failhard"])
def test_a_run_that_is_halted_sends_no_further_batch(site, reason):
    log, gate, jid = start_run(site, reason, "false", *["--failhard"] * (reason == "failhard"))
    if reason == "stop":
        site.runner("batch.stop", jid)
    gate.touch()
    until(lambda: status(site, jid, "halted", "halted_reason", "pending"), [True, reason, 2])
    site.await_answers(*IDS)
    assert log.read_text().split() == ["ran"]


def test_minions_tell_of_the_start_if_asked(site):
    with Bus(site) as bus:
        salt(site, "--start-event", "*", "test.ping")
        site.salt("a", "test.ping", "--start-event")
        site.salt("b", "test.ping")
        assert sorted(tag.split("/")[-1] for tag, _ in bus.events() if "/start/" in tag) == ["a", *IDS]


@saltern_only
def test_jobs_shows_a_run_under_its_id_and_cancels_it(site):
    log, gate, jid = start_run(site, "steered", "false")
    assert show(site, jid)["kind"] == "batch"
    site.master_command("jobs", "cancel", jid)
    gate.touch()
    found = ended(site, jid)
    assert (found["status"], len(found["failed"]), len(found["skipped"])) == ("cancelled", 1, 2)
    assert log.read_text() == "ran\n"
