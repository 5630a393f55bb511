"""The file server's replies, compared one by one with those of Salt's own, run here on the same tree."""

import copy
import gzip
import hashlib
import os
import random
import time

import pytest
import salt.config
import salt.fileserver
import salt.master
import salt.payload

from conftest import Site, saltern_only
from estate import write_files
from peer import Peer
from swarm import unpack

FILES = {
    "one/top.sls": "base: {}\n",
    "one/app/init.sls": "first root\n",
    "one/app/.init.sls.swp": "editor\n",
    "one/app-2/ünï cöde.txt": "crlf\r\n",
    "one/what?.txt": "escaped\n",
    "one/empty": "",
    "one/.git/config": "repository\n",
    "one/blob": random.Random(1).randbytes(2500),
    "two/app/init.sls": "second root\n",
    "two/app/only.sls": "only here\n",
    "two/empty/file": "a directory here, a file in the first root\n",
    "envs/qa/motd": "qa\n",
    "envs/2024/motd": "numbered\n",
    "outside/file": "outside\n",
}
LINKS = {
    "one/link": "app/init.sls",
    "one/dir-link": "app",
    "one/app/up": "../top.sls",
    "one/app/up-and-out": "../../outside/file",
    "one/app/far-out": "../../../outside/file",
    "one/out": "../outside/file",
    "one/out-dir": "../outside",
    "one/absolute": "@TREE@/outside/file",
    "one/dangling": "nothing",
    "one/dangling-out": "@TREE@/nothing",
    "one/void-link": "void",
}
PATHS = [
    *(name.split("/", 1)[1] for name in [*FILES, *LINKS]),
    *("app", "dir-link/init.sls", "out-dir/file", "missing", "", "app//init.sls", "./top.sls", "top.sls/", "motd"),
    *("|what?.txt", "motd?saltenv=qa", "app/init.sls?index=1", "app/init.sls?index=9", "top.sls?x&saltenv=base"),
]
ENVS = ["base", "qa", "unknown", 2024]
OPTIONS = {
    "defaults": {},
    "confined": {"fileserver_followsymlinks": False, "hash_type": "md5"},
    "no-links": {"fileserver_ignoresymlinks": True, "hash_type": "sha512", "failhard": True, "env_order": ["qa"]},
    "ignoring": {"file_ignore_glob": ["*.swp", "app-2"], "file_ignore_regex": [r"(^|/)\.git($|/)", "^blob"]},
}


@pytest.fixture(scope="module", params=OPTIONS)
def site(request):
    with Site() as site:
        tree = site.tree = site.root / "tree"
        write_files(tree, FILES)
        (tree / "one/void").mkdir()
        for name, target in LINKS.items():
            (tree / name).symlink_to(target.replace("@TREE@", str(tree)))
        roots = {"base": [f"{tree}/one", f"{tree}/missing", f"{tree}/two/"], "__env__": [f"{tree}/envs/__env__"]}
        site.start_master(file_roots=roots, file_buffer_size=1000, **OPTIONS[request.param])
        site.ann = Peer(site, "ann").enrolled()
        opts = salt.config.master_config(str(site.conf_dir / "master"))
        site.oracle = salt.fileserver.Fileserver({**opts, "cachedir": str(site.root / "oracle")})
        yield site


def both(site, cmd, **load):
    """Our reply and Salt's, as a minion would decode them."""
    salts = getattr(site.oracle, cmd.lstrip("_"))(copy.deepcopy(load))
    return site.ann.ask(cmd, **load), unpack(salt.payload.dumps(salts))


def without_access_time(stat):
    return stat and stat[:7] + stat[8:]


def test_lists(site):
    assert "app/only.sls" in site.ann.ask("_file_list", saltenv="base")
    for cmd in ("_file_list", "_dir_list", "_file_list_emptydirs", "_symlink_list"):
        for load in [*({"saltenv": env} for env in ENVS), {}]:
            ours, salts = both(site, cmd, **load)
            assert ours == salts, (cmd, load)
        for prefix in ("app", "/app/", "app/i", "dir-link/u", "ap", "void", "nothing"):
            ours, salts = both(site, cmd, saltenv="base", prefix=prefix)
            assert ours == salts, (cmd, prefix)


def test_hashes_and_chunks(site):
    assert site.ann.fetch("app/init.sls") == "first root\n"
    for load in ({"path": path, "saltenv": env} for path in PATHS for env in ENVS):
        ours, salts = both(site, "_file_hash", **load)
        assert ours == salts, load
        # Salt finds these in one environment, and then refuses to read them because they are not in the other.
        if "saltenv=" not in load["path"]:
            for offset in (0, 2000, 2500):
                ours, salts = both(site, "_serve_file", **load, loc=offset)
                assert ours == salts, (load, offset)


def test_places_and_modes(site):
    for path in PATHS:
        ours, salts = both(site, "_file_find", path=path, saltenv="base")
        assert without_access_time(ours.pop("stat", None)) == without_access_time(salts.pop("stat", None)), path
        assert ours == salts
        ours, salts = both(site, "_file_hash_and_stat", path=path, saltenv="base")
        assert (ours[0], without_access_time(ours[1])) == (salts[0], without_access_time(salts[1])), path


def test_compressed_chunks(site):
    for offset in (0, 1000, 2000, 2500):
        ours, salts = both(site, "_serve_file", path="blob", saltenv="base", loc=offset, gzip=5)
        assert gzip.decompress(ours.pop("data") or b"") == gzip.decompress(salts.pop("data") or b"")
        assert ours == salts


def test_environments_and_state_options(site):
    ours, salts = both(site, "_file_envs")
    assert sorted(ours) == sorted(salts)
    handler = object.__new__(salt.master.AESFuncs)
    handler.opts, handler._file_envs = site.oracle.opts, site.oracle.file_envs
    for load in ({}, {"env_only": True}):
        assert site.ann.ask("_master_opts", **load) == handler._master_opts(load)


def test_an_edit_is_served_at_once(site):
    path = site.tree / "envs/edits/note"
    for number, content in enumerate(("one", "two")):
        write_files(path.parent, {"note": content})
        os.utime(path, (number, number))
        ours, salts = both(site, "_file_hash", path="note", saltenv="edits")
        assert (ours, site.ann.fetch("note", "edits")) == (salts, content)
    path.unlink()
    assert site.ann.ask("_file_list", saltenv="edits") == []


@saltern_only
def test_what_is_cached_gives_way_to_an_edit(site):
    """Caches take only what has been still for two seconds, as the tree has by now or soon will.

    Salt keeps the old digest of a file whose time of modification is set back.
    """
    folder = site.tree / "two/app"
    time.sleep(max(0, folder.stat().st_ctime + 3 - time.time()))
    for content in ("only here\n", "only HERE\n"):
        for _ in range(2):
            assert site.ann.fetch("app/only.sls") == content
            digest = hashlib.new(site.oracle.opts["hash_type"], content.encode()).hexdigest()
            assert site.ann.ask("_file_hash", path="app/only.sls", saltenv="base")["hsum"] == digest
            assert "app/new" not in site.ann.ask("_file_list", saltenv="base")
        before = (folder / "only.sls").stat()
        (folder / "only.sls").write_text("only HERE\n")
        os.utime(folder / "only.sls", ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder / "new").touch()
    assert "app/new" in site.ann.ask("_file_list", saltenv="base")
