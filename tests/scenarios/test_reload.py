"""SIGHUP and `master reload`: what changes, what stays, and what is refused."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, saltern_only, until
from estate import free_port, write_files
from peer import PILLAR_REQUEST, Bus, Link, Peer, publish

pytestmark = saltern_only
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


@pytest.fixture
def site():
    with Site() as site:
        write_files(site.pillar, {"top.sls": "base: {'*': [era]}", "era.sls": "era: first"})
        yield site


def configure(site, **options):
    site.config.update(options)
    write_files(site.conf_dir, {"master": json.dumps(site.config, indent=1)})


def reload(site):
    argv = [site.master_kind, "-c", str(site.conf_dir), "reload"]
    return subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)


def git_pillar(url, branch="master"):
    return [{"git": [{f"{branch} {url}": [{"env": "base"}]}]}]


def test_connections_keys_and_downloads_outlast_a_reload(site):
    write_files(site.states, {"big": "a" * 3000})
    site.start_master(file_buffer_size=1000)
    ann, root_key = Peer(site, "ann").enrolled(), Path(site.config["cachedir"], f".{site.config['user']}_key")
    key_before = root_key.read_text()
    with Link(site) as line, Link(site, b"SUB") as subscriber, Bus(site) as bus:
        assert ann.ask_on(line, "_pillar", **PILLAR_REQUEST) == {"era": "first"}
        assert ann.ask_on(line, "_serve_file", path="big", saltenv="base", loc=0)["data"] == "a" * 1000
        write_files(site.root / "other", {"top.sls": "base: {'*': [era]}", "era.sls": "era: second"})
        configure(site, pillar_roots={"base": [str(site.root / "other")]}, auto_accept=True)
        done = reload(site)
        assert (done.returncode, done.stdout) == (0, "Reloaded the configuration.\n"), done.stderr

        assert ann.ask_on(line, "_pillar", **PILLAR_REQUEST) == {"era": "second"}
        assert ann.ask_on(line, "_serve_file", path="big", saltenv="base", loc=1000)["data"] == "a" * 1000
        jid = publish(site, "ann")["load"]["jid"]
        assert subscriber.receive()
        events = dict(bus.events())
        assert events["saltern/reload/ret"]["success"] and f"salt/job/{jid}/new" in events
    assert "aes" in Peer(site, "newcomer").sign_in()
    assert root_key.read_text() == key_before


def test_a_bad_file_leaves_the_old_configuration_running(site):
    site.start_master()
    ann = Peer(site, "ann").enrolled()
    write_files(site.conf_dir, {"master.d/a.conf": "pillar_roots: {base: [/nowhere]}\ntimeout: soon\n"})
    write_files(site.conf_dir, {"master.d/b.conf": "\n\ntransport: tcp\n"})
    done = reload(site)
    assert done.returncode == 1 and "a.conf:2" in done.stderr and "b.conf:3" in done.stderr
    os.kill(site.master.pid, signal.SIGHUP)
    site.await_logged("Did not reload", "a.conf:2: timeout", "b.conf:3: transport")
    assert ann.pillar() == {"era": "first"}


def test_an_option_that_needs_a_restart_is_named_and_the_rest_apply(site):
    site.start_master()
    ann, running = Peer(site, "ann").enrolled(), dict(site.config)
    configure(site, ret_port=free_port(), pki_dir=f"{site.root}/master/moved", saltern={"render_slots": 7})
    configure(site, pillar_opts=True)
    done = reload(site)
    assert done.returncode == 0 and "restart: ret_port, pki_dir, saltern: render_slots" in done.stderr
    site.await_logged("until a restart: ret_port")
    site.config = running
    assert "aes" in ann.sign_in() and "master" in ann.pillar()


def test_a_new_remote_or_branch_is_fetched_before_it_is_served(site):
    site.start_master(git_pillar_update_interval=3600)
    ann, repo = Peer(site, "ann").enrolled(), site.git_repo("pillar")
    configure(site, ext_pillar=git_pillar(f"{repo.url}-mistyped"))
    done = reload(site)
    assert done.returncode == 1 and "cannot fetch" in done.stderr and "mistyped" in done.stderr
    assert ann.pillar() == {"era": "first"}

    repo.commit({"top.sls": "base: {'*': [git]}", "git.sls": "git: one"})
    configure(site, ext_pillar=git_pillar(repo.url))
    assert reload(site).returncode == 0
    assert ann.pillar() == {"era": "first", "git": "one"}

    repo.git("checkout", "-qb", "next")
    repo.commit({"git.sls": "git: two"})
    configure(site, ext_pillar=git_pillar(repo.url, "next"), git_pillar_update_interval=1)
    assert reload(site).returncode == 0
    assert ann.pillar()["git"] == "two"
    repo.commit({"git.sls": "git: three"})
    until(lambda: ann.pillar()["git"], "three")

    repo.path.rename(repo.path.with_name("away"))
    configure(site, git_pillar_update_interval=2)
    assert reload(site).returncode == 0, "a remote that is down must not hold up other changes"
    assert ann.pillar()["git"] == "three"


def test_a_branch_or_root_that_does_not_exist_is_refused(site):
    repo = site.git_repo("both")
    repo.commit({"top.sls": "base: {'*': [era]}", "era.sls": "era: git"})
    good = {"ext_pillar": git_pillar(repo.url), "fileserver_backend": ["gitfs"], "gitfs_remotes": [repo.url]}
    site.start_master(**good)
    ann = Peer(site, "ann").enrolled()
    for change, lack in [
        ({"ext_pillar": git_pillar(repo.url, "mastr")}, "no branch or tag 'mastr'"),
        ({"ext_pillar": [{"git": [{f"master {repo.url}": [{"root": "pilar"}]}]}]}, "no directory 'pilar'"),
        ({"ext_pillar": [{"git": [{f"__env__ {repo.url}": [{"root": "pilar"}]}]}]}, "no directory 'pilar'"),
        ({"gitfs_remotes": [{repo.url: [{"base": "mian"}]}]}, "no branch or tag 'mian'"),
        ({"gitfs_remotes": [{repo.url: [{"saltenv": [{"dev": [{"ref": "v9"}]}]}]}]}, "no branch or tag 'v9'"),
        ({"gitfs_remotes": [{repo.url: [{"root": "satl"}]}]}, "no directory 'satl'"),
    ]:
        configure(site, **good | change)
        done = reload(site)
        assert done.returncode == 1 and lack in done.stderr
        assert lack in site.command("check").stdout
        assert (ann.pillar(), ann.fetch("era.sls")) == ({"era": "git"}, "era: git")


def test_a_change_that_leaves_base_without_files_is_refused(site):
    repo, renamed = site.git_repo("sides"), site.git_repo("renamed")
    repo.commit({"top.sls": "base: {'*': [era]}", "era.sls": "era: git"})
    repo.git("checkout", "-q", "-b", "dev")
    repo.commit({"side/top.sls": "{}"})
    renamed.commit({"era.sls": "era: main"})
    renamed.git("branch", "-m", "main")
    good = {"ext_pillar": git_pillar(repo.url, "__env__"), "fileserver_backend": ["gitfs"], "gitfs_remotes": [repo.url]}
    good |= {"git_pillar_base": "master", "git_pillar_root": "", "gitfs_root": ""}
    site.start_master(**good)
    ann = Peer(site, "ann").enrolled()
    for change, cause in [
        ({"git_pillar_base": "mian"}, "no branch or tag 'mian'"),
        ({"git_pillar_root": "side"}, "no directory 'side'"),
        ({"ext_pillar": git_pillar(renamed.url, "__env__")}, "no remote of git_pillar"),
        ({"gitfs_root": "side"}, "no remote of gitfs"),
        ({"gitfs_remotes": [renamed.url]}, "no remote of gitfs"),
    ]:
        configure(site, **good | change)
        done = reload(site)
        assert done.returncode == 1 and cause in done.stderr
        assert (ann.pillar(), ann.fetch("era.sls")) == ({"era": "git"}, "era: git")


def test_check_reads_salt_urls_from_the_commit_that_it_has_fetched(site):
    repo = site.git_repo("states")
    repo.commit({"react.sls": "{}"})
    site.config.update(fileserver_backend=["gitfs"], gitfs_remotes=[repo.url], gitfs_update_interval=3600)
    site.start_master(reactor=[{"a/b": ["salt://react.sls"]}])
    site.runner("fileserver.update")
    assert site.command("check").returncode == 0
    repo.commit({"react.sls": "{% if %}"})
    assert site.command("check").returncode == 1
    site.stop_master()
    assert site.command("check").returncode == 1


def test_sighup_reopens_the_log_and_applies_its_level(site):
    site.start_master()
    log = Path(site.config["log_file"])
    log.rename(log.with_name("log.1"))
    os.kill(site.master.pid, signal.SIGHUP)
    until(log.exists, True)
    configure(site, log_level="info", log_file=str(log.with_name("elsewhere")))
    os.kill(site.master.pid, signal.SIGHUP)
    site.await_logged("Reloaded the configuration")
    until(lambda: "Reloaded the configuration" in log.with_name("elsewhere").read_text(), True)


def test_a_reload_that_mends_a_pillar_heals_its_minion(site):
    site.start_master(pillar_roots={"base": [str(site.root / "broken")]})
    write_files(site.root / "broken", {"top.sls": "base: {'*': [absent]}"})
    ann = Peer(site, "ann").enrolled()
    assert "_errors" in ann.pillar()
    configure(site, pillar_roots={"base": [str(site.pillar)]})
    assert reload(site).returncode == 0
    site.await_logged("saltern published saltutil.refresh_pillar to list 'ann'")


def test_reload_without_a_daemon_says_so(site):
    configure(site)
    done = reload(site)
    assert done.returncode == 1 and "is it running?" in done.stderr


@needs_root
def test_a_user_who_leaves_publisher_acl_can_no_longer_listen_to_events(site):
    def may_listen():
        argv = ["test", "-w", Path(site.config["sock_dir"], "master_event_pub.ipc")]
        return subprocess.run(argv, user="nobody", group=65534, extra_groups=[], check=False).returncode == 0

    site.root.chmod(0o755)
    site.start_master(publisher_acl={"nobody": ["test.ping"]})
    assert may_listen()
    configure(site, publisher_acl={})
    assert reload(site).returncode == 0
    assert not may_listen()


@needs_root
def test_an_include_that_only_root_can_reach_is_not_dropped(site):
    site.root.chmod(0o755)
    write_files(site.root / "private", {"more": "pillar_opts: true"})
    (site.root / "private").chmod(0o700)
    site.start_master(user="nobody", include=f"{site.root}/private/more")
    done = reload(site)
    assert done.returncode == 1 and "private/more: Permission denied" in done.stderr
    assert "master" in Peer(site, "ann").enrolled().pillar()


@needs_root
def test_root_does_not_log_through_a_link_of_another_user(site):
    log, victim = Path(site.config["log_file"]), site.root / "victim"
    log.parent.mkdir(exist_ok=True)
    victim.touch()
    log.symlink_to(victim)
    os.lchown(log, 65534, 65534)
    site.start_master(log_level_logfile="info")
    site.await_logged("it is a link that root does not own")
    assert reload(site).returncode == 0 and victim.read_text() == ""
    os.lchown(log, 0, 0)
    assert reload(site).returncode == 0 and "Reloaded" in victim.read_text()


@needs_root
def test_a_log_that_root_left_can_be_reopened_by_the_user(site):
    site.root.chmod(0o755)
    log = Path(site.config["log_file"])
    log.parent.mkdir(exist_ok=True)
    log.touch(0o640)
    site.start_master(user="nobody")
    assert log.owner() == "nobody"
