"""Python is found without being named, and `check` tells of all that will need it."""

import json
import os
from pathlib import Path

import pytest

from conftest import saltern_only
from estate import DEFAULT_SALT, salt_program, write_files
from peer import Peer
from python_site import PythonSite, pillar_of

pytestmark = [
    saltern_only,
    pytest.mark.skipif(Path("/opt/saltstack/salt").exists(), reason="Salt's packages would be found first"),
]

SCRIPT = Path(salt_program(DEFAULT_SALT, "salt-master"))
NEEDS = {
    "engines": [{"test": {}}],
    "event_return": "mysql",
    "master_job_cache": "mysql",
    "external_auth": {"rest": {"ann": [".*"]}},
}


@pytest.fixture
def site():
    with PythonSite() as site:
        site.config["module_dirs"] = [str(site.root / "code")]
        yield site


@pytest.fixture
def with_salt(site, monkeypatch):
    (site.root / "bin").mkdir()
    (site.root / "bin/salt-master").symlink_to(SCRIPT)
    monkeypatch.setenv("PATH", f"{site.root / 'bin'}:{os.environ['PATH']}")


@pytest.fixture
def without_salt(monkeypatch):
    folders = [folder for folder in os.environ["PATH"].split(":") if not Path(folder, "salt-master").exists()]
    monkeypatch.setenv("PATH", ":".join(folders))


def check(site):
    site.write_config()
    found = json.loads(site.command("check", "--out", "json").stdout)
    return {
        kind: "\n".join(entry["cause"] for entry in found[kind]) for kind in ("errors", "warnings", "notes", "python")
    }


@pytest.mark.usefixtures("with_salt")
def test_the_python_of_salt_master_starts_only_when_it_is_needed_and_is_named():
    site = PythonSite.current
    site.serve({"plain.sls": "a: 1", "own.sls": "tag: {{ salt['naming.tag']() }}", "bad.sls": "{{ salt['bad.f']() }}"})
    assert f"{SCRIPT} runs with {SCRIPT.parent}/python" in (notes := check(site)["notes"])
    assert "nothing here needs Python" not in notes
    site.add_code({"modules/naming.py": "def tag():\n    return 'blue'", "modules/bad.py": "import not_installed"})
    site.start_master(auto_accept=True)
    ann = Peer(site, "ann").enrolled()
    assert pillar_of(ann, "plain") == {"a": 1}
    assert site.descendants() == []

    assert pillar_of(ann, "own") == {"tag": "blue"}
    site.await_logged("for a template", f"{SCRIPT} runs with")
    assert "_errors" in pillar_of(ann, "bad")
    site.await_logged("not_installed")
    assert pillar_of(ann, "own") == {"tag": "blue"}


@pytest.mark.usefixtures("with_salt")
def test_false_forbids_it(site):
    site.serve({"own.sls": "a: {{ salt['test.echo']('x') }}"})
    site.start_master(saltern={"python": False}, **NEEDS)
    site.await_logged(*(f"{name}" for name in NEEDS), "not supported without `saltern: python`")
    assert "_errors" in pillar_of(Peer(site, "ann").enrolled(), "own")
    assert site.descendants() == []


@pytest.mark.usefixtures("without_salt")
def test_without_python_whatever_would_lose_its_records_stops_the_start(site):
    site.config.update(NEEDS)
    site.write_config()
    done = site.command()
    refused = [line for line in done.stderr.splitlines() if "needs a Python with Salt" in line and "false" in line]
    assert done.returncode == 2
    assert [sum(f" {name}" in line for line in refused) for name in NEEDS] == [1] * len(NEEDS)


@pytest.mark.usefixtures("with_salt")
def test_check_sees_orchestrations_runners_and_modules_that_do_not_load(site):
    assert "nothing here needs Python" in check(site)["notes"]
    steps = "all:\n  salt.state:\n    - tgt: '*'\nnote:\n  cmd.run:\n    - name: date\n"
    steps += "ask:\n  salt.runner:\n    - name: audit.send\nmanage.up:\n  salt.runner\n"
    write_files(site.states, {"orch/release.sls": steps, "web.sls": "nginx:\n  pkg.installed: []\n"})
    site.add_code({"runners/audit.py": "def send():\n    return 1", "runners/bad.py": "import not_installed"})
    found = check(site)
    assert sorted(line.split("/")[-1] for line in found["python"].splitlines()) == [
        "audit.py: the site's runner 'audit' runs in Python",
        "bad.py: the site's runner 'bad' runs in Python",
        "release.sls:5: the state cmd.run runs in Python",
        "release.sls:8: the runner audit.send runs in Python",
    ]
    assert "not_installed" in found["warnings"] and "audit" not in found["warnings"]
