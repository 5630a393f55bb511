"""The reactor and the master's schedule. Minions are played by peers: what counts is the job that is published."""

import contextlib
import datetime
import getpass
import json
import os
import subprocess
import urllib.request

import pytest

from conftest import PATIENCE, Site, json_documents, saltern_only, text, until
from estate import free_port, wait_for, write_files
from peer import Bus, Peer

FILES = {
    "styles.sls": """
        new-style:
          local.test.arg:
            - tgt: {{ data['id'] }}
            - args:
              - tag: {{ tag }}
              - text: {{ data['data']['text'] | json }}
        legacy:
          cmd.test.echo:
            - tgt: [ann, bob]
            - tgt_type: list
            - arg: [1, 20300101000000000001]
            - kwarg: {two: 2}
        apart:
          local:
            - test.ping
            - tgt: crew
            - tgt_type: nodegroup
        """,
    "order/a.sls": "".join(
        f"{name}: {{local.test.echo: [tgt: ann, arg: [{name}]{order}]}}\n"
        for name, order in [("z", ""), ("end", ", order: last"), ("m", ", order: 5"), ("y", ", order: first")]
    )
    + "twice: {local.test.echo: [tgt: ann, arg: [replaced]]}\n",
    "order/b.sls": "b: {local.test.echo: [tgt: ann, arg: [b]]}",
    "later.sls": "twice: {local.test.echo: [tgt: ann, arg: [twice]]}",
    "runners.sls": """
        new-style:
          runner.config.get:
            - args:
              - key: worker_threads
        legacy:
          runner.test.metasyntactic:
            - locality: uk
        both:
          runner.test.arg:
            - arg: [1]
            - kwarg: {two: 2}
        bare: runner.fileserver.envs
        """,
    "after-runner.sls": "seen: {local.test.echo: [tgt: ann, arg: [{{ data['fun'] }}]]}",
    "admit.sls": """
        {% if data.get('act') == 'pend' and data['id'].startswith('auto-') %}
        admit:
          wheel.key.accept:
            - {{ 'args: [match: auto-new]' if data['id'] == 'auto-new' else 'match: auto-old' }}
        {% endif %}
        """,
    "imports.sls": """
        {% from 'words.jinja' import word %}
        say: {local.test.echo: [tgt: ann, arg: [{{ word }}, {{ salt['saltutil.runner']('fileserver.envs') | sort }}]]}
        """,
    "words.jinja": "{% set word = 'imported' %}",
    "mark.sls": "mark: {local.test.echo: [tgt: ann, arg: [{{ tag }}]]}",
    "raw.sls": "raw:\n  local.test.echo:\n    - tgt: ann\n    - arg:\n      - {{ data['data']['text'] }}\n",
    "broken.sls": "# Fails without the key.\nx: {local.test.echo: [tgt: ann, arg: [{{ data['needed'] }}]]}\n",
    "mixed.sls": """
        on-minion:
          caller.test.ping: []
        unknown:
          runner.cloud.destroy: []
        aimless:
          local.test.ping: []
        failing:
          runner.config.get: []
        sound:
          local.test.echo: [tgt: ann, arg: [sound], expr_form: glob]
        """,
    "batch.sls": "roll: {local.test.echo: [tgt: '*', arg: [rolled], batch: 1, timeout: 600]}",
    # Waits until the test closes the gate, which is a FIFO.
    "hold.sls": "{% do salt['cmd.run']('cat ' ~ data['gate']) %}",
    "slow.sls": "{% for n in range(12) %}\nslow{{ n }}: {runner.test.sleep: [s_time: 600]}\n{% endfor %}",
    "count.sls": "n: {runner.event.send: [tag: counted, data: {n: {{ data['n'] }}}]}",
    "start.sls": "hello: {local.test.ping: [tgt: {{ data['id'] | json }}]}",
}
MAP = {
    "styles/*": ["salt://styles.sls"],
    "order": ["order/*.sls", "later.sls"],
    "runners": ["runners.sls"],
    "salt/run/*/ret": ["after-runner.sls"],
    "salt/auth": ["admit.sls"],
    "imports": ["imports.sls", "salt://dev.sls?saltenv=dev"],
    "mark/reactor/*": ["mark.sls"],
    "raw": ["raw.sls"],
    "broken": ["broken.sls", "absent.sls", "mixed.sls"],
    "edited": ["edited.sls"],
    "batch": ["batch.sls"],
}


