"""The history of state runs, as `report`, `status` and the metrics show it."""

import html.parser
import json
import shutil
import signal
import sqlite3
import stat
import threading
import time
from pathlib import Path

import pytest

from api import Api
from cluster import Cluster
from conftest import PATIENCE, Site, master_under_test, saltern_only, until
from estate import DEFAULT_SALT, free_port
from git_servers import Backend, git_server
from peer import Peer, job_return

pytestmark = saltern_only

HOSTILE = "<script>alert(1)</script>\x1b[2J"
HEALTHY = """
quick: test.succeed_without_changes
restless: test.succeed_with_changes
slow:
  module.run: [test.sleep: [1]]
"""
BROKEN = """
{% if grains.id != 'db' %}
nginx:
  test.configurable_test_state:
    - result: false
    - changes: false
    - comment: {{ ("no package for " ~ grains.id) | json }}
{% else %}
nginx: test.succeed_without_changes
{% endif %}
config:
  test.succeed_without_changes: [require: [nginx]]
service:
  test.succeed_without_changes: [require: [config]]
"""


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.repo, site.monitor = site.git_repo("states"), Api(free_port(), PATIENCE)
        site.good = site.repo.commit({"top.sls": "base: {'*': [web]}", "web.sls": HEALTHY})
        gitfs = {"fileserver_backend": ["gitfs"], "gitfs_remotes": [site.repo.url]}
        site.start_master(**gitfs, saltern={"metrics": f"127.0.0.1:{site.monitor.port}"})
        site.enrol({"web1": {}, "web2": {"version": "3008.4"}, "db": {"version": "3006.29"}})
        Peer(site, "idle").file_key()
        for _ in range(2):
            site.salt("-L", "web1,web2,db", "state.apply")
        site.bad = serve(site, {"web.sls": HEALTHY + BROKEN})
        site.salt("-L", "web1,web2", "state.apply", code=1)
        yield site


def serve(site, files):
    commit = site.repo.commit(files)
    site.runner("fileserver.update")
    return commit


def report(site, *words):
    done = site.command("report", "--out", "json", *words)
    found = json.loads(done.stdout)
    assert done.returncode == bool(found["failed"]), done.stderr
    return found


def verdicts(found):
    return found["ok"], found["failed"], found["did_not_run"]


def states(entries):
    return {entry["state"]: entry["minions"] for entry in entries}


def highstate(comment=None):
    result = {"result": comment is None, "comment": comment, "changes": {}, "__sls__": "a", "__id__": "one"}
    return job_return("req", {"test_|-one_|-one_|-nop": result}) | {"fun": "state.apply", "retcode": 2 * bool(comment)}


def run_of(results, *arguments):
    """A return of `state.apply`, with {ID: result} or the errors of a run that did not compile."""
    if isinstance(results, dict):
        fields = {"comment": "why", "changes": {}, "__sls__": "a"}
        results = {f"test_|-{name}_|-{name}_|-nop": {"result": it, **fields} for name, it in results.items()}
    return job_return("req", results) | {"fun": "state.apply", "fun_args": list(arguments)}


@pytest.fixture
def bare():
    """A master with one repository, and a stand-in for the minion `web`."""
    with Site() as site:
        site.repo = site.git_repo("states")
        site.repo.commit({"a.sls": ""})
        site.start_master(fileserver_backend=["gitfs"], gitfs_remotes=[site.repo.url])
        site.runner("fileserver.update")
        site.web = Peer(site, "web").enrolled()
        yield site


