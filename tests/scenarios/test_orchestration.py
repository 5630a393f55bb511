"""`state.orchestrate`. What is not marked `saltern_only` also holds for `salt-run` of Salt 3007.16."""

import json
import re
import subprocess
import urllib.request

import pytest

from conftest import PATIENCE, Site, json_documents, saltern_only, text, until
from estate import free_port, salt_program, write_files

OK, CHANGES, FAILS = "test.succeed_without_changes", "test.succeed_with_changes", "test.fail_without_changes"
RAN, WATCHED = "Success!", "Watch statement fired."
NO_CHANGES = "State was not run because none of the onchanges reqs changed"
NO_FAILURE = "State was not run because onfail req did not change"
SLOTS = 2


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        write_files(site.pillar, {"top.sls": "base:\n  '*_master': [own]\n", "own.sls": "site: {name: quay}\n"})
        half = "half:\n  test.configurable_test_state: [result: {{ grains.id == 'good' }}]\n"
        states = {"top.sls": "base:\n  '*': [clean]\n", "clean.sls": f"clean: {OK}\n", "half.sls": half}
        write_files(site.states, {**states, "change.sls": f"change: {CHANGES}\n"})
        site.port = free_port()
        limits = {
            "runner_slots": 1,
            "stuck_seconds": 1,
            "orchestration_slots": SLOTS,
            "orchestration_parallel_steps": 2,
        }
        site.config["saltern"] = {"metrics": f"127.0.0.1:{site.port}", "salt_version": "3007.16", **limits}
        site.start_master(timeout=60, nodegroups={"sound": "L@good"})
        site.enrol({"good": {}, "poor": {}})
        yield site


def write(site, name, **steps):
    """Writes an SLS with `ID=(state, {argument: value})`, or `ID=state`."""
    declared = {}
    for state_id, step in steps.items():
        state, arguments = (step, {}) if isinstance(step, str) else step
        declared[state_id] = {state: [{name: value} for name, value in arguments.items()]}
    write_files(site.states, {f"{name}.sls": json.dumps(declared, indent=1)})


def orchestrate(site, *args, code):
    """The steps by ID, in the order in which they ran; or the list of errors."""
    done = site.cli("salt-run", "--out=json", "state.orch", *args, timeout=PATIENCE)
    result = json_documents(done.stdout)[-1]
    assert (done.returncode, result["retcode"], result["outputter"]) == (code, code, "highstate"), done.stdout
    ((master_id, steps),) = result["data"].items()
    assert master_id.endswith("_master")
    if isinstance(steps, list):
        return steps
    return {key.split("_|-")[1]: step for key, step in sorted(steps.items(), key=lambda item: item[1]["__run_num__"])}


def comments(steps):
    return {state_id: step["comment"] for state_id, step in steps.items()}


def fetch(site, path):
    with urllib.request.urlopen(f"http://127.0.0.1:{site.port}{path}", timeout=PATIENCE) as reply:
        return reply.read().decode()


def test_requisites(site):
    blocked = "One or more requisite failed: needs.bad"
    cases = [
        ({"require": ["ok", {"test": "changer"}]}, RAN),
        ({"require": ["ok", "bad"]}, blocked),
        ({"require_any": ["ok", "bad"]}, RAN),
        ({"require_any": ["skipped", "bad"]}, blocked),
        ({"watch": ["ok"]}, RAN),
        ({"watch": [{"test": "chang*"}]}, WATCHED),
        ({"watch": ["change", "bad"]}, blocked),
        ({"watch_any": ["ok", "bad"]}, RAN),
        ({"onchanges": ["ok", "change"]}, RAN),
        ({"onchanges": ["ok", "bad"]}, NO_CHANGES),
        ({"onchanges_any": ["ok"]}, NO_CHANGES),
        ({"onfail": ["ok", "bad"]}, RAN),
        ({"onfail_any": ["ok"]}, NO_FAILURE),
        ({"onfail_all": ["ok", "bad"]}, NO_FAILURE),
        ({"onfail": ["bad"], "onchanges": ["ok"]}, NO_CHANGES),
        ({"require": ["gone"]}, f"The following requisites were not found:\n{'':19}require:\n{'':23}id: gone\n"),
    ]
    write(
        site,
        "needs",
        ok=OK,
        change=(CHANGES, {"name": "changer", "watch_in": [{"test": "watcher"}]}),
        bad=(FAILS, {"require_in": ["held"]}),
        skipped=(OK, {"onfail": ["ok"]}),
        watcher=OK,
        held=OK,
        egg=(OK, {"require": ["hen"]}),
        hen=(OK, {"require": ["egg"]}),
        **{f"case{number}": (OK, arguments) for number, (arguments, _) in enumerate(cases)},
    )
    steps = orchestrate(site, "needs", code=1)
    assert [(arguments, steps[f"case{number}"]["comment"]) for number, (arguments, _) in enumerate(cases)] == cases
    assert steps["watcher"]["changes"] == {"Requisites with changes": ["test: change"]}
    assert (steps["held"]["comment"], steps["skipped"]["__state_ran__"]) == (blocked, False)
    assert (steps["hen"]["comment"], steps["egg"]["result"]) == ("Recursive requisite found", False)