class Watch:
    """The bus, with all that it has carried."""

    def __init__(self, site):
        self.bus, self.seen = Bus(site), []
        self.fire = self.bus.fire
        site.cleanups.append(self.bus.__exit__)

    def find(self, start, end=""):
        self.seen += self.bus.events()
        return [data for tag, data in self.seen if tag.startswith(start) and tag.endswith(end)]

    def jobs(self):
        """The jobs since the last call. The reactor takes the socket's events in order, so a mark shows the end."""
        mark = f"mark/reactor/{os.urandom(8).hex()}"
        self.fire(mark, {})
        until(lambda: any(job["arg"] == [mark] for job in self.find("salt/job/", "/new")) or self.again(mark), True)
        jobs, self.seen = self.find("salt/job/", "/new"), []
        return [job for job in jobs if not str(job["arg"]).startswith("['mark/")]

    def again(self, mark):
        """Stock Salt's reactor starts to listen some time after the ports open."""
        if Site.current.stock_version:
            self.fire(mark, {})
        return False

    def said(self):
        return [job["arg"][0] for job in self.jobs()]


def start(site, rules, **options):
    write_files(site.states, {name: text(content) for name, content in FILES.items()})
    site.port = free_port()
    site.config["saltern"] = {"metrics": f"127.0.0.1:{site.port}", **options.pop("limits", {})}
    site.start_master(**{"reactor": entries(site, rules), **options})
    site.ann, site.bob = Peer(site, "ann").enrolled(), Peer(site, "bob").enrolled()


def entries(site, rules):
    return [
        {tag: [name if "://" in name else str(site.states / name) for name in names]} for tag, names in rules.items()
    ]


