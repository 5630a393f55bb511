"""The site's Salt, made to take files, pillar and mirrors from the daemon."""

from __future__ import annotations

import copy
import functools
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import salt.config
import salt.fileserver
import salt.loader
import salt.pillar
import salt.utils.yaml
import salt.version
from salt.loader.lazy import LazyLoader

from saltern_faults import Barred, Missing
from saltern_link import Link, unpack

RELEASES = range(3006, 3009)
SALT_FOLDER = os.path.dirname(salt.config.__path__[0]) + os.sep


class Site:
    """Made once, before any fork. It loads none of the site's modules and holds no minion's data."""

    link: Link

    def __init__(self, written: dict[str, Any], runners_of_daemon: list[str]) -> None:
        self.version = salt.version.__version__
        if salt.version.__saltstack_version__.major not in RELEASES:
            raise Missing(f"it has Salt {self.version}, and only 3006 to 3008 are supported")
        self.opts = salt.config.apply_master_config(written, salt.config.DEFAULT_MASTER_OPTS.copy())
        self.opts.update({"file_client": "local", "__cli": "salt-master"})
        self.release = salt.version.__saltstack_version__.major
        # The options of the render under way, and what of it the site's code may change.
        self.render: dict[str, Any] | None = None
        self.data: dict[str, dict[Any, Any]] = {}
        self.packed_data = b""
        self._take_files_from_daemon()
        self._take_runners_from_daemon(runners_of_daemon)
        _try_only_likely_files()
        # Listing the pillar roots is the daemon's work.
        pillar = salt.pillar.Pillar({**copy.deepcopy(self.opts), "pillar_roots": {}}, {}, self.opts["id"], "base")
        self.pillar, self.functions = pillar, pillar.functions
        self.renderers, self.sources = pillar.rend._dict, pillar.ext_pillars._dict
        self.tops = salt.loader.tops(self.opts)._dict
        self._take_pillar_from_daemon()
        self._keep_loaders_fresh()
        self._renew_loaders()
        # The first use is slow, and would be in every worker.
        salt.utils.yaml.safe_dump(salt.utils.yaml.safe_load("a: 1"))

    def become(self, minion: dict[str, Any]) -> None:
        """Takes a render's grains, pillar and options. The loaders are as new, unless they serve it already."""
        self.packed_data = minion["data"]
        if self.render != minion["opts"]:
            if self.render is not None:
                self._renew_loaders()
            self.render, self.data = minion["opts"], self._data_as_sent()
            self._point_loaders_at({**minion["opts"], "grains": self.data["grains"]})
        else:
            for name, content in self._data_as_sent().items():
                self.data[name].clear()
                self.data[name].update(content)
        self.pillar.extra_minion_data = minion["extra"]
        if self.data["pillar"]:
            self.pillar.client.opts["pillar"] = self.data["pillar"]

    def changed_data(self) -> dict[str, object]:
        """What differs from the daemon's grains and pillar."""
        sent = self._data_as_sent() if self.render else {}
        return {name: self.data[name] for name, content in sent.items() if self.data[name] != content}

    def _data_as_sent(self) -> Any:
        return unpack(self.packed_data)

    def _renew_loaders(self) -> None:
        self.pillar.client.opts = of_minion = pickle.loads(self.pickled_opts)
        contexts: dict[int, dict[str, object]] = {}
        for loader, attributes, is_of_master in self.fresh_loaders:
            opts = dict(of_minion) if is_of_master else of_minion
            vars(loader).clear()
            vars(loader).update(with_own_containers(attributes), opts=opts)
            # Loaders that share a context in Salt share the new one.
            loader.pack.update(__opts__=opts, __context__=contexts.setdefault(id(loader.pack["__context__"]), {}))
            if "__proxy__" in loader.pack:
                loader.pack["__proxy__"] = {}

    def _point_loaders_at(self, changes: dict[str, Any]) -> None:
        """Touches little, since a worker must copy each page that it touches."""
        if self.release >= 3008:
            # Or pillar.get would give asterisks.
            importlib.import_module("salt.utils.secret").mask_pillar.set(False)
        self.pillar.minion_id = changes["id"]
        for loader, _, is_of_master in self.fresh_loaders:
            # As in Salt, a source, a top and a utility still see the master's id.
            loader.opts.update(changes, id=self.opts["id"] if is_of_master else changes["id"])
            grains = self.data["template_grains" if loader is self.renderers else "grains"]
            loader.pack.update(__grains__=grains, __pillar__=self.data["pillar"])

    @functools.lru_cache(maxsize=None)  # noqa: B019 - there is one site
    def loader(self, kind: str) -> Any:
        """One of the loaders that run as the master."""
        if kind == "utils":
            return salt.loader.utils(self.opts)
        if kind == "module":
            return salt.loader.minion_mods(self.opts, utils=self.loader("utils"))
        if kind == "runner":
            return salt.loader.runner(self.opts, utils=self.loader("utils"))
        if kind == "engine":
            return salt.loader.engines(self.opts, self.loader("module"), self.loader("runner"), self.loader("utils"))
        if kind == "returner":
            from salt.minion import MasterMinion

            return MasterMinion(self.opts, states=False, rend=False, matcher=False).returners
        if kind == "fileserver":
            return salt.loader.fileserver(self.opts, None)
        if kind == "auth":
            return salt.loader.auth(self.opts)
        return {"renderer": self.renderers, "source": self.sources, "top": self.tops}[kind]

    def _keep_loaders_fresh(self) -> None:
        """Making a loader takes many times as long as putting one back as it was."""
        for loaded in (self.renderers._dict, self.renderers.loaded_modules, self.renderers.loaded_files):
            loaded.clear()
        for name in [name for name in sys.modules if name.startswith("salt.loaded.") and name.count(".") > 3]:
            del sys.modules[name]
        self.pickled_opts = pickle.dumps({key: copy.deepcopy(value) for key, value in self.opts.items()})
        self.fresh_loaders: list[tuple[Any, dict[str, Any], bool]] = []

        def add(loader: Any, is_of_master: bool) -> None:
            if isinstance(loader, LazyLoader) and all(loader is not known for known, *_ in self.fresh_loaders):
                sees_master = is_of_master or loader.tag == "utils"
                self.fresh_loaders.append((loader, with_own_containers(vars(loader)), sees_master))
                # Those that its modules know as __salt__ and __utils__.
                for inner in loader.pack.values():
                    add(inner, is_of_master)

        for loader in (self.functions, self.renderers, self.sources, self.tops):
            add(loader, loader is self.sources or loader is self.tops)

    def _take_files_from_daemon(self) -> None:
        def start(channel: Any, opts: object, **_: object) -> None:
            channel.opts, channel.fs = opts, None

        def send(_: object, load: dict[str, Any], *__: object, **___: object) -> object:
            if load.get("cmd") in ("_master_tops", "_ext_nodes"):
                return {}
            return self.link.ask("files", load=load)

        salt.fileserver.FSChan.__init__, salt.fileserver.FSChan.send = start, send

    def _take_runners_from_daemon(self, names: list[str]) -> None:
        def proxy(name: str) -> Callable[..., object]:
            def run(*args: object, **kwargs: object) -> object:
                if self.render:
                    raise Barred(f"the runner {name} cannot be called while a file is rendered")
                named = {key: value for key, value in kwargs.items() if not key.startswith("__")}
                return self.link.ask("runner", fun=name, arg=args, kwarg=named)

            return run

        def with_proxies(*args: object, **kwargs: object) -> object:
            runners = load_runners(*args, **kwargs)
            runners._dict.update({name: proxy(name) for name in names})
            return runners

        load_runners, salt.loader.runner = salt.loader.runner, with_proxies

    def _take_pillar_from_daemon(self) -> None:
        site = self

        class Pillar:
            def __init__(
                self, opts: Any, grains: Any, minion_id: str, saltenv: object = None, *_: object, **more: Any
            ) -> None:
                if more.get("ext"):
                    raise Missing("a pillar source cannot be named on demand")
                self.request = {
                    "id": minion_id,
                    "grains": dict(grains or {}),
                    "saltenv": saltenv,
                    "pillarenv": more.get("pillarenv") or opts.get("pillarenv"),
                    "pillar_override": more.get("pillar_override"),
                }

            def compile_pillar(self, *_: object, **__: object) -> object:
                return site.link.ask("pillar", **self.request)

            def destroy(self) -> None:
                pass

        salt.pillar.get_pillar = Pillar