def test_order_retry_conditions_and_failhard(site):
    write(
        site,
        "turns",
        never=(OK, {"order": "last"}),
        second=(OK, {"require": ["first"]}),
        first=(CHANGES, {"parallel": True}),
        again=(FAILS, {"retry": {"attempts": 2, "interval": 0}}),
        guarded=(CHANGES, {"onlyif": "true", "unless": [{"fun": "file.directory_exists", "args": [str(site.out)]}]}),
        made=(CHANGES, {"creates": str(site.out)}),
        opening=(OK, {"order": 1}),
        fatal=(FAILS, {"failhard": True}),
    )
    steps = orchestrate(site, "turns", code=1)
    numbers = {state_id: step["__run_num__"] for state_id, step in steps.items()}
    assert numbers == {"opening": 0, "first": 1, "second": 2, "again": 4, "guarded": 5, "made": 6, "fatal": 7}
    assert steps["first"]["__parallel__"] and steps["first"]["changes"]
    attempt = 'Attempt 1: Returned a result of "False", with the following comment: "Failure!"'
    assert steps["again"]["comment"] == f"{attempt}\nFailure!"
    assert steps["guarded"]["comment"] == "onlyif condition is true\nunless condition is true"
    assert (steps["made"]["comment"], steps["made"]["changes"]) == (f"{site.out} exists", {})


def test_includes_and_pillar(site):
    files = {
        "tree/init.sls": text("""
            include: [.base, clean]
            exclude: [id: dropped]
            extend:
              kept:
                test.show_notification: [text: extended]
            told:
              test.show_notification:
                - text: {{ [pillar.site.name, pillar.site.note, sls] | join(' ') | json }}
                - require: [sls: tree.base]
            """),
        "tree/base.sls": "kept: test.nop\r\ndropped: test.fail_with_changes\r\n",
    }
    write_files(site.states, files)
    pillar = 'pillar={"site": {"note": "{{ 6 * 7 }} é"}}'
    steps = orchestrate(site, "tree", pillar, "exclude=clean", code=0)
    assert comments(steps) == {"kept": "extended", "told": "quay {{ 6 * 7 }} é tree"}
    (shown,) = site.runner("state.orchestrate_show_sls", "tree", pillar).values()
    assert shown["kept"] == {
        "test": ["nop", {"order": 10000}],
        "__sls__": "tree.base",
        "__env__": "base",
        "__sls_included_from__": ["tree"],
    }


def test_faulty_files_run_nothing(site):
    write_files(site.states, {"twice.sls": "include: [clean]\nclean: test.nop\n", "odd.sls": "odd: 5\n"})
    assert orchestrate(site, "twice,odd,absent", code=1) == [
        "Detected conflicting IDs, SLS IDs need to be globally unique.\n"
        "    The conflicting ID is 'clean' and is found in SLS 'base:twice' and SLS 'base:clean'",
        "ID odd in SLS odd is not a dictionary",
        "No matching sls found for 'absent' in env 'base'",
    ]


def test_a_broken_pillar_of_the_master_runs_nothing(site):
    good = (site.pillar / "own.sls").read_text()
    write_files(site.pillar, {"own.sls": "{{ missing.name }}"})
    try:
        assert orchestrate(site, "clean", code=1) == [
            "Pillar failed to render with the following messages:",
            "Rendering SLS 'own' failed. Please see master log for details.",
        ]
    finally:
        write_files(site.pillar, {"own.sls": good})


