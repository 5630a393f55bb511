"""PostgreSQL goes away, nodes die, keys differ, and the operator moves in and out."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest

from cluster import Cluster, moved
from conftest import PATIENCE, saltern_only, until
from estate import write_files
from peer import Bus, Link, Peer, Refused, job_return, publish
from postgres import PASSWORD
from swarm import unpack

pytestmark = saltern_only


def test_while_postgresql_is_away_minions_are_served_and_returns_wait_on_disk():
    with Cluster(2, {"store_spool_bytes": 3 * 4096}) as cluster:
        write_files(cluster.pillar, {"top.sls": "base: {'*': [tide]}", "tide.sls": "tide: low"})
        write_files(cluster.states, {"motd": "hello"})
        first, second = cluster.start(auto_accept=True).nodes
        peers = [Peer(first, f"web-{number}") for number in range(4)]
        assert all("aes" in peer.sign_in() for peer in peers)
        jid = publish(second, "*")["load"]["jid"]
        first.runner("test.arg")

        cluster.postgres.stop()
        until(lambda: [node.readiness()[0] for node in cluster.nodes], [503, 503])
        assert f"cannot use the store postgresql://127.0.0.1:{cluster.postgres.port}" in first.readiness()[1]
        ann = moved(peers[0], second)
        assert "aes" in ann.sign_in()
        assert (ann.pillar(grains={"role": "web"}), ann.fetch("motd")) == ({"tide": "low"}, "hello")
        for refused in (first.command("cmd", "*", "test.ping"), first.command("key", "-y", "-d", "web-0")):
            assert refused.returncode and "cannot use the store" in refused.stderr
        with pytest.raises(Refused):
            Peer(first, "newcomer").sign_in()
        assert [peer.ask("_return", **job_return(jid)) for peer in peers[:3]] == [None] * 3
        with pytest.raises(Refused):
            peers[3].ask("_return", **job_return(jid))
        first.await_logged("store_spool_bytes")

        peers[1].ask("_mine", data={"depth": 7}, clear=False)
        until(Path(first.config["cachedir"], "saltern/changed-1/mine/web-1").exists, True)

        first.kill()
        first.start_master()
        assert peers[1].pillar() == {"tide": "low"}
        cluster.postgres.start()
        until(lambda: [node.readiness()[0] for node in cluster.nodes], [200, 200])
        until(lambda: sorted(second.runner("jobs.lookup_jid", jid)), ["web-0", "web-1", "web-2"])
        until(lambda: first.runner("cache.grains", "web-0").get("web-0", {}).get("role"), "web")
        until(lambda: ann.ask("_mine_get", tgt="web-1", fun="depth"), {"web-1": 7})
        assert len(first.published("*")["minions"]) == 4
        assert PASSWORD not in first.log() and "high%3A" not in first.log()


def test_a_database_that_hangs_holds_up_only_jobs_and_costs_no_subscriber_one():
    with Cluster(1, {"request_slots": 1, "store_seconds": 30}) as cluster, ThreadPoolExecutor() as pool:
        write_files(cluster.pillar, {"top.sls": "base: {'*': [tide]}", "tide.sls": "tide: low"})
        write_files(cluster.states, {"motd": "hello"})
        (node,) = cluster.start(auto_accept=True).nodes
        ann = Peer(node, "ann")
        assert "aes" in ann.sign_in()
        ((backend,),) = cluster.postgres.sql("select backend from saltern_nodes")
        os.kill(int(backend), signal.SIGSTOP)
        try:
            job = pool.submit(publish, node, "ann")
            until(lambda: 'lane_busy_slots{lane="publish"} 1' in node.monitor.request("GET", "/metrics")[1], True)
            assert (ann.pillar(), ann.fetch("motd")) == ({"tide": "low"}, "hello")
            assert not job.done()
            link = Link(node, b"SUB")
            link.ping()
        finally:
            os.kill(int(backend), signal.SIGCONT)
        job.result()
        jid = node.published("ann")["jid"]
        with link:
            until(lambda: ann.publish_key.open(unpack(link.receive())["load"])["jid"], jid)


def test_no_key_is_lost_or_brought_back_by_a_mishap_on_one_node():
    with Cluster(2) as cluster:
        empty, old = cluster.nodes
        ann, bob, cat = (Peer(old, name).file_key() for name in ("ann", "bob", "cat"))
        cluster.start()

        def accepted():
            return [node.key("-l", "accepted")["minions"] for node in cluster.nodes]

        assert accepted() == [["ann", "bob", "cat"]] * 2
        folder = Path(old.config["pki_dir"], "minions")
        folder.rename(folder.with_name("elsewhere"))
        old.await_logged("minions is gone")
        until(accepted, [["ann", "bob", "cat"]] * 2)

        (folder / "bob").write_text(cat.key.public_pem)
        old.published("bob")
        assert moved(bob, empty).sign_in()["ret"] is False

        old.stop_master()
        empty.key("-y", "-d", "cat")
        assert "has deleted" in old.master_command("store", "import")
        old.start()
        assert accepted() == [["ann", "bob"]] * 2

        cluster.postgres.sql("drop database salt with (force)", "postgres", "admin")
        cluster.postgres.sql("create database salt", "postgres")
        assert [node.published("*")["minions"] for node in cluster.nodes] == [["ann", "bob"]] * 2

        assert "aes" in moved(ann, empty).sign_in() and "aes" in ann.sign_in()
        shared_key = ann.publish_key
        old.stop_master()
        old.use_store("disk")
        old.start()
        with Link(old, b"SUB") as link, pytest.raises(ValueError, match="bad HMAC"):
            link.ping()
            publish(old, "ann")
            shared_key.open(unpack(link.receive())["load"])


def test_a_node_that_was_down_catches_up_and_another_takes_the_lead():
    with Cluster(2) as cluster:
        first, second = cluster.start(auto_accept=True).nodes
        old, kept, new = (Peer(second, name) for name in ("old", "kept", "new"))
        assert "aes" in old.sign_in() and "aes" in kept.sign_in()
        until(lambda: first.key("-l", "accepted")["minions"], ["kept", "old"])
        first.stop_master()
        until(lambda: [node["leader"] for node in second.status()["nodes"]], [False, True])
        second.key("-y", "-d", "old")
        assert "aes" in new.sign_in()
        jid = publish(second, "new")["load"]["jid"]
        new.ask("_return", **job_return(jid))
        Path(first.config["pki_dir"], "minions/kept").unlink()

        first.start()
        assert first.key("-l", "accepted")["minions"] == ["kept", "new"]
        first.await_logged("The key files of kept were changed while the daemon was stopped")
        assert first.runner("jobs.lookup_jid", jid) == {"new": True}
        assert moved(new, first).pillar() == {}

        first.stop_master()
        assert "aes" in Peer(second, "late").sign_in()
        first.key("-y", "-d", "late")
        until(lambda: second.key_states("late"), [])


def test_the_systems_authorities_are_found_without_a_git_remote(monkeypatch):
    """The system's bundle is replaced only in a mount namespace of the command's own."""
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    with Cluster(1, tls=True) as cluster:
        (node,), postgres = cluster.nodes, cluster.postgres
        node.write_config()
        trusting = shutil.copy(postgres.certificate, node.root)

        def imports(parameters, bundle):
            node.use_store(f"{postgres.url}?{parameters}")
            script = 'mount --bind "$0" /etc/ssl/certs/ca-certificates.crt && exec "$@"'
            command = ["unshare", "-rm", "sh", "-c", script, bundle, *node.master_argv("", "store", "import")]
            return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False).stderr

        for parameters in ("sslmode=verify-full", "sslrootcert=system"):
            assert "certificate verify failed" in imports(parameters, "/etc/ssl/certs/ca-certificates.crt")
            assert imports(parameters, trusting) == ""
        assert "sslmode=verify-full" in imports("sslrootcert=system&sslmode=require", trusting)


def test_tls_a_password_file_and_what_is_refused():
    with Cluster(2, tls=True) as cluster:
        (first, second), postgres = cluster.nodes, cluster.postgres
        write_files(first.conf_dir, {"pgpass": "\ufeff*:*:*:salt:" + PASSWORD.replace(":", "\\:") + "\r\n"})
        shutil.copy(postgres.certificate, first.conf_dir / "ca.crt")
        safe = f"postgresql://salt@127.0.0.1:{postgres.port}/salt?sslmode=verify-full&passfile=pgpass"

        def refusal(node, url):
            node.use_store(url)
            node.write_config()
            done = node.command()
            assert done.returncode and PASSWORD not in done.stderr
            return done.stderr

        assert "certificate verify failed" in refusal(first, safe)
        assert "mismatch" in refusal(first, safe.replace("127.0.0.1", "localhost") + "&sslrootcert=ca.crt")
        assert "password authentication failed" in refusal(first, postgres.url.replace("high", "low"))
        assert "sslmode is one of" in refusal(first, safe.replace("verify-full", "maybe"))
        assert "write @ as %40" in refusal(first, postgres.url.replace("%3A", "@"))
        postgres.sql("create database western encoding 'LATIN1' template template0")
        assert "its encoding is LATIN1" in refusal(first, postgres.url.removesuffix("salt") + "western")
        first.use_store(safe + "&sslrootcert=ca.crt")
        first.start()
        sessions = "select ssl from pg_stat_ssl join pg_stat_activity using (pid) where application_name = 'saltern'"
        until(lambda: postgres.sql(sessions), [["t"]] * 3)

        write_files(Path(second.config["pki_dir"]), {"master.pem": None, "master.pub": None})
        assert "it belongs to another master key" in refusal(second, postgres.url)
        assert "it belongs to another master key" in second.command("check").stdout
        first.stop_master()
        postgres.sql("update saltern_cluster set version = 99")
        assert "its schema has version 99" in refusal(first, postgres.url)


def test_import_and_export_move_everything():
    with Cluster(3) as cluster:
        source, node, target = cluster.nodes
        write_files(cluster.pillar, {"top.sls": "base: {'*': [tide]}", "tide.sls": "tide: low"})
        source.use_store("disk")
        source.start()
        ann = Peer(source, "ann").enrolled()
        Peer(source, "waits").sign_in()
        ann.pillar(grains={"role": "web"})
        ann.ask("_mine", data={"depth": 7}, clear=False)
        jid = publish(source, "ann")["load"]["jid"]
        ann.ask("_return", **job_return(jid, {"raw": b"\xff"}), out="highstate")
        source.stop_master()

        source.use_store(cluster.postgres.url)
        said = source.master_command("store", "import")
        assert "data 1, job 1, mine 1, minions 1, minions_pre 1, return 1" in said
        node.start()
        assert "stop it first" in node.command("store", "export").stderr
        ann = moved(ann, node)
        assert "aes" in ann.sign_in() and ann.ask("_mine_get", tgt="*", fun="depth") == {"ann": 7}

        Peer(target, "stranger").file_key()
        target.write_config()
        target.master_command("store", "export")

        def files(site):
            pki, cache = Path(site.config["pki_dir"]), Path(site.config["cachedir"])
            found = [(pki, path) for path in pki.glob("minions*/*")]
            found += [(cache, path) for folder in ("jobs", "minions") for path in (cache / folder).rglob("*")]
            return {path.relative_to(top): path.read_bytes() for top, path in found if path.is_file()}

        assert files(target) == files(source)
        assert Path(target.config["pki_dir"], "not_in_store/minions/stranger").exists()


def test_a_database_that_is_restored_from_a_backup_is_taken_over_by_all():
    with Cluster(2) as cluster:
        (first, second), postgres = cluster.start(auto_accept=True).nodes, cluster.postgres
        early = Peer(first, "early")
        assert "aes" in early.sign_in()
        postgres.stop("fast")
        postgres.run("cp", "-a", "data", "backup")
        postgres.start()
        until(lambda: [node.readiness()[0] for node in cluster.nodes], [200, 200])
        assert [node.published("*")["minions"] for node in cluster.nodes] == [["early"]] * 2
        assert "aes" in Peer(first, "late").sign_in()
        postgres.stop("fast")
        postgres.run("rm", "-r", "data")
        postgres.run("mv", "backup", "data")
        postgres.start()
        until(lambda: "The store has lost records" in first.log() + second.log(), True)
        until(lambda: first.key_states("late") == second.key_states("late"), True)
        assert "early" in second.published("*")["minions"]


def test_a_restore_is_noticed_though_another_node_has_written_since():
    with Cluster(2) as cluster:
        (first, second), postgres = cluster.start(auto_accept=True).nodes, cluster.postgres
        assert all("aes" in Peer(first, name).sign_in() for name in ("ann", "bob"))
        first.stop_master()
        postgres.stop("fast")
        postgres.run("cp", "-a", "data", "backup")
        postgres.start()
        second.published("*")
        postgres.stop("fast")
        os.kill(second.master.pid, signal.SIGSTOP)
        try:
            postgres.run("rm", "-r", "data")
            postgres.run("mv", "backup", "data")
            postgres.start()
            first.start()
            first.key("-y", "-d", "bob")
            for _ in range(5):
                first.published("*")
        finally:
            os.kill(second.master.pid, signal.SIGCONT)
        second.await_logged("The store has lost records")
        assert [node.published("*")["minions"] for node in cluster.nodes] == [["ann"]] * 2


def test_the_credentials_that_salt_stores_with_a_job_are_not_imported():
    with Cluster(1) as cluster:
        (node,), jid = cluster.nodes, "20260101120000123456"
        load = {"jid": jid, "fun": "test.ping", "key": "root's", "kwargs": {"password": "tide", "show_jid": True}}
        write_files(node.job_folder(jid), {"jid": jid})
        (node.job_folder(jid) / ".load.p").write_bytes(msgpack.packb(load))
        node.write_config()
        node.master_command("store", "import")
        ((shown,),) = cluster.postgres.sql("select load from jids")
        assert json.loads(shown) == {"jid": jid, "fun": "test.ping", "kwargs": {"show_jid": True}}


def test_a_reload_and_presence_stay_on_their_node_and_a_webhook_names_each_failed_fetch():
    with Cluster(2) as cluster:
        first, second = cluster.nodes
        repo = first.git_repo("states")
        repo.commit({"motd": "hello"})
        write_files(first.root, {"secret": "spring tide"})
        first.configure_api()
        first.config["presence_events"] = True
        first.config["saltern"]["webhooks"] = {"git": {"secret_file": str(first.root / "secret"), "fetch": True}}
        cluster.start(fileserver_backend=["gitfs"], gitfs_remotes=[repo.url], gitfs_update_interval=3600)
        first.start_api()
        until(lambda: [node.runner("fileserver.file_list") for node in cluster.nodes], [["motd"]] * 2)

        with Bus(first) as here, Bus(second) as there:
            own, at_first, at_second = {"saltern/reload/new", "saltern/reload/ret", "salt/presence/present"}, {}, {}
            first.master_command("reload")
            until(lambda: at_first.update(here.events()) or own - at_first.keys(), set())
            repo.path.rename(repo.path.with_name("away"))
            push, secret = {"repository": {"url": repo.url}}, {"X-Gitlab-Token": "spring tide"}
            assert first.api.request("POST", "/hook/git", push, headers=secret)[0] in (200, 202)
            # Events travel in order, so the earlier ones would have come before this one.
            until(lambda: at_second.update(there.events()) or "salt/netapi/hook/git" in at_second, True)
        assert not own & at_second.keys()
        locally, elsewhere = at_second["salt/netapi/hook/git"]["failed"]
        assert locally == repo.url and elsewhere.startswith("the node ") and repo.url in elsewhere
