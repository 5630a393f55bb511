"""Python beyond pillar: runners, orchestrations, engines, logins, tops and returners."""

import json

import pytest

from conftest import json_documents, saltern_only, text, until
from estate import write_files
from peer import Peer, Refused, job_return, publish
from python_site import PythonSite, is_running, pillar_of

pytestmark = saltern_only

CODE = {
    "runners/harbour.py": """
        def report(count, saltenv="none"):
            print("counting")
            __jid_event__.fire_event({"count": count}, "progress")
            return [count, saltenv, __user__, len(__jid__), __salt__["fileserver.file_list"](saltenv="base")[0]]

        def gives_up():
            __context__["retcode"] = 1
            return "no berth"

        def raises():
            raise ValueError("aground")
        """,
    "engines/flaky.py": """
        import os, time

        def start(path):
            with open(path, "a") as log:
                print(os.getpid(), __runners__["test.arg"](1)["args"][0], __salt__["test.echo"]("up"), file=log)
            if len(open(path).readlines()) < 2:
                raise OSError("not yet")
            time.sleep(3600)
        """,
    "auth/ledger.py": """
        def auth(username, password):
            if username == "crash":
                raise KeyError(password)
            return password == __opts__["ledger_password"]

        def groups(username, **kwargs):
            return ["pilots"] if username == "mara" else []

        def acl(username, **kwargs):
            assert kwargs["password"]
            return {"ines": [{"@runner": ["test.arg"]}], "otto": [], "typo": "@runner"}.get(username)
        """,
    "tops/roles.py": """
        def top(opts, grains):
            return {"base": [f"{grains['role']}-{opts['id']}-{__opts__['master_tops']['roles']}"]}
        """,
    "returners/notebook.py": """
        import json

        def _note(kind, data):
            with open(__opts__["notebook"], "a") as log:
                print(json.dumps([kind, data]), file=log)

        def event_return(events):
            _note("events", [[event["tag"], event["data"]["data"]] for event in events])

        def prep_jid(nocache=False, passed_jid=None):
            return passed_jid

        def save_load(jid, load, minions=None):
            _note("load", [jid, load["fun"], minions])

        def get_load(jid):
            return {"fun": "from.notebook"}

        def get_jid(jid):
            return {"old": {"return": "from the notebook"}}

        def returner(result):
            _note("return", [result["jid"], result["id"], result["return"]])
        """,
}
STATES = {
    "_modules/late.py": "def word():\n    return 'synced'\n",
    "motd.txt": "{{ pillar['plain'] }} {{ pillar['given'] }}\n",
    "mixed.sls": text("""
        write:
          file.managed:
            - name: {{ pillar['path'] }}
            - source: salt://motd.txt
            - template: jinja
        update:
          salt.runner:
            - name: fileserver.update
            - require: [file: write]
        """),
    "ours.sls": "report:\n  salt.runner:\n    - name: harbour.report\n    - count: 3\n",
}


@pytest.fixture(scope="module")
def site():
    with PythonSite() as site:
        site.add_code(CODE)
        site.serve({"late.sls": "word: {{ salt['late.word']() }}\n", "plain.sls": "plain: tide\n"})
        write_files(site.pillar, {"top.sls": "base:\n  '*': {{ grains.get('sls', ['plain']) | json }}\n"})
        repo = site.git_repo("states")
        repo.commit(STATES)
        site.configure_api()
        site.start(
            netapi_enable_clients=["runner"],
            fileserver_backend=["gitfs"],
            gitfs_remotes=[repo.url],
            engines=[{"second": {"engine_module": "flaky", "path": str(site.out / "starts")}}],
            external_auth={"ledger": {"pilots%": ["@runner"], "otto": ["@runner"]}},
            keep_acl_in_token=True,
            ledger_password="slack water",
            master_tops={"roles": "east"},
        )
        site.ann = Peer(site, "ann").enrolled()
        site.ann.ask("_file_envs")
        yield site


def test_modules_are_synced_from_gitfs_and_used_at_once(site):
    assert "_errors" in pillar_of(site.ann, "late")
    assert site.runner("saltutil.sync_all")["modules"] == ["modules.late"]
    assert pillar_of(site.ann, "late") == {"word": "synced"}


def test_a_runner_has_salts_globals_and_the_daemons_file_server(site):
    done = site.command("run", "--out=json", "harbour.report", "2")
    printed, result = done.stdout.split("\n", 1)
    assert (printed, json.loads(result)) == ("counting", [2, "none", site.config["user"], 20, "_modules/late.py"])


def test_a_runner_that_fails_says_where(site):
    gave_up, raised = (site.command("run", f"harbour.{name}") for name in ("gives_up", "raises"))
    assert (gave_up.returncode, gave_up.stdout.strip(), raised.returncode) == (1, "no berth", 1)
    assert "harbour.py:11: ValueError: aground" in raised.stdout
    assert "neither Salt nor the site has 'harbour.none'" in site.command("run", "harbour.none").stdout


