"""Runners and template functions that need no Python, although Salt's own are written in it."""

import json
from pathlib import Path

import pytest

from conftest import Site, saltern_only, text, until
from estate import write_files
from peer import Bus, Peer

ORCHESTRATION = text("""
    {% set found = {
        'cmd': salt['saltutil.cmd']('ann', 'test.echo', ['hi'])['ann']['ret'],
        'wheel': salt['saltutil.wheel']('key.list', 'accepted')['return']['minions'],
    } %}
    show:
      test.configurable_test_state:
        - comment: '{{ found | json }}'
        - changes: false
""")


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        write_files(site.states, {"orch.sls": ORCHESTRATION})
        site.start_master(
            saltern={"python": False},
            extension_modules=str(site.root / "master/extmods"),
            timeout=30,
            engines=[{"reactor": {}}],
        )
        motd = {"ann": "one\ntwo\nthree", "bob": "one\n2\nthree"}
        site.enrol({name: {"grains": {"motd": motd[name]}, "mine_functions": {"test.ping": []}} for name in motd})
        yield site


def test_modules_are_synced_and_removed(site):
    files = {"_modules/a.py": "x = 1", "_modules/deep/b.py": "", "_modules/notes.txt": "", "_runners/r.py": ""}
    write_files(site.states, files)
    synced = site.runner("saltutil.sync_all")
    assert {kind: names for kind, names in synced.items() if names} == {
        "modules": ["modules.a", "modules.deep.b"],
        "runners": ["runners.r"],
    }
    assert synced["proxymodules"] == site.runner("saltutil.sync_modules") == []
    write_files(site.states, {"_modules/a.py": "x = 2"})
    assert site.runner("saltutil.sync_modules", "extmod_blacklist=deep.b") == ["modules.a"]
    folder = Path(site.config["extension_modules"], "modules")
    assert {path.name: path.read_text() for path in folder.rglob("*")} == {"a.py": "x = 2"}
    write_files(folder, {".git/HEAD": ""})
    assert site.cli("salt-run", "saltutil.sync_modules", "extmod_whitelist={modules: null}").returncode == 1
    assert site.runner("saltutil.sync_modules", "extmod_blacklist=deep.b") == []
    assert (folder / "a.py").exists() and (folder / ".git/HEAD").exists()


def test_functions_are_run_on_minions(site):
    both = site.runner("salt.execute", "*", "test.arg_clean", "arg=[1]", "kwarg={a: b}")
    assert both == {name: {"args": [1], "kwargs": {"a": "b"}} for name in ("ann", "bob")}
    assert list(site.runner("mine.update", "ann")) == ["ann"]
    until(lambda: site.runner("mine.get", "ann", "test.ping"), {"ann": True})
    assert site.runner("survey.hash", "*", "test.ping") == [{"pool": ["ann", "bob"], "result": "True"}]
    printed = site.cli("salt-run", "survey.diff", "*", "grains.get", "motd").stdout
    assert "pool result :\n------------\n    one\ntwo\nthree\n\nminion pool :\n------------\n['bob']\n" in printed
    assert f'differences from "ann" results :\n{"-" * 31}\n--- ann\n+++ bob\n@@ -2 +2 @@\n-two\n+2\n\n\n' in printed


def test_small_ones(site):
    assert site.runner("match.compound_matches", "a* and G@motd:one*", "ann") == {"res": "ann"}
    assert site.runner("match.compound_matches", "a*", "bob") == {"res": False}
    assert site.runner("cache.clear_git_lock", "git_pillar") == "No locks were removed"
    assert site.runner("pillar.clear_pillar_cache") is False


def test_an_orchestration_asks_minions_and_the_wheel(site):
    (steps,) = site.runner("state.orchestrate", "orch")["data"].values()
    (step,) = steps.values()
    assert json.loads(step["comment"]) == {"cmd": "hi", "wheel": ["ann", "bob"]}


