"""What the `test_bad_*` files share: a master under a cap on memory, and a real minion that must go on being served."""

import contextlib
import os
import re
import resource
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack

from conftest import PATIENCE, Site, until
from estate import free_port, wait_for, write_files
from peer import Link, Peer
from swarm import unpack

MIB = 1 << 20
REAL = "real"


class CappedSite(Site):
    """The cap is RLIMIT_DATA, which needs no privileges. Past it an allocation fails, and the master aborts.

    It counts the threads' stacks, used or not, so it is set to `headroom` above what the master starts with.
    """

    def __init__(self, headroom, **limits):
        super().__init__()
        self.headroom, self.metrics_port = headroom, free_port()
        slots = {"sign_in_slots": 2, "render_slots": 2, "request_slots": 4}
        self.config["saltern"] = {"metrics": f"127.0.0.1:{self.metrics_port}", **slots, **limits}
        write_files(self.states, {"motd": "calm seas"})
        write_files(self.pillar, {"top.sls": "base:\n  '*': [sea]\n", "sea.sls": "sea: calm\n"})

    def start_master(self, **options):
        super().start_master(**options)
        # The last of the threads with large stacks starts after the ports open.
        wait_for(lambda: "reload\n" in self._thread_names(), "the master's threads", PATIENCE, 0.005)
        self._data_at_start = int(re.search(r"VmData:\s*(\d+)", self.process_file("status").read_text())[1]) << 10
        self.cap(self.headroom)

    def _thread_names(self):
        for task in self.process_file("task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
                yield (task / "comm").read_text()

    def cap(self, headroom):
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.prlimit(self.master.pid, resource.RLIMIT_DATA, (self._data_at_start + headroom, hard))

    def process_file(self, name):
        return Path(f"/proc/{self.master.pid}/{name}")

    @property
    def cachedir(self):
        return Path(self.config["cachedir"])

    def assert_served(self, minion_id=REAL):
        """A job reaches the minion, which fetches its pillar and a file, and returns."""
        results = self.on(minion_id, "pillar.items,cp.get_file_str", ",", "salt://motd")
        assert results == {"pillar.items": {"sea": "calm"}, "cp.get_file_str": "calm seas"}
        assert self.master.process.poll() is None
        assert "panicked" not in self.log() and "internal error" not in self.log()

    def metric(self, name):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=PATIENCE) as reply:
            lines = reply.read().decode().splitlines()
        (value,) = (line.rsplit(" ", 1)[1] for line in lines if line.startswith(f"saltern_{name} "))
        return float(value)

    def hits(self, limit):
        return self.metric(f'limit_hits_total{{limit="{limit}"}}')

    def await_line(self, *words):
        """Waits for one line of the log with all the words."""
        until(lambda: any(all(word in line for word in words) for line in self.log().splitlines()), True)

    def peer(self, minion_id):
        return Peer(self, minion_id).enrolled()


def allow_many_sockets():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def connect(stack, port, opening=b""):
    """A connection that says `opening` and no more. The master may close it at any time."""
    end = stack.enter_context(socket.socket())
    end.settimeout(PATIENCE)
    # The kernel would hold megabytes for one that never reads.
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    with contextlib.suppress(ConnectionError):
        end.connect(("127.0.0.1", port))
        end.sendall(opening)
    return end


@contextlib.contextmanager
def flood(site, request, connections, rounds=20_000):
    """Sends `request()` on so many connections at once, again and again. Yields the kinds of reply so far."""
    replies, is_over = set(), threading.Event()

    def send():
        with contextlib.ExitStack() as stack:
            links = [stack.enter_context(Link(site)) for _ in range(connections)]
            for _ in range(rounds):
                for link in links:
                    link.send(msgpack.packb(request()))
                for link in links:
                    reply = unpack(link.receive())
                    replies.add(reply if isinstance(reply, str) else type(reply))
                    if is_over.is_set():
                        return

    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send)
        try:
            yield replies
        finally:
            is_over.set()
        sender.result()


def unique():
    return os.urandom(8).hex()
