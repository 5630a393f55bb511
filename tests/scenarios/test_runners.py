"""`master run` beside Salt's own `salt-run` on the same cachedir, and deploy hooks that call Salt's."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, saltern_only, until
from estate import DEFAULT_SALT, salt_program, write_files
from peer import Bus, Peer, job_return, publish

pytestmark = saltern_only

# One process for all calls, since Salt takes seconds to start.
STOCK = """
import json, sys, salt.config, salt.runner, salt.utils.args
client = salt.runner.RunnerClient(salt.config.master_config(sys.argv[1] + "/master"))
results = []
for name, *words in json.loads(sys.argv[2]):
    args, kwargs = salt.utils.args.parse_input(words, condition=False)
    results.append(client.functions[name](*args, **kwargs))
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.pillar_repo = site.git_repo("remote")
        site.pillar_repo.commit({"top.sls": "{}"})
        top = "base:\n  '*': [a, a]\n  'role:db': [{match: grain}, b]"
        pillar = {"top.sls": top, "a.sls": "role: {{ grains.get('role') }}", "b.sls": "b: 1"}
        write_files(site.root / "pillar", pillar)
        site.start_master(
            ext_pillar=[{"git": [f"master {site.pillar_repo.url}"]}],
            git_pillar_update_interval=3600,
            gather_job_timeout=1,
            saltern={"salt_version": "3007.16"},
        )
        site.peers = {role: Peer(site, role).enrolled() for role in ("db", "web")}
        for role, peer in site.peers.items():
            peer.pillar(grains={"role": role})
            peer.ask("_mine", data={"ip": role, "other": 1})
        yield site