def metric(site, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{site.port}/metrics", timeout=PATIENCE) as reply:
        return float(dict(line.rsplit(" ", 1) for line in reply.read().decode().splitlines())[f"saltern_{name}"])


def reload(site, **options):
    site.config.update(options)
    write_files(site.conf_dir, {"master": json.dumps(site.config, indent=1)})
    site.master_command("reload")


def check(site):
    argv = [site.master_kind, "-c", str(site.conf_dir), "check"]
    return subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        write_files(site.root, {"dev/dev.sls": "then: {local.test.echo: [tgt: ann, arg: [dev]]}"})
        roots = {"base": [str(site.states)], "dev": [str(site.root / "dev")]}
        start(site, MAP, file_roots=roots, nodegroups={"crew": "L@ann,bob"})
        yield site


@pytest.fixture
def watch(site):
    watch = Watch(site)
    watch.jobs()
    return watch


@pytest.fixture
def own():
    with Site() as site:
        yield site


def test_local_reactions_in_both_styles_take_event_data_as_text(site, watch):
    words = "{{ 7 * 7 }} {% raise 'x' %}: \"é\"\nevil: runner.test.arg"
    site.bob.ask("_minion_event", tag="styles/1", data={"text": words})
    until(lambda: sum("mark/" not in str(job["arg"]) for job in watch.find("salt/job/", "/new")), 3)
    user = getpass.getuser()
    assert [(job["fun"], job["tgt"], job["tgt_type"], job["arg"], job["user"]) for job in watch.jobs()] == [
        ("test.echo", ["ann", "bob"], "list", [1, "20300101000000000001", {"__kwarg__": True, "two": 2}], user),
        ("test.ping", "L@ann,bob", "compound", [], user),
        ("test.arg", "bob", "glob", [{"__kwarg__": True, "tag": "styles/1", "text": words}], user),
    ]


def test_reactions_of_all_files_start_in_salts_order(watch):
    watch.fire("order", {})
    assert watch.said() == ["y", "m", "b", "twice", "z", "end"]


def test_runners_run_as_reactor_and_cause_no_reaction(site, watch):
    watch.fire("runners", {})
    expected = {
        "runner.config.get": 3,
        "runner.test.metasyntactic": ["wibble", "wobble", "wubble", "flob"],
        "runner.test.arg": {"args": [1], "kwargs": {"two": 2}},
        "runner.fileserver.envs": ["base", "dev"],
    }
    until(lambda: {run["fun"]: run["return"] for run in watch.find("salt/run/", "/ret")}, expected)
    assert {run["user"] for run in watch.find("salt/run/")} == {"Reactor"}
    assert watch.said() == []
    site.runner("test.arg")
    assert watch.said() == ["runner.test.arg"]


def test_wheel_reactions_accept_keys(site, watch):
    for name in ("manual", "auto-new", "auto-old"):
        Peer(site, name).sign_in()
    until(lambda: [run["user"] for run in watch.find("salt/wheel/", "/ret")], ["Reactor"] * 2)
    keys = site.key("-L")
    assert (keys["minions_pre"], keys["minions"]) == (["manual"], ["ann", "auto-new", "auto-old", "bob"])


def test_templates_import_call_runners_and_come_from_any_saltenv(watch):
    watch.fire("imports", {})
    jobs = [job["arg"] for job in watch.jobs() if job["arg"] != ["runner.fileserver.envs"]]
    assert jobs == [["imported", ["base", "dev"]], ["dev"]]


def test_an_edit_applies_to_the_next_event(site, watch):
    plain = "x:\n  local.test.echo:\n    - tgt: ann\n    - arg: [WORD]\n"
    for word, content in [("one", plain), ("twö", "\ufeff" + plain.replace("\n", "\r\n"))]:
        write_files(site.states, {"edited.sls": content.replace("WORD", word)})
        watch.fire("edited", {})
        assert watch.said() == [word]


def test_the_map_is_listed_by_both_command_lines_and_changed(site, watch):
    assert site.runner("reactor.list") == entries(site, MAP)
    assert json_documents(site.stock("salt-run", "--out=json", "reactor.list").stdout)[-1] == entries(site, MAP)
    add = ["reactor.add", "added", f"reactors={site.states}/mark.sls"]
    assert site.runner(*add) == {"status": True, "comment": "Reactor added."}
    assert site.runner(*add) == {"status": False, "comment": "Reactor already exists."}
    watch.fire("added", {})
    assert "added" in watch.said()
    assert site.runner("reactor.delete", "added") == {"status": True, "comment": "Reactor deleted."}
    watch.fire("added", {})
    assert "added" not in watch.said()


@saltern_only
def test_an_events_lines_do_not_become_reactions(site, watch):
    site.bob.ask("_minion_event", tag="raw", data={"text": "hi\nevil: {local.test.ping: [tgt: '*']}"})
    site.await_logged("raw.sls:5: text from the event has a line break", "| json")
    site.bob.ask("_minion_event", tag="raw", data={"text": "hi\n"})
    until(lambda: len(watch.find("salt/job/", "/new")), 1)
    assert watch.said() == ["hi"]


@saltern_only
def test_broken_reactions_are_reported_once_and_spare_the_others(site, watch):
    def failed():
        status = json.loads(site.master_command("status", "--out=json"))
        return {os.path.basename(entry["sls"]): entry["error"]["line"] for entry in status["failed_reactions"]}

    for _ in range(10):
        watch.fire("broken", {})
    assert watch.said() == ["sound"] * 10
    causes = [
        "broken.sls:2: ",
        "absent.sls: there is no such file",
        "mixed.sls:1: the reaction 'on-minion': 'caller' reactions are not supported",
        "mixed.sls:3: the reaction 'unknown': the runner 'cloud.destroy' is not supported",
        "mixed.sls:5: the reaction 'aimless': it needs a 'tgt'",
        "mixed.sls:7: the reaction 'failing': Exception occurred in runner config.get",
        "mixed.sls:9: the reaction 'sound': 'expr_form' has no effect",
    ]
    site.await_logged(*causes, f"failed 10 times at {site.states}/broken.sls:2")
    assert [site.log().count(cause) for cause in causes] == [1] * len(causes)
    until(lambda: (failed().get("broken.sls"), "absent.sls" in failed()), (2, True))
    assert "broken.sls:2: " in site.master_command("status")
    watch.fire("broken", {"needed": "mended"})
    assert watch.said() == ["sound", "mended"]
    until(lambda: "broken.sls" in failed(), False)
    until(lambda: metric(site, 'reactions_total{result="failed",type="runner"}'), 11)


@saltern_only
def test_a_trial_shows_reactions_and_starts_none(site, watch):
    shown = site.runner("reactor.test", "styles/x", '{"id": "bob", "data": {"text": "hi"}}')
    assert [reaction["id"] for reaction in shown["reactions"]] == ["legacy", "apart", "new-style"]
    assert shown["reactions"][2] == {
        "id": "new-style",
        "sls": "salt://styles.sls",
        "type": "local",
        "fun": "test.arg",
        "minions": ["bob"],
        "tgt": "bob",
        "tgt_type": "glob",
        "arg": [{"__kwarg__": True, "tag": "styles/x", "text": "hi"}],
    }
    assert len(site.runner("reactor.test", "runners")["reactions"]) == 4
    failed = site.cli("salt-run", "reactor.test", "styles/x", '{"id": "007", "data": {"text": ""}}')
    assert failed.returncode == 1
    assert "styles.sls:1: the reaction 'new-style': 'tgt' must be text" in failed.stdout
    assert {run["fun"] for run in watch.find("salt/run/")} == {"runner.reactor.test"}
    assert set(watch.said()) == {"runner.reactor.test"}


@saltern_only
def test_a_batch_goes_to_one_minion_after_the_other(own):
    def answer(peer, job):
        peer.ask("_return", jid=job["jid"], fun=job["fun"], retcode=0, success=True, **{"return": True})

    def published(count):
        until(lambda: len(watch.find("salt/job/", "/new")), count)
        return watch.find("salt/job/", "/new")[-1]

    start(own, {"batch": ["batch.sls"]})
    watch = Watch(own)
    watch.fire("batch", {})
    ping = published(1)
    answer(own.ann, ping)
    answer(own.bob, ping)
    first = published(2)
    answer(own.ann, first)
    assert [(job["tgt"], job["arg"]) for job in (first, published(3))] == [(["ann"], ["rolled"]), (["bob"], ["rolled"])]


def hold(site, watch):
    """Keeps the reactor's thread busy, and gives what lets it go on."""
    gate = site.root / "gate"
    os.mkfifo(gate)
    watch.fire("hold", {"gate": str(gate)})

    def opened():
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(gate, os.O_WRONLY | os.O_NONBLOCK), "w")

    return wait_for(opened, "the template to wait at the gate", PATIENCE)


