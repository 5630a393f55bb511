"""PostgreSQL goes away, nodes die, keys differ, and the operator moves in and out."""

import shutil
from pathlib import Path

import pytest

from cluster import Cluster, moved
from conftest import saltern_only, until
from estate import write_files
from peer import Peer, Refused, job_return, publish
from postgres import PASSWORD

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

        first.kill()
        first.start_master()
        assert peers[1].pillar() == {"tide": "low"}
        cluster.postgres.start()
        until(lambda: [node.readiness()[0] for node in cluster.nodes], [200, 200])
        until(lambda: sorted(second.runner("jobs.lookup_jid", jid)), ["web-0", "web-1", "web-2"])
        until(lambda: first.runner("cache.grains", "web-0").get("web-0", {}).get("role"), "web")
        assert len(publish(first, "*")["load"]["minions"]) == 4
        assert PASSWORD not in first.log() and "high%3A" not in first.log()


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


def test_tls_a_password_file_and_what_is_refused():
    with Cluster(2, tls=True) as cluster:
        (first, second), postgres = cluster.nodes, cluster.postgres
        write_files(first.conf_dir, {"pgpass": "\ufeff*:*:*:salt:" + PASSWORD.replace(":", "\\:") + "\r\n"})
        shutil.copy(postgres.certificate, first.conf_dir / "ca.crt")
        safe = f"postgresql://salt@127.0.0.1:{postgres.port}/postgres?sslmode=verify-full&passfile=pgpass"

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
        first.use_store(safe + "&sslrootcert=ca.crt")
        first.start()
        sessions = "select ssl from pg_stat_ssl join pg_stat_activity using (pid) where application_name = 'saltern'"
        assert postgres.sql(sessions) == [["t"]]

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
        until(lambda: [publish(node, "*").get("error") for node in cluster.nodes], [None, None])
        assert "aes" in Peer(first, "late").sign_in()
        postgres.stop("fast")
        postgres.run("rm", "-r", "data")
        postgres.run("mv", "backup", "data")
        postgres.start()
        until(lambda: "The store has lost records" in first.log() + second.log(), True)
        until(lambda: first.key_states("late") == second.key_states("late"), True)
        until(lambda: "early" in publish(second, "*").get("load", {}).get("minions", []), True)
