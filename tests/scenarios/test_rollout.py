"""Rollouts, and `master jobs` for them, for plain jobs, batch runs and orchestrations."""

import json
import os
import shlex
import signal
import subprocess

import pytest

from api import file_users
from conftest import PATIENCE, Site, saltern_only, until
from estate import write_files
from peer import Peer, in_clear
from steering import Trail, answer, await_busy_answer, ended, outcome, show

pytestmark = saltern_only

WEB = ["web1", "web2", "web3", "web4"]
RIGHTS = {"ann": [{"web[12]": ["cmd.run", "state.apply"]}], "bob": ["test.ping"], "eve": ["@jobs"]}


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.repo = site.git_repo("states")
        site.repo.commit({"a.sls": "a: test.nop"})
        site.config.update(fileserver_backend=["roots", "gitfs"], gitfs_remotes=[site.repo.url])
        site.configure_api()
        users = file_users(site.root, dict.fromkeys(RIGHTS, "secret"), RIGHTS)
        site.start_master(external_auth=users, netapi_enable_clients=["runner"])
        site.enrol({"web1": {}, "web2": {"version": "3008.4"}, "web3": {"version": "3006.29"}, "web4": {}})
        Peer(site, "away").file_key()
        yield site


def start(site, *words):
    started = answer(site, "rollout", "--async", *words)
    assert list(started) == ["id"]
    return started["id"]


def rollout(site, *words, code):
    done = site.command("rollout", "--out", "json", *words)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def background(site, *words):
    argv = [site.master_kind, "-c", str(site.conf_dir), *words]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def latest(site, kind):
    return next((work for work in answer(site, "jobs") if work["kind"] == kind), None)


def test_a_rollout_goes_wave_by_wave_under_one_id_and_names_who_was_away(site):
    trail = Trail(site)
    found = rollout(site, "*", *trail.job(), "--canary", "1", "--batch", "50%", code=0)
    assert outcome(found) == {"status": "done", "ok": WEB, "missing": ["away"]}
    assert [sorted(wave) for wave in (trail.lines()[:1], trail.lines()[1:3])] == [WEB[:1], WEB[1:3]]
    assert sorted(site.runner("jobs.lookup_jid", found["id"])) == WEB
    assert answer(site, "jobs")[0]["id"] == found["id"]
    site.await_logged(f"root started the rollout {found['id']}")


def test_a_canary_or_too_many_failures_stop_it_and_a_retry_takes_just_those(site):
    trail = Trail(site)
    found = rollout(site, "web*", *trail.job("false"), "--canary", "1", "--max-fail", "3", code=1)
    assert outcome(found) == {"status": "stopped", "failed": WEB[:1], "skipped": WEB[1:]}

    trail = Trail(site)
    job = trail.job(f"test $ID = web1 -o -e {trail.gate}")
    found = rollout(site, "web*", *job, "--batch", "1", "--max-fail", "25%", code=1)
    assert outcome(found) == {"status": "stopped", "ok": ["web1"], "failed": ["web2", "web3"], "skipped": ["web4"]}
    assert site.master_command("jobs", "show", found["id"], "--ids") == "web2,web3\n"
    trail.release()
    assert outcome(answer(site, "jobs", "retry", found["id"], "--failed")) == {"status": "done", "ok": ["web2", "web3"]}
    assert answer(site, "jobs", "retry", found["id"], "--skipped")["ok"] == ["web4"]
    assert trail.lines() == ["web1", "web2", "web3", "web2", "web3", "web4"]


def test_a_check_that_gives_false_fails_its_minion(site):
    found = rollout(site, "web*", "test.true", "--batch", "1", "--check", "match.glob 'web[12]'", code=1)
    assert outcome(found) == {"status": "stopped", "ok": WEB[:2], "failed": ["web3"], "skipped": ["web4"]}
    assert found["causes"] == {"web3": "the check failed: it gave False"}


def test_no_check_is_started_after_a_cancellation(site):
    trail, checks = Trail(site), Trail(site)
    work = start(site, "web[12]", *trail.held_job(), "--batch", "1", "--check", shlex.join(checks.job()))
    until(trail.lines, ["web1"])
    site.master_command("jobs", "cancel", work)
    trail.release()
    found = ended(site, work)
    assert outcome(found) == {"status": "cancelled", "ok": ["web1"], "skipped": ["web2"]}
    assert (found["reason"], checks.lines()) == ("by root; 1 ran and had no check", [])


def test_a_kill_ends_a_check_too(site):
    checks = Trail(site)
    work = start(site, "web1", "test.true", "--check", shlex.join(checks.job("sleep 1000")))
    until(checks.lines, ["web1"])
    site.master_command("jobs", "cancel", work, "--kill")
    assert outcome(ended(site, work)) == {"status": "cancelled", "failed": ["web1"]}


