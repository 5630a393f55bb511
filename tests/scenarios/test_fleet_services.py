"""What minions ask of the master beside pillar and files, and what `master status` says of them."""

import json
import shutil
import socket
import subprocess
import time
from pathlib import Path

import msgpack
import pytest

from conftest import Site, saltern_only, until
from peer import Bus, Link, Peer, job_return, publish
from swarm import unpack

pytestmark = saltern_only

JID = "20260101120000123456"
LIMITED = [{"web*": ["test.ping", {"test.arg": {"args": ["ok"], "kwargs": {"mode": "safe"}}}]}]
OPTIONS = {
    "peer": {"web1": ["test.echo", "publish.*"], "web2": LIMITED, "db": [".*"]},
    "peer_run": {"web1": ["fileserver.env", {"fileserver.file_list": {"kwargs": {"saltenv": "base"}}}]},
    "mine_get": {"web": [".*"], "db1": ["addr", "key"]},
    "presence_events": True,
    "loop_interval": 1,
    "saltern": {"mine_bytes": 4096, "listener_backlog_bytes": 1 << 20},
}


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        (site.states / "motd").write_text("hello")
        site.config["file_roots"] = {"base": [str(site.states)]}
        site.start_master(**OPTIONS)
        site.peers = [Peer(site, name).enrolled() for name in ("web1", "web2", "db1")]
        yield site


def status(site):
    return json.loads(site.master_command("status", "--out=json"))


def peer_job(peer, target, function, *arguments):
    return peer.ask("minion_pub", tgt=target, tgt_type="glob", fun=function, arg=arguments, ret="")


def test_the_mine_merges_deletes_and_keeps_to_its_access_rules_and_limit(site):
    web1, web2, db1 = site.peers
    guarded = {"__saltmine_acl__": 1, "__data__": "k", "allow_tgt": "web*"}
    assert web1.ask("_mine", data={"addr": 1, "key": guarded}) is True
    assert web1.ask("_mine", data={"load": 2}) is True
    everything = {"tgt": "*", "fun": "addr,key,load"}
    assert web2.ask("_mine_get", **everything) == {"addr": {"web1": 1}, "key": {"web1": "k"}, "load": {"web1": 2}}
    assert db1.ask("_mine_get", **everything) == {"addr": {"web1": 1}}
    assert web1.ask("_mine", data={"big": "x" * 5000}) is False
    site.await_logged("mine_bytes")
    assert web1.ask("_mine_delete", fun="key") is True
    assert unpack(Path(site.config["cachedir"], "minions/web1/mine.p").read_bytes()) == {"addr": 1, "load": 2}
    assert web1.ask("_mine", data={"load": 3}, clear=True) is True
    assert web2.ask("_mine_get", **everything) == {"load": {"web1": 3}}
    inherited = Path(site.config["cachedir"], "minions/web1/mine.p")
    inherited.write_bytes(msgpack.packb({"big": "x" * 5000}))
    assert web1.ask("_mine", data={"big": "y" * 5000}) is True
    assert web1.ask("_mine", data={"big": "z" * 5001}) is False
    assert unpack(inherited.read_bytes()) == {"big": "y" * 5000}
    assert web1.ask("_mine_flush") is True
    assert web2.ask("_mine_get", **everything) == {}


def test_rule_2_only_the_publisher_reads_a_peer_jobs_returns(site):
    web1, web2, db1 = site.peers
    job = peer_job(web1, "db1", "test.echo", "hi")
    assert job["minions"] == ["db1"]
    db1.ask("_return", **job_return(job["jid"], "hi"))
    assert web1.ask("pub_ret", jid=job["jid"]) == {"db1": {"ret": "hi"}}
    assert web2.ask("pub_ret", jid=job["jid"]) == {}


def test_rule_20_a_limited_peers_job_goes_out_as_a_list_of_permitted_minions(site):
    web2 = site.peers[1]
    for target in ("db1", "*", "nobody"):
        assert peer_job(web2, target, "test.ping") == {}
    job = peer_job(web2, "w*", "test.ping")
    record = unpack((site.job_folder(job["jid"]) / ".load.p").read_bytes())
    assert (record["tgt"], record["tgt_type"]) == (["web1", "web2"], "list")
    assert record["saltern"] == {"format": 1, "commits": []}


def test_rule_21_grants_match_whole_names_and_the_arguments_that_run(site):
    web1, web2, db1 = site.peers
    assert peer_job(db1, "*", "test.ping") == {}
    for function in ("test.echo_more", "test.echo,cmd.run", "publish.publish"):
        assert peer_job(web1, "*", function) == {}
    assert peer_job(web2, "web1", "test.arg", "ok", "mode=safe")["minions"] == ["web1"]
    for arguments in (["okay", "mode=safe"], ["ok", "mode=safer"], ["ok"], ["ok", "mode=safe", "'mode=wild'"]):
        assert peer_job(web2, "web1", "test.arg", *arguments) == {}
    assert web1.ask("minion_runner", fun="fileserver.file_list", arg=["saltenv=base"]) == ["motd"]
    for function, arguments in (("envs", []), ("file_list", ["dev"]), ("file_list", ["saltenv=dev"])):
        assert web1.ask("minion_runner", fun=f"fileserver.{function}", arg=arguments) == {}


