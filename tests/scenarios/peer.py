"""Speaks to the master of a `Site` byte by byte, so that a scenario can say what no real minion would."""

import contextlib
import functools
import os
import socket
import struct
import time
from pathlib import Path

import msgpack
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

import keypool
from conftest import PATIENCE
from estate import write_files
from swarm import ALGORITHMS, OAEP, Sealer, unpack

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
MORE, LONG, COMMAND = 1, 2, 4
SIGN_IN_AGAIN = "bad load"


class Refused(Exception):
    """The master answered without a seal. The argument is its answer."""


def frame_head(length, flags=0):
    return struct.pack(">BQ", flags | LONG, length) if length > 255 else bytes([flags, length])


class Link(contextlib.AbstractContextManager):
    """One ZeroMQ connection: REQ to the request port, or SUB to the publisher."""

    def __init__(self, site, kind=b"REQ", source="127.0.0.1"):
        port = site.config["ret_port" if kind == b"REQ" else "publish_port"]
        self.socket = socket.create_connection((site.address, port), PATIENCE, (source, 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = self.socket.makefile("rb")
        self.socket.sendall(GREETING)
        self._read(len(GREETING))
        self._frame()  # the master's READY
        ready = b"\x05READY\x0bSocket-Type" + struct.pack(">I", len(kind)) + kind
        subscription = b"\x00\x01\x01" if kind == b"SUB" else b""
        self.socket.sendall(frame_head(len(ready), COMMAND) + ready + subscription)

    def __exit__(self, *_):
        self._stream.close()
        self.socket.close()

    def send(self, body, declared=None):
        self.socket.sendall(frame_head(0, MORE) + frame_head(declared or len(body)) + body)

    def receive(self):
        """The last frame of the next message. Raises ConnectionError if the master hangs up."""
        while True:
            flags, body = self._frame()
            if not flags & (MORE | COMMAND):
                return body

    def ping(self):
        """Waits for the master's PONG."""
        self.socket.sendall(frame_head(7, COMMAND) + b"\x04PING\0\0")
        while not self._frame()[1].startswith(b"\x04PONG"):
            pass

    def is_closed(self):
        """Reads until the master hangs up, or patience ends."""
        with contextlib.suppress(ConnectionError):
            try:
                self._stream.read()
            except TimeoutError:
                return False
        return True

    def _frame(self):
        (flags,) = self._read(1)
        return flags, self._read(int.from_bytes(self._read(8 if flags & LONG else 1), "big"))

    def _read(self, length):
        if len(data := self._stream.read(length)) < length:
            raise ConnectionError("the master hung up")
        return data


def exchange(site, request):
    """Sends bytes or an envelope on a connection of its own. Gives the reply, or None if the master hangs up."""
    with Link(site) as link, contextlib.suppress(ConnectionError):
        link.send(request if isinstance(request, bytes) else msgpack.packb(request))
        return unpack(link.receive())
    return None


def in_clear(site, **load):
    return exchange(site, {"enc": "clear", "load": load, "version": 3})


def publish(site, target, **more):
    """Publishes a ping as the `salt` command does, and gives the reply."""
    user = site.config["user"]
    key = Path(site.config["cachedir"], f".{user}_key").read_text()
    job = {"tgt": target, "tgt_type": "glob", "fun": "test.ping", "arg": [], "ret": "", "jid": ""}
    return in_clear(site, **{"cmd": "publish", "user": user, "key": key, **job, **more})


@functools.cache
def _keys():
    return keypool.keys(40)


class Peer:
    """A minion with a key that no other peer of the site has."""

    def __init__(self, site, minion_id, version=3):
        self.site, self.id, self.version = site, minion_id, version
        self.key = _keys()[next(site.serial_numbers)]
        self.session = self.publish_key = None

    def file_key(self, state="minions"):
        write_files(Path(self.site.config["pki_dir"], state), {self.id: self.key.public_pem})
        return self

    def enrolled(self):
        assert "aes" in self.file_key().sign_in()
        return self

    def sign_in(self, **changes):
        """Gives the master's verdict, after checking its signature and nonce."""
        nonce = os.urandom(16).hex()
        load = {"cmd": "_auth", "id": self.id, "pub": self.key.public_pem, "nonce": nonce, **ALGORITHMS, **changes}
        reply = exchange(self.site, {"enc": "clear", "load": load, "version": self.version})
        if not isinstance(reply, dict) or "sig" not in reply:
            raise Refused(reply)
        verdict = self._signed(reply["sig"], reply["load"], nonce)
        if "aes" in verdict:
            self.publish_key = Sealer(self.decrypt(verdict["aes"]))
            self.session = Sealer(self.decrypt(verdict["session"])) if self.version == 3 else self.publish_key
        return verdict

    def envelope(self, cmd, load):
        """The request and its nonce. `load` may replace what a minion would fill in; `...` leaves a field out."""
        own = {"id": self.id, "tok": self.key.token, "ts": int(time.time()), "nonce": os.urandom(16).hex()}
        load = {name: value for name, value in {"cmd": cmd, **own, **load}.items() if value is not ...}
        envelope = {"enc": "aes", "load": self.session.seal(load), "version": self.version, **ALGORITHMS}
        return envelope | ({"id": self.id} if self.version == 3 else {}), load["nonce"]

    def ask(self, cmd, **load):
        envelope, nonce = self.envelope(cmd, load)
        return self.open(exchange(self.site, envelope), nonce)

    def ask_on(self, link, cmd, **load):
        envelope, nonce = self.envelope(cmd, load)
        link.send(msgpack.packb(envelope))
        return self.open(unpack(link.receive()), nonce)

    def open(self, reply, nonce):
        if isinstance(reply, bytes):
            return self.session.open(reply, nonce)
        if not isinstance(reply, dict) or "key" not in reply:
            raise Refused(reply)
        signed = Sealer(self.decrypt(reply["key"])).open(reply["pillar"])
        return self._signed(signed["sig"], signed["data"], nonce)["pillar"]

    def pillar(self, **load):
        return self.ask("_pillar", **{**PILLAR_REQUEST, **load})

    def fetch(self, path, saltenv="base"):
        """A file's first chunk, or None if there is no such file."""
        reply = self.ask("_serve_file", path=path, saltenv=saltenv, loc=0)
        return reply["data"] if reply["dest"] else None

    def decrypt(self, data):
        return self.key.private.decrypt(data, OAEP)

    def _signed(self, signature, data, nonce):
        master = serialization.load_pem_public_key(Path(self.site.config["pki_dir"], "master.pub").read_bytes())
        master.verify(signature, data, padding.PKCS1v15(), hashes.SHA1())
        content = unpack(data)
        assert content["nonce"] == nonce
        return content


PILLAR_REQUEST = {"grains": {}, "saltenv": None, "pillarenv": None, "pillar_override": {}, "ver": "2"}


def job_return(jid, value=True):
    return {"jid": jid, "return": value, "retcode": 0, "success": True, "fun": "test.ping", "fun_args": []}


class Bus(contextlib.AbstractContextManager):
    """A listener and a sender on Salt's two event sockets."""

    def __init__(self, site):
        self._listener, self._sender = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        self._frames = msgpack.Unpacker(raw=True)
        for end, name in ((self._listener, "pub"), (self._sender, "pull")):
            end.connect(f"{site.config['sock_dir']}/master_event_{name}.ipc")
        # The master may not have taken the listener on yet, so the first marks can go unheard.
        self._listener.settimeout(0.2)
        for _ in range(5 * PATIENCE):
            with contextlib.suppress(TimeoutError):
                self.events()
                break
        self._listener.settimeout(PATIENCE)
        self.events()

    def __exit__(self, *_):
        self._listener.close()
        self._sender.close()

    def fire(self, tag, data):
        frame = msgpack.packb({"head": {}, "body": tag.encode() + b"\n\n" + msgpack.packb(data)})
        self._sender.sendall(struct.pack(">I", len(frame)) + frame)

    def events(self):
        """(tag, data) of all that has happened since the last call."""
        mark, heard = f"mark/{os.urandom(8).hex()}", []
        self.fire(mark, {})
        while True:
            for frame in self._frames:
                tag, _, data = frame[b"body"].partition(b"\n\n")
                if tag.decode() == mark:
                    return heard
                heard.append((tag.decode(), unpack(data)))
            chunk = self._listener.recv(1 << 16)
            assert chunk, "the master closed the event socket"
            self._frames.feed(chunk)


@contextlib.contextmanager
def refusals(site, *words):
    """What is done within must be logged, with `words`, and must cause no event and no change on disk."""
    with Bus(site) as bus:
        before, start = site.disk(), len(site.log())
        yield
        assert bus.events() == []
        # Salt's master writes its caches of file lists.
        assert site.stock_version or site.disk() == before
        site.await_logged(*words, since=start)
