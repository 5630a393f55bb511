"""What stands around PostgreSQL at a real site: a standby that takes over, and a pooler."""

from cluster import Cluster, moved
from conftest import saltern_only, until
from peer import Link, Peer, job_return
from postgres import Pooler, Standby
from swarm import unpack

pytestmark = saltern_only


def await_readiness(cluster):
    until(lambda: [node.readiness()[0] for node in cluster.nodes], [200] * len(cluster.nodes))


def test_what_a_promoted_standby_lacks_is_written_again():
    with Cluster(3) as cluster, Standby(cluster.postgres) as standby:
        primary, (first, second, later) = cluster.postgres, cluster.nodes
        for node in cluster.nodes:
            node.use_store(primary.url.replace("@", f"@127.0.0.1:{standby.port},"))
            node.config["auto_accept"] = True
        first.start()
        second.start()
        ann, bob, goes = (Peer(first, name) for name in ("ann", "bob", "goes"))
        assert all("aes" in peer.sign_in() for peer in (ann, bob, goes))
        until(lambda: standby.sql("select count(*) from saltern_records where kind = 'minions'"), [["3"]])

        standby.stop("fast")
        assert "aes" in Peer(second, "new").sign_in()
        jid, long = first.published("*")["jid"], "x" * 100_000
        assert ann.ask("_return", **job_return(jid, long)) is None
        assert moved(bob, second).ask("_return", **job_return(jid)) is None
        ann.ask("_mine", data={"depth": 7}, clear=False)
        until(lambda: second.runner("cache.mine", "ann"), {"ann": {"depth": 7}})
        second.key("-y", "-d", "goes")
        until(lambda: first.key_states("goes"), [])
        primary.stop()
        standby.start()
        assert standby.sql(f"select count(*) from salt_returns where jid = '{jid}'") == [["0"]]
        standby.promote()

        until(lambda: "The store has lost records" in first.log() + second.log(), True)
        later.start()
        await_readiness(cluster)
        for node in cluster.nodes:
            until(lambda node=node: node.key("-l", "accepted")["minions"], ["ann", "bob", "new"])
            until(lambda node=node: node.runner("jobs.lookup_jid", jid), {"ann": long, "bob": True})
            until(lambda node=node: node.runner("cache.mine", "ann"), {"ann": {"depth": 7}})
        assert later.runner("jobs.list_job", jid)["Target"] == "*"
        with Link(later, b"SUB") as link:
            link.ping()
            jid = second.published("ann")["jid"]
            assert "aes" in ann.sign_in()
            until(lambda: ann.publish_key.open(unpack(link.receive())["load"])["jid"], jid)


def test_nodes_work_through_a_pooler_in_session_mode():
    with Cluster(2) as cluster, Pooler(cluster.postgres) as pooler:
        first, second = cluster.nodes
        for node in cluster.nodes:
            node.use_store(pooler.url)
        cluster.start(auto_accept=True)
        ann = Peer(first, "ann")
        assert "aes" in ann.sign_in()

        def run_a_job(here, there):
            with Link(there, b"SUB") as link:
                link.ping()
                jid = here.published("ann")["jid"]
                until(lambda: ann.publish_key.open(unpack(link.receive())["load"])["jid"], jid)
            assert moved(ann, there).ask("_return", **job_return(jid, "x" * 100_000)) is None
            until(lambda: here.runner("jobs.lookup_jid", jid), {"ann": "x" * 100_000})

        run_a_job(first, second)
        pooler.stop()
        until(lambda: [node.readiness()[0] for node in cluster.nodes], [503, 503])
        pooler.start()
        await_readiness(cluster)
        run_a_job(second, first)

        # The pooler keeps the sessions of a node that dies, for its next clients.
        first.kill()
        until(
            lambda: [(node["up"], node["leader"]) for node in second.status()["nodes"]], [(False, False), (True, True)]
        )
        first.start()
        run_a_job(second, first)