def stock(site, calls):
    argv = [salt_program(DEFAULT_SALT, "python"), "-c", STOCK, str(site.conf_dir), json.dumps(calls)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def without_commits(result):
    """Salt does not know the `Commits` of a job."""
    if not isinstance(result, dict):
        return result
    return {name: without_commits(value) for name, value in result.items() if name != "Commits"}


def answered(site, call, answers):
    """Runs a runner while `db` answers the jobs that it publishes and `web` stays silent."""
    with Bus(site) as bus, ThreadPoolExecutor() as pool:
        running = pool.submit(site.runner, "-t", "1", *call.split())
        while not running.done():
            for tag, job in bus.events():
                if tag.startswith("salt/job/") and tag.endswith("/new") and job["fun"] in answers:
                    site.peers["db"].ask("_return", **job_return(job["jid"], answers[job["fun"]]))
            wait([running], 0.02)
        return running.result()


def test_results_equal_those_of_salts_runners(site):
    jid = publish(site, "*", kwargs={"metadata": {"ticket": 7}})["load"]["jid"]
    site.peers["db"].ask("_return", **job_return(jid, {"é": [1]}))
    publish(site, ["web"], tgt_type="list", fun="test.echo", arg=["x"])
    started = site.cli("salt-run", "--async", "test.arg", "1", "a=b")
    run_jid = started.stderr.split()[-1]
    until(lambda: bool(site.runner("jobs.lookup_jid", run_jid)), True)
    calls = [
        *([f"jobs.{name}", jid] for name in ("lookup_jid", "print_job", "exit_success")),
        ["jobs.list_job", f"'{jid}'"],  # unquoted, Salt echoes it as a number
        ["jobs.lookup_jid", jid, "missing=True"],
        ["jobs.print_job", run_jid],
        ["jobs.print_job", "20200101120000123456"],
        ["jobs.list_jobs", "search_function=test.p*,runner.test.*"],
        ["jobs.list_jobs", "search_target=web"],
        ["jobs.list_jobs", "search_metadata={ticket: 7}"],
        ["jobs.list_jobs", "search_function=test.*", "start_time=2020, Jan 16 19:00", "end_time=2999-01-01"],
        ["jobs.list_jobs", "end_time=2020-01-01 10:00"],
        ["jobs.last_run", "function=test.*"],
        ["cache.grains", "role:db", "grain"],
        ["cache.pillar", "*"],
        ["cache.mine", "web"],
        ["cache.fetch", "minions/db", "data"],
        ["mine.get", "*", "ip"],
        ["pillar.show_top"],
        ["pillar.show_pillar", "db"],
        ["pillar.show_pillar", "stranger", "role=db"],
        ["config.get", "pillar_roots:base"],
        ["config.get", "nothing", "default=[3]"],
        ["test.arg", "1", "a=[b]"],
        ["test.metasyntactic", "uk"],
    ]
    for call, expected in zip(calls, stock(site, calls), strict=True):
        assert without_commits(site.runner(*call)) == expected, call
    (stored,) = site.runner("jobs.lookup_jid", run_jid).values()
    assert (stored["fun"], stored["return"]) == ("runner.test.arg", {"args": [1], "kwargs": {"a": "b"}})
    assert [job["Function"] for job in site.runner("jobs.list_jobs_filter", "1")] == ["runner.jobs.lookup_jid"]


def test_runners_that_ask_minions(site):
    assert answered(site, "manage.status", {"test.ping": True}) == {"up": ["db"], "down": ["web"]}
    assert answered(site, "manage.versions", {"test.version": "3006.9"}) == {
        "Minion requires update": {"db": "3006.9"},
        "Minion offline": {"web": False},
        "Master": "3007.16",
    }
    job = {"jid": "20200101120000123456", "fun": "test.sleep", "pid": 5}
    (active,) = answered(site, "jobs.active", {"saltutil.running": [job]}).values()
    assert (active["Running"], active["StartTime"]) == ([{"db": 5}], "2020, Jan 01 12:00:00.123456")
    Peer(site, "gone").file_key()
    until(lambda: site.runner("manage.down", "removekeys=True", "tgt=gone", "timeout=0.1"), ["gone"])
    assert not Path(site.config["pki_dir"], "minions/gone").exists()


def test_clearing_leaves_the_rest(site):
    assert site.runner("cache.clear_pillar", "web") and site.runner("cache.clear_mine_func", "web", "glob", "ip")
    assert site.runner("cache.fetch", "minions/web", "data") == {"grains": {"id": "web", "role": "web"}}
    assert site.runner("cache.mine", "web") == {"web": {"other": 1}}
    assert site.runner("cache.clear_all", "web")
    assert not list(Path(site.config["cachedir"], "minions/web").iterdir())
    assert site.runner("cache.list", "minions") == ["db"]


def test_functions_on_the_master_and_events(site):
    assert site.runner("saltutil.cmd", "hashutil.base64_b64encode", "a") == "YQ=="
    assert site.runner("saltutil.cmd", "cmd.run", "echo a") == "a"
    assert site.runner("saltutil.cmd", "pillar.get", "role", "with_pillar=True") == "None"
    for call, named in (("saltutil.cmd pkg.install", "pkg.install"), ("jobs.list_jobs start_time=soon", "soon")):
        refused = site.cli("salt-run", *call.split())
        assert refused.returncode == 1 and named in refused.stdout
    with ThreadPoolExecutor() as pool:
        heard = pool.submit(site.cli, "salt-run", "state.event", "my/(a|b)", "count=1")
        until(lambda: site.runner("event.send", "my/b", "{n: 1}") and heard.done(), True)
    tag, data = heard.result().stdout.split("\t")
    assert (tag, json.loads(data)["n"]) == ("my/b", 1)


def test_salts_own_update_makes_the_daemon_fetch(site):
    site.pillar_repo.commit({"top.sls": "base: {'*': [new]}", "new.sls": "new: 1"})
    assert "new" not in site.runner("pillar.show_pillar")
    site.stock("salt-run", "git_pillar.update")
    until(lambda: site.runner("pillar.show_pillar").get("new"), 1)
