"""gitfs: its replies against those of Salt's own code, downloads across a change, and remotes without a mirror."""

import copy
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import salt.config
import salt.fileserver
import salt.payload
import salt.utils.gitfs

from conftest import Site, saltern_only, until
from estate import write_files
from peer import Link, Peer, Refused
from swarm import unpack

FILES = {"top.sls": "master", "app/init.sls": "app", "app/ünï/empty": "", "app/run": "#!", "sub/app/deep": "deep"}
LINKS = {"link": "app/init.sls", "dir": "app", "app/up": "../top.sls", "app/hop": "../link", "loop": "loop"}
LINKS |= {"app/absolute": "/init.sls", "out": "../top.sls", "dangling": "nothing"}
NAMES = [*FILES, *LINKS, "dir/init.sls", "app", "init.sls", "up", "deep", "app/deep", "other", "disk", "module", "no"]
PATHS = [*NAMES, "m", "m/n/top.sls", "m/n/other", "m/n/up", "m/nother", "e/top.sls", "e/other"]
ENVS = ["base", "master", "qa", "feature/x", "v1", "light", "same", "main", "dev", "gone", "unknown", 2024, "@SHA@"]
PER_ENV = [{"dev": [{"ref": "qa"}, {"mountpoint": "salt://e"}]}, {"gone": [{"ref": "no"}]}, {"v1": [{"root": "app"}]}]
# The master's options, and those of the two remotes.
CASES = {
    "defaults": ({}, {}, {}),
    "roots first": ({"fileserver_backend": ["roots", "git"], "file_ignore_glob": ["*.sls"]}, {}, {"base": "main"}),
    "places": ({"gitfs_root": "app", "gitfs_mountpoint": "salt://m/n/"}, {}, {"root": "", "base": "main"}),
    "per saltenv": ({"gitfs_saltenv": PER_ENV}, {"saltenv": [{"dev": [{"root": "sub"}]}]}, {"base": "main"}),
    "moved base": ({"gitfs_base": "@SHA@"}, {}, {"saltenv": [{"base": [{"ref": "main"}]}]}),
    "base taken": ({}, {"saltenv": [{"dev": [{"ref": "master"}]}]}, {"root": "no"}),
    "unmapped": ({"gitfs_disable_saltenv_mapping": True, "gitfs_saltenv": PER_ENV}, {}, {"fallback": "main"}),
    "ref types": ({"gitfs_ref_types": ["tag", "branch"]}, {}, {"ref_types": "tag"}),
    "one for all": ({"hash_type": "md5"}, {}, {"all_saltenvs": "main", "mountpoint": "m/n"}),
    "fallback": ({"gitfs_fallback": "qa"}, {}, {"fallback": "main"}),
    "lists": ({"gitfs_saltenv_whitelist": ["base", "q*", r"v\d"]}, {"saltenv_blacklist": "qa, x"}, {"base": "main"}),
}
LARGE = 300_000


@pytest.fixture(scope="module")
def repos():
    with Site() as site:
        first, second = site.git_repo("first"), site.git_repo("second")
        write_files(first.path, FILES)
        (first.path / "app/run").chmod(0o755)
        for name, target in LINKS.items():
            (first.path / name).symlink_to(target)
        sha = first.commit({"top.sls": "oldest"})
        first.git("tag", "-a", "v1", "-m", "annotated")
        first.git("tag", "same")
        first.commit(FILES)
        first.git("tag", "light")
        for branch in ("qa", "feature/x", "same", "2024"):
            first.git("checkout", "-q", "-b", branch, "master")
            first.commit({"top.sls": branch})
        first.git("checkout", "-q", "master")
        first.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},module")
        first.git("commit", "-q", "-m", "a submodule")
        second.git("checkout", "-q", "-b", "main")
        (second.path / "link").symlink_to("other")
        second.commit({"top.sls": "second", "other": "other"})
        second.git("branch", "qa")
        yield first.url, second.url, sha


@pytest.fixture
def site():
    with Site() as site:
        yield site


