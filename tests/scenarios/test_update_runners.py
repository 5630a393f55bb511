"""`master run fileserver.*` and `git_pillar.update` beside Salt's own runners, and `master status`."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from conftest import PATIENCE, Site, json_documents, saltern_only
from estate import write_files
from git_servers import Backend, git_server

pytestmark = saltern_only


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.states_repo, site.pillar_repo = site.git_repo("states"), site.git_repo("pillar")
        (site.states_repo.path / "link").symlink_to("app/init.sls")
        site.states_repo.commit({"app/init.sls": "{}", "top.sls": "{}"})
        site.states_repo.git("branch", "2024")
        site.pillar_repo.commit({"top.sls": "{}"})
        write_files(site.states, {"local/file": "x"})
        site.start_master(
            fileserver_backend=["roots", "gitfs"],
            gitfs_remotes=[{site.states_repo.url: [{"name": "states"}]}],
            gitfs_update_interval=3600,
            ext_pillar=[{"git": [f"master {site.pillar_repo.url}"]}],
            git_pillar_update_interval=3600,
        )
        site.runner("pillar.show_top")  # waits for the first fetches
        yield site


def run(site, *args, code=0):
    done = site.cli("salt-run", "--out=json", *args)
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout), done.stderr


def status(site):
    return {remote["role"]: remote for remote in json.loads(site.master_command("status", "--out=json"))["remotes"]}


def test_results_equal_those_of_salts_runners(site):
    for call in (
        "fileserver.update",
        "fileserver.envs",
        "fileserver.file_list",
        "fileserver.dir_list 2024 backend=-roots",
        "fileserver.clear_file_list_cache saltenv=base",
        "fileserver.clear_cache",
    ):
        stock = json_documents(site.stock("salt-run", "--out=json", *call.split()).stdout)[-1]
        assert run(site, *call.split())[0] == stock, call


def test_an_update_is_served_when_it_returns_and_shows_in_the_status(site):
    name = f"master {site.pillar_repo.url}"
    run(site, "git_pillar.update")
    assert run(site, "git_pillar.update")[0] == {name: None}
    commits = {"git_pillar": site.pillar_repo.commit({"a.sls": "{}"}), "gitfs": site.states_repo.commit({"new": ""})}
    assert run(site, "git_pillar.update", "branch=master")[0] == {name: True}
    assert run(site, "fileserver.update", "remotes=states") == (True, "")
    assert "new" in run(site, "fileserver.file_list")[0]
    assert {role: (each["commit"], each["error"]) for role, each in status(site).items()} == {
        role: (commit, None) for role, commit in commits.items()
    }


def test_a_failed_fetch_is_explained_and_bad_calls_name_their_fault(site):
    hidden = site.root / "hidden"
    shutil.move(site.pillar_repo.path, hidden)
    try:
        result, warnings = run(site, "git_pillar.update")
        assert list(result.values()) == [False]
        assert site.pillar_repo.url in warnings
        failing = status(site)["git_pillar"]
        assert failing["commit"]
        assert failing["error"] in site.master_command("status")
    finally:
        shutil.move(hidden, site.pillar_repo.path)
    assert "branch/repo not found" in run(site, "git_pillar.update", "branch=other", code=1)[0]
    assert "did you mean 'saltenv'?" in run(site, "fileserver.file_list", "saltevn=x", code=1)[0]
    assert "did you mean 'fileserver.update'?" in site.cli("salt-run", "fileserver.updat").stderr


def test_runners_wait_for_the_first_fetch():
    class Held(Backend):
        def do_GET(self):
            released.wait(PATIENCE)
            super().do_GET()

    released = threading.Event()
    with Site() as site, ThreadPoolExecutor() as pool, ExitStack() as servers:
        site.repo = site.git_repo("late")
        site.repo.commit({"top.sls": "base: {'*': [a]}", "a.sls": "a: 1"})
        url = servers.enter_context(git_server(site, handler=Held)).url
        site.start_master(fileserver_backend=["gitfs"], gitfs_remotes=[url], ext_pillar=[{"git": [f"master {url}"]}])
        calls = [pool.submit(site.runner, name) for name in ("fileserver.file_list", "pillar.show_pillar")]
        site.await_logged("runner fileserver.file_list", "runner pillar.show_pillar")
        released.set()
        assert [call.result() for call in calls] == [["a.sls", "top.sls"], {"a": 1}]


def test_without_a_daemon_run_says_so_and_status_still_answers(site):
    site.stop_master()
    try:
        done = site.cli("salt-run", "fileserver.update")
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
        assert "is it running?" in done.stderr
        assert "not running" in site.master_command("status")
        assert status(site)["gitfs"]["commit"]
    finally:
        site.start_master()


def test_an_update_reaches_each_mirror_of_one_url():
    with Site() as site:
        repo = site.git_repo("pillar")
        repo.commit({"top.sls": "{}"})
        remotes = [f"master {repo.url}", {f"__env__ {repo.url}": [{"ssl_verify": False}]}]
        site.start_master(ext_pillar=[{"git": remotes}], git_pillar_update_interval=3600)
        run(site, "git_pillar.update")
        commit = repo.commit({"a.sls": "{}"})
        run(site, "git_pillar.update")
        lines = json.loads(site.master_command("status", "--out=json"))["remotes"]
        assert [line["commit"] for line in lines] == [commit, commit]


def test_the_status_shows_what_minions_get():
    with Site() as site:
        repo = site.git_repo("both")
        tagged = repo.commit({"top.sls": "{}"})
        repo.git("tag", "live")
        repo.commit({"a.sls": "{}"})
        repo.git("branch", "live")
        site.start_master(
            fileserver_backend=["gitfs"],
            gitfs_remotes=[
                {repo.url: [{"name": "tag"}, {"base": "live"}, {"ref_types": ["tag", "branch"]}]},
                {repo.url: [{"name": "pin"}, {"all_saltenvs": "v9"}]},
            ],
            ext_pillar=[{"git": [f"{tagged} {repo.url}", {f"master {repo.url}": [{"root": "typo"}]}]}],
        )
        run(site, "fileserver.update")
        by_id, no_root, tag, pin = json.loads(site.master_command("status", "--out=json"))["remotes"]
        assert (tag["commit"], tag["error"]) == (tagged, None)
        for line, cause in ((by_id, "no branch or tag"), (no_root, "no directory 'typo'"), (pin, "no ref 'v9'")):
            assert line["commit"] is None
            assert cause in line["error"]


def test_an_emptied_repository_does_not_pass_for_one_without_files(site):
    hidden = site.root / "hidden-states"
    shutil.move(site.states_repo.path, hidden)
    try:
        site.git_repo("states")
        run(site, "fileserver.update")
        assert "has no branch or tag" in run(site, "fileserver.file_list", code=1)[0]
        assert "has no branch or tag" in status(site)["gitfs"]["error"]
    finally:
        shutil.rmtree(site.states_repo.path)
        shutil.move(hidden, site.states_repo.path)
    run(site, "fileserver.update")
    assert "top.sls" in run(site, "fileserver.file_list")[0]
