"""Jobs and keys overtake returns, no record blocks another, and a job that a node did not send is reported."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack

from cluster import Cluster, moved
from conftest import PATIENCE, saltern_only, until
from peer import Link, Peer, in_clear, job_return, publish
from swarm import unpack

pytestmark = saltern_only

LONG = "a line of a log, with an é in it\n" * 8000


def enrolled(cluster, *names):
    peers = [Peer(cluster.nodes[0], name) for name in names]
    assert all("aes" in peer.sign_in() for peer in peers)
    return peers


def stored_return(node, jid, name):
    path = node.job_folder(jid) / name / "return.p"
    return unpack(path.read_bytes())["return"] if path.exists() else None


def unsent(node, jid):
    return unpack((node.job_folder(jid) / ".load.p").read_bytes())["saltern"].get("unsent", {})


def metrics(node):
    return node.monitor.request("GET", "/metrics")[1]


@contextlib.contextmanager
def long_bodies_held_up(postgres):
    """No node can write or read one. Those that try wait, or give up and try again."""
    with subprocess.Popen(postgres.psql(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as session:
        print("begin; lock table saltern_pieces; select 'locked';", file=session.stdin, flush=True)
        assert session.stdout.readline() == "locked\n"
        yield


def test_jobs_and_keys_overtake_returns_that_are_stuck():
    with Cluster(2, {"store_queue_bytes": 1 << 20}) as cluster, ThreadPoolExecutor() as pool:
        first, second = cluster.start(auto_accept=True).nodes
        early, goes, *peers = enrolled(cluster, "early", "goes", *(f"web-{number}" for number in range(6)))
        jid = first.published("*")["jid"]
        os.kill(second.master.pid, signal.SIGSTOP)
        with contextlib.ExitStack() as stack:
            try:
                assert early.ask("_return", **job_return(jid, LONG)) is None
                stack.enter_context(long_bodies_held_up(cluster.postgres))
            finally:
                os.kill(second.master.pid, signal.SIGCONT)
            # The second node cannot read that return, and the first cannot write these.
            acknowledgements = [pool.submit(peer.ask, "_return", **job_return(jid, LONG)) for peer in peers]
            until(lambda: [stored_return(first, jid, peer.id) for peer in peers], [LONG] * len(peers))
            until(lambda: "saltern_store_spool_bytes 0" in metrics(first), False)

            with Link(second, b"SUB") as link:
                link.ping()
                urgent = first.published("early")["jid"]
                until(lambda: early.publish_key.open(unpack(link.receive())["load"])["jid"], urgent)
            assert (second.job_folder(urgent) / ".load.p").exists()
            first.key("-y", "-d", goes.id)
            until(lambda: second.key_states(goes.id), [])
            assert stored_return(second, jid, "early") is None

        assert [acknowledgement.result(PATIENCE) for acknowledgement in acknowledgements] == [None] * len(peers)
        until(lambda: second.runner("jobs.lookup_jid", jid), {peer.id: LONG for peer in (early, *peers)})


def test_a_node_that_was_away_serves_before_it_has_caught_up_on_returns():
    with Cluster(2) as cluster:
        first, second = cluster.start(auto_accept=True).nodes
        peers = enrolled(cluster, "ann", "bob", "cat")
        second.stop_master()
        jid, batch = first.published("*")["jid"], "x" * (4 << 20)
        for peer in peers:
            assert peer.ask("_return", **job_return(jid, batch)) is None
        with long_bodies_held_up(cluster.postgres):
            second.start()
            assert "aes" in moved(peers[0], second).sign_in()
            new = second.published("ann")["jid"]
        assert peers[0].ask("_return", **job_return(new)) is None
        assert second.runner("jobs.lookup_jid", new) == {"ann": True}
        assert [stored_return(second, jid, peer.id) == batch for peer in peers] == [True] * 3


def test_a_long_record_is_stored_in_pieces_and_shown_whole():
    with Cluster(2) as cluster:
        first, second = cluster.start(auto_accept=True).nodes
        (ann,) = enrolled(cluster, "ann")
        value = LONG * 12
        with Link(second, b"SUB") as link:
            link.ping()
            jid = publish(first, "ann", arg=[value])["load"]["jid"]
            assert ann.publish_key.open(unpack(link.receive())["load"])["arg"] == [value]
        assert ann.ask("_return", **job_return(jid, value)) is None
        until(lambda: stored_return(second, jid, "ann") == value, True)
        sql = cluster.postgres.sql
        assert sql(f"select length(return #>> '{{}}') from salt_returns where jid = '{jid}'") == [[str(len(value))]]
        assert sql(f"select length(load #>> '{{arg,0}}') from jids where jid = '{jid}'") == [[str(len(value))]]
        rows = "select body, report from saltern_records union all select body, report from saltern_pieces"
        assert sql(f"select max(greatest(length(body), octet_length(report))) from ({rows}) as rows") == [
            [str(1 << 20)]
        ]

        # A leader removes what has expired as soon as it has started.
        sql("update saltern_records set written = written - interval '2 days'")
        for node in cluster.nodes:
            node.stop_master()
        first.start()
        until(lambda: sql("select count(*) from saltern_pieces"), [["0"]])


def test_a_record_that_the_database_rejects_is_set_aside_and_blocks_nothing():
    with Cluster(2) as cluster:
        first, second = cluster.start(auto_accept=True).nodes
        ann, bob, cat, dan = enrolled(cluster, "ann", "bob", "cat", "dan")
        jid = first.published("*")["jid"]
        cluster.postgres.sql("alter table saltern_records add constraint no_bob check (part <> 'bob')")
        first.stop_master()

        # A spool as schema 1 left it: one file, in which one body is longer than any record may be.
        def start_of(name):
            fields = ("kind", "return", "key", jid, "part", name, "body")
            return b"\x85" + b"".join(map(msgpack.packb, fields))

        def record(name):
            return start_of(name) + msgpack.packb(msgpack.packb(job_return(jid))) + b"\xa8replaces\xc2"

        folder, length = Path(first.config["cachedir"], "saltern/unsent"), 600 << 20
        folder.mkdir(exist_ok=True)
        with (folder / "0").open("wb") as spool:
            spool.write(b"\x82\xa6format\x01\xa7records\x94" + record("ann") + record("bob"))
            spool.write(start_of("huge") + b"\xc6" + length.to_bytes(4, "big"))
            spool.seek(length, os.SEEK_CUR)
            spool.write(b"\xa8replaces\xc2" + record("cat"))
        first.start()
        assert dan.ask("_return", **job_return(jid)) is None
        until(lambda: sorted(second.runner("jobs.lookup_jid", jid)), [ann.id, cat.id, dan.id])
        first.await_logged(f"does not take the return {jid} of {bob.id}", "no_bob")
        first.await_logged(f"does not take the return {jid} of huge")
        until(lambda: [node["rejected"] for node in second.status()["nodes"]], [2, 0])
        assert "the database rejected records" in second.master_command("status")
        assert 'saltern_store_records_total{way="rejected"} 2' in metrics(first)
        until(lambda: list(folder.iterdir()), [])

        cluster.postgres.sql("alter table saltern_records add constraint no_job check (kind <> 'job') not valid")
        refused = first.command("cmd", "--async", "ann", "test.ping")
        assert refused.returncode and "no_job" in refused.stderr


def test_a_job_that_a_node_does_not_send_is_reported_to_its_caller_and_in_its_record():
    with Cluster(2, {"store_seconds": 60}) as cluster:
        first, second = cluster.start(auto_accept=True).nodes
        (ann,) = enrolled(cluster, "ann")
        until(lambda: [node["up"] for node in first.status()["nodes"]], [True, True])
        late = first.status()["nodes"][1]["name"]
        # It stays up in the eyes of the first node, however long this scenario takes.
        cluster.postgres.sql(f"""
            create function heard() returns trigger language plpgsql as $$ begin
                new.seen := now() + interval '1 hour'; return new; end $$;
            create trigger heard before update on saltern_nodes for each row execute function heard();
            update saltern_nodes set seen = now() where name = '{late}'
            """)
        until(lambda: "saltern_store_nodes 2" in metrics(first), True)
        with Link(second, b"SUB") as link:
            link.ping()
            os.kill(second.master.pid, signal.SIGSTOP)
            try:
                failed = first.command("cmd", "--async", "ann", "test.ping")
            finally:
                os.kill(second.master.pid, signal.SIGCONT)
            assert failed.returncode and f"the node {late} did not confirm" in failed.stderr
            jid = failed.stderr.split("job ")[1][:20]
            second.await_logged(f"Job {jid}: the node {late} did not send it")
            for node in cluster.nodes:
                until(lambda node=node: list(unsent(node, jid)), [late])
            sent = first.published("ann")["jid"]
            assert ann.publish_key.open(unpack(link.receive())["load"])["jid"] == sent
        assert first.runner("jobs.list_job", jid)["Unsent"] == unsent(first, jid)
        assert "Unsent" not in first.runner("jobs.list_job", sent)

        second.kill()
        until(lambda: late in first.published("ann").get("warning", ""), True)


def test_a_node_that_was_away_longer_than_removals_are_kept_brings_nothing_back():
    with Cluster(2) as cluster:
        options = {"sharedsecret": "slack water", "external_auth": {"sharedsecret": {"mara": ["@runner"]}}}
        first, second = cluster.start(**options).nodes
        ann = Peer(first, "ann").enrolled()
        ann.ask("_mine", data={"depth": 7}, clear=False)
        assert Peer(first, "waits").sign_in()["ret"] is True
        token = in_clear(first, cmd="mk_token", eauth="sharedsecret", username="mara", password="slack water")["token"]
        until(lambda: second.runner("cache.mine", "ann"), {"ann": {"depth": 7}})
        assert "jid" in in_clear(second, cmd="runner", fun="test.arg", token=token)
        second.stop_master()

        first.key("-y", "-d", "waits")
        first.runner("cache.clear_mine", "ann")
        first.stop_master()
        sql = cluster.postgres.sql
        sql("update saltern_records set body = null where kind = 'token'")
        sql("update saltern_records set written = written - interval '30 days'")
        first.start()
        until(lambda: sql("select count(*) from saltern_records where kind in ('token', 'minions_pre')"), [["0"]])
        until(lambda: sql("select forgotten > 0 from saltern_cluster"), [["t"]])

        second.start()
        assert second.key_states("waits") == []
        assert "jid" not in in_clear(second, cmd="runner", fun="test.arg", token=token)
        assert "aes" in (ann := moved(ann, second)).sign_in()
        assert ann.ask("_mine_get", tgt="ann", fun="depth") == {}


def test_returns_in_the_spool_of_another_node_are_waited_for():
    with Cluster(2, {"store_queue_bytes": 1 << 20}) as cluster, ThreadPoolExecutor(12) as pool:
        first, second = cluster.start(auto_accept=True, gather_job_timeout=1).nodes
        peers = enrolled(cluster, *(f"web-{number}" for number in range(6)))
        with Link(first, b"SUB") as link, long_bodies_held_up(cluster.postgres):
            link.ping()

            def next_job():
                return peers[0].publish_key.open(unpack(link.receive())["load"])

            command = pool.submit(second.salt, "*", "test.echo", wait=3)
            jid = next_job()["jid"]
            for peer in peers:
                pool.submit(peer.ask, "_return", **job_return(jid, LONG))
            until(lambda: "saltern_store_spool_bytes 0" in metrics(first), False)
            # Nobody answers these, so by itself the command would give up after the first.
            assert [next_job()["fun"] for _ in range(3)] == ["saltutil.find_job"] * 3
            lookup = pool.submit(second.runner, "jobs.lookup_jid", jid)
            assert next_job()["fun"] == "saltutil.find_job"
        assert command.result(PATIENCE) == lookup.result(PATIENCE) == {peer.id: LONG for peer in peers}


def test_minions_data_that_a_killed_node_had_not_shared_follows_when_it_is_back():
    with Cluster(2) as cluster:
        first, second = cluster.start(auto_accept=True).nodes
        peers = enrolled(cluster, "ann", "bob", "cat")
        with long_bodies_held_up(cluster.postgres):
            for peer in peers:
                peer.pillar(grains={"id": peer.id, "long": LONG})
            peers[0].ask("_mine", data={"ip": "10.0.0.1"})
            first.kill()
        first.start()
        until(lambda: second.runner("mine.get", "*", "ip"), {"ann": "10.0.0.1"})
        assert second.runner("cache.grains", "*") == {peer.id: {"id": peer.id, "long": LONG} for peer in peers}
        until(lambda: list(Path(first.config["cachedir"], "saltern/changed-1").glob("*/*")), [])