def test_failures_are_grouped_under_their_cause_with_the_commit_that_brought_them(site):
    found = report(site)
    assert verdicts(found) == (["db"], ["web1", "web2"], ["idle"])
    (failure,) = found["failures"]
    assert (failure["state"], failure["sls"], failure["minions"]) == ("nginx", "web", ["web1", "web2"])
    assert failure["comment"] == "no package for <minion>"
    assert [state["state"] for state in failure["blocked"]] == ["config", "service"]
    assert [served["commit"] for served in failure["since"]["commits"]] == [site.bad]

    lines = site.command("report").stdout.splitlines()
    assert lines[:2] == [
        "1 ok, 2 failed, 1 did not run",
        "2  test.configurable_test_state nginx (web): no package for <minion>",
    ]
    assert lines[2].startswith(f"   since states {site.bad[:7]}, ") and lines[2].endswith("web1 and 1 more")
    assert site.command("report", "--ids").stdout == "web1,web2\n"
    assert verdicts(report(site, "d*")) == (["db"], [], [])
    assert report(site, "--since", "0.01s")["did_not_run"] == ["db", "idle", "web1", "web2"]
    assert site.runner("saltern.report", "tgt=web1")["failures"][0]["comment"] == "no package for web1"
    assert site.command("report", "--since", "soon").returncode == 2


def test_a_test_run_shows_as_drift_and_judges_nobody(site):
    site.salt("db", "state.apply", "test=True")
    found = report(site, "--drift", "--slow")
    assert verdicts(found) == (["db"], ["web1", "web2"], ["idle"])
    assert states(found["pending"])["restless"] == ["db"] and "quick" not in states(found["pending"])
    assert states(found["always_changing"]) == dict.fromkeys(["restless", "slow"], ["db", "web1", "web2"])
    (behind,) = found["older_commits"]
    assert (behind["ran"]["commit"], behind["served"], behind["minions"]) == (site.good, site.bad, ["db"])
    slowest = found["slow"][0]
    assert (slowest["state"], slowest["runs"]) == ("slow", 8) and 950 <= slowest["median_ms"] <= slowest["p95_ms"]


def test_status_lists_only_what_needs_attention(site):
    def ids(*words):
        return site.master_command("status", "--ids", *words).strip()

    until(lambda: ids("--failed"), "web1,web2")
    assert (ids(), ids("--away"), ids("--stale", "1h"), ids("db")) == ("idle,web1,web2", "idle", "idle", "db")
    shown = site.master_command("status")
    assert "Last highstates: 1 succeeded, 2 failed, 1 with none" in shown and "  db " not in shown
    assert "  db " in site.master_command("status", "--all")
    assert len(json.loads(site.master_command("status", "--out", "json"))["minions"]) == 4
    assert "no accepted minion has the id 'bd'" in site.command("status", "bd").stderr
    metrics = site.monitor.request("GET", "/metrics")[1].splitlines()
    assert 'saltern_minions_by_highstate{outcome="failed"} 2' in metrics
    assert 'saltern_state_runs_total{outcome="failed"} 2' in metrics


def test_runs_of_salt_call_and_of_a_schedule_count_and_so_does_one_that_did_not_compile(site):
    serve(site, {"typo.sls": "a: [", "fine.sls": "fine: test.nop"})
    site.salt_call("db", "state.apply", "typo", version="3006.29")
    (failure,) = report(site, "db")["failures"]
    assert failure["state"] is None and "Rendering SLS 'base:typo' failed" in failure["comment"]
    site.on("db", "schedule.add", "soon", "function=state.sls", "job_args=[fine]", "seconds=2")
    until(lambda: report(site, "db")["ok"], ["db"])
    site.on("db", "schedule.delete", "soon")


def test_a_minions_words_stay_words(site):
    Peer(site, "idle").enrolled().ask("_return", **highstate(HOSTILE))
    assert "\x1b" not in site.command("report").stdout

    class Page(html.parser.HTMLParser):
        def __init__(self):
            super().__init__()
            self.tags, self.words = set(), ""

        def handle_starttag(self, tag, attributes):
            self.tags |= {tag, *(name for name, _ in attributes)}

        def handle_data(self, data):
            self.words += data

    page = Page()
    page.feed(site.command("report", "--out", "html").stdout)
    assert "<script>alert(1)</script>" in page.words and f"states {site.bad[:7]}" in page.words
    assert {"svg", "rect", "line"} <= page.tags and not {"script", "src", "href"} & page.tags