@saltern_only
def test_the_queue_holds_a_fleets_start_and_slow_runners_hold_up_no_job(own):
    rules = {"hold": ["hold.sls"], "salt/minion/*/start": ["start.sls"], "slow": ["slow.sls"], "count": ["count.sls"]}
    start(own, rules | {"mark/reactor/*": ["mark.sls"]}, limits={"render_seconds": 600, "runner_queue_bytes": 1})
    watch = Watch(own)
    with hold(own, watch):
        for name in (f"host-{number}.example.org" for number in range(10_000)):
            data = {"id": name, "cmd": "_minion_event", "pretag": None, "data": f"Minion {name} started"}
            watch.fire(f"salt/minion/{name}/start", data)
        until(lambda: metric(own, 'reactor_waiting{queue="events"}'), 10_000)
        assert metric(own, 'reactor_waiting_bytes{queue="events"}') < 16 << 20
    until(lambda: metric(own, 'reactions_total{result="ok",type="local"}'), 10_000)
    for number in range(100):
        watch.fire("count", {"n": number})
    until(lambda: sorted(event["n"] for event in watch.find("counted")), list(range(100)))
    watch.fire("slow", {})
    until(lambda: metric(own, 'reactor_waiting{queue="runners"}'), 2)
    own.ann.ask("_minion_event", tag="salt/minion/ann/start", data="started")
    until(lambda: [job["tgt"] for job in watch.find("salt/job/", "/new")], ["ann"])
    assert own.runner("test.arg", "served")["args"] == ["served"]
    assert metric(own, 'limit_hits_total{limit="reactor_queue_bytes"}') == 0
    own.stop_master()
    own.await_logged("drops the 2 events and reactions that still wait")


