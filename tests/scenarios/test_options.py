"""The configuration against what Salt reads: its list of options, odd files, faults, and `salt_config`."""

import functools
import json
import subprocess
from pathlib import Path

import pytest
import yaml

from conftest import PATIENCE, Site, master_under_test, saltern_only, yaml_block
from estate import DEFAULT_SALT, Daemon, salt_program, wait_for, write_files
from peer import Peer

pytestmark = saltern_only

REPOSITORY = Path(__file__).parents[2]
RELEASES = ["3006.9", "3006.29", "3007.16", "3008.4"]
LIST_OPTIONS = """
import json, salt.config as config
thaw = lambda frozen: dict(frozen) if hasattr(frozen, "keys") else list(frozen)
print(json.dumps([list(config.VALID_OPTS), config.DEFAULT_MASTER_OPTS], default=thaw))
"""
READ_CONFIGURATIONS = """
import json, sys, salt.config
print(json.dumps([salt.config.master_config(path)["probe"] for path in sys.argv[1:]]))
"""
CLEAN = "# Zoë's site\nprobe:\n  name: Zoë\n  note: |\n    one\n    two\n  ports: [1, 2]\n  mode: 0644\n"
ODD_FILES = {
    "crlf": {"master": CLEAN.replace("\n", "\r\n")},
    "cr": {"master": CLEAN.replace("\n", "\r")},
    "bom": {"master": "\ufeff" + CLEAN.partition("\n")[2]},
    "tabs": {"master": CLEAN.replace(": ", ":\t").replace("probe:", "probe:\t")},
    "no last line break": {"master": CLEAN.rstrip()},
    "markers": {"master": f"---\n{CLEAN}...\n"},
    "empty files": {"master": CLEAN, "master.d/a.conf": "", "master.d/b.conf": "# no\n", "master.d/c.conf": "\ufeff"},
    "layers": {"master": CLEAN, "master.d/a.conf": "probe: {ports: [3]}", "master.d/b.conf": "probe: {ports: [4]}"},
}


def salt_python(release, program, *args):
    argv = [salt_program(release, "python"), "-c", program, *args]
    return json.loads(subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=True).stdout)


def master(config, *args, code=0):
    argv = [master_under_test(), "-c", config, *args]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return done


@functools.cache
def classes():
    table = yaml.safe_load((REPOSITORY / "src/config/options.yaml").read_text())
    return {name: group["class"] for group in table for name in group["options"]}


@pytest.mark.parametrize("release", RELEASES)
def test_each_of_salts_options_has_a_class_and_may_be_set_to_its_default(release, tmp_path):
    checked, defaults = salt_python(release, LIST_OPTIONS)
    assert len(defaults) > 300
    assert {*checked, *defaults} - set(classes()) == set(), "add these to src/config/options.yaml"
    write_files(tmp_path, {"master": json.dumps(defaults | {"root_dir": str(tmp_path), "user": "root"}, indent=1)})
    assert json.loads(master(tmp_path, "check", "--out=json").stdout)["errors"] == []


def test_odd_files_read_as_salt_reads_them(tmp_path):
    write_files(tmp_path, {"pillar/top.sls": "base: {'*': [probe]}", "pillar/probe.sls": "{{ opts.probe | json }}"})
    rest = json.dumps({"root_dir": str(tmp_path), "id": "it", "pillar_roots": {"base": [f"{tmp_path}/pillar"]}})
    for name, files in ODD_FILES.items():
        write_files(tmp_path / name, {**files, "master.d/rest.conf": rest})
    paths = [tmp_path / name / "master" for name in ODD_FILES]
    ours = [json.loads(master(path, "pillar", "render", "web", "--out=json").stdout) for path in paths]
    assert ours == salt_python(DEFAULT_SALT, READ_CONFIGURATIONS, *paths)


