"""Starting and stopping: the configuration's files, the key pair, the log, and what ends a start."""

import json
import re
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, saltern_only
from estate import Daemon, free_port, wait_for, write_files
from peer import Link, Peer, publish

pytestmark = saltern_only


@pytest.fixture
def site():
    with Site() as site:
        yield site


def run(site, *args):
    return subprocess.run([site.master_kind, *args], capture_output=True, text=True, timeout=PATIENCE, check=False)


def last_words(site, **options):
    """Starts a master that must fail, and gives the one line that it prints."""
    write_files(site.root, {"doomed/master": json.dumps(site.config | options, indent=1)})
    done = run(site, "-c", str(site.root / "doomed"))
    assert done.returncode > 0
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


def test_version_help_and_mistakes(site):
    assert re.fullmatch(r"master \d+\.\d+\.\d+\n", run(site, "--version").stdout)
    assert all(word in run(site, "--help").stdout for word in ("--config", "--log-level", "cmd", "key", "pillar"))
    for args, named in ((["--no-such-flag"], "--no-such-flag"), (["-c", f"{site.root}/nowhere"], "nowhere")):
        done = run(site, *args)
        assert done.returncode == 2 and named in done.stderr
    assert re.search(r"doomed/master:\d+.*ret_port", last_words(site, ret_port="high"))


def test_master_d_and_include_are_read_beside_the_named_file(site):
    files = {
        "master": json.dumps({**site.config, "include": "more/*.yaml"}),
        "master.d/roots.conf": f"file_roots:\r\n  dev: [{site.states}]\r\n",
        "master.d/skipped.conf.bak": "{broken",
        "more/hash.yaml": "\ufeffhash_type: sha512\n",
    }
    write_files(site.conf_dir, files)
    write_files(site.states, {"motd": "calm seas"})
    site.master = Daemon([site.master_kind, "-c", site.conf_dir / "master", "-l", "info"], site.root / "master.out")
    wait_for(site._master_listens, "the master's ports")
    assert Peer(site, "ann").enrolled().ask("_file_hash", path="motd", saltenv="dev")["hash_type"] == "sha512"
    site.await_logged("master.d/roots.conf", "more/hash.yaml")


def test_root_dir_holds_everything_and_the_key_pair_is_made_once(site):
    for name in ("pki_dir", "cachedir", "sock_dir", "log_file", "pidfile"):
        del site.config[name]
    site.start_master()
    top = Path(site.config["root_dir"])
    pki = top / "etc/salt/pki/master"
    assert stat.S_IMODE((pki / "master.pem").stat().st_mode) == 0o400
    for path in ("var/run/salt/master/master_event_pub.ipc", "var/log/salt/master", "var/cache/salt/master"):
        assert (top / path).exists(), path
    assert int((top / "var/run/salt-master.pid").read_text()) == site.master.pid
    pair = [(pki / name).read_text() for name in ("master.pem", "master.pub")]
    site.stop_master()
    site.start_master()
    assert [(pki / name).read_text() for name in ("master.pem", "master.pub")] == pair


def test_the_log_goes_to_stderr_and_log_file_each_at_its_level(site):
    site.start_master(minimum_auth_version=2, log_level="warning", log_level_logfile="info")
    site.stop_master()
    in_file = Path(site.config["log_file"]).read_text()
    assert "minimum_auth_version" in in_file and "minimum_auth_version" in site.log()
    assert str(site.conf_dir / "master") in in_file and "INFO" not in site.log()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_even_during_a_fetch(site, how):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/pillar.git"
        site.start_master(ext_pillar=[{"git": [f"master {url}"]}], saltern={"git_silence_seconds": 3600})
        with silent.accept()[0], Link(site) as idle, Link(site, b"SUB"):
            site.master.process.send_signal(how)
            assert site.master.process.wait(PATIENCE) == 0
            assert idle.is_closed()
    assert not Path(site.config["pidfile"]).exists()


@pytest.mark.parametrize("option", ["ret_port", "publish_port"])
def test_a_taken_port_ends_the_start(site, option):
    with socket.create_server(("127.0.0.1", site.config[option])):
        line = last_words(site)
    assert str(site.config[option]) in line and "in use" in line


def test_an_unreadable_key_ends_the_start_and_is_left_alone(site):
    key = Path(site.config["pki_dir"], "master.pem")
    write_files(key.parent, {key.name: "-----BEGIN RSA PRIVATE KEY-----\ncut short"})
    assert str(key) in last_words(site)
    assert key.read_text().endswith("cut short")
    key.unlink()
    key.mkdir()
    assert str(key) in last_words(site)


def test_a_second_master_on_the_same_cachedir_ends_and_harms_nothing(site):
    site.start_master()
    ann = Peer(site, "ann").enrolled()
    before = site.disk()
    assert site.config["cachedir"] in last_words(site, ret_port=free_port(), publish_port=free_port())
    assert before.items() <= site.disk().items()
    assert ann.ask("_file_envs") == ["base"]
    assert publish(site, "ann")["load"]["minions"] == ["ann"]

    site.stop_master(signal.SIGKILL)
    site.start_master()
    assert ann.ask("_file_envs") == ["base"]
