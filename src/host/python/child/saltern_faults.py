"""Where in the site's code something went wrong, and the way to the daemon's log."""

from __future__ import annotations

import logging
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from typing import Any

FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})
TRACEBACK = "Traceback (most recent call last):"


class Missing(Exception):
    """Salt has nothing of that name. The argument says why."""


class Barred(BaseException):
    """No Exception, since Salt's runner client would give its traceback as the result."""


class Stray(Exception):
    """Output where none belongs."""

    def __init__(self, text: str, frames: list[tuple[str, int]]) -> None:
        super().__init__(f"stray output, which belongs in the log: {text.strip()[:200]!r}")
        self.frames = frames


class Unresolved:
    """Stands in the options for an sdb:// value that could not be had. It can only be copied."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def fail(self, *_: object) -> Any:
        raise Barred(self._cause)

    __str__ = __repr__ = __format__ = __bool__ = __eq__ = __hash__ = __len__ = __iter__ = __getitem__ = fail

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self.fail()


def spoiled(value: Any, causes: dict[str, str]) -> Any:
    """`causes` has one for each URI that is unresolved."""
    if isinstance(value, dict):
        return {key: spoiled(item, causes) for key, item in value.items()}
    if isinstance(value, list):
        return [spoiled(item, causes) for item in value]
    return Unresolved(causes[value]) if isinstance(value, str) and value in causes else value


def is_library(path: str) -> bool:
    return path.startswith(LIBRARIES) or is_installed(path)


def is_installed(path: str) -> bool:
    return "-packages/" in path or "/saltstack/salt/extras-" in path


def fault(message: str, frames: Iterable[tuple[str, int]]) -> dict[str, object]:
    """`frames` start with the innermost. The site's own is blamed before Salt's or a library's."""
    real = [frame for frame in frames if not frame[0].startswith("<")]
    own = [frame for frame in real if not is_library(frame[0])]
    path, line = next(iter(own + real), (None, None))
    return {"message": message[:4000], "path": path, "line": line}


def frames_in(text: str) -> list[tuple[str, int]]:
    return [(path, int(line)) for path, line in FRAME.findall(text)]


def describe(error: BaseException, entry: list[tuple[str, int]]) -> dict[str, object]:
    """`entry` is where the function that was called is defined, if it was found."""
    if isinstance(error, Stray):
        return fault(str(error), error.frames + entry)
    if isinstance(error, Missing):
        cause = error.__cause__
        inner = describe(cause, []) if cause else fault("", [])
        return {**inner, "message": ": ".join(filter(None, [str(error), str(inner["message"])]))}
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]
    text = str(error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return fault(f"{type(error).__name__}: {error.msg}", [(error.filename, error.lineno), *frames])
    if TRACEBACK in text:
        # Salt's renderers catch the exception, and raise another that quotes it.
        last = text.rpartition(TRACEBACK)[2]
        said = [line for line in last.splitlines() if line and not line[0].isspace()]
        return fault("\n".join(said) or text, frames_in(last)[::-1] + frames)
    # A call with the wrong arguments has no frame of the function's own.
    outside = [frame for frame in frames if not is_library(frame[0])]
    return fault(f"{type(error).__name__}: {text}".rstrip(": "), outside + entry + frames)


class DaemonLog(logging.Handler):
    """A line of standard error for each record: its level, a tab, its text."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = record.getMessage().strip()
            if record.exc_info and record.exc_info[1]:
                text += " {path}:{line}: {message}".format(**describe(record.exc_info[1], []))
        except Exception as error:
            text = f"{record.pathname}:{record.lineno}: a log record is malformed: {error}"
        line = f"{record.levelno}\t{record.name}: {' '.join(text.splitlines())}"
        # One write of this size is not mixed with another process's.
        os.write(2, line.encode(errors="replace")[:4000] + b"\n")


def log_to_daemon(level: int) -> None:
    logging.root.handlers[:] = [DaemonLog()]
    logging.root.setLevel(level)
    # Importing Salt alone gives many.
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").disabled = level > logging.DEBUG