def test_states_on_minions(site):
    write(
        site,
        "fleet",
        high=("salt.state", {"tgt": "sound", "tgt_type": "nodegroup", "highstate": True}),
        trial=("salt.state", {"tgt": "good", "sls": ["clean", "change"], "test": True}),
        split=("salt.state", {"tgt": "*", "sls": "half"}),
        excused=("salt.state", {"tgt": "*", "sls": "half", "fail_minions": "poor"}),
        batched=("salt.state", {"tgt": "*", "sls": "half", "batch": 1, "allow_fail": 1}),
        listed=("salt.state", {"tgt": ["good", "typo"], "tgt_type": "list", "sls": "clean"}),
        nobody=("salt.state", {"tgt": "typo", "sls": "clean"}),
    )
    steps = orchestrate(site, "fleet", code=1)
    assert [step["result"] for step in steps.values()] == [True, None, False, True, True, False, False]
    assert steps["high"]["comment"] == "States ran successfully. No changes made to good."
    assert steps["split"]["comment"] == "Run failed on minions: poor"
    assert steps["listed"]["comment"] == "Run failed on minions: typo\nMinion typo did not return a state result."
    assert steps["nobody"]["comment"] == "No minions returned"
    assert (steps["batched"]["changes"]["out"], sorted(steps["batched"]["changes"]["ret"])) == (
        "highstate",
        ["good", "poor"],
    )
    assert site.runner("jobs.list_job", steps["high"]["__jid__"])["Function"] == "state.highstate"


def test_functions_runners_and_wheel(site):
    write(
        site,
        "calls",
        echo=("salt.function", {"name": "test.arg_clean", "tgt": "good", "arg": [1], "kwarg": {"k": "v"}}),
        status=("salt.function", {"name": "cmd.run", "tgt": "good", "arg": ["exit 3"]}),
        some=("salt.function", {"name": "test.ping", "tgt": "*", "subset": 1}),
        runner=("salt.runner", {"name": "test.arg", "arg": ["1", "a=2"], "b": 3}),
        inner=("salt.runner", {"name": "state.orchestrate", "mods": "half"}),
        keys=("salt.wheel", {"name": "key.list", "match": "accepted"}),
        silence=("salt.wait_for_event", {"name": "never/*", "id_list": ["good"], "timeout": 0}),
    )
    steps = orchestrate(site, "calls", code=1)
    assert [step["result"] for step in steps.values()] == [True, False, True, True, False, True, False]
    assert steps["echo"]["changes"] == {"ret": {"good": {"args": [1], "kwargs": {"k": "v"}}}}
    assert (
        steps["status"]["comment"] == "Running function cmd.run failed on minions: good Function cmd.run ran on good."
    )
    assert len(steps["some"]["changes"]["ret"]) == 1
    assert steps["runner"]["changes"] == {"return": {"args": [1], "kwargs": {"a": 2, "b": 3}}}
    assert steps["inner"]["comment"] == "Runner function 'state.orchestrate' failed."
    assert steps["keys"]["changes"] == {"return": {"minions": ["good", "poor"]}}
    assert steps["silence"]["comment"] == "Timeout value reached."
    assert [step["result"] for step in orchestrate(site, "calls", "test=True", code=0).values()] == [None] * 7


def test_output_events_and_job_record(site):
    write(site, "shown", step=("salt.state", {"tgt": "good", "sls": "change"}))
    events = site.watch_events("good")
    done = site.cli("salt-run", "state.orchestrate", "shown", timeout=PATIENCE)
    assert done.returncode == 0
    assert "    Function: salt.state\n      Result: True\n     Comment: States ran successfully." in done.stdout
    assert "\n              good:\n              ----------\n                        ID: change\n" in done.stdout
    assert re.search(r"\nSummary for \S+_master\n-+\nSucceeded: 1 \(changed=1\)\nFailed:    0\n", done.stdout)
    ending = events.wait(lambda tag, data: tag.endswith("/ret") and data.get("fun") == "runner.state.orchestrate")
    assert (ending["success"], ending["fun_args"]) == (True, ["shown", {"orchestration_jid": ending["jid"]}])
    (step,) = events.find(f"salt/run/{ending['jid']}/args")
    assert (step["type"], step["name"], step["args"]["arg"]) == ("state", "step", ["change"])
    (stored,) = site.runner("jobs.lookup_jid", ending["jid"]).values()
    assert stored["return"] == ending["return"]


