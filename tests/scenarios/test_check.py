"""`master check` beside a live Salt master of each release, and `--against-cache` on what that master has cached."""

import contextlib
import json
import os
import pwd
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, master_under_test, saltern_only, yaml_block
from estate import write_files
from peer import Peer

pytestmark = saltern_only

SECRET, NEXT_SECRET = "brine-51c2-plaintext", "brine-90de-plaintext"
MASK = "**********"
APP = "app:\n  port: 8080\n  role: {{ grains.role }}\n  ratio: 0.5\n  users: [{name: zoë, admin: true}]\n"
GRAINS = {"db": {"role": "db", "saltversion": "3007.3"}, "web": {"role": "web", "saltversion": "3006.12"}}


def vault(site, secret):
    return "#!yaml|gpg\ntoken: " + yaml_block(site.gpg_home.encrypt(secret), 2)


@pytest.fixture(scope="module", params=["3006.29", "3007.16", "3008.4"])
def salt(request):
    """Salt with a git pillar, which has a secret and a second branch."""
    with Site(f"stock:{request.param}") as site:
        site.gpg()
        site.repo = site.git_repo("pillar")
        site.repo.commit({"top.sls": "{{ saltenv }}: {'*': [app, vault]}\n", "vault.sls": vault(site, SECRET)})
        site.repo.commit({"app.sls": "app: {port: 1}\n"})
        site.repo.git("branch", "dev")
        site.first_commit = site.repo.commit({"app.sls": APP})
        site.extras = site.git_repo("extras")
        site.extras.commit({"top.sls": "dev: {real: [extra]}\n", "extra.sls": "extra: 1\n"})
        sources = f"\next_pillar:\n- git: [__env__ {site.repo.url}]\n- git: [master {site.extras.url}: [env: dev]]\n"
        write_files(site.conf_dir, {"master.d/git.conf": sources})
        # Salt must not poll, so that it stays behind the scenarios' commits; `check` is to see the default.
        site.start_master(git_pillar_update_interval=10**6)
        del site.config["git_pillar_update_interval"]
        write_files(site.conf_dir, {"master": json.dumps(site.config, indent=1)})
        site.runner("git_pillar.update")
        site.peers = {name: Peer(site, name).enrolled() for name in GRAINS}
        yield site


@pytest.fixture
def site(salt):
    """Each minion has just been served the first commit."""
    for name in GRAINS:
        assert serve(salt, name)["token"] == SECRET
    yield salt
    salt.repo.git("reset", "-q", "--hard", salt.first_commit)
    (salt.conf_dir / "master.d/more.conf").unlink(missing_ok=True)


def serve(site, name, **load):
    return site.peers[name].pillar(grains=GRAINS[name], **load)


def entry_of(site, name):
    file = f"pillar/{name}.p" if site.stock_version >= "3008" else f"minions/{name}/data.p"
    return Path(site.config["cachedir"], file)


def check(site, *args, code=0):
    argv = [master_under_test(), "-c", site.conf_dir, "check", *args]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert (done.returncode, done.stderr) == (code, ""), done.stdout
    return done.stdout


def compared(site, *args, code=0):
    return json.loads(check(site, "--against-cache", "--out=json", *args, code=code))["cache"]


def remarks(cache, name):
    return [cache["minions"][name]["result"], *(remark["kind"] for remark in cache["minions"][name]["remarks"])]


def listing(site):
    """Content, mode, owner and times of all but our own folder, the making of which changes its parent's times."""
    cachedir = Path(site.config["cachedir"])
    found = {}
    for path in site.root.rglob("*"):
        if not path.is_relative_to(cachedir / "saltern"):
            info = path.lstat()
            times = path != cachedir and (info.st_mtime_ns, info.st_ctime_ns)
            found[path] = (path.is_file() and path.read_bytes(), info.st_mode, info.st_uid, info.st_gid, times)
    return found


@contextlib.contextmanager
def unchanged(site):
    """Holds Salt still, with its ports, sockets and locks, so that any change would be ours."""
    shutil.rmtree(Path(site.config["cachedir"], "saltern"), ignore_errors=True)
    os.killpg(site.master.pid, signal.SIGSTOP)
    try:
        before = listing(site)
        yield
        assert listing(site) == before
    finally:
        os.killpg(site.master.pid, signal.SIGCONT)


