"""Makes the other modules importable, which the daemon sends as a line of JSON, and starts."""

import importlib.util
import json
import sys
from typing import Any

SOURCES = json.loads(sys.stdin.buffer.readline())


class Embedded:
    def find_spec(self, name: str, *_: object) -> Any:
        return importlib.util.spec_from_loader(name, self) if name in SOURCES else None  # type: ignore[arg-type]

    def create_module(self, _: object) -> None:
        pass

    def exec_module(self, module: Any) -> None:
        exec(compile(SOURCES[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


sys.path[:] = filter(None, sys.path)
sys.meta_path.insert(0, Embedded())
importlib.import_module("saltern_start").main()
