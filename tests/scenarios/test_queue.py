"""Jobs that wait for minions that are away, and that they and rollouts run once whenever the master is killed."""

import random
import signal
import time
from collections import Counter

import pytest

from cluster import Cluster
from conftest import KEY_IS_PENDING, MINION_IS_READY, Site, by_minion, saltern_only, until
from estate import write_files
from steering import Trail, answer, await_busy_answer, ended, outcome, queue, show

pytestmark = saltern_only

NAMES = ["a", "b", "c"]
# Stock minions wait up to 11 s before they connect again.
EAGER = {"recon_default": 200, "recon_max": 200, "recon_randomize": False}


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.start_master()
        site.enrol({name: EAGER | {"grains": {"role": "web"}} for name in NAMES})
        yield site


def test_jobs_reach_a_minion_in_order_after_a_restart_unless_they_have_expired_or_been_cancelled(site):
    trail = Trail(site)
    site.halt("c")
    done = site.command("cmd", "--out=json", "-t", "2", "--queue-for", "1h", "*", *trail.job("sleep 1", "-1"))
    assert done.returncode == 1 and by_minion(done)["a"] == "" and "Queued as job" in done.stderr
    first = answer(site, "jobs")[0]["id"]
    assert outcome(show(site, first)) == {"status": "running", "ok": ["a", "b"], "missing": ["c"], "waiting": ["c"]}
    expired = queue(site, "c", *trail.job(word="-expired"), span="1s")
    cancelled = queue(site, "c", *trail.job(word="-cancelled"))
    unmatched = queue(site, "-C", "c and G@role:web", *trail.job(word="-unmatched"))
    last = queue(site, "-C", "c and G@kernel:Linux", *trail.job(word="-2"))
    site.master_command("jobs", "cancel", cancelled)
    site.stop_master(signal.SIGKILL)
    site.start_master()
    site.launch("c", **EAGER, grains={"role": "db"})

    assert outcome(ended(site, last)) == {"status": "done", "ok": ["c"]}
    assert [line for line in trail.lines() if line.startswith("c")] == ["c-1", "c-2"]
    assert sorted(site.runner("jobs.lookup_jid", first)) == NAMES
    assert show(site, expired)["causes"] == {"c": "the job expired first"}
    assert show(site, unmatched)["causes"] == {"c": "it does not match the target"}
    assert "no such minions" in site.command("jobs", "retry", unmatched).stderr


@pytest.mark.parametrize("target", [["c"], ["-C", "c and G@kernel:Linux"]], ids=["by id", "by grain"])
def test_a_state_job_waits_for_the_states_that_a_minion_starts_with(site, target):
    trail = Trail(site)
    write_files(site.states, {"wanted.sls": "wanted: test.nop"})
    site.halt("c")
    work = queue(site, *target, "state.apply", "wanted")
    site.launch("c", **EAGER, startup_states="sls", sls_list=[trail.held_sls()])
    await_busy_answer(site, "c", trail.held_sls())
    assert show(site, work)["waiting"] == ["c"]
    trail.release()
    assert outcome(ended(site, work)) == {"status": "done", "ok": ["c"]}


def test_what_a_busy_minion_accepts_does_not_wait(site):
    trail = Trail(site)
    write_files(site.states, {"wanted.sls": "wanted: test.nop"})
    busy = site.master_command("cmd", "--async", "a", "state.apply", trail.held_sls()).split()[-1]
    until(trail.lines, ["a"])
    for words in (["state.list_disabled"], ["state.apply", "wanted", "concurrent=True"]):
        assert ended(site, queue(site, "a", *words))["ok"] == ["a"]
    assert show(site, busy)["running"] == ["a"]
    trail.release()
    ended(site, busy)


def test_a_retry_leaves_out_a_minion_that_no_longer_matches(site):
    trail = Trail(site)
    site.on("a", "grains.set", "stage", "old")
    site.on("a", "saltutil.refresh_pillar", "wait=True")
    jid = site.master_command("cmd", "--async", "-G", "stage:old", *trail.job("false")).split()[-1]
    assert ended(site, jid)["failed"] == ["a"]
    site.on("b", "grains.set", "stage", "old")
    site.on("a", "grains.set", "stage", "new", "force=True")
    until(lambda: site.master_command("cmd", "--preview-target", "-G", "stage:old").split(), ["-", "b"])
    retried = site.command("jobs", "retry", jid)
    assert retried.returncode == 1 and "no minion answered" in retried.stdout and trail.lines() == ["a"]