def test_check_changes_none_of_salts_files_and_says_what_will_differ(site):
    with unchanged(site):
        told = check(site, "--against-cache")
    assert told.endswith("\n2 minions: 2 identical\n")
    assert "master.d/git.conf:3: ext_pillar: git is fetched every 300 s" in told
    assert "worker_threads has no effect" not in told
    (too_old,) = (each for each in json.loads(check(site, "--out=json"))["warnings"] if each["area"] == "minions")
    assert too_old["minions"] == ["db"] and "3007.3 are too old for minimum_auth_version" in too_old["cause"]
    write_files(site.conf_dir, {"master.d/more.conf": "minimum_auth_version: 2\ngit_pillar_update_interval: 60\n"})
    assert not any(words in check(site) for words in ("too old", "300 s"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_started_by_root_it_leaves_mirrors_that_the_user_owns(site):
    nobody = pwd.getpwnam("nobody")
    write_files(site.conf_dir, {"master.d/more.conf": "user: nobody\n"})
    subprocess.run(["chown", "-R", "nobody:", site.root], check=True)
    try:
        with unchanged(site):
            assert check(site, "--against-cache").endswith("2 identical\n")
        ours = Path(site.config["cachedir"], "saltern")
        assert {path.stat().st_uid for path in [ours, *ours.rglob("*")]} == {nobody.pw_uid}
        os.chown(site.conf_dir / "master.d/more.conf", 0, 0)
        os.chmod(site.conf_dir / "master.d/more.conf", 0o600)
        assert "more.conf: nobody cannot read it, so a reload would fail" in check(site)
    finally:
        subprocess.run(["chown", "-R", "root:", site.root], check=True)


def test_a_difference_is_shown_without_the_secrets_of_either_side(site):
    site.repo.commit({"vault.sls": vault(site, NEXT_SECRET), "app.sls": APP.replace("8080", "8081")})
    told = check(site, "--against-cache", code=1)
    assert told.endswith("\n2 minions: 0 identical, 2 differ\n")
    assert f'~ token: "{MASK}" -> "{MASK}"' in told and f'~ app:port: "{MASK}" -> 8081' in told
    assert "salt -L db,web saltutil.refresh_pillar" in told
    (group,) = compared(site, "--show-secrets", code=1)["groups"]
    assert {"key": "token", "change": "changed", "before": SECRET, "after": NEXT_SECRET} in group["changes"]
    # Today's render decrypts nothing in these, and the cached plaintext is a secret all the same.
    for sls in ("token: none", "", "token: [x]", vault(site, NEXT_SECRET).partition("\n")[2], "token: {{ oops }}"):
        site.repo.commit({"vault.sls": sls})
        told += check(site, "--against-cache", code=1) + check(site, "--against-cache", "--out=json", code=1)
    assert SECRET not in told and NEXT_SECRET not in told


def test_an_entry_from_another_pillarenv_an_override_or_an_older_commit_is_explained(site):
    assert serve(site, "web", pillarenv="dev")["app"] == {"port": 1}
    assert remarks(compared(site), "web") == ["identical", "pillarenv"]
    assert remarks(compared(site, "--pillarenv=base", code=1), "web")[0] == "differs"

    serve(site, "web", pillar_override={"release": "v2"})
    assert check(site, "--against-cache", code=1).endswith("\n2 minions: 1 identical, 1 differs\n")
    assert remarks(compared(site, code=1), "web") == ["differs", "override"]

    os.utime(entry_of(site, "db"), (0, 0))
    site.repo.commit({"app.sls": APP + "added: 1\n"})
    assert remarks(compared(site, code=1), "db") == ["differs", "outdated"]

    site.repo.commit({"app.sls": APP.replace("  port: 8080\n", "") + "  port: 8080\n"})
    assert remarks(compared(site, code=1), "db") == ["identical", "reordered"]


def test_a_missing_or_damaged_entry_is_never_taken_for_proof(site):
    entry = entry_of(site, "db")
    entry.write_bytes(entry.read_bytes()[:-9])
    told = check(site, "--against-cache", code=1)
    assert f"error: cannot use {entry}" in told and told.endswith("2 minions: 1 identical, 1 not compared\n")
    entry.unlink()
    assert remarks(compared(site), "db") == ["not_compared", "no_entry"]
    for path in [entry_of(site, "web"), *entry.parent.glob("web:*")]:
        path.unlink()
    assert "no minion's pillar could be compared" in check(site, "--against-cache", code=1)
    write_files(site.conf_dir, {"master.d/more.conf": "minion_data_cache: false\n"})
    assert "minion_data_cache is off" in check(site, "--against-cache", code=1)
    write_files(site.conf_dir, {"master.d/more.conf": "master_async_mworker: true\n"})
    assert "master_async_mworker is on" in check(site, "--against-cache", code=1)


def test_the_commands_that_check_gives_settle_a_stale_entry_of_a_real_minion(site):
    site.enrol({"real": {"version": site.stock_version, "grains": {"role": "real"}, "pillarenv": "dev"}})
    try:
        assert remarks(compared(site), "real") == ["identical", "pillarenv"]
        site.extras.commit({"extra.sls": "extra: 2\n"})
        for program, *words in map(shlex.split, compared(site, code=1)["refresh"]):
            assert site.cli(program, *words).returncode == 0
        assert check(site, "--against-cache").endswith("\n3 minions: 3 identical\n")
    finally:
        site.halt("real")
        site.key("-y", "-d", "real")


def test_pillar_opts_and_salts_errors_are_not_listed_as_changes():
    with Site("stock:3007.16") as site:
        write_files(site.pillar, {"top.sls": "base: {'*': [app]}\n", "app.sls": "port: {{ grains.port }}\n"})
        site.start_master(pillar_opts=True)
        assert "master" in Peer(site, "web").enrolled().pillar(grains={"port": 80})
        assert "_errors" in Peer(site, "db").enrolled().pillar(grains={})
        write_files(site.pillar, {"app.sls": "port: 80\n"})
        cache = compared(site, code=1)
    assert (remarks(cache, "web"), cache["groups"]) == (["identical"], [])
    assert remarks(cache, "db") == ["differs", "failed_in_salt", "outdated"]


@pytest.mark.parametrize("remote_is_up", [True, False])
def test_a_first_start_serves_the_newest_commit_or_else_the_one_that_check_fetched(remote_is_up):
    with Site() as site:
        repo = site.git_repo("pillar")
        repo.commit({"top.sls": "base: {'*': [app]}\n", "app.sls": "era: checked\n"})
        site.config["ext_pillar"] = [{"git": [f"master {repo.url}"]}]
        write_files(site.conf_dir, {"master": json.dumps(site.config)})
        check(site)
        repo.commit({"app.sls": "era: newest\n"})
        if not remote_is_up:
            shutil.rmtree(repo.path)
        site.start_master()
        assert Peer(site, "web").enrolled().pillar() == {"era": "newest" if remote_is_up else "checked"}
