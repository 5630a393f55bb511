"""Imports Salt, and tells the daemon in a line of JSON how that went."""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from saltern_faults import describe, log_to_daemon, spoiled

PR_SET_PDEATHSIG = 1


def death_signal() -> Callable[[int], object]:
    """A function that has the kernel send this process a signal when its parent ends, however that comes."""
    try:
        import ctypes
    except ImportError:
        return lambda _: None
    prctl = ctypes.CDLL(None).prctl
    return lambda number: prctl(PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def main() -> NoReturn:
    end_with_parent = death_signal()
    end_with_parent(signal.SIGTERM)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    control = socket.socket(fileno=os.dup(0))
    packed = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        from saltern_link import unpack
        from saltern_parent import Parent
        from saltern_salt import Site

        settings = unpack(packed)
        log_to_daemon(settings["log_level"])
        site = Site(spoiled(settings["opts"], settings["unresolved"]), settings["runners"])
    except BaseException as error:
        control.sendall(json.dumps({"fault": describe(error, [])}).encode() + b"\n")
        os._exit(1)
    control.sendall(json.dumps({"version": site.version}).encode() + b"\n")
    # A collection in a worker would otherwise touch, and so copy, every page.
    gc.collect()
    gc.freeze()
    Parent(control, site, end_with_parent).serve()
    os._exit(0)