def with_own_containers(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if type(value) in (dict, set, list) else value for name, value in attributes.items()}


def find(loader: Any, name: str) -> Any:
    """Raises Missing with the cause, which for a module that did not import is its own exception."""
    if name in loader:
        return loader[name]
    module = name.partition(".")[0]
    reason = None if module in loader.loaded_modules else loader.missing_modules.get(module)
    if isinstance(reason, BaseException):
        raise Missing(f"the module '{module}' did not load") from reason
    if module in loader.missing_modules and module not in loader.loaded_modules:
        raise Missing(f"the module '{module}' did not load: {reason or 'its __virtual__ returned False'}")
    raise Missing(f"neither Salt nor the site has '{name}'")


def _try_only_likely_files() -> None:
    """Salt looks for a name that no file has by loading all of its modules, which takes seconds."""

    def may_supply(path: str, name: str) -> bool:
        if not (path.startswith(SALT_FOLDER) and path.endswith(".py")):
            return True
        with open(path, "rb") as source:
            return f'"{name}"'.encode() in source.read()

    def likely_files(loader: Any, name: str) -> Iterator[str]:
        files = all_files(loader, name)
        return (file for file in files if file == name or may_supply(loader.file_mapping[file][0], name))

    all_files, LazyLoader._iter_files = LazyLoader._iter_files, likely_files