@saltern_only
def test_long_events_wait_on_disk_and_none_is_lost(own):
    limits = {"render_seconds": 600, "reactor_queue_bytes": 200_000}
    start(own, {"hold": ["hold.sls"], "count": ["count.sls"]}, limits=limits)
    watch = Watch(own)
    with hold(own, watch):
        for number in range(30):
            watch.fire("count", {"n": number, "filler": "x" * 50_000})
        until(lambda: metric(own, 'reactor_waiting{queue="events"}'), 30)
        assert metric(own, 'spilled_bytes{queue="reactor"}') > 1_000_000
    until(lambda: sorted(event["n"] for event in watch.find("counted")), list(range(30)))
    until(lambda: metric(own, 'spilled_bytes{queue="reactor"}'), 0)


@saltern_only
def test_a_flooding_minion_loses_only_its_own_events(own):
    limits = {"render_seconds": 600, "reactor_queue_bytes": 20_000}
    start(own, {"hold": ["hold.sls"], "from/*": ["mark.sls"]}, limits=limits)
    watch = Watch(own)
    with hold(own, watch):
        own.bob.ask("_minion_event", events=[{"tag": "from/bob", "data": {}}] * 100)
        own.ann.ask("_minion_event", events=[{"tag": "from/ann", "data": {}}] * 3)
        dropped = metric(own, 'reactor_drops_total{queue="events"}')
    until(lambda: len(watch.find("salt/job/", "/new")), 103 - dropped)
    assert dropped > 50
    assert [job["arg"][0] for job in watch.find("salt/job/", "/new")][:6] == ["from/bob", "from/ann"] * 3
    own.await_logged("dropped an event of the minion bob", "saltern: reactor_queue_bytes")


@saltern_only
def test_a_reload_and_the_maps_own_file_change_the_map(own):
    def write_map(content):
        write_files(own.root, {"map.new": content})
        (own.root / "map.new").rename(own.root / "map.yaml")

    start(own, {}, engines=["reactor"])
    watch, marks = Watch(own), entries(own, {"mark/reactor/*": ["mark.sls"]})
    assert own.runner("reactor.list") == []
    reload(own, reactor=marks + entries(own, {"one": ["mark.sls"]}))
    watch.fire("one", {})
    assert watch.said() == ["one"]
    write_map(json.dumps(marks))
    reload(own, reactor=str(own.root / "map.yaml"))
    write_map("\ufeff" + json.dumps(changed := [*marks, {"two": ["salt://mark.sls"]}]) + "\r\n")
    until(lambda: own.runner("reactor.list"), changed)
    write_map("- a: b\n- c: [\n")
    own.await_logged("map.yaml:2: the reactor's map cannot be used")
    watch.fire("one", {})
    watch.fire("two", {})
    assert watch.said() == ["two"]