@saltern_only
@pytest.mark.parametrize(
    "step, named",
    [
        (("cmd.run", {"name": "true"}), "the state 'cmd.run' is not supported"),
        (("salt.state", {"tgt": "*", "sls": "clean", "ssh": True}), "'ssh' is not supported"),
        (("salt.runner", {"name": "cloud.create"}), "the runner 'cloud.create' is not supported"),
        (("salt.wheel", {"name": "key.gen"}), "'key.gen' is not supported"),
        ((OK, {"prereq": ["touch"]}), "'prereq' is not supported"),
        ((OK, {"comment": "__slot__:salt:test.echo(1)"}), "__slot__"),
        ((OK, {"retry": {"atempts": 2}}), "no option 'atempts'"),
        (("salt.wait_for_event", {"id_list": [], "timout": 1}), "no argument 'timout'"),
    ],
)
def test_what_we_lack_is_refused_before_the_first_step(site, step, named):
    write(site, "opening", touch=(OK, {"onlyif": f"touch {site.out}/touched"}))
    write(site, "lacking", later=step)
    (error,) = orchestrate(site, "opening,lacking", code=1)
    assert "lacking.sls:2: ID 'later' in SLS 'lacking'" in error and named in error
    assert not (site.out / "touched").exists()


@saltern_only
def test_an_ignored_argument_is_named(site):
    write(site, "typo", step=("salt.function", {"name": "test.ping", "tgt": "good", "bacth": 1}))
    done = site.cli("salt-run", "state.orch", "typo")
    assert done.returncode == 0 and "salt.function ignores the argument 'bacth'" in done.stderr


@saltern_only
def test_nesting_and_parallel_work_are_limited(site):
    write(site, "spiral", again=("salt.runner", {"name": "state.orch", "mods": "spiral", "parallel": True}))
    assert "orchestration_depth" in json.dumps(orchestrate(site, "spiral", code=1))
    runners = {f"r{n}": [{"name": "test.arg"}, {"kwarg": {"n": n}}] for n in range(5)}
    many = ("salt.parallel_runners", {"runners": runners, "parallel": True})
    write(site, "wide", one=many, two=many, three=many)
    for step in orchestrate(site, "wide", code=0).values():
        assert step["changes"] == {"ret": {f"r{n}": {"args": [], "kwargs": {"n": n}} for n in range(5)}}


@saltern_only
def test_waiting_orchestrations_hold_up_no_runner(site):
    write(
        site,
        "gate",
        wait=("salt.wait_for_event", {"name": "gate/*", "id_list": ["a", "b"], "event_id": "who", "timeout": PATIENCE}),
        after=("salt.runner", {"name": "test.arg", "require": ["wait"]}),
    )
    started = [site.cli("salt-run", "--async", "state.orch", "gate").stderr for _ in range(SLOTS + 1)]
    jids = [re.search(r"salt/run/(\d+)", message)[1] for message in started]
    counts = {'running"} 2', 'waiting"} 1'}
    until(lambda: set(re.findall(r'saltern_orchestrations\{state="(.*)', fetch(site, "/metrics"))), counts)
    assert site.runner("test.sleep", "1.5") is True
    assert fetch(site, "/healthz") == "ok\n"

    def results():
        site.runner("event.send", "gate/open", "{who: [b, a]}")
        return [ending for jid in jids for ending in site.runner("jobs.lookup_jid", jid).values()]

    until(lambda: len(results()), len(jids))
    for ending in results():
        (steps,) = ending["return"]["data"].values()
        assert ending["success"]
        assert sorted(steps["salt_|-wait_|-gate/*_|-wait_for_event"]["changes"]["minions_seen"]) == ["a", "b"]


