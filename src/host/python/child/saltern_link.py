"""Messages to and from the daemon: a length, then msgpack. `model/exact.rs` has the same extension types."""

from __future__ import annotations

import collections
import collections.abc
import datetime
import decimal
import fcntl
import io
import ipaddress
import os
import pathlib
import socket
import threading
import uuid
from typing import Any

import msgpack

from saltern_faults import Unresolved

TUPLE, SET, BIG_INTEGER, BYTES, ORDERED = range(1, 6)
LISTED = (collections.abc.Sequence, collections.abc.Set, collections.abc.ValuesView, collections.abc.Iterator)
AS_TEXT = (
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, pathlib.PurePath, uuid.UUID),
)


class Refused(Exception):
    """The daemon could not do what it was asked."""


def pack(value: object) -> bytes:
    return bytes(msgpack.packb(_exact(value), use_bin_type=True))


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, raw=False, strict_map_key=False, ext_hook=_restore)


def _exact(value: object) -> object:
    if value is None or type(value) in (str, bool, float):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else msgpack.ExtType(BIG_INTEGER, b"%d" % value)
    if isinstance(value, (bytes, bytearray)):
        return msgpack.ExtType(BYTES, bytes(value))
    if isinstance(value, collections.OrderedDict):
        return msgpack.ExtType(ORDERED, pack(dict(value)))
    if isinstance(value, collections.abc.Mapping):
        return {_exact(key): _exact(item) for key, item in value.items()}
    if isinstance(value, (tuple, set, frozenset)):
        return msgpack.ExtType(TUPLE if isinstance(value, tuple) else SET, pack(list(value)))
    if isinstance(value, AS_TEXT):
        return str(value)
    if isinstance(value, LISTED) and not isinstance(value, io.IOBase):
        return [_exact(item) for item in value]
    if isinstance(value, Unresolved):
        value.fail()
    raise TypeError(f"{type(value).__name__} values cannot be sent as data")


def _restore(code: int, content: bytes) -> object:
    if code == BIG_INTEGER:
        return int(content)
    if code == ORDERED:
        from salt.pillar import OrderedDict

        return OrderedDict(unpack(content))
    return content if code == BYTES else {TUPLE: tuple, SET: set}[code](unpack(content))


class Link:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        self.socket.set_inheritable(False)
        self.turn = threading.Lock()

    def send(self, packed: bytes) -> None:
        self.socket.sendall(len(packed).to_bytes(4, "big") + packed)

    def receive(self) -> bytes:
        """Raises EOFError once the daemon has hung up."""
        return self._read(int.from_bytes(self._read(4), "big"))

    def ask(self, what: str, **details: object) -> Any:
        """During a call, from any of its threads or forks."""
        # As Salt would send it, so that the daemon reads it like a minion's request.
        import salt.payload

        question = salt.payload.dumps({"ask": what, "pid": os.getpid(), **details}, use_bin_type=True)
        with self.turn:
            fcntl.lockf(self.socket, fcntl.LOCK_EX)
            try:
                self.send(question)
                answer = salt.payload.loads(self.receive(), encoding="utf-8")
            finally:
                fcntl.lockf(self.socket, fcntl.LOCK_UN)
        if "error" in answer:
            raise Refused(answer["error"])
        return answer["result"]

    def _read(self, length: int) -> bytes:
        content = bytearray()
        while len(content) < length:
            part = self.socket.recv(min(length - len(content), 1 << 20))
            if not part:
                raise EOFError
            content += part
        return bytes(content)
