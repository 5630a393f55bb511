"""Security rules 10 to 16: no name from a minion reaches a place of its choosing."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conftest import Site, saltern_only
from estate import write_files
from peer import Peer, Refused, job_return, publish, refusals

MARKER = "not for minions"
BRANCHES = ["feature/x", "feature_x", "feature-x", "Feature/x"]
NOT_FOUND = {
    "_serve_file": {"data": "", "dest": ""},
    "_file_hash": "",
    "_file_hash_and_stat": ["", None],
    "_file_find": {"path": "", "rel": ""},
}
LISTS = ["_file_list", "_dir_list", "_file_list_emptydirs", "_symlink_list"]


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        write_files(site.root, {"marker": MARKER, "envs/feature/x/motd": "new", "states-old/marker": MARKER})
        write_files(site.states, {"dir/motd": "calm seas"})
        links = {"out": "../marker", "out-dir": "..", "near": "../states-old/marker", "hop": "out", "in": "dir/motd"}
        links |= {"in-dir": "dir", "in-absolute": site.states / "dir/motd", "out-absolute": site.root / "marker"}
        for name, target in links.items():
            (site.states / name).symlink_to(target)
        os.mkfifo(site.states / "fifo")

        repo = site.git_repo("pillar")
        (repo.path / "linked.sls").symlink_to(site.root / "marker.sls")
        write_files(site.root, {"marker.sls": f"marker: {MARKER}"})
        repo.commit({"top.sls": "{{ saltenv }}:\n  '*': [one, two]\n", "one.sls": "one: base", "two.sls": "two: base"})
        for branch in BRANCHES:
            repo.git("checkout", "-q", "-b", branch, "master")
            repo.commit({"one.sls": f"one: {branch}", "two.sls": f"two: {branch}"})
        repo.git("checkout", "-q", "-b", "linked", "master")
        repo.commit({"top.sls": "linked:\n  '*': [linked]\n"})
        served = site.git_repo("states")
        (served.path / "pub").mkdir()
        for name, target in {"out": "../../../marker", "absolute": site.root / "marker", "in": "note"}.items():
            (served.path / "pub" / name).symlink_to(target)
        served.commit({"pub/note": "in git", "marker": MARKER})
        for branch in BRANCHES:
            served.git("checkout", "-q", "-b", branch, "master")
            served.commit({"pub/note": branch})
        site.start_master(
            fileserver_backend=["gitfs", "roots"],
            gitfs_remotes=[{served.url: [{"root": "pub"}, {"mountpoint": "git"}]}],
            file_recv=True,
            file_recv_max_size=1,
            file_roots={"base": [str(site.states)], "__env__": [f"{site.root}/envs/__env__"]},
            fileserver_followsymlinks=False,
            # Healing would publish jobs while scenarios watch the bus and the disk.
            saltern={"heal_pillar": False},
            ext_pillar=[{"git": [f"__env__ {repo.url}"]}],
        )
        site.ann = Peer(site, "ann").enrolled()
        yield site


def bad_paths(site):
    absolute = f"{site.root}/marker"
    plain = ["../marker", "dir/../../marker", "dir//..//..//marker", "./../marker", absolute, f"/{absolute}"]
    plain += ["git/../marker", "git//../marker"]
    return [*plain, *(f"|{path}" for path in plain), "marker?saltenv=..", f"marker?saltenv={site.root}", "dir/motd\0"]


def bad_names(site):
    return ["..", "../..", "../escaped", "a/../../escaped", f"{site.root}/escaped", "a\0b", "a\nb", "x" * 300]


def attempt(call, *args, **load):
    """The result, or None for an outright refusal."""
    with contextlib.suppress(Refused):
        return call(*args, **load)
    return None


@saltern_only
def test_rule_10_no_path_leaves_its_root(site):
    assert site.ann.fetch("dir//./motd") == site.ann.fetch("|dir/motd") == "calm seas"
    with refusals(site, "../marker"):
        for path in bad_paths(site):
            for cmd, nothing in NOT_FOUND.items():
                assert site.ann.ask(cmd, path=path, saltenv="base", loc=0) == nothing, (cmd, path)
            for cmd in LISTS:
                assert not site.ann.ask(cmd, prefix=path, saltenv="base"), (cmd, path)


def test_rule_11_links_stay_inside_when_following_is_off(site):
    for path in ("in", "in-absolute", "in-dir/motd"):
        assert site.ann.fetch(path) == "calm seas"
    with refusals(site, "fileserver_followsymlinks"):
        for path in ("out", "out-absolute", "out-dir/marker", "near", "hop"):
            for cmd, nothing in NOT_FOUND.items():
                assert site.ann.ask(cmd, path=path, saltenv="base", loc=0) == nothing, (cmd, path)
    assert "out-dir/marker" not in site.ann.ask("_file_list", saltenv="base")


@saltern_only
def test_rule_11_a_link_in_git_cannot_reach_the_masters_files(site):
    assert list(site.ann.pillar(pillarenv="linked")) == ["_errors"]
    site.await_logged("linked.sls", "outside the repository")
    assert [site.ann.fetch(f"git/{name}") for name in ("in", "out", "absolute")] == ["in git", None, None]


@saltern_only
def test_rule_12_a_bad_minion_id_changes_nothing(site):
    stranger = Peer(site, "stranger")
    before = site.disk()
    for name in [*bad_names(site), "", ".hidden", "a/b", None, 7]:
        assert not (attempt(stranger.sign_in, id=name) or {}).get("ret"), name
    assert site.disk() == before
    site.await_logged("../escaped")


@saltern_only
def test_rule_12_a_bad_environment_changes_nothing(site):
    assert site.ann.fetch("motd", "feature/x") == "new"
    with refusals(site, "../escaped"):
        for name in [*bad_names(site), str(site.root)]:
            assert site.ann.fetch("marker", name) is None
            for cmd in LISTS:
                assert not site.ann.ask(cmd, saltenv=name), (cmd, name)
    # The minion data cache may note the attempt, so here only the set of files must stay the same.
    site.ann.pillar()
    before = site.disk().keys()
    for name in bad_names(site):
        for field in ("saltenv", "pillarenv"):
            pillar = attempt(site.ann.pillar, **{field: name})
            assert pillar is None or list(pillar) == ["_errors"], (field, name)
    assert site.disk().keys() == before


@saltern_only
def test_rule_13_an_upload_stays_in_its_senders_directory_and_within_its_size(site):
    def push(path, data="x", loc=0, size=1):
        return site.ann.ask("_file_recv", path=path, loc=loc, data=data, size=size)

    assert push(["a", "b"], "old content") and push(["a", "b"], "one") and push(["a", "b"], "two", 3)
    assert push(["a", "b"], "two", 3), "a chunk may be repeated"
    assert Path(site.config["cachedir"], "minions/ann/files/a/b").read_text() == "onetwo"
    with refusals(site, "file_recv_max_size", "not a valid relative path", "earlier chunk"):
        for path in [*(path.split("/") for path in bad_paths(site) if not set(path) & set("|?")), [], [7], "a"]:
            assert push(path) is False, path
        assert push(["..", "..", "bob", "files", "x"]) is False
        assert push(["big"], size=(1 << 20) + 1) is False
        assert push(["big"], "x" * ((1 << 20) + 1)) is False
        assert [push(["a", "b"], loc=loc) for loc in (-1, 7, 1 << 20)] == [False] * 3


@saltern_only
def test_rule_14_a_malformed_job_id_is_refused(site):
    jid = publish(site, "ann")["load"]["jid"]
    site.ann.ask("_return", **job_return(jid))
    assert (site.job_folder(jid) / "ann/return.p").exists()
    with refusals(site, "job id"):
        for name in [*bad_names(site), str(site.states / "fifo")]:
            assert not attempt(site.ann.ask, "_return", **job_return(name))
            assert not attempt(site.ann.ask, "pub_ret", jid=name)
            assert "error" in publish(site, "ann", jid=name)


def test_rule_14_a_fifo_is_not_a_file(site):
    for cmd, nothing in NOT_FOUND.items():
        assert site.ann.ask(cmd, path="fifo", saltenv="base", loc=0) == nothing


@saltern_only
def test_rule_15_a_minion_cannot_name_a_source(site):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.git"
        start = len(site.log())
        with pytest.raises(Refused):
            site.ann.pillar(ext={"git": [f"master {url}"]})
        site.await_logged("ann", "on_demand_ext_pillar is not supported", since=start)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@saltern_only
def test_rule_16_branches_with_like_names_never_mix(site):
    wanted = BRANCHES * 25
    with ThreadPoolExecutor(8) as pool:
        pillars = list(pool.map(lambda branch: site.ann.pillar(pillarenv=branch), wanted))
        assert list(pool.map(lambda branch: site.ann.fetch("git/note", branch), wanted)) == wanted
    assert pillars == [{"one": branch, "two": branch} for branch in wanted]