@saltern_only
def test_errors_do_not_quote_the_masters_secrets():
    secret = "hunter2-of-the-quay"
    with Site() as own:
        gpg = own.gpg()
        armoured = json.dumps(gpg.encrypt(secret))
        write_files(own.pillar, {"top.sls": "base:\n  '*': [s]\n", "s.sls": f"#!yaml|gpg\nword: {armoured}\n"})
        files = {"a.sls": "x: {{ pillar.word }}: [\n", "b.sls": "x:\n  test.nop: [require: [[{{ pillar.word }}]]]\n"}
        write_files(own.states, files)
        own.start_master(gpg_keydir=str(gpg.path))
        errors = orchestrate(own, "a", code=1) + orchestrate(own, "b", code=1)
        assert "a.sls:1" in errors[0] and "Requisite declaration" in errors[1]
        assert secret not in "".join(errors) + own.log()


@pytest.fixture(scope="module")
def newest():
    """A master that stands in for Salt 3008, on a host that also has a minion."""
    with Site() as site:
        write_files(site.config["root_dir"], {"etc/salt/minion_id": "quay.example.org\n"})
        write_files(site.conf_dir, {"grains": "stage: prod\nzone: file\n"})
        write_files(site.pillar, {"top.sls": "base:\n  'G@stage:prod': [own]\n", "own.sls": "site: quay\n"})
        site.start_master(saltern={"salt_version": "3008.4"}, grains={"zone": "option"})
        yield site


def agreed_with_3008(site, *args, code):
    """The steps as `orchestrate` gives them. Salt 3008's own `salt-run` must run them in that order, with that end."""
    argv = [salt_program("3008.4", "salt-run"), "-c", str(site.conf_dir), "--out=json", "state.orch", *args]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)
    (theirs,) = json_documents(done.stdout)[-1]["data"].values()
    theirs = {step["__id__"]: step for step in sorted(theirs.values(), key=lambda step: step["__run_num__"])}
    ours = orchestrate(site, *args, code=code)
    assert list(comments(ours).items()) == list(comments(theirs).items())
    return ours


@saltern_only
def test_as_3008_requisites_are_checked_before_the_first_step(newest):
    write(newest, "knot", lost=(OK, {"require": ["gone"]}), loop=(OK, {"onchanges": ["loop"]}))
    lost, loop = orchestrate(newest, "knot", code=1)
    assert lost == "Referenced state does not exist for requisite [require: (id: gone)] in state [lost] in SLS [knot]"
    assert loop.startswith("Recursive requisites were found: ({'SLS': 'knot', 'ID': 'loop'}, 'onchanges', ")


@saltern_only
def test_as_3008_the_graph_decides_the_order(newest):
    write(
        newest,
        "graph",
        top=(OK, {"require": ["right", "left"]}),
        plain=OK,
        left=(OK, {"require": ["root"]}),
        right=OK,
        root=OK,
        bad=(FAILS, {"order": "last"}),
        held=(OK, {"require": ["bad"]}),
        rescue=(OK, {"onfail": ["held"]}),
        doubtful=(OK, {"onfail": ["plain", "held"]}),
    )
    steps = agreed_with_3008(newest, "graph", code=1)
    assert list(steps)[:5] == ["right", "plain", "root", "left", "top"]


@saltern_only
def test_as_3008_later_steps_pass_a_parallel_one_that_waits(newest):
    gate = newest.out / "gate"
    write(
        newest,
        "chains",
        slow=(OK, {"parallel": True, "onlyif": f"until [ -e {gate} ]; do sleep 0.1; done"}),
        after=(OK, {"parallel": True, "require": ["slow"]}),
        last=(OK, {"require": ["after"]}),
        opener=(OK, {"onlyif": f"touch {gate}"}),
    )
    assert list(orchestrate(newest, "chains", code=0)) == ["slow", "opener", "after", "last"]


@saltern_only
def test_templates_see_the_hosts_grains_and_the_whole_pillar(newest):
    shown = """
        {% set names = ['id', 'os', 'os_family', 'osrelease', 'osmajorrelease', 'osfinger', 'stage', 'zone'] %}
        host:
          test.show_notification:
            - text: {{ [salt['grains.item'](*names), salt['pillar.items']()] | tojson | json }}
        """
    write_files(newest.states, {"host.sls": text(shown)})
    grains, pillar = json.loads(agreed_with_3008(newest, "host", "pillar={n: 1}", code=0)["host"]["comment"])
    assert (grains["id"], grains["stage"], grains["zone"]) == ("quay.example.org_master", "prod", "option")
    assert pillar == {"site": "quay", "n": 1}