def test_presence_and_the_last_highstate_show_in_events_and_status(site):
    states = {"a": {"result": False, "changes": {}}, "b": {"result": True, "changes": {"x": 1}}}
    site.peers[0].ask("_return", **job_return(JID, states) | {"fun": "state.apply", "retcode": 2})
    busy = ['The function "state.apply" is running as PID 7 and was started at 2024, Jan 01 with jid 2024']
    site.peers[0].ask("_return", **job_return(str(int(JID) + 1), busy) | {"fun": "state.apply", "retcode": 1})
    with Bus(site) as bus:
        heard = []

        def changes():
            heard.extend((data["new"], data["lost"]) for tag, data in bus.events() if tag == "salt/presence/change")
            return heard

        with Link(site, source="127.0.0.9") as line:
            site.peers[0].ask_on(line, "_mine_flush")
            with Link(site, b"SUB", "127.0.0.9"):
                until(changes, [(["web1"], [])])
                until(lambda: [minion["id"] for minion in status(site)["minions"] if minion["connected"]], ["web1"])
            until(changes, [(["web1"], []), ([], ["web1"])])
    shown = status(site)
    assert shown["keys"] == {"accepted": 3, "pending": 0, "rejected": 0, "denied": 0}
    run = shown["minions"][1]["last_highstate"]
    assert [run[name] for name in ("jid", "success", "states", "changed", "failed")] == [JID, False, 2, 1, 1]


def test_a_listener_that_stops_reading_is_cut_off_and_counted(site):
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.connect(f"{site.config['sock_dir']}/master_event_pub.ipc")
        with Bus(site) as bus:
            for number in range(40):
                bus.fire("bulk", {"number": number, "filler": "x" * 100_000})
                assert [data["number"] for tag, data in bus.events() if tag == "bulk"] == [number]
        site.await_logged("listener_backlog_bytes")
        until(lambda: status(site)["faults"]["listeners_cut_off"], 1)


def test_jobs_go_out_with_a_warning_when_they_cannot_be_stored(site):
    jobs = Path(site.config["cachedir"], "jobs")
    shutil.rmtree(jobs, ignore_errors=True)
    jobs.write_text("in the way")
    try:
        with Link(site, b"SUB") as subscriber:
            reply = publish(site, "web1")["load"]
            assert "history is not being kept" in reply["warning"]
            assert subscriber.receive()
        site.peers[0].ask("_return", **job_return(reply["jid"]))
        until(lambda: [status(site)["faults"][f"{what}_not_stored"] for what in ("jobs", "returns")], [1, 1])
        assert "history is not being kept" in site.cli("salt", "--async", "web1", "test.ping").stderr
    finally:
        jobs.unlink()


def test_the_status_warns_of_a_full_disk(site):
    def with_small_cache(script):
        mount = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size=64k none "$0" && {script}']
        argv = [*mount, site.config["cachedir"], site.master_kind, "-c", site.conf_dir, "status"]
        return subprocess.run(argv, capture_output=True, text=True, check=False)

    if with_small_cache("true").returncode != 0:
        pytest.skip("this user cannot mount a tmpfs")
    assert with_small_cache('"$@"').stderr == ""
    assert "may be out of date" in with_small_cache('head -c 64k /dev/zero > "$0/filler" && "$@"').stderr


def test_jobs_and_minions_own_runs_record_the_commits_that_were_served():
    with Site() as site:
        states, pillar = site.git_repo("states"), site.git_repo("pillar")
        commits = {"gitfs": states.commit({"top.sls": "{}"}), "git_pillar": pillar.commit({"top.sls": "{}"})}
        site.start_master(
            fileserver_backend=["gitfs"], gitfs_remotes=[states.url], ext_pillar=[{"git": [f"master {pillar.url}"]}]
        )
        web = Peer(site, "web").enrolled()
        assert (web.pillar(), web.fetch("top.sls")) == ({}, "{}")
        web.ask("_return", **job_return(JID), saltern="forged")
        for jid in (JID, publish(site, "web")["load"]["jid"]):
            record = unpack((site.job_folder(jid) / ".load.p").read_bytes())
            assert {line["role"]: line["commit"] for line in record["saltern"]["commits"]} == commits
            shown = json.loads(site.master_command("run", "--out=json", "jobs.list_job", jid))
            assert shown["Commits"] == record["saltern"]["commits"]


def test_a_grain_target_follows_the_cache_whoever_changes_it():
    with Site() as site:
        site.start_master()
        ann, bob = (Peer(site, name).enrolled() for name in ("ann", "bob"))
        ann.pillar(grains={"role": "web", "site": {"rack": 1}})
        bob.pillar(grains={"role": "db"})

        def expected(target, kind="grain"):
            return publish(site, target, tgt_type=kind)["load"]["minions"]

        time.sleep(3)  # newer files are not remembered
        assert [expected("role:web"), expected("role:db"), expected("site:rack:1")] == [["ann"], ["bob"], ["ann"]]
        assert expected("G@role:db or G;@site;rack;1", "compound") == ["ann", "bob"]
        bob.pillar(grains={"role": "web"})
        assert expected("role:web") == ["ann", "bob"]
        Path(site.config["cachedir"], "minions/ann/data.p").write_bytes(msgpack.packb({"grains": {"role": "db"}}))
        assert expected("role:db") == ["ann"]