def start(site, *remotes, **options):
    site.start_master(**{"fileserver_backend": ["gitfs", "roots"], "gitfs_remotes": remotes, **options})
    return Peer(site, "ann").enrolled()


@saltern_only
@pytest.mark.parametrize("case", CASES)
def test_replies_equal_salts(site, repos, case):
    *urls, sha = repos
    (options, *own), envs = json.loads(json.dumps([CASES[case], ENVS]).replace("@SHA@", sha[:10]))
    remotes = [{url: [{k: v} for k, v in own.items()]} if own else url for url, own in zip(urls, own, strict=True)]
    write_files(site.states, {"top.sls": "on disk", "disk": "disk"})
    ann = start(site, *remotes, **{"fileserver_backend": ["gitfs"], "gitfs_provider": "pygit2", **options})
    opts = salt.config.master_config(str(site.conf_dir / "master"))
    salt.utils.gitfs.GitFS.instance_map.clear()
    oracle = salt.fileserver.Fileserver({**opts, "fileserver_list_cache_time": 600})
    oracle.update()

    with Link(site) as link:

        def both(cmd, **load):
            salts = getattr(oracle, cmd.lstrip("_"))(copy.deepcopy(load))
            return ann.ask_on(link, cmd, **load), unpack(salt.payload.dumps(salts))

        ours, salts = both("_file_envs")
        assert ours == sorted(salts)
        assert list(ann.ask("_master_opts")["file_roots"]) == ours
        found = 0
        for env in envs:
            for cmd in ("_file_list", "_dir_list", "_file_list_emptydirs", "_symlink_list"):
                for prefix in ("", "/app/", "m/n/a"):
                    ours, salts = both(cmd, saltenv=env, prefix=prefix)
                    assert ours == salts, (cmd, env, prefix)
            for path in PATHS:
                ours, salts = both("_file_hash_and_stat", path=path, saltenv=env)
                assert (ours[0], (ours[1] or [])[:7]) == (salts[0], (salts[1] or [])[:7]), (env, path)
                if ours[0] and len(ours[1]) == 1:
                    found += 1
                    for cmd in ("_serve_file", "_file_find"):
                        ours, salts = both(cmd, path=path, saltenv=str(env), loc=0)
                        assert ours == salts, (cmd, env, path)
        assert found


def download(ann, path, link=None, start=b""):
    """The rest of a file, on one connection or on a new one for each chunk."""
    while True:
        load = {"path": path, "saltenv": "base", "loc": len(start)}
        data = (ann.ask_on(link, "_serve_file", **load) if link else ann.ask("_serve_file", **load))["data"]
        if not data:
            return start
        start += data.encode() if isinstance(data, str) else data


def content(seed, size):
    return b"\xff" + random.Random(seed).randbytes(size)


@saltern_only
@pytest.mark.parametrize("size", [10, 80_000, LARGE])
def test_a_download_ends_with_the_version_that_it_began_with(site, size):
    repo, old, new = site.git_repo("states"), content(1, size), content(2, size + 5)
    repo.commit({"pushed": old, "dropped": old})
    write_files(site.states, {"edited": old, "deleted": old})
    ann = start(site, repo.url, gitfs_update_interval=0.1, file_buffer_size=100_000)
    with Link(site) as link:
        names = ("pushed", "dropped", "edited", "deleted")
        begun = {name: ann.ask_on(link, "_serve_file", path=name, saltenv="base", loc=0)["data"] for name in names}
        write_files(site.states, {"edited": new, "deleted": None})
        repo.commit({"pushed": new, "dropped": None})
        until(lambda: ann.ask("_file_hash", path="dropped", saltenv="base"), "")
        for name in ("pushed", "edited"):
            assert download(ann, name) == new, "another job of the minion gets the new version"
            assert download(ann, name, link, begun[name]) == old
        for name in ("dropped", "deleted"):
            assert download(ann, name, None, begun[name]) == old, "a new connection carries on"