@saltern_only
def test_check_finds_faults_of_the_reactor_and_the_schedule(own):
    write_files(
        own.states, {"syntax.sls": "a: 1\n{% iff x %}\n", "side.sls": "{{ salt['cmd.run']('touch ' ~ data.x) }}"}
    )
    schedule = {
        "custom": {"function": "site.backup", "hours": 1, "returner": "mysql"},
        "timeless": {"function": "test.arg", "second": 5},
        "both": {"function": "test.arg", "hours": 1, "cron": "* * * * *"},
        "badcron": {"function": "test.arg", "cron": "61 * * * *"},
        "badtime": {"function": "test.arg", "when": 1050},
        "night": {"function": "test.arg", "hours": 1, "range": {"start": "10pm", "end": "6am"}},
    }
    rules = entries(own, {"a": ["syntax.sls", "side.sls", "none/*.sls", "salt://absent.sls"]})
    own.config.update(reactor=[*rules, {"b": "x", "c": "y"}], schedule=schedule, engines=[{"slack": {}}])
    write_files(own.conf_dir, {"master": json.dumps(own.config, indent=1)})
    done = check(own)
    expected = [
        "syntax.sls:2: ",
        "none/*.sls: no file matches",
        "salt://absent.sls: there is no such file",
        "reactor has no effect in its entry 2",
        "engines: slack needs a Python with Salt",
        "schedule: custom cannot run: the runner 'site.backup' is not supported",
        "schedule: custom: returner is not supported",
        "schedule: timeless never runs",
        "did you mean 'seconds'",
        "schedule: both: cron cannot be used together with hours",
        "schedule: badcron: cron must be a line",
        "schedule: badtime: when must be a local time in quotes",
        "schedule: night: range: end must be later than start",
    ]
    assert (done.returncode, [words for words in expected if words not in done.stdout]) == (1, []), done.stdout
    assert "side.sls" not in done.stdout


def test_the_schedule_runs_runners_and_tells_of_them(own):
    schedule = {
        "often": {"function": "test.arg", "args": [1], "kwargs": {"two": 2}, "seconds": 1, "metadata": {"a": "b"}},
        "cron": {"function": "fileserver.envs", "cron": "* * * * * */2"},
        "off": {"function": "test.arg", "seconds": 1, "enabled": False},
        "over": {"function": "test.arg", "seconds": 1, "until": "2020-01-01 12:00"},
    }
    own.start_master(schedule=schedule)
    watch = Watch(own)
    until(lambda: {run["schedule"] for run in watch.find("__schedule_return")}, {"often", "cron"})
    run = next(run for run in watch.find("__schedule_return") if run["schedule"] == "often")
    assert {name: run[name] for name in ("cmd", "jid", "fun", "fun_args", "return", "retcode", "success")} == {
        "cmd": "_return",
        "jid": "req",
        "fun": "test.arg",
        "fun_args": [1, {"two": 2}],
        "return": {"args": [1], "kwargs": {"two": 2}},
        "retcode": 0,
        "success": True,
    }
    assert (run["metadata"]["a"], run["id"].endswith("_master")) == ("b", True)


@saltern_only
def test_a_reload_applies_the_schedule_and_runs_do_not_overlap(own):
    def started():
        return [run["fun"] for run in watch.find("salt/run/", "/new")]

    own.start_master()
    watch, soon = Watch(own), datetime.datetime.now().astimezone() + datetime.timedelta(seconds=2)
    schedule = {
        "first": {"function": "test.stdout_print", "days": 1, "run_on_start": True},
        "once": {"function": "test.metasyntactic", "once": soon.strftime("%Y-%m-%dT%H:%M:%S")},
        "slow": {"function": "test.sleep", "job_args": [600], "seconds": 1, "maxrunning": 2},
        "failing": {"function": "config.get", "seconds": 1},
        "plan": {"function": "state.orch", "args": ["plan"], "days": 1, "run_on_start": True},
    }
    write_files(own.states, {"plan.sls": "good: test.nop\nbad: test.fail_without_changes\n"})
    reload(own, schedule=schedule)
    until(lambda: "runner.test.metasyntactic" in started(), True)
    reload(own, timeout=7)
    rounds = started().count("runner.config.get") + 3
    until(lambda: started().count("runner.config.get") >= rounds and started().count("runner.test.sleep") >= 2, True)
    assert [started().count(f"runner.test.{name}") for name in ("stdout_print", "metasyntactic", "sleep")] == [1, 1, 2]
    own.await_logged("The scheduled job failing failed: Exception occurred in runner config.get")
    own.await_logged("The scheduled job plan failed: the orchestration failed at 'bad' (job ")
    assert "runner.test.stdout_print" in {job["Function"] for job in own.runner("jobs.list_jobs").values()}
