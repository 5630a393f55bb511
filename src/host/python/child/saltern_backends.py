"""A file server's back end, such as s3fs. The daemon serves its files from copies, which are made here."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

UNUSED_SECONDS = 24 * 3600
LISTS = ("envs", "file_list", "dir_list", "file_list_emptydirs")
INITIALISED: set[str] = set()


class Backend:
    def __init__(self, name: str, functions: Any, enter: Callable[[Any, str], Any], cachedir: str) -> None:
        self._name, self._functions, self._enter = name, functions, enter
        self._copies = Path(cachedir, "saltern", "backends", name)

    def call(self, function: str, load: dict[str, Any]) -> object:
        # This raises if the module did not load, which must not pass for a back end without files.
        envs = self._function("envs")
        self._initialise()
        if function == "copy":
            return self._copy(load)
        if function == "update":
            self._remove_unused_copies()
        # Each function but `envs` is optional.
        if f"{self._name}.{function}" not in self._functions:
            return None
        if function == "update":
            self._function(function)()
            return None
        result = envs() if function == "envs" else self._function(function)(load)
        return [str(item) for item in result] if function in LISTS else dict(result)

    def _initialise(self) -> None:
        """Salt's master calls `init` once, before it forks. Here each worker is a fresh process."""
        if self._name not in INITIALISED and f"{self._name}.init" in self._functions:
            self._function("init")()
        INITIALISED.add(self._name)

    def _copy(self, load: dict[str, Any]) -> dict[str, object] | None:
        """Each file has a folder, in which its copy is named after the back end's hash of it."""
        found = self._function("find_file")(load["path"], load["saltenv"])
        if not found.get("path"):
            return None
        found["back"] = self._name
        digest = (self._function("file_hash")(dict(load), found) or {}).get("hsum")
        if not digest:
            raise OSError(f"it has {load['path']}, but gives no hash of it")
        folder = self._copies / name_for(f"{load['saltenv']}\0{load['path']}")
        copy = folder / name_for(str(digest))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.utime(folder)
        if not copy.exists():
            self._download(load, found, copy)
        return {"path": str(copy), "stat": list(found["stat"]) if found.get("stat") else None}

    def _download(self, load: dict[str, Any], found: dict[str, Any], copy: Path) -> None:
        with tempfile.NamedTemporaryFile(dir=copy.parent, prefix=".") as draft:
            while data := self._function("serve_file")({**load, "loc": draft.tell()}, found).get("data"):
                draft.write(data.encode() if isinstance(data, str) else data)
            draft.flush()
            # Its name must tell its content, for as long as the copy lasts.
            if name_for(str(self._function("file_hash")(dict(load), found).get("hsum"))) != copy.name:
                raise OSError(f"{load['path']} changed while it was read")
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, copy)
        for older in copy.parent.glob("[!.]*"):
            if older != copy:
                older.unlink(missing_ok=True)

    def _remove_unused_copies(self) -> None:
        for folder in self._copies.glob("*"):
            if folder.stat().st_mtime < time.time() - UNUSED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)

    def _function(self, name: str) -> Any:
        return self._enter(self._functions, f"{self._name}.{name}")


def name_for(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
