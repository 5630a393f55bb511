"""The master under test with `order_masters`, above a stock `salt-syndic` and a stock master."""

import os
import time

import pytest

from api import file_users
from conftest import Site, by_minion, saltern_only, until
from estate import DEFAULT_SALT, write_files
from steering import answer
from syndics import start_lower, start_syndic

RIGHTS = {"root": [".*"], "ann": [{"web": ["test.ping"]}], "bob": [{"G@role:front": ["test.ping"]}]}


@pytest.fixture(scope="module")
def upper():
    with Site() as upper, Site(f"stock:{DEFAULT_SALT}") as lower:
        upper.configure_api()
        upper.config["external_auth"] = file_users(upper.root, dict.fromkeys(RIGHTS, "x"), RIGHTS)
        upper.config["netapi_enable_clients"] = ["local", "local_batch"]
        if os.environ.get("LAB_STORE"):
            upper.config["saltern"] = {"syndics": ["branch"]}
        upper.start_master(order_masters=True, syndic_wait=3, gather_job_timeout=3, zmq_filtering=True)
        upper.start_api()
        start_lower(lower, upper)
        upper.enrol({"head": {"grains": {"role": "office"}, "zmq_filtering": True}})
        lower.enrol({"web": {"grains": {"role": "front"}}, "db": {"grains": {"role": "back"}}})
        start_syndic(lower, upper, "branch", zmq_filtering=True)
        until(lambda: upper.key_states("branch"), ["minions_pre"])
        upper.key("-y", "-a", "branch")
        until(lambda: upper.answering("web", "db", wait=5), ["db", "web"])
        upper.lower = lower
        yield upper


@pytest.mark.parametrize("command", ["own", "stock"])
def test_a_command_hears_the_minions_on_both_levels_and_not_the_syndic(upper, command):
    def salt(*args):
        run = upper.cli if command == "own" else upper.stock
        done = run("salt", "--out=json", *args)
        assert done.returncode == 0, done.stdout + done.stderr
        return by_minion(done)

    assert salt("-t", "2", "*", "test.ping") == {"head": True, "web": True, "db": True}
    # Nothing matches up here, and the job outlasts both the time-out and syndic_wait.
    assert salt("-t", "2", "-G", "role:front", "test.sleep", "10") == {"web": True}
    assert salt("-t", "20", "-b", "1", "-L", "web,db,head", "test.echo", "x") == {"web": "x", "db": "x", "head": "x"}


def test_a_target_that_matches_nobody_is_an_error(upper):
    done = upper.cli("salt", "-t", "1", "nobody", "test.ping")
    assert (done.returncode, done.stderr.strip()) == (2, "ERROR: No return received")


def test_the_job_cache_has_the_minions_and_returns_from_below(upper):
    write_files(upper.lower.states, {"broken.sls": "fault: test.fail_without_changes"})
    events = upper.watch_events("web")
    jid = upper.cli("salt", "--async", "-C", "web or db", "state.sls", "broken").stdout.split()[-1]
    until(lambda: sorted(upper.runner("jobs.list_job", jid)["Result"]), ["db", "web"])
    job = upper.runner("jobs.list_job", jid)
    assert (job["Function"], job["Target"], job["Minions"]) == ("state.sls", "web or db", ["db", "web"])
    assert {(result["retcode"], result["out"]) for result in job["Result"].values()} == {(2, "highstate")}
    assert events.wait(f"salt/job/{jid}/ret/db")["fun_args"] == ["broken"]
    assert events.wait(f"salt/job/{jid}/sub/db/error/state.sls")["id"] == "db"


def test_jobs_and_events_that_begin_below_come_up(upper):
    events = upper.watch_events("web")
    jid = upper.lower.cli("salt", "--async", "db", "event.send", "backup/done", "size=3").stdout.split()[-1]
    for tag in ("backup/done", "syndic/branch/backup/done"):
        assert [(event["id"], event["data"]["size"]) for event in [events.wait(tag)]] == [("db", 3)]
    until(lambda: upper.runner("jobs.lookup_jid", jid), {"db": True})
    assert upper.runner("jobs.list_job", jid)["Target"] == "db"
    assert not events.find(f"salt/job/{jid}/new")


def test_the_api_and_runners_reach_below(upper):
    token = upper.api.login("root", "x")["token"]
    job = {"tgt": "role:front", "tgt_type": "grain", "fun": "test.echo", "arg": ["x"]}
    assert upper.api.call(token, client="local", **job) == {"web": "x"}
    assert upper.api.request("POST", "/", [{"client": "local_batch", "batch": "1", **job}], token)[1] == {
        "return": [{"web": "x"}]
    }
    assert upper.runner("manage.up", "tgt=[hw]e*") == ["head", "web"]


@saltern_only
def test_a_rollout_reaches_below(upper):
    found = answer(upper, "rollout", "-C", "G@role:front or G@role:office", "test.ping", "--batch", "1")
    assert (found["status"], found["ok"]) == ("done", ["head", "web"])


@saltern_only
def test_a_limited_user_reaches_only_their_own_minions_below(upper):
    def as_ann(*args):
        return upper.cli("salt", "--out=json", "-a", "file", "--username=ann", "--password=x", *args, "test.ping")

    assert by_minion(as_ann("web")) == by_minion(as_ann("-G", "role:front")) == {"web": True}
    assert "Authorization error" in as_ann("head").stderr
    refused = as_ann("-G", "role:back")
    assert refused.returncode == 1 and "a master below the syndic branch refused" in refused.stderr
    assert by_minion(refused) == {}
    token = upper.api.login("ann", "x")["token"]
    status, body = upper.api.request(
        "POST", "/", [{"client": "local_batch", "batch": "1", "tgt": "db", "fun": "test.ping"}], token
    )
    assert status != 200 and "refused" in str(body)


@saltern_only
def test_a_minion_with_its_syndics_id_is_reached_by_a_limited_user_and_missed_when_silent(upper):
    upper.lower.enrol({"branch": {"grains": {"role": "front"}}})
    login = ["-a", "file", "--username=bob", "--password=x"]
    assert upper.salt(*login, "-G", "role:front", "test.ping") == {"web": True, "branch": True}
    upper.lower.halt("branch")
    assert upper.salt("branch", "test.ping", code=1, wait=1)["branch"].startswith("Minion did not return")


def test_a_silent_minion_below_is_reported(upper):
    upper.lower.halt("db")
    began = time.monotonic()
    results = upper.salt("-C", "web or db", "test.ping", code=1, wait=1)
    assert results["web"] is True and results["db"].startswith("Minion did not return")
    assert time.monotonic() - began > upper.config["syndic_wait"]