def test_it_pauses_resumes_and_is_cancelled(site):
    trail = Trail(site)
    work = start(site, "web*", *trail.held_job(), "--batch", "1")
    until(trail.lines, ["web1"])
    site.master_command("jobs", "pause", work)
    trail.release()
    until(lambda: outcome(show(site, work)), {"status": "paused", "ok": ["web1"], "waiting": WEB[1:]})
    trail.gate.unlink()
    site.master_command("jobs", "resume", work)
    until(trail.lines, WEB[:2])
    site.master_command("jobs", "cancel", work, "--kill")
    assert outcome(ended(site, work)) == {"status": "cancelled", "ok": ["web1"], "failed": ["web2"], "skipped": WEB[2:]}
    assert "it is cancelled" in site.command("jobs", "resume", work).stderr
    site.await_logged(*(f"root {done} the rollout {work}" for done in ("paused", "resumed", "cancelled")))


@pytest.mark.parametrize(
    ("ref", "words", "status"), [("branch", [], "paused"), ("tag", [], "paused"), ("tag", ["--follow-commits"], "done")]
)
def test_a_new_commit_pauses_a_rollout_of_states_unless_it_follows_commits(site, ref, words, status):
    trail = Trail(site)
    work = start(site, "web[12]", "state.apply", trail.held_sls(), "--batch", "1", *words)
    until(trail.lines, ["web1"])
    site.master_command("jobs", "pause", work)
    site.repo.git(ref, f"{ref}-{status}")
    site.runner("fileserver.update")
    site.master_command("jobs", "resume", work)
    trail.release()
    until(lambda: show(site, work)["status"], status)
    if status == "paused":
        assert "commits have changed" in show(site, work)["reason"] and trail.lines() == ["web1"]
        site.master_command("jobs", "resume", work)
    assert ended(site, work)["ok"] == WEB[:2]


def test_a_job_that_a_minion_keeps_until_another_run_has_ended_is_waited_for(site):
    trail = Trail(site)
    sls = trail.held_sls()
    site.master_command("cmd", "--async", "web[12]", "state.apply", sls)
    until(lambda: sorted(trail.lines()), WEB[:2])
    work = start(site, "web1", "state.apply", "a", "queue=True")
    plain = site.master_command("cmd", "--async", "web2", "state.apply", "a", "queue=True").split()[-1]
    await_busy_answer(site, "web1", sls)
    assert (show(site, work)["running"], show(site, plain)["running"]) == (["web1"], ["web2"])
    trail.release()
    assert outcome(ended(site, work)) == {"status": "done", "ok": ["web1"]}
    until(lambda: show(site, plain)["ok"], ["web2"])


def test_a_plain_job_tells_running_from_missing_and_can_be_killed(site):
    trail = Trail(site)
    job = trail.job("case $ID in web2) false;; web3) sleep 100;; esac")
    jid = site.master_command("cmd", "--async", "-L", "web1,web2,web3,away", *job).split()[-1]
    expected = {"status": "running", "ok": ["web1"], "failed": ["web2"], "missing": ["away"], "running": ["web3"]}
    until(lambda: outcome(show(site, jid)), expected)
    assert site.command("jobs", "cancel", jid).returncode == 1
    site.master_command("jobs", "cancel", jid, "--kill")
    assert ended(site, jid)["status"] == answer(site, "jobs")[0]["status"] == "cancelled"
    assert "there is no job" in site.command("jobs", "show", "20200101000000000000").stderr


def test_a_batch_run_has_one_id_by_which_it_is_cancelled(site):
    trail, before = Trail(site), answer(site, "jobs")[0]["id"]
    with background(site, "cmd", "-b", "2", "web*", *trail.held_job()) as command:
        until(lambda: sorted(trail.lines()), WEB[:2])
        batch, earlier, *_ = answer(site, "jobs")
        assert (batch["kind"], batch["function"], batch["target"], earlier["id"]) == (
            "batch",
            "cmd.run",
            "web*",
            before,
        )
        site.master_command("jobs", "cancel", batch["id"])
        trail.release()
        assert "has been cancelled" in command.communicate(timeout=PATIENCE)[1] and command.returncode == 1
    assert outcome(ended(site, batch["id"])) == {"status": "cancelled", "ok": WEB[:2], "skipped": WEB[2:]}


def test_a_batch_that_is_killed_stays_part_of_its_run(site):
    trail = Trail(site)
    with background(site, "cmd", "-b", "1", "web1", *trail.held_job()) as command:
        until(trail.lines, ["web1"])
        batch = latest(site, "batch")
        site.master_command("jobs", "cancel", batch["jobs"][0], "--kill")
        command.communicate(timeout=PATIENCE)
    assert latest(site, "batch")["jobs"] == batch["jobs"]


def orchestration(site, trail):
    steps = {
        name: {"salt.function": [{"name": "cmd.run"}, {"tgt": minion}, {"arg": trail.held_job()[1:]}]}
        for name, minion in (("first", "web1"), ("second", "web2"))
    }
    write_files(site.states, {"two.sls": "#!json\n" + json.dumps(steps)})
    command = background(site, "run", "state.orchestrate", "two")
    until(trail.lines, ["web1"])
    return command, latest(site, "orchestration")


