"""A fork's life: it answers calls until the daemon hangs up, and takes all that they left along."""

from __future__ import annotations

import contextlib
import faulthandler
import inspect
import io
import itertools
import os
import signal
import sys
import traceback
from typing import Any, NoReturn

from saltern_calls import Calls
from saltern_faults import Missing, Stray, describe, is_library
from saltern_link import Link, pack, unpack
from saltern_salt import Site

# Makes a fork write where it is, and end.
INTERRUPT = signal.SIGUSR2
KEPT_OUTPUT = 1 << 16
# Salt shows or logs what these print. From any other call, output is a fault.
MAY_PRINT = ("runner", "engine", "events", "job", "job_return", "old_jobs", "has")

leave = os._exit


def drain(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, KEPT_OUTPUT)
    except BlockingIOError:
        return b""


class Output(io.TextIOBase):
    """Stands for `sys.stdout`, and keeps where it was first written to."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.text = ""
        self.frames: list[tuple[str, int]] = []

    def write(self, text: str) -> int:
        if not self.text:
            self.frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
        self.text += text[: KEPT_OUTPUT - len(self.text)]
        return len(text)

    def fileno(self) -> int:
        return 1


class Worker:
    def __init__(self, site: Site, link: Link, last_words: tuple[int, int], imports: int) -> None:
        """The parent reads `last_words`, a pipe, when this process has ended; and `imports` for modules to keep."""
        self.site, self.link, self.last_words, self.imports = site, link, last_words, imports
        self.calls = Calls(site, self.note_entry)
        self.entry: list[tuple[str, int]] = []
        self.printed, self.printing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # Modules are listed in the order of their import, so those of the parent need not be touched.
        self.known_modules = len(sys.modules)
        site.link = link
        faulthandler.enable(last_words[1], all_threads=False)
        faulthandler.register(INTERRUPT, last_words[1], all_threads=False, chain=True)
        os._exit = self.exit_at_once

    def serve(self) -> NoReturn:
        own = os.getpid()
        with contextlib.suppress(EOFError, ConnectionError):
            self.link.send(pack({"pid": own}))
            while True:
                reply = self.answer(unpack(self.link.receive()))
                # The site's code may have forked, and let both sides return.
                if os.getpid() != own:
                    break
                self.report_imports()
                self.link.send(reply)
        leave(0)

    def answer(self, request: dict[str, Any]) -> bytes:
        kind, minion, output = request.pop("call"), request.pop("minion", None), Output()
        given = [*request["args"], request.get("kwargs")] if kind in ("function", "source") else []
        before = pack(given)
        self.note_entry(None)
        os.dup2(2 if kind in MAY_PRINT else self.printing, 1)
        stdout = sys.stdout
        sys.stdout = sys.stderr if kind in MAY_PRINT and kind != "runner" else output
        try:
            if minion:
                self.site.become(minion)
            reply = {"result": getattr(self.calls, kind)(**request)}
            text = output.text + drain(self.printed).decode(errors="replace")
            if text and kind not in MAY_PRINT:
                raise Stray(text, output.frames)
            # A template or the pillar must see what was changed in place.
            reply.update(changed=given if pack(given) != before else None, changed_data=self.site.changed_data())
            return pack({**reply, "printed": text})
        except BaseException as error:
            drain(self.printed)
            return pack({"fault": describe(error, self.entry), "is_missing": isinstance(error, Missing)})
        finally:
            sys.stdout = stdout

    def note_entry(self, function: Any) -> None:
        """For a fault that leaves no traceback."""
        code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
        self.entry = [(code.co_filename, code.co_firstlineno)] if code else []
        drain(self.last_words[0])
        for path, line in self.entry:
            os.write(self.last_words[1], os.fsencode(f'File "{path}", line {line}\n\0'))

    def exit_at_once(self, status: int) -> NoReturn:
        if os.getpid() == os.getpgrp():
            faulthandler.dump_traceback(self.last_words[1], all_threads=False)
        leave(status)

    def report_imports(self) -> None:
        names = list(itertools.islice(reversed(sys.modules), max(len(sys.modules) - self.known_modules, 0)))
        self.known_modules = len(sys.modules)
        with contextlib.suppress(BlockingIOError):
            for name in names:
                path = getattr(sys.modules.get(name), "__file__", None) or ""
                if not name.startswith("salt.loaded") and is_library(path):
                    os.write(self.imports, name.encode() + b"\n")
