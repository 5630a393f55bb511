"""Testing pillar away from the master: the fleet file, and the pipelines of `docs/ci.md`."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from conftest import PATIENCE, Site, saltern_only, yaml_block
from estate import GitRepo, GpgHome, write_files
from peer import Peer

pytestmark = saltern_only

PAGE = (Path(__file__).parents[2] / "docs/ci.md").read_text()
GITHUB, GITLAB, PRE_COMMIT = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", PAGE, re.S))
NOBODY = 65534
WEBS = [f"web{number}" for number in range(6)]
TOP = "base:\n  '*': [common, secret]\n  'N@backs': [db]\n"


def secret_sls(message):
    return f"#!jinja|yaml|gpg\npassword: {yaml_block(message, 2)}"


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.secret = site.gpg().encrypt("hunter2")
        site.origin = site.git_repo("pillar")
        files = {"top.sls": TOP, "common.sls": "port: 80", "db.sls": "ports: {{ grains.ports | json }}"}
        site.origin.commit(files | {"secret.sls": secret_sls(site.secret)})
        site.start_master(
            ext_pillar=[{"git": [{f"master {site.origin.url}": [{"user": "salt"}, {"password": "git-pass"}]}]}],
            pillar_roots={},
            nodegroups={"backs": "G@role:back"},
            region="north",
            vault={"token": "vault-pass"},
        )
        site.served = {}
        for name in [*WEBS, "db"]:
            peer = Peer(site, name).enrolled()
            grains = {"role": "back" if name == "db" else "front", "ports": {5432: "postgres"}}
            site.served[name] = peer.pillar(grains=grains)
            peer.ask("_mine", data={"address": f"{name}.example"})
        site.fleet = site.master_command("fleet", "export")
        yield site


class Pipeline:
    """A clone with the fleet file in it, and a user who has nothing else but the binary."""

    def __init__(self, site, folder):
        self.folder, self.repo = folder, object.__new__(GitRepo)
        self.repo.path = folder / "pillar"
        subprocess.run(["git", "clone", "-q", site.origin.url, self.repo.path], check=True)
        self.write({"fleet.json": site.fleet})

    def write(self, files):
        write_files(self.repo.path, files)

    def run(self, script, **environment):
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        self.repo.path.chmod(0o777)
        environment["PATH"] = str(self.folder.parent)
        options = {"cwd": self.repo.path, "env": environment, "timeout": PATIENCE, **user}
        return subprocess.run(["/bin/sh", "-ec", script], capture_output=True, text=True, check=False, **options)

    def pillar(self, words, code):
        done = self.run(f"master pillar {words} --fleet fleet.json")
        assert done.returncode == code, done.stdout + done.stderr
        assert "-----BEGIN PGP" not in done.stdout + done.stderr
        return json.loads(done.stdout) if "--out json" in words else done.stdout + done.stderr


@pytest.fixture(scope="module")
def programs(site):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        shutil.copy(site.master_kind, Path(folder, "master"))
        yield Path(folder)


@pytest.fixture
def ci(site, programs):
    return Pipeline(site, programs / f"job{next(site.serial_numbers)}")


def test_the_export_has_grains_and_options_but_no_pillar_key_or_credential(site):
    fleet = json.loads(site.fleet)
    assert (fleet["format"], sorted(fleet["minions"])) == (1, sorted(site.served))
    assert fleet["minions"]["db"]["grains"]["role"] == "back"
    assert {"region", "vault"} <= set(fleet["withheld_options"])
    assert [key for key in fleet["key_ids"] if key in site.gpg_home.gpg("--list-keys", "--with-colons")]
    assert not [word for word in ("hunter2", "git-pass", "vault-pass", "BEGIN", "db.example") if word in site.fleet]


def test_a_render_equals_the_masters_but_for_its_secrets(site, ci):
    for name in ("db", "web0"):
        rendered = ci.pillar(f"render {name} --out json", 0)
        assert re.fullmatch("secret-[0-9a-f]{14}", rendered["password"])
        assert rendered | {"password": "hunter2"} == json.loads(json.dumps(site.served[name]))
    ci.write({"db.sls": "kind: {{ grains.ports[5432] }}"})
    assert ci.pillar("explain db kind", 0).startswith('kind = "postgres"\n  set by      db.sls:1')
    assert ci.pillar("explain db kind --ref origin/master", 1).startswith("kind is not set")
    on_master = json.loads(site.master_command("pillar", "render", "web0", "--no-decrypt", "--out", "json"))
    assert on_master == rendered


def test_a_diff_shows_a_key_once_however_many_values_it_has(ci):
    assert "0 would change" in ci.pillar("diff", 0)
    ci.write({"common.sls": "port: 81\nfqdn: {{ grains.id }}\nhosts: { {{ grains.id }}: 1 }"})
    shown = ci.pillar("diff --base origin/master", 1)
    assert "  ~ port: 80 -> 81\n" in shown and "  + fqdn: added in 7 ways" in shown
    assert shown.count("7 minions: ") == 1 and len(shown.splitlines()) < 18
    assert len(ci.pillar("diff --out json", 1)["groups"]) == 8
    assert '+ fqdn: "db"' in ci.pillar("diff --target G@role:back", 1)
    ci.repo.commit({})
    assert ci.pillar("diff --base master~1 --out json", 1)["compared"] == 7
    assert "no revision 'nowhere'" in ci.pillar("diff --base nowhere", 2)


def test_a_changed_secret_shows_and_a_moved_one_does_not(site, ci, tmp_path):
    ci.write({"secret.sls": f"#!yaml|gpg\n\npassword: {yaml_block(site.secret, 6)}"})
    ci.pillar("diff", 0)
    ci.write({"secret.sls": secret_sls(site.gpg_home.encrypt("hunter3"))})
    assert re.search(r'~ password: "secret-\w+" -> "secret-\w+"', ci.pillar("diff", 1))

    stranger = GpgHome(tmp_path / "other")
    foreign = stranger.encrypt("hunter2")
    stranger.stop_agent()
    lines = site.secret.splitlines(keepends=True)
    for message, cause in [(foreign, "no such secret key"), ("".join(lines[:3] + lines[4:]), "checksum")]:
        ci.write({"secret.sls": secret_sls(message)})
        shown = ci.pillar("diff", 2)
        assert "secret.sls:3" in shown and cause in shown and message.splitlines()[2] not in shown
    ci.write({"secret.sls": secret_sls(site.secret).replace("|gpg", "")})
    assert '"ciphertext-' in ci.pillar("diff", 1)


@pytest.mark.parametrize(
    "template",
    ["salt['cmd.run']('hostname')", "opts.region", "salt['file.read']('/etc/hostname')", "salt['environ.get']('A')"],
)
def test_what_only_the_master_knows_is_never_guessed(ci, template):
    ci.write({"db.sls": f"value: {{{{ {template} }}}}"})
    assert "is not known without the master" in ci.pillar("render db", 1)
    assert ci.pillar("diff --out json", 2)["errors"][0]["kind"] == "needs_master"
    ci.repo.commit({})
    ci.write({"common.sls": "port: 81"})
    diff = ci.pillar("diff --out json", 1)
    assert (diff["compared_in_part"], diff["errors"], len(diff["groups"][0]["minions"])) == (1, [], 7)
    assert ci.pillar("lint --out json", 0)["warnings"][0]["minions"] == ["db"]
    ci.write({"db.sls": f"value: {{{{ {template} }}}}\nmore: 1"})
    assert "db.sls: it has changed, but a render that may read it cannot end" in ci.pillar("diff", 2)


def test_no_change_hides_beside_what_needs_the_master(ci):
    db = "{% import_yaml 'd.yaml' as d %}\nh: {{ salt['cmd.run']('id') }}\n{% include 'late.conf' %}\ninclude: [late]"
    files = {"d.yaml": "port: 80", "late.conf": "t: 1\n", "late.sls": "late: 1", "keys/db.asc": "1"}
    ci.repo.commit(files | {"db.sls": db})
    ci.write({"README.md": "news", "fleet.json": (ci.repo.path / "fleet.json").read_text() + "\n"})
    ci.pillar("diff", 0)
    ci.write({"d.yaml": "port: 81", "late.conf": "t: 2\n", "late.sls": None, "keys/db.asc": "2"})
    assert {error["path"] for error in ci.pillar("diff --out json", 2)["errors"]} == set(files)


def test_a_checkout_at_the_wrong_level_is_refused(ci):
    ci.repo.commit({"top.sls": None, "pillar/top.sls": "base: {}"})
    for command in ("diff", "lint"):
        assert "it has pillar/top.sls" in ci.pillar(command, 2)
        ci.pillar(f"{command} --dir pillar", 0)


def test_a_message_in_pieces_is_never_printed(site, ci):
    lines = site.secret.splitlines()
    for line in ("BEGIN", "END"):
        ci.write({"secret.sls": secret_sls(site.secret).replace(f"-----{line}", f"----{line}")})
        for shown in (ci.pillar("diff", 2), ci.pillar("lint", 1), ci.pillar("render db", 1)):
            assert f"has no {line} line" in shown and lines[3] not in shown
    split = "{% import_text 'm.asc' as m %}a: {{ m.splitlines() | json }}"
    for text in (split, f"? {yaml_block(site.secret, 2)}: 1"):
        ci.write({"m.asc": site.secret, "secret.sls": text})
        assert lines[3] not in ci.pillar("diff", 1)


def test_the_mine_and_an_option_are_exported_on_request(site, ci):
    call = "salt['saltutil.runner']('mine.get', tgt='role:back', fun='address', tgt_type='grain')"
    ci.write({"common.sls": f"backs: {{{{ {call} | json }}}}"})
    assert "--mine" in ci.pillar("render web0", 1)
    ci.write({"fleet.json": site.master_command("fleet", "export", "--mine", "--option", "region")})
    ci.write({"db.sls": "region: {{ opts.region }}"})
    rendered = ci.pillar("render db --out json", 0)
    assert (rendered["backs"], rendered["region"]) == ({"db": "db.example"}, "north")


def test_a_bad_fleet_file_is_named(site, ci):
    later = json.dumps(json.loads(site.fleet) | {"format": 2})
    for content, cause in [("", "not JSON"), (site.fleet[:-40], "not JSON"), ("[]", "no format"), (later, "format 2")]:
        ci.write({"fleet.json": content})
        assert re.search(f"fleet.json.*{cause}", ci.pillar("lint", 2))
    ci.write({"fleet.json": "\ufeff" + site.fleet.replace("\n", "\r\n")})
    ci.pillar("lint", 0)


def test_a_pillars_text_stays_text_in_a_comment_and_in_annotations(ci):
    ci.write({"common.sls": 'port: "```\\n::error::x <b>"', "db.sls": "\na: {{ nothing }}"})
    comment = ci.pillar("diff --out markdown", 2)
    assert comment.startswith("**Of 7 minions, 6 would change and 1 would fail.**\n") and "\n````diff\n" in comment
    annotations = ci.pillar("diff --out github", 2).splitlines()
    assert [line.split("::")[1] for line in annotations] == ["error file=db.sls,line=2", "notice title=Pillar"]


def test_the_pipelines_of_the_manual(ci):
    scripts = {
        "summary.md": [step["run"] for step in GITHUB["jobs"]["pillar"]["steps"] if "run" in step],
        "pillar.md": GITLAB["pillar"]["script"],
        None: [PRE_COMMIT["repos"][0]["hooks"][0]["entry"]],
    }
    variables = {"GITHUB_BASE_REF": "master", "GITHUB_STEP_SUMMARY": "summary.md"}
    variables["CI_MERGE_REQUEST_DIFF_BASE_SHA"] = ci.repo.git("rev-parse", "HEAD")
    ci.repo.commit({"common.sls": "port: 443"})
    for report, script in scripts.items():
        done = ci.run("\n".join(script), **variables)
        assert (done.returncode, done.stderr) == (0, "")
        assert not report or "port: 80 -> 443" in (ci.repo.path / report).read_text()
    ci.repo.commit({"top.sls": TOP + "  'future*': [later]\n", "later.sls": "{% if %}"})
    for script in scripts.values():
        done = ci.run("\n".join(script), **variables)
        assert done.returncode == 1 and "later.sls" in done.stdout


def test_a_checkout_stands_for_the_directory_above_the_roots(programs):
    with Site() as site:
        repo = site.git_repo("salt")
        listing = "{{ salt['file.find'](opts.pillar_roots.base[0] ~ '/users', type='f') | json }}"
        top = {"pillar/base/top.sls": "base: {'*': [a]}", "pillar/prod/top.sls": "prod: {'*': [b]}"}
        repo.commit(
            top | {"pillar/base/a.sls": f"users: {listing}", "pillar/base/users/ann": "", "pillar/prod/b.sls": ""}
        )
        site.start_master(pillar_roots={env: [str(repo.path / "pillar" / env)] for env in ("base", "prod")})
        Peer(site, "web").enrolled().pillar()
        site.origin, site.fleet = repo, site.master_command("fleet", "export")
        ci = Pipeline(site, programs / "roots")
        ci.write({"pillar/base/users/bob": "", "pillar/prod/b.sls": "b: 1"})
        changes = ci.pillar("diff --out json", 1)["groups"][0]["changes"]
        users = [str(repo.path / "pillar/base/users" / name) for name in ("ann", "bob")]
        assert {change["key"]: change["after"] for change in changes} == {"b": 1, "users": users}
        on_master = site.command("pillar", "diff", "--dir", str(ci.repo.path), "--out", "json")
        assert json.loads(on_master.stdout)["groups"][0]["changes"] == changes
