"""Tells whether a worker that has served one minion may serve another, which saves most of a render's time.

Salt's loaders are made anew for each render, and with them every module's globals. Whatever else a render may have
left cannot be undone, so any sign of it ends the worker.
"""

from __future__ import annotations

import builtins
import os
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any


class Slate:
    def __init__(self, libraries: set[str]) -> None:
        """`libraries` are those that neither Python nor Salt brings. Nobody knows what they keep."""
        self.library_used: str | None = None
        plain_import = builtins.__import__

        def watched_import(name: str, *args: Any, **kwargs: Any) -> Any:
            if name.partition(".")[0] in libraries:
                self.library_used = name
            return plain_import(name, *args, **kwargs)

        if libraries:
            builtins.__import__ = watched_import
        self.modules, self.process = dict(sys.modules), process_state()
        spaces = ((name, getattr(module, "__dict__", None)) for name, module in self.modules.items())
        self.spaces = [(name, space, dict(space)) for name, space in spaces if type(space) is dict]
        of_salt = [(name, space) for name, space, _ in self.spaces if name.partition(".")[0] == "salt"]
        self.spaces += [(name, part, part.copy()) for name, part in parts_of(of_salt)]

    def wipe(self) -> str | None:
        """Gives what stays behind, if anything does."""
        if self.library_used:
            return f"it uses {self.library_used}"
        for name in sys.modules.keys() - self.modules.keys():
            if not name.startswith("salt.loaded."):
                return f"it imported {name}"
            del sys.modules[name]
        if process_state() != self.process:
            return "it changed the environment, the directory, the import path or the threads"
        if sys.modules != self.modules:
            return "it replaced a module"
        for name, space, before in self.spaces:
            if space != before:
                return f"it changed {name}"
        random.seed()
        return None


def parts_of(spaces: list[tuple[str, dict[str, Any]]]) -> Iterator[tuple[str, Any]]:
    """The containers among some modules' globals, and the attributes of their own classes."""
    for module, space in spaces:
        for name, value in space.items():
            if isinstance(value, type) and value.__module__ == module:
                yield f"{module}.{name}", vars(value)
            elif type(value) in (dict, list, set) and not name.startswith("__"):
                yield f"{module}.{name}", value


def process_state() -> object:
    return dict(os.environb), os.getcwd(), list(sys.path), threading.active_count()
