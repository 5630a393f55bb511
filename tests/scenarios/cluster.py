"""Several nodes on one PostgreSQL. They have the same ports, each on a loopback address of its own."""

import contextlib
import copy
import json
import os
import signal
import socket
from pathlib import Path

import keypool
from api import Api
from conftest import PATIENCE, Site, text, until
from estate import free_port, wait_for, write_files
from peer import publish
from postgres import Postgres

BALANCER = "127.0.0.1"


class Node(Site):
    def start(self):
        self.start_master()
        until(lambda: self.readiness()[0], 200)

    def kill(self):
        self.stop_master(signal.SIGKILL)

    def readiness(self):
        return self.monitor.request("GET", "/readyz")

    def published(self, target):
        """Pings as soon as the node takes a job."""
        return wait_for(lambda: publish(self, target).get("load"), "a job to be taken", PATIENCE)

    def status(self):
        return json.loads(self.master_command("status", "--out", "json"))


# While other scenarios run beside these, a busy machine must not pass for a database that is away.
STORE_LIMITS = {} if os.environ.get("LAB_SHIPPED_STORE_SECONDS") else {"store_seconds": 60}


class Cluster(contextlib.ExitStack):
    """The nodes share their roots too, as if each had a copy."""

    def __init__(self, size, ours=None, tls=False):
        super().__init__()
        self.postgres = self.enter_context(Postgres(tls=tls))
        self.nodes = [self.enter_context(Node()) for _ in range(size)]
        first, key = self.nodes[0], keypool.keys(41)[40]
        self.states, self.pillar = first.states, first.pillar
        self.common = {name: first.config[name] for name in ("publish_port", "ret_port", "file_roots", "pillar_roots")}
        for number, node in enumerate(self.nodes, 2):
            node.monitor, node.serial_numbers = Api(free_port(), PATIENCE), first.serial_numbers
            limits = {"metrics": f"127.0.0.1:{node.monitor.port}", **STORE_LIMITS, **(ours or {})}
            node.config.update(self.common, interface=f"127.0.0.{number}", saltern=limits)
            node.use_store(self.postgres.url)
            write_files(Path(node.config["pki_dir"]), {"master.pem": key.private_pem, "master.pub": key.public_pem})

    def start(self, **options):
        for node in self.nodes:
            node.config.update(options)
            node.start()
        return self

    def balance(self):
        """HAProxy on the nodes' ports. It hands out connections in turn, so a minion's two land on different nodes."""
        listeners = [
            f"listen port{port}\n  bind {BALANCER}:{port}\n"
            + "".join(f"  server node{node.address} {node.address}:{port} check inter 500\n" for node in self.nodes)
            for port in (self.common["publish_port"], self.common["ret_port"])
        ]
        defaults = text("""
            global
              maxconn 4000
              nbthread 1
            defaults
              mode tcp
              balance roundrobin
              retries 5
              option redispatch 1
              timeout connect 20s
              timeout client 1h
              timeout server 1h
            """)
        first = self.nodes[0]
        write_files(first.root, {"haproxy.cfg": defaults + "".join(listeners)})
        first.daemon(["/usr/sbin/haproxy", "-db", "-f", str(first.root / "haproxy.cfg")], "haproxy.out")

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex((BALANCER, self.common["ret_port"])) == 0

        wait_for(listens, "HAProxy", PATIENCE)


def moved(peer, node):
    """The same minion, with its session, talking to another node."""
    other = copy.copy(peer)
    other.site = node
    return other