def orchestrate(site, *args):
    (steps,) = site.runner("state.orchestrate", *args)["data"].values()
    return {step["__id__"]: step for step in steps.values()}


def test_an_orchestration_with_other_states_runs_in_python_on_our_files_and_pillar(site):
    steps = orchestrate(site, "mixed", "pillar=" + json.dumps({"path": str(site.out / "motd"), "given": "low"}))
    assert [steps[name]["result"] for name in ("write", "update")] == [True, True]
    assert (site.out / "motd").read_text() == "tide low\n"
    # Salt's own gitfs would have made it.
    assert not (site.root / "master/cache/gitfs/work").exists()


def test_our_orchestration_hands_over_only_the_sites_runner(site):
    assert orchestrate(site, "ours")["report"]["changes"]["return"][:2] == [3, "base"]


def test_a_login_goes_through_the_sites_back_end(site):
    def run_as(name, password):
        return site.command("run", "-a", "ledger", "--username", name, "--password", password, "test.arg").returncode

    assert run_as("mara", "slack water") == 0
    assert all(run_as(*login) for login in [("finn", "slack water"), ("mara", "guess"), ("crash", "hidden words")])
    site.await_logged("ledger.py:3: KeyError")
    assert "hidden words" not in site.log()


def test_rights_that_a_back_end_gives_replace_those_configured(site):
    def may_run(name, function):
        login = {"eauth": "ledger", "username": name, "password": "slack water"}
        return site.api.request("POST", "/run", [{"client": "runner", "fun": function, **login}])[0] == 200

    site.start_api()
    tried = [("ines", "test.arg"), ("ines", "fileserver.envs"), ("otto", "test.arg"), ("typo", "test.arg")]
    assert [may_run(*attempt) for attempt in tried] == [True, False, False, False]
    site.await_logged("its acl gave no list")
    login = {"eauth": "ledger", "username": "ines", "password": "slack water"}
    assert site.api.request("POST", "/login", login)[1]["return"][0]["perms"] == [{"@runner": ["test.arg"]}]


def test_tops_go_by_the_verified_id_and_a_fault_is_no_empty_answer(site):
    claimed = {"id": "bob", "grains": {"role": "web"}}
    assert site.ann.ask("_master_tops", opts=claimed) == {"base": ["web-ann-east"]}
    with pytest.raises(Refused):
        site.ann.ask("_master_tops", opts={"grains": {}})
    site.await_logged("roles.py:2: KeyError: 'role'")


def test_check_lists_the_options_that_need_python(site):
    found = json.loads(site.command("check", "--out", "json").stdout)
    listed = " ".join(finding["cause"] for finding in found["python"])
    for option in ("engines: second", "external_auth: ledger", "master_tops: roles"):
        assert f"{option} runs in Python" in listed
    assert [error for error in found["errors"] if error["area"] == "config"] == []


def test_an_engine_is_restarted_and_a_reload_ends_it(site):
    def starts():
        log = site.out / "starts"
        return [line.split() for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    until(lambda: [words[1:] for words in starts()], [["1", "up"]] * 2)
    site.await_logged("The engine second has ended", "flaky.py:7: OSError: not yet")
    pid = int(starts()[1][0])
    until(lambda: [(it["pid"], it["restarts"]) for it in site.children() if it["name"] == "engine second"], [(pid, 1)])
    write_files(site.conf_dir, {"master": json.dumps({**site.config, "engines": [{"absent": {}}]})})
    site.master_command("reload")
    until(lambda: is_running(pid), False)
    site.await_logged("neither Salt nor the site has 'absent.start'")
    assert "engines: absent cannot run" in site.command("check").stdout


def test_returners_get_events_jobs_and_returns():
    with PythonSite() as site:
        site.add_code(CODE)
        notebook = site.out / "notebook"
        notebook.touch()
        events = {"event_return_whitelist": ["tide/*"], "event_return_blacklist": ["*/neap"], "event_return_queue": 2}
        site.start(notebook=str(notebook), master_job_cache="notebook", event_return=["notebook"], **events)
        ann = Peer(site, "ann").enrolled()

        def noted(kind):
            return [data for other, data in json_documents(notebook.read_text()) if other == kind]

        for number, tag in enumerate(["tide/high", "wind", "tide/neap", "tide/low", "tide/last"]):
            ann.ask("_minion_event", tag=tag, data=number)
        until(lambda: noted("events"), [[["tide/high", 0], ["tide/low", 3]]])
        jid = publish(site, "ann")["load"]["jid"]
        ann.ask("_return", **job_return(jid, "pong"))
        until(lambda: (noted("load"), noted("return")), ([[jid, "test.ping", ["ann"]]], [[jid, "ann", "pong"]]))
        assert site.runner("jobs.lookup_jid", jid) == {"old": "from the notebook"}
        site.stop_master()
        assert noted("events")[1:] == [[["tide/last", 4]]]