def test_all_faults_are_reported_at_once_and_stop_the_start(tmp_path):
    files = {
        "master": f"root_dir: {tmp_path}\r\ntransport: tcp\r\nfips_mode: true\r\ncluster_id: one\r\n",
        "master.d/a.conf": "timeout: 5\n  user: salt\n",
        "master.d/b.conf": "worker_threads: many\nreactor: yes\nauto_accept: [web]\nmine_get: {web: ip}\n",
        "master.d/c.conf": "cache: redis\n",
        "master.d/d.conf": "# nothing\njust words\n",
        "master.d/e.conf": "ext_pillar:\n- git:\n  - master /srv/a:\n    - root: x\n    - ssl_verify: perhaps\n",
        "master.d/f.conf": "ext_pillar:\n- git:\n  - master /srv/b\n",
    }
    write_files(tmp_path, files)
    expected = [
        "master:2: transport",
        "master:3: fips_mode",
        "master:4: cluster_id",
        "master.d/a.conf:2: mapping values are not allowed",
        "master.d/b.conf:1: worker_threads must be a number",
        "master.d/b.conf:2: reactor must be a list",
        "master.d/b.conf:3: auto_accept must be true or false",
        "master.d/b.conf:4: mine_get must be a mapping",
        "master.d/c.conf:1: cache is supported only with its default",
        "master.d/d.conf:2: expected 'option: value'",
        "master.d/e.conf:5: ext_pillar: git: /srv/a: ssl_verify must be true or false",
    ]
    errors = json.loads(master(tmp_path, "check", "--out=json", code=1).stdout)["errors"]
    assert len(errors) == len(expected), [error["cause"] for error in errors]
    for error, start in zip(errors, expected, strict=True):
        assert error["cause"].startswith(f"{tmp_path}/{start}")
        assert error["cause"].startswith(f"{error['path']}:{error['line']}: ")
    assert master(tmp_path, code=2).stderr.splitlines() == [f"master: {error['cause']}" for error in errors]
    assert not (tmp_path / "var").exists()


def test_only_true_admits_every_minion_and_odd_roots_read_as_in_salt(tmp_path):
    write_files(tmp_path, {"master": "file_roots:\npillar_roots: {base: /srv/x}\nauto_accept: 1\nopen_mode: 1"})
    names = ["auto_accept", "open_mode", "file_roots", "pillar_roots"]
    program = "import json, sys, salt.config\nread = salt.config.master_config(sys.argv[1])\n"
    program += f"print(json.dumps([read[name] for name in {names}]))"
    auto_accept, open_mode, *roots = salt_python(DEFAULT_SALT, program, tmp_path / "master")
    with Site() as site:
        site.start_master(auto_accept=1, open_mode=1, file_roots=None, pillar_roots={"base": "/srv/x"}, pub_hwm="lots")
        assert ("aes" in Peer(site, "stranger").sign_in()) == (auto_accept or open_mode)
        read = [json.loads(master(site.conf_dir, "run", "config.get", name, "--out=json").stdout) for name in names[2:]]
        assert read == roots
        site.await_logged("auto_accept must be true or false", "pub_hwm must be a number")


def test_options_that_only_grant_access_or_are_misspelt_draw_a_warning(tmp_path):
    lines = [f"root_dir: {tmp_path}", "auth_dirs: [/srv/auth]", "safe_pillar_render_error: false"]
    write_files(tmp_path, {"master": "\n".join([*lines, "pillar_cache: true", "ssh_user: ann", "reactor:"])})
    found = json.loads(master(tmp_path, "check", "--out=json").stdout)
    granting, misspelt = (each["cause"] for each in found["warnings"] if each["area"] == "config")
    assert "master:2: auth_dirs is not supported without `saltern: python` and has no effect" in granting
    assert "master:3: " in misspelt and misspelt.endswith("did you mean 'pillar_safe_render_error'?")
    assert [note["line"] for note in found["notes"]] == [4]


def test_the_packaged_file_stands_for_salts_in_the_daemon_and_every_command():
    with Site() as site:
        secret = yaml_block(site.gpg().encrypt("brine"), 2)
        del site.config["gpg_keydir"]
        sls = f"#!jinja|yaml|gpg\nfile: {{{{ opts.conf_file }}}}\ntoken: {secret}"
        write_files(site.pillar, {"top.sls": "base: {'*': [app]}", "app.sls": sls})
        salts, ours = site.conf_dir / "master", site.root / "etc/master"
        write_files(site.conf_dir, {"master.d/all.conf": json.dumps(site.config)})
        packaged = (REPOSITORY / "conf/master").read_text()
        assert yaml.safe_load(packaged) == {"saltern": {"salt_config": "/etc/salt/master"}}
        write_files(ours.parent, {"master": packaged.replace("/etc/salt/master", str(salts))})

        site.master = Daemon([site.master_kind, "-c", ours, "-l", "info"], site.root / "master.out")
        wait_for(site._master_listens, "the master's ports")
        pillar = {"file": str(salts), "token": "brine"}
        assert Peer(site, "web").enrolled().pillar() == pillar
        site.await_logged(f"Read {ours}\n", f"Read {site.conf_dir}/master.d/all.conf\n")
        assert json.loads(master(ours, "pillar", "render", "web", "--out=json").stdout) == pillar
        assert json.loads(master(ours, "key", "-L", "--out=json").stdout)["minions"] == ["web"]
        assert json.loads(master(ours, "run", "config.get", "conf_file", "--out=json").stdout) == str(salts)
        assert "job ID" in master(ours, "cmd", "--async", "web", "test.ping").stdout
        assert "1 minion: 0 errors" in master(ours, "check").stdout
        master(ours, "status")
