"""Holds Salt imported, and forks a worker whenever the daemon sends the two sockets for one.

It never sees a minion's data, so no worker can inherit any. On one socket the worker talks with the daemon. The other
stays here: a byte on it or its end stops the worker, and it is told how the worker ended.
"""

from __future__ import annotations

import array
import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from saltern_faults import fault, frames_in, is_library
from saltern_link import Link
from saltern_salt import Site
from saltern_worker import INTERRUPT, Worker, drain, leave

GRACE_SECONDS = 1.0


class Fork:
    def __init__(self, pid: int, leash: int, last_words: int) -> None:
        self.pid, self.leash, self.last_words = pid, leash, last_words
        self.deadline: float | None = None

    def stop(self, how: int) -> None:
        self.deadline = self.deadline or time.monotonic() + GRACE_SECONDS
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, how)

    def bury(self) -> None:
        # Until it is reaped, the number of its group cannot be another's.
        self.stop(signal.SIGKILL)
        status = os.waitpid(self.pid, 0)[1]
        if os.WIFSIGNALED(status):
            how = f"Python was ended by a signal: {signal.strsignal(os.WTERMSIG(status))}"
        else:
            how = f"Python exited with status {os.WEXITSTATUS(status)}"
        with contextlib.suppress(OSError):
            entry, _, dump = drain(self.last_words).decode(errors="replace").rpartition("\0")
            frames = frames_in(dump)
            own = [frame for frame in frames if not is_library(frame[0])]
            os.write(self.leash, json.dumps(fault(how, own + frames_in(entry) + frames)).encode())
        os.close(self.leash)
        os.close(self.last_words)


class Parent:
    def __init__(self, control: socket.socket, site: Site, end_with_parent: Callable[[int], object]) -> None:
        self.control, self.site, self.end_with_parent = control, site, end_with_parent
        self.forks: dict[int, Fork] = {}
        self.imports, self.signals = (os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC) for _ in range(2))
        self.is_ending = False

    def serve(self) -> None:
        signal.set_wakeup_fd(self.signals[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self.end())
        while self.forks or not self.is_ending:
            leashes = {fork.leash: fork for fork in self.forks.values() if fork.deadline is None}
            watched, requests = select.poll(), [self.control.fileno(), self.imports[0]]
            for descriptor in (self.signals[0], *leashes, *([] if self.is_ending else requests)):
                watched.register(descriptor, select.POLLIN)
            for descriptor, _ in watched.poll(100 if len(leashes) < len(self.forks) else None):
                if descriptor in leashes:
                    leashes[descriptor].stop(INTERRUPT if is_asked(descriptor) else signal.SIGTERM)
                elif descriptor == self.control.fileno():
                    self.fork()
                elif descriptor == self.imports[0]:
                    self.keep_imports()
                else:
                    drain(descriptor)
            self.reap()

    def end(self) -> None:
        self.is_ending = True
        for fork in self.forks.values():
            fork.stop(signal.SIGTERM)

    def fork(self) -> None:
        descriptors = array.array("i")
        with contextlib.suppress(ConnectionError):
            for _, _, content in self.control.recvmsg(1, socket.CMSG_LEN(2 * descriptors.itemsize))[1]:
                descriptors.frombytes(content)
        if len(descriptors) != 2:
            return self.end()
        (talk, leash), last_words = descriptors, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        pid = os.fork()
        if pid == 0:
            self.work(talk, leash, last_words)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        os.close(talk)
        os.close(last_words[1])
        self.forks[pid] = Fork(pid, leash, last_words[0])

    def work(self, talk: int, leash: int, last_words: tuple[int, int]) -> NoReturn:
        try:
            os.setpgid(0, 0)
            self.end_with_parent(signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            others = [descriptor for fork in self.forks.values() for descriptor in (fork.leash, fork.last_words)]
            for descriptor in (self.control.detach(), leash, self.imports[0], *self.signals, *others):
                os.close(descriptor)
            Worker(self.site, Link(talk), last_words, self.imports[1]).serve()
        except BaseException:
            traceback.print_exc()
        finally:
            leave(1)

    def reap(self) -> None:
        for fork in list(self.forks.values()):
            if os.waitid(os.P_PID, fork.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.forks.pop(fork.pid).bury()
            elif fork.deadline and time.monotonic() > fork.deadline:
                fork.stop(signal.SIGKILL)

    def keep_imports(self) -> None:
        """A library that one worker needed, the next ones find imported."""
        for name in drain(self.imports[0]).decode(errors="replace").split():
            if name not in sys.modules:
                # The worker that needs it will meet the fault itself, and report it.
                with contextlib.suppress(Exception, SystemExit):
                    importlib.import_module(name)
        gc.freeze()


def is_asked(leash: int) -> bool:
    try:
        return bool(os.read(leash, 1))
    except ConnectionError:
        return False
