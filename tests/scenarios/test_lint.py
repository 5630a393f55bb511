"""`master pillar lint`, on files that no minion reaches."""

import json

import pytest

from conftest import Site, saltern_only, text, yaml_block
from estate import DEFAULT_SALT, salt_program, write_files
from peer import Peer

pytestmark = saltern_only

TOP = "base:\n  'G@role:nobody':\n    - a\n"
IN_BRANCH = "a: 1\n{%% if grains.os == 'Plan9' %%}\n%s\n{%% endif %%}\n"

# The files, the place of the one finding, and words of its cause.
ERRORS = {
    "jinja": ({"a.sls": "a: 1\n{% if grains.x %}\n"}, "a.sls:2", "endif"),
    "yaml": ({"a.sls": "a: 1\n b: 2\n"}, "a.sls:2", "mapping values"),
    "yaml in a template": ({"a.sls": "a: {{ grains.x }}\n{% if x %}\nb: 1\n{% endif %}\nc: [\n"}, "a.sls:5", ""),
    "a key twice": ({"a.sls": "a: {{ grains.x }}\nb: 1\nb: 2\n"}, "a.sls:3", "twice"),
    "no mapping": ({"a.sls": "- 1\n"}, "a.sls:1", "must be a mapping"),
    "target": ({"a.sls": "", "top.sls": TOP + "  'web* and':\n    - a\n"}, "top.sls:4", "malformed"),
    "regex": ({"a.sls": "", "top.sls": TOP + "  'E@web(':\n    - a\n"}, "top.sls:4", ""),
    "grain regex": ({"a.sls": "", "top.sls": TOP + "  'P@os:(': [a]\n"}, "top.sls:4", "no minion can match"),
    "subnet": ({"a.sls": "", "top.sls": TOP + "  'a or S@1.2.3.999': [a]\n"}, "top.sls:4", "not an address"),
    "no value": ({"a.sls": "", "top.sls": TOP + "  os: [match: grain, a]\n"}, "top.sls:4", "needs a ':'"),
    "nodegroup": ({"a.sls": "", "top.sls": TOP + "  N@nope: [a]\n"}, "top.sls:4", "no nodegroup 'nope'"),
    "load_yaml": ({"a.sls": "{% load_yaml as d %}\na: 1\n b: 2\n{% endload %}"}, "a.sls:3", "mapping values"),
    "later import": ({"a.sls": "{% import 'm' as m %}\n{% import './no' as n %}", "m": ""}, "a.sls:2", "cannot find"),
    "sls": ({"aa.yaml": ""}, "top.sls:3", "there is no a.sls"),
    "include": ({"a/init.sls": "include:\n  - .gone\n"}, "a/init.sls:2", "there is no a/gone.sls"),
    "import": ({"a.sls": "\n{% from 'map.jinja' import x %}"}, "a.sls:2", "cannot find the file 'map.jinja'"),
    "imported jinja": ({"a.sls": "{% import 'm.jinja' as m %}", "m.jinja": "\n{{ 1 + }}"}, "m.jinja:2", ""),
    "imported yaml": ({"a.sls": "{% import_yaml 'd.yaml' as d %}", "d.yaml": "a: 1\n b: 2"}, "d.yaml:2", ""),
    "through a branch": ({"a.sls": IN_BRANCH % "include: [b]", "b.sls": "{{"}, "b.sls:1", ""),
    "computed name": ({"a.sls": "include:\n- r.{{ grains.role }}", "r/db.sls": "{{"}, "r/db.sls:1", ""),
}
WARNINGS = {
    "yaml in a branch": ({"a.sls": IN_BRANCH % "b: c: d"}, "a.sls:3", "mapping values"),
    "import in a branch": ({"a.sls": IN_BRANCH % "{% include 'gone' %}"}, "a.sls:3", "cannot find"),
    "include in a branch": ({"a.sls": IN_BRANCH % "include: [gone]"}, "a.sls:3", "there is no gone.sls"),
    "unused": ({"a.sls": "# - old", "old.sls": "a: 1"}, "old.sls:None", "unused"),
}
SOUND = {
    "top.sls": text("""
        {{ saltenv }}:
          '*':
            - ignore_missing: true
            - optional
          'G@role:nobody':
            {% for role in grains.roles %}
            - roles.{{ role }}
            {% endfor %}
          '{{ grains.id }}':
            - hosts.{{ grains.id | replace('.', '_') }}
          'x*':
            - a
            - parts.*
        """),
    "a.sls": text("""
        {% from 'macros.sls' import users, header %}
        {% import_yaml 'data/' ~ grains.site ~ '.yaml' as site %}
        {% import_yaml './north.yaml' as beside_the_last_import %}
        {% include 'absent.jinja' ignore missing %}
        deep: {{ grains.nobody.has.this }}
        {% if grains.x %}
        same: 1
        {% endif %}
        {% if not grains.x %}
        same: 2
        {% endif %}
        {{ header() }}
          below: *anchor
        merged:
          <<: {{ site | json }}
          {{ grains.a }}: 1
          {{ grains.b }}: 2
        users:
          {{- users() | indent(2) }}
        last: 1
        {% for host in grains.hosts %}
        {% if loop.first %}
        hosts:
        {% endif %}
          - {{ host }}
        {% endfor %}
        """),
    "macros.sls": "{% macro users() %}\n- x: [\n{% endmacro %}{% macro header() %}h: &anchor{% endmacro %}",
    "data/north.yaml": "a: 1",
    "roles/db.sls": "#!py\ndef run():\n    return {'a': 1}",
    "parts/one.sls": '#jinja2: {"variable_start_string": "<<", "variable_end_string": ">>"}\na: "{{ << 1 >>"',
    "README.md": "{% not a template",
}


