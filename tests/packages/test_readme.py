"""Runs each command of the README as it is written, in a clone. Those for a Salt master's host run in a machine."""

import os
import re
import signal
import subprocess

import pytest

from conftest import REPO
from machine import PATIENCE, run, until
from test_migration_guide import PILLAR, start_salt

README = (REPO / "README.md").read_text()
LINES = [line for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL) for line in block.splitlines()]
COMMANDS = [line.partition("#")[0].strip() for line in LINES] + re.findall(r"`(cargo [^`]*)`", README)
ON_THE_HOST = [command for command in COMMANDS if command.startswith(("apt-get ", "master ", "systemctl "))]
# These would go on for long, and are stopped once they have said so much. CI runs all of `tests/run`.
LONG = {"conf/demo/up": "Try these in another terminal", "tests/run": "== unit"}
BUILD, INSTALL = "packaging/build", "cargo install --locked --git URL"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """It shares the compiled dependencies of this checkout."""
    path = tmp_path_factory.mktemp("readme") / "saltern"
    run("git", "clone", "--quiet", REPO, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CARGO_TARGET_DIR", os.environ.get("CARGO_TARGET_DIR", str(REPO / "target")))
        patch.delenv("MASTER", raising=False)
        yield path


def test_every_command_has_a_test():
    assert sorted(COMMANDS) == sorted([*ON_THE_HOST, *LONG, BUILD, INSTALL])


def test_the_packages_are_built_and_replace_salt(clone, machine):
    run(BUILD, shell=True, cwd=clone)
    (machine.root / "clone/target").mkdir(parents=True)
    run("cp", "-r", clone / "target/dist", machine.root / "clone/target")
    start_salt(machine)
    machine.sh("cd /clone; export DEBIAN_FRONTEND=noninteractive\n" + "\n".join(ON_THE_HOST))
    assert machine.unit("saltern") == "active"
    until(lambda: machine.ask("pillar.items"), PILLAR)


@pytest.mark.parametrize("command", LONG)
def test_a_long_command_gets_under_way(clone, command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([command], cwd=clone, start_new_session=True, **pipes) as process:
        assert any(LONG[command] in line for line in process.stdout)
        os.killpg(process.pid, signal.SIGTERM)
        process.communicate(timeout=PATIENCE)


def test_cargo_installs_a_working_master(clone, tmp_path):
    # Without optimisation, which would take a quarter of an hour.
    quick = {"CARGO_PROFILE_RELEASE_OPT_LEVEL": "0", "CARGO_PROFILE_RELEASE_LTO": "off"}
    environment = os.environ | quick | {"CARGO_INSTALL_ROOT": str(tmp_path)}
    command = INSTALL.replace("URL", f"file://{clone}").split()
    run(clone / "tests/lab/with-static-openssl", *command, env=environment)
    assert run(tmp_path / "bin/master", "--version").startswith("master ")
