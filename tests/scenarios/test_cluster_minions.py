"""Real minions of several nodes: behind HAProxy, with failover, and listing every master."""

import pytest

from cluster import BALANCER, Cluster
from conftest import MINION_IS_READY, saltern_only, until
from estate import write_files

pytestmark = saltern_only

NAMES = ["balanced", "balanced-old", "everywhere", "failover"]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3) as cluster:
        write_files(cluster.pillar, {"top.sls": "base: {'*': [own]}", "own.sls": "for-{{ grains.id }}: true"})
        cluster.start(auto_accept=True).balance()
        home, addresses = cluster.nodes[0], [node.address for node in cluster.nodes]
        home.launch("balanced", "3008.4", master=BALANCER)
        home.launch("balanced-old", "3006.29", master=BALANCER)
        home.launch("everywhere", master=addresses)
        home.launch("failover", master=addresses, master_type="failover", master_alive_interval=2, retry_dns=0)
        for name in NAMES:
            home.await_log(name, MINION_IS_READY)
        yield cluster


def run_once(cluster, node, word):
    """Once all answer, each must run a job exactly once."""
    until(lambda: node.answering(*NAMES), NAMES)
    out = cluster.nodes[0].out
    command = f"echo {word} >> {out}/{{{{ grains.id }}}}"
    assert node.salt("*", "cmd.run", command, "template=jinja", "python_shell=true") == dict.fromkeys(NAMES, "")
    assert node.salt("*", "pillar.ls") == {name: [f"for-{name}"] for name in NAMES}
    assert [(out / name).read_text().split().count(word) for name in NAMES] == [1] * len(NAMES)


def test_each_node_reaches_every_minion_once(cluster):
    for number, node in enumerate(cluster.nodes):
        run_once(cluster, node, f"from-{number}")


def test_the_fleet_outlives_a_node(cluster):
    cluster.nodes[0].kill()
    run_once(cluster, cluster.nodes[1], "after")