@saltern_only
def test_a_reaction_reads_the_mine(site):
    site.runner("mine.update", "bob")
    until(lambda: site.runner("mine.get", "bob", "test.ping"), {"bob": True})
    reaction = "r:\n  runner.event.send:\n    - args:\n      - tag: told\n"
    reaction += "      - data: {{ salt['mine.get']('bob', 'test.ping') | json }}\n"
    write_files(site.states, {"react.sls": reaction})
    site.runner("reactor.add", "asked", "reactors=salt://react.sls")
    with Bus(site) as bus:
        site.runner("event.send", "asked")
        until(lambda: [data["bob"] for tag, data in bus.events() if tag == "told"], [True])


@saltern_only
def test_a_pillar_calls_runners_that_only_read(site):
    sls = text("""
        up: {{ salt['saltutil.runner']('manage.up', tgt='[ab]*') | json }}
        listed: {{ 'orch.sls' in salt['saltutil.runner']('fileserver.file_list') }}
        password: '{{ salt['random.get_str'](200, chars='ab') | list | unique | sort | join }}'
    """)
    write_files(site.pillar, {"top.sls": "base:\n  cat: [asks]\n", "asks.sls": sls})
    cat = Peer(site, "cat").enrolled()
    expected = {"up": ["ann", "bob"], "listed": True, "password": "ab"}
    assert cat.pillar(grains={"id": "cat"}) == expected
    assert json.loads(site.master_command("pillar", "render", "cat", "--out", "json")) == expected
    write_files(site.pillar, {"asks.sls": "a: {{ salt['saltutil.runner']('manage.down', removekeys=True) }}"})
    assert "_errors" in cat.pillar(grains={"id": "cat"})
    assert site.key_states("cat") == ["minions"]
    assert site.runner("-t", "10", "manage.not_alived") == ["cat"]


@saltern_only
@pytest.mark.parametrize(
    ("outputter", "indent"),
    [("table", -1), ("raw", -1), ("no_return", -1), ("pprint", -1), ("pprint", 0), ("pprint", 4)],
)
def test_outputters_print_what_salts_do(site, outputter, indent):
    import salt.config
    import salt.output

    rows = [
        {"ip_address": "10.0.0.1", "up": True, "note": "a few words " * 6},
        {"ip_address": "é", "up": 1, "note": ""},
    ]
    for named in ({"rows": rows, "deep": {"names": ["a", "bcd"], "n": 1}, "text": "a\nb"}, {"numbers": [1, 2]}):
        data = {"args": [], "kwargs": named}
        opts = {**salt.config.DEFAULT_MASTER_OPTS, "extension_modules": str(site.root / "none"), "color": False}
        words = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in named.items()]
        if indent >= 0:
            opts["output_indent"] = indent
            words.append(f"--out-indent={indent}")
        printed = site.master_command("run", "test.arg", *words, f"--out={outputter}")
        assert printed.rstrip() == salt.output.try_printout(data, outputter, opts)


@saltern_only
def test_scripts_get_documentation_a_quiet_closed_pipe_and_jobs_despite_a_broken_file(site):
    import subprocess

    assert site.master_command("cmd", "-d", "ann", "test.echo").startswith("test.echo:\n")
    assert site.master_command("run", "-d", "survey").startswith("survey.diff:\n")
    argv = [*site.master_argv("salt", "cmd"), "ann", "grains.items"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as command:
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == (b"", 0)

    broken = site.conf_dir / "master.d/broken.conf"
    write_files(site.conf_dir, {"master.d/broken.conf": "nodegroups:\n\u00a0\u00a0web: ann\n  db: bob\n"})
    try:
        done = site.command("cmd", "--out=json", "ann", "test.ping")
        assert (done.returncode, json.loads(done.stdout)) == (0, {"ann": True})
        assert "broken.conf:2: found a no-break space" in done.stderr
        assert "while the configuration has faults" in site.command("cmd", "-N", "web", "test.ping").stderr
    finally:
        broken.unlink()