@saltern_only
def test_the_spool_keeps_its_limit_and_what_it_cannot_hold_fails_loudly(site):
    repo, limit = site.git_repo("states"), LARGE * 2 + 5000
    files = {f"file-{number}": content(number, LARGE) for number in range(4)}
    # Git stores one of two like files as a change to the other.
    files["like-0"] = files["file-0"] + b"more"
    repo.commit({**files, "huge": content(9, limit)})
    write_files(site.states, {"disk": content(1, LARGE)})
    spool = Path(site.config["cachedir"], "saltern/spool")
    write_files(spool, {"1": "left by a killed master"})
    ann = start(site, repo.url, file_buffer_size=100_000, saltern={"file_spool_bytes": limit})
    for name, expected in files.items():
        assert download(ann, name) == expected
        assert LARGE < sum(path.stat().st_size for path in spool.iterdir()) <= limit
    with pytest.raises(Refused):
        ann.fetch("huge")
    assert download(ann, "disk") == content(1, LARGE)
    begun = ann.fetch("disk")
    write_files(site.states, {"disk": content(2, LARGE + 1)})
    with pytest.raises(Refused):
        download(ann, "disk", None, begun)
    site.await_logged("file_spool_bytes", "disk in base changed while")


@saltern_only
def test_a_remote_without_a_mirror_fails_what_it_could_have_a_part_in(site):
    repo = site.git_repo("states")
    repo.commit({"first": "from git"})
    write_files(site.states, {"disk": "on disk"})
    write_files(site.pillar, {"top.sls": "base:\n  '*': [a]\n", "a.sls": "a: {{ salt.slsutil.file_exists('m/x') }}"})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/silent.git"
        remotes = [repo.url, {url: [{"name": "silent"}, {"mountpoint": "m"}, {"saltenv_blacklist": ["qa"]}]}]
        ann = start(site, *remotes, saltern={"git_first_fetch_seconds": 1})

        def is_refused(cmd, path="m/x", saltenv="base"):
            try:
                ann.ask(cmd, path=path, saltenv=saltenv, loc=0)
            except Refused as refusal:
                return len(refusal.args[0]) >= 32
            return False

        commands = ["_file_envs", "_master_opts", "_file_list", "_dir_list", "_file_hash", "_file_find", "_serve_file"]
        with ThreadPoolExecutor(len(commands) + 3) as pool:
            others = [pool.submit(ann.fetch, name) for name in ("first", "disk")]
            others.append(pool.submit(ann.ask, "_file_list", saltenv="qa"))
            assert all(pool.map(is_refused, commands))
            assert [other.result() for other in others] == ["from git", "on disk", []]
        assert list(ann.pillar()) == ["_errors"]
        site.await_logged("silent.git has not been fetched yet")

        site.stop_master()
        site.start_master(saltern={"git_first_fetch_seconds": 1, "optional_remotes": ["silent"]})
        ann.sign_in()
        assert ann.ask("_file_list", saltenv="base") == ["disk", "first"]
        assert ann.pillar() == {"a": False}


def test_pillar_functions_read_the_state_tree_in_git(site):
    repo = site.git_repo("formula")
    repo.commit({"src/defaults.yaml": "port: 80", "src/map/data.sls": "{% from 'app/lib' import n %}n: {{ n }}"})
    repo.commit({"src/lib": "{% set n = 7 %}"})
    calls = {
        "port": "defaults.get('app:port')",
        "data": "slsutil.renderer('salt://app/map/data.sls')",
        "file": "slsutil.file_exists('app/lib')",
        "no-file": "slsutil.file_exists('app/map')",
        "dir": "slsutil.dir_exists('app/map')",
        "no-dir": "slsutil.dir_exists('app/ma')",
        "up": "slsutil.findup('app/map', 'lib')",
    }
    sls = "".join(f"{key}: {{{{ salt.{call} | tojson }}}}\n" for key, call in calls.items())
    write_files(site.pillar, {"top.sls": "base:\n  '*': [a]\n", "a.sls": sls})
    ann = start(site, {repo.url: [{"root": "src"}, {"mountpoint": "app"}]})
    expected = {"port": 80, "data": {"n": 7}, "file": True, "no-file": False, "dir": True, "no-dir": False}
    until(ann.pillar, {**expected, "up": "app/lib"})