def test_an_orchestration_shows_its_step_outlives_ctrl_c_and_is_cancelled(site):
    trail = Trail(site)
    command, work = orchestration(site, trail)
    assert (work["target"], outcome(work)) == ("two", {"status": "running", "running": ["first"]})
    assert site.runner("jobs.active")[work["id"]]["Function"] == "runner.state.orchestrate"
    command.send_signal(signal.SIGINT)
    assert f"goes on in the daemon. To cancel it: master jobs cancel {work['id']}" in command.communicate()[1]
    site.master_command("jobs", "cancel", work["id"])
    trail.release()
    until(lambda: outcome(show(site, work["id"])), {"status": "cancelled", "ok": ["first"], "skipped": ["second"]})
    assert trail.lines() == ["web1"]


def test_users_see_start_and_steer_only_what_their_rights_allow(site):
    def as_user(name, *words):
        return site.command(*words, "--out", "json", "-a", "file", "--username", name, "--password", "secret")

    trail = Trail(site)
    assert as_user("ann", "rollout", "web*", *trail.job()).returncode == 1
    assert as_user("ann", "rollout", "web1", *trail.job(), "--check", "test.ping").returncode == 1
    assert as_user("bob", "cmd", "--queue-for", "1h", "web1", *trail.job()).returncode == 1
    work = json.loads(as_user("ann", "rollout", "--async", "web[12]", *trail.held_job(), "-b", "1").stdout)["id"]
    until(trail.lines, ["web1"])
    assert [it["id"] for it in json.loads(as_user("ann", "jobs").stdout)] == [work]
    assert "there is no job" in as_user("bob", "jobs", "cancel", work).stderr
    assert json.loads(as_user("eve", "jobs", "show", work).stdout)["user"] == "ann"
    assert "could not have started it" in as_user("eve", "jobs", "cancel", work).stderr
    assert "saltutil.kill_job" in as_user("ann", "jobs", "cancel", work, "--kill").stderr
    found = json.loads(as_user("ann", "report").stdout)
    assert sorted(found["ok"] + found["failed"] + found["did_not_run"]) == WEB[:2]
    assert as_user("bob", "report").returncode == as_user("eve", "report", "-I", "secret:a*").returncode == 2
    token = site.api.login("bob", "secret")["token"]
    assert site.api.call(token, client="runner", fun="saltern.jobs") == []
    claim = {"eauth": "file", "username": "bob", "password": "secret", "saltern_author": b"", "wait": True}
    assert in_clear(site, cmd="runner", fun="saltern.jobs", arg=[], kwarg={}, **claim)["return"] == []

    for marks in ({"within": [work]}, {"batch": [work, "1"]}):
        options = {"eauth": "file", "username": "ann", "password": "secret", "saltern": marks}
        job = {"fun": "cmd.run", "arg": ["true"], "tgt": "web2", "tgt_type": "glob", "ret": "", "jid": ""}
        jid = in_clear(site, cmd="publish", kwargs=options, user="ann", **job)["load"]["jid"]
        assert answer(site, "jobs")[0]["id"] == jid

    site.config["external_auth"]["file"]["ann"] = [{"web1": ["cmd.run"]}]
    site.config["external_auth"]["file"]["bob"] = ["state.apply"]
    site.config["publisher_acl_blacklist"] = {"users": ["bob"]}
    site.write_config()
    site.master_command("reload")
    trail.release()
    found = ended(site, work)
    assert outcome(found) == {"status": "stopped", "ok": ["web1"], "skipped": ["web2"]}
    assert "no longer allowed" in found["reason"]
    assert "publisher_acl_blacklist" in as_user("bob", "report").stderr


def test_a_minion_that_goes_silent_has_failed_until_it_returns(site):
    trail = Trail(site)
    work = start(site, "web4", *trail.held_job())
    until(trail.lines, ["web4"])
    os.killpg(site.minions["web4"].process.pid, signal.SIGSTOP)
    found = ended(site, work)
    os.killpg(site.minions["web4"].process.pid, signal.SIGCONT)
    trail.release()
    assert (found["failed"], found["causes"]) == (["web4"], {"web4": "it did not return"})
    until(lambda: outcome(show(site, work)), {"status": "stopped", "ok": ["web4"]})


def test_an_orchestration_that_a_stop_cuts_off_is_named_and_recorded(site):
    trail = Trail(site)
    command, work = orchestration(site, trail)
    site.stop_master(signal.SIGKILL)
    command.kill()
    command.communicate()
    trail.release()
    site.start_master()
    site.await_logged(f"The orchestration {work['id']} (two) was cut off during first")
    assert outcome(show(site, work["id"])) == {"status": "interrupted", "failed": ["first"]}


def test_without_a_job_cache_nobody_passes_for_missing(site):
    site.restart_master(job_cache=False)
    assert site.on("web1", "test.true") is True
    (job, *_) = answer(site, "jobs")
    assert outcome(job) == {"status": "done"} and "not kept" in job["reason"]
    assert site.command("jobs", "retry", job["id"]).returncode == 1
    assert rollout(site, "web[12]", "test.true", code=0)["ok"] == WEB[:2]