def test_the_history_is_private_and_is_rebuilt_from_the_job_cache(site):
    path = Path(site.config["cachedir"], "saltern/history/runs.sqlite")
    before = report(site, "web*")["failures"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    site.stop_master(signal.SIGKILL)
    assert report(site, "web*")["failures"] == before
    for file in path.parent.iterdir():
        file.write_bytes(b"garbage" * 9999)
    site.start_master()
    assert report(site, "web*")["failures"] == before
    assert path.with_suffix(".damaged").exists()
    site.await_logged("history of state runs is damaged")
    with sqlite3.connect(path) as database:
        assert database.execute("pragma user_version").fetchone() == (1,)


def test_a_run_has_the_commits_of_the_environments_that_its_minion_has_read():
    def blamed():
        return [[served["commit"] for served in it["since"]["commits"]] for it in report(site)["failures"]]

    def push(repo, branch, files):
        repo.git("checkout", "-q", "-B", branch, *([branch] if branch in repo.git("branch") else []))
        return repo.commit(files)

    with Site() as site:
        states, pillar = site.git_repo("states"), site.git_repo("pillar")
        for branch in ("master", "prod", "other"):
            push(states, branch, {"top.sls": "base: {db: [a]}\nprod: {web: [a]}", "a.sls": "a: test.nop"})
            push(pillar, branch, {"top.sls": "'{{ saltenv }}': {'*': [a]}", "a.sls": "a: 1"})
        remotes = {"gitfs_remotes": [states.url], "ext_pillar": [{"git": [f"__env__ {pillar.url}"]}]}
        site.start_master(fileserver_backend=["gitfs"], **remotes)
        site.enrol({"web": {"pillarenv": "prod"}})
        site.salt("web", "state.apply")
        push(states, "other", {"b.sls": ""})
        push(pillar, "master", {"a.sls": "a: 2"})
        bad = [push(pillar, "prod", {"a.sls": "a: 3"}), push(states, "prod", {"a.sls": "a: test.fail_without_changes"})]
        site.runner("fileserver.update")
        site.runner("git_pillar.update")
        assert sorted(it["served"] for it in report(site, "--drift")["older_commits"]) == sorted(bad)
        site.salt("web", "state.apply", code=1)
        assert blamed() == [bad]
        site.stop_master()
        shutil.rmtree(Path(site.config["cachedir"], "saltern/history"))
        site.start_master()
        assert blamed() == [bad]
        assert report(site)["warnings"] == [] and "may be missing" in report(site, "--since", "2d")["warnings"][0]


def test_a_test_run_that_failed_is_drift_until_a_real_run_gets_further(bare):
    def failed_tests():
        return [(it["state"], it["comment"], it["minions"]) for it in report(bare, "--drift")["failed_tests"]]

    bare.web.ask("_return", **run_of(["No matching sls found"], "test=True"))
    bare.web.ask("_return", **run_of({"other": True}, "other"))
    assert failed_tests() == [(None, "No matching sls found", ["web"])]
    assert bare.master_command("report", "--drift", "--ids") == "web\n"
    for words in (["--drift"], ["--out", "html"]):
        assert "No matching sls found" in bare.master_command("report", *words)
    bare.web.ask("_return", **run_of({"one": True}))
    assert failed_tests() == []
    bare.web.ask("_return", **run_of({"one": False}, "test=True"))
    assert failed_tests() == [("one", "why", ["web"])]


def test_drift_that_was_applied_stays_away_however_many_runs_follow(bare):
    bare.web.ask("_return", **run_of({"one": None, "two": None}, "test=True"))
    bare.web.ask("_return", **run_of({"one": True}, "a"))
    for _ in range(12):
        bare.web.ask("_return", **run_of({"other": True}, "exclude=a"))
    assert states(report(bare, "--drift")["pending"]) == {"two": ["web"]}


def test_a_job_that_ran_after_one_with_a_later_id_is_the_latest(bare):
    jid = bare.master_command("cmd", "--async", "web", "state.apply", "queue=True").split()[-1]
    bare.web.ask("_return", **run_of({"one": True}))
    bare.web.ask("_return", **run_of({"one": False}, "queue=True") | {"jid": jid})
    assert report(bare)["failed"] == ["web"]
    bare.stop_master()
    shutil.rmtree(Path(bare.config["cachedir"], "saltern/history"))
    bare.start_master()
    assert report(bare)["failed"] == ["web"]


def test_neither_another_sls_nor_a_look_at_one_changes_which_commit_is_blamed(bare):
    bare.web.ask("_return", **run_of({"one": True}))
    bare.repo.git("branch", "dev")
    bad = serve(bare, {"a.sls": "# broken"})
    bare.web.ask("_return", **run_of({"other": True}, "other"))
    bare.web.ask("_file_hash", path="a.sls", saltenv="dev")
    bare.web.ask("_return", **job_return("req", {}) | {"fun": "state.show_sls"})
    bare.web.ask("_file_hash", path="a.sls", saltenv="base")
    bare.web.ask("_return", **run_of({"one": False}))
    assert [served["commit"] for served in report(bare)["failures"][0]["since"]["commits"]] == [bad]


@pytest.mark.parametrize("broken", [{"one": True, "new": False}, ["It did not render"]], ids=["new state", "no state"])
def test_a_minion_without_highstates_has_no_commit_blamed_that_it_had_before(bare, broken):
    bare.web.ask("_return", **run_of({"one": True}, "a"))
    bare.web.ask("_return", **run_of(broken, "a"))
    assert report(bare)["failures"][0]["since"]["commits"] == []


def test_a_run_that_waited_for_the_first_fetch_has_its_commit():
    class Slow(Backend):
        def do_GET(self):
            asking.wait(PATIENCE)
            time.sleep(0.5)
            super().do_GET()

    asking = threading.Event()
    with Site() as site:
        site.repo = site.git_repo("states")
        commit = site.repo.commit({"a.sls": ""})
        with git_server(site, handler=Slow) as server:
            site.start_master(fileserver_backend=["gitfs"], gitfs_remotes=[server.url])
            web = Peer(site, "web").enrolled()
            asking.set()
            web.ask("_file_hash", path="a.sls", saltenv="base")
            web.ask("_return", **highstate("it broke"))
        assert [served["commit"] for served in report(site)["failures"][0]["since"]["commits"]] == [commit]


def test_the_first_start_takes_the_runs_that_salt_has_stored():
    with Site(f"stock:{DEFAULT_SALT}") as site:
        site.start_master()
        Peer(site, "web").enrolled().ask("_return", **highstate("it broke under Salt"))
        until(lambda: len(list(Path(site.config["cachedir"]).glob("jobs/*/*/web/return.p"))), 1)
        site.stop_master()
        site.master_kind = master_under_test()
        site.start_master()
        assert [failure["comment"] for failure in report(site)["failures"]] == ["it broke under Salt"]


def test_every_node_has_every_run():
    with Cluster(2) as cluster:
        repo = cluster.nodes[0].git_repo("states")
        repo.commit({"a.sls": ""})
        repo.git("checkout", "-q", "-b", "prod")
        prod = repo.commit({})
        first, second = cluster.start(fileserver_backend=["gitfs"], gitfs_remotes=[repo.url]).nodes
        second.kill()
        web = Peer(first, "web").enrolled()
        jid = first.master_command("cmd", "--async", "web", "state.apply").split()[-1]
        web.ask("_file_hash", path="a.sls", saltenv="prod")
        web.ask("_return", **highstate("it broke") | {"jid": jid})
        second.start()
        Peer(second, "db").enrolled().ask("_return", **highstate())
        for node in cluster.nodes:
            until(lambda node=node: verdicts(report(node)), (["db"], ["web"], []))
            assert [served["commit"] for served in report(node)["failures"][0]["since"]["commits"]] == [prod]