def test_a_minion_with_a_new_key_does_not_get_it(site):
    trail = Trail(site)
    site.halt("c")
    work = queue(site, "c", *trail.job())
    site.key("-y", "-d", "c")
    for key in site.home("c").rglob("minion.p*"):
        key.unlink()
    site.launch("c", **EAGER)
    site.await_log("c", KEY_IS_PENDING)
    site.key("-y", "-a", "c")
    assert ended(site, work)["causes"] == {"c": "its key has changed"} and trail.lines() == []


def assert_each_ran_at_most_once(trail, works):
    """A job that was in the daemon's memory when it died is lost, and so is a return on its way. Both are failures."""
    runs = Counter(trail.lines())
    assert set(runs.values()) == {1}
    for word, found in works.items():
        assert found["status"] == "done" and sorted(found["ok"] + found["failed"]) == NAMES
        assert all(runs[name + word] for name in found["ok"])
        assert set(found["causes"].values()) <= {"it did not return"}


@pytest.mark.parametrize("kind", ["rollout", "queue"])
def test_kills_at_random_moments_run_no_minion_twice(site, kind):
    site.await_answers(*NAMES)
    trail, chance, words = Trail(site), random.Random(kind), ["-1", "-2"]
    if kind == "queue":
        works = {word: queue(site, "*", *trail.job("sleep 0.5", word)) for word in words}
    else:
        options = ["--async", "--batch", "1", "--max-fail", "100%"]
        works = {word: answer(site, "rollout", "*", *trail.job("sleep 0.5", word), *options)["id"] for word in words}
    for _ in range(3):
        ran = len(trail.lines())
        until(lambda ran=ran: len(trail.lines()) > ran or ran >= 3, True)
        time.sleep(chance.random())
        site.stop_master(signal.SIGKILL)
        site.start_master()
    assert_each_ran_at_most_once(trail, {word: ended(site, work) for word, work in works.items()})


def leader_and_other(nodes, names):
    """The other gets the minions."""
    until(lambda: any(node["leader"] for node in nodes[0].status()["nodes"]), True)
    leads = ["saltern_store_leader 1" in node.monitor.request("GET", "/metrics")[1] for node in nodes]
    leader, other = nodes if leads[0] else reversed(nodes)
    for name in names:
        other.launch(name, master=other.address, **EAGER)
    for name in names:
        other.await_log(name, MINION_IS_READY)
    other.await_answers(*names)
    return leader, other


def test_a_rollout_pauses_when_another_node_has_fetched_a_commit():
    with Cluster(2) as cluster:
        repo = cluster.nodes[0].git_repo("states")
        repo.commit({"a.sls": ""})
        gitfs = {"fileserver_backend": ["roots", "gitfs"], "gitfs_remotes": [repo.url], "gitfs_update_interval": 3600}
        leader, other = leader_and_other(cluster.start(auto_accept=True, **gitfs).nodes, NAMES[:2])
        trail = Trail(cluster.nodes[0])
        work = answer(leader, "rollout", "*", "state.apply", trail.held_sls(), "--async", "--batch", "1")["id"]
        until(trail.lines, ["a"])
        new = repo.commit({"a.sls": "a: test.nop"})
        other.config["gitfs_update_interval"] = 1
        other.write_config()
        other.master_command("reload")
        until(lambda: [node["remotes"][0]["commit"] for node in leader.status()["nodes"]].count(new), 1)
        trail.release()
        until(lambda: outcome(show(leader, work)), {"status": "paused", "ok": ["a"], "waiting": ["b"]})
        leader.master_command("jobs", "resume", work)
        assert ended(leader, work)["ok"] == NAMES[:2]


def test_a_rollout_and_a_queued_job_outlive_their_node():
    with Cluster(2) as cluster:
        leader, other = leader_and_other(cluster.start(auto_accept=True).nodes, NAMES)
        trail = Trail(other)
        rollout = answer(leader, "rollout", "*", *trail.held_job(), "--async", "--batch", "1")["id"]
        until(trail.lines, ["a"])
        other.halt("c")
        queued = queue(leader, "*", *trail.job(word="-queued"))
        until(lambda: show(other, queued)["ok"], ["a", "b"])
        leader.kill()
        other.launch("c", master=other.address, **EAGER)
        assert ended(other, queued)["ok"] == NAMES
        trail.release()
        assert ended(other, rollout)["ok"] == NAMES
        assert sorted(trail.lines()) == sorted(name + word for name in NAMES for word in ("", "-queued"))