@pytest.fixture
def site():
    with Site() as site:
        site.write_config()
        yield site


def lint(site, files, *args):
    write_files(site.pillar, {"top.sls": TOP} | files)
    done = site.command("pillar", "lint", "--out", "json", *args)
    assert done.returncode in (0, 1), done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == bool(report["errors"])
    return [places(site, report[kind]) for kind in ("errors", "warnings")]


def places(site, findings):
    return {f"{it['path']}:{it['line']}".removeprefix(f"{site.pillar}/"): it["cause"] for it in findings}


@pytest.mark.parametrize("case", ERRORS)
def test_a_fault_that_a_top_file_can_lead_to_is_an_error(site, case):
    files, place, words = ERRORS[case]
    errors, warnings = lint(site, files)
    assert (list(errors), warnings) == ([place], {}) and words in errors[place]


@pytest.mark.parametrize("case", WARNINGS)
def test_what_depends_on_grains_or_is_unused_is_a_warning(site, case):
    files, place, words = WARNINGS[case]
    errors, warnings = lint(site, files)
    assert (errors, list(warnings)) == ({}, [place]) and words in warnings[place]


def test_a_fault_in_an_unused_file_is_a_warning(site):
    errors, warnings = lint(site, {"a.sls": "", "old.sls": "{% if %}"})
    assert (errors, sorted(warnings)) == ({}, ["old.sls:1", "old.sls:None"])


def test_sound_templates_raise_no_alarm(site):
    site.config["saltern"] = {"python": salt_program(DEFAULT_SALT, "python")}
    site.write_config()
    assert lint(site, SOUND) == [{}, {}]


def test_ciphertext_must_have_a_stage_that_opens_it(site):
    secret = f"password: {yaml_block(site.gpg().encrypt('hunter2'), 2)}"
    site.write_config()
    assert lint(site, {"a.sls": f"#!yaml|gpg\n{secret}"}) == [{}, {}]
    assert "no gpg stage opens it" in lint(site, {"a.sls": secret})[0]["a.sls:2"]
    site.config["ext_pillar"] = [{"gpg": {}}]
    site.write_config()
    assert lint(site, {"a.sls": secret}) == [{}, {}]


def test_a_missing_name_within_a_secret_is_not_shown(site):
    secret = site.gpg().encrypt("include: [hush.hush]")
    site.start_master()
    web = Peer(site, "web").enrolled()
    for top in ("base: {nobody: [a]}", "base: {web: [a]}"):
        write_files(site.pillar, {"top.sls": top, "a.sls": f"#!gpg|yaml\n{secret}"})
        web.pillar()
        told = [site.command("pillar", *words) for words in (["lint", "--out", "json"], ["explain", "web", "a"])]
        assert "a secret gives" in told[0].stdout
        assert "hush" not in site.log() + "".join(done.stdout + done.stderr for done in told)


def test_known_minions_are_rendered_and_check_warns_of_the_rest(site):
    site.start_master()
    Peer(site, "web").enrolled().pillar()
    files = {"top.sls": TOP + "  web: [b]\n", "a.sls": "{% if %}", "b.sls": "b: {{ grains.absent }}"}
    assert list(lint(site, files)[0]) == ["a.sls:1", "b.sls:1"]
    write_files(site.pillar, {"b.sls": ""})
    checked = json.loads(site.master_command("check", "--out", "json"))
    assert "a.sls:1" in places(site, checked["warnings"])


def test_a_working_copy_or_a_revision_stands_in_for_the_remote(site):
    repo = site.git_repo("pillar")
    repo.commit({"top.sls": TOP, "a.sls": "a: ["})
    repo.commit({"a.sls": ""})
    site.config["ext_pillar"] = [{"git": [f"master {repo.url}"]}]
    site.write_config()
    assert lint(site, {"a.sls": ""}) == [{}, {}]
    assert list(lint(site, {}, "--ref", "origin/master~1")[0]) == ["a.sls:1"]
    write_files(repo.path, {"a.sls": "\n{{"})
    assert list(lint(site, {}, "--dir", str(repo.path))[0]) == [f"{repo.path}/a.sls:2"]


def test_a_submodule_is_missing_in_a_working_copy_as_it_is_in_the_remote(site):
    repo, vendor = site.git_repo("pillar"), site.git_repo("vendor")
    vendor.commit({"init.sls": "a: 1"})
    repo.commit({"top.sls": TOP})
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", vendor.url, "a")
    site.config["ext_pillar"] = [{"git": [f"master {repo.url}"]}]
    site.write_config()
    errors, _ = lint(site, {"a.sls": ""}, "--dir", str(repo.path))
    assert ["there is no a.sls" in cause for cause in errors.values()] == [True]


def test_a_link_that_leads_nowhere_is_missing(site):
    site.pillar.mkdir(exist_ok=True)
    (site.pillar / "a.sls").symlink_to("nowhere.sls")
    assert ["a.sls is a link that leads nowhere" in cause for cause in lint(site, {})[0].values()] == [True]
