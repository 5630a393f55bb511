"""What the daemon may ask for. Each public method of `Calls` is a kind of call."""

from __future__ import annotations

import builtins
import io
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import salt.payload
import salt.utils.args
import salt.utils.decorators.jinja
import salt.utils.dictupdate
import salt.utils.event
import salt.utils.jid
import salt.utils.stringio

from saltern_backends import Backend
from saltern_faults import Missing
from saltern_link import unpack
from saltern_salt import Site, find

ENTRY_POINTS = {"renderer": "render", "source": "ext_pillar", "top": "top", "engine": "start", "fileserver": "envs"}


def as_in_salt(packed: bytes) -> Any:
    """For what came from a minion, and may hold Salt's own extension types."""
    return salt.payload.loads(packed, encoding="utf-8")


class Calls:
    def __init__(self, site: Site, entering: Callable[[Any], None]) -> None:
        self._site, self._entering = site, entering

    def function(self, name: str, args: list[object], kwargs: dict[str, object]) -> object:
        return self._enter(self._site.functions, name)(*args, **kwargs)

    def has_function(self, name: str) -> None:
        """`name` may also be a module's."""
        if "." in name or not hasattr(self._site.functions, name):
            find(self._site.functions, name if "." in name else f"{name}.*")

    def has(self, kind: str, name: str) -> None:
        find(self._site.loader(kind), f"{name}.{ENTRY_POINTS[kind]}" if kind in ENTRY_POINTS else name)

    def loads(self, kind: str, name: str) -> None:
        """`name` is that of a file. One whose `__virtual__` declines has loaded as its author meant it to."""
        loader = self._site.loader(kind)
        if name in loader.file_mapping and name not in loader.loaded_files:
            loader._load_module(name)
        if isinstance(reason := loader.missing_modules.get(name), BaseException):
            raise Missing(f"the module '{name}' did not load") from reason

    def filter(self, name: str, args: list[object], kwargs: dict[str, object]) -> object:
        filters = salt.utils.decorators.jinja.JinjaFilter.salt_jinja_filters
        if name not in filters:
            raise Missing(f"Salt {self._site.version} has no filter '{name}'")
        return filters[name](*args, **kwargs)

    def render(self, name: str, data: object, saltenv: str, sls: str, kwargs: dict[str, Any]) -> object:
        render = self._enter(self._site.renderers, f"{name}.render")
        # No __pycache__ may appear among the pillar files.
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        # Salt's py renderer registers the file as a module, even in place of one such as json.
        stem = os.path.basename(kwargs["tmplpath"]).partition(".")[0]
        namesake = sys.modules.get(stem)
        try:
            given = io.StringIO(data) if isinstance(data, str) else data
            result = render(given, saltenv, sls, renderers=self._site.pillar.rend, **kwargs)
        finally:
            sys.dont_write_bytecode = before
            if getattr(sys.modules.get(stem), "__file__", None) == kwargs["tmplpath"]:
                del sys.modules[stem]
                sys.modules.update({stem: namesake} if namesake else {})
        if salt.utils.stringio.is_readable(result):
            result.seek(0)
            return result.read()
        return result

    def source(self, name: str, args: list[object], from_files: bytes | None) -> object:
        """Since Salt 3008, `__pillar__` has what the SLS files gave."""
        self._enter(self._site.sources, f"{name}.ext_pillar")
        pillar = self._site.data["pillar"]
        if from_files and self._site.release >= 3008:
            pillar.update(unpack(from_files))
        try:
            return self._site.pillar._external_pillar_data(args[0], args[1], name)
        finally:
            pillar.clear()

    def tops(self, minion_id: str, packed: bytes) -> object:
        opts = as_in_salt(packed)
        opts.update(id=minion_id, grains={**(opts.get("grains") or {}), "id": minion_id})
        merged: dict[str, object] = {}
        # Salt goes by the order of its loader, which is that of the files' names.
        for name in sorted(self._site.opts["master_tops"]):
            top = self._enter(self._site.tops, f"{name}.top")(opts=opts, grains=opts["grains"])
            merged = salt.utils.dictupdate.merge(merged, top or {}, merge_lists=True)
        return merged

    def runner(self, name: str, args: list[object], kwargs: dict[str, object], jid: str, user: str) -> object:
        opts, runners, tag = self._site.opts, self._site.loader("runner"), f"salt/run/{jid}"
        run = self._enter(runners, name)
        saltenv = kwargs.pop("__env__", None)
        if saltenv and "saltenv" in salt.utils.args.get_function_argspec(run).args:
            kwargs["saltenv"] = saltenv
        bus = salt.utils.event.get_master_event(opts, opts["sock_dir"], listen=False)
        with salt.utils.event.NamespacedEvent(bus, tag) as progress:
            vars(builtins).update(__jid__=jid, __user__=user, __tag__=tag, __jid_event__=progress)
            result = run(*args, **kwargs)
        return {"return": result, "success": not runners.pack["__context__"].get("retcode")}

    def login(self, name: str, username: str, password: str) -> object:
        load = {"username": username, "password": password, "eauth": name}
        if not self._ask_backend(f"{name}.auth", load):
            return None
        groups = self._ask_backend(f"{name}.groups", load) if f"{name}.groups" in self._site.loader("auth") else None
        listed = [str(group) for group in groups] if isinstance(groups, (list, tuple, set)) else []
        return {"groups": listed, **self.rights(name, username, password, listed)}

    def rights(self, name: str, username: str, password: str | None, groups: list[str]) -> dict[str, object]:
        """Has `rights`, unless those under `external_auth` hold as they are."""
        opts, backends, rights = self._site.opts, self._site.loader("auth"), None
        module = opts["eauth_acl_module"]
        if module or f"{name}.acl" in backends:
            load = {"username": username, "eauth": name, **({} if password is None else {"password": password})}
            rights = self._ask_backend(f"{module or name}.acl", load)
        if rights is None and f"{name}.process_acl" in backends:
            from salt.utils.minions import CkMinions

            written = CkMinions(opts).fill_auth_list(opts["external_auth"][name], username, groups)
            rights = self._enter(backends, f"{name}.process_acl")(written, opts) or []
        # Through JSON, which has one kind of list and of mapping.
        return {} if rights is None else {"rights": json.loads(json.dumps(rights))}

    def backend(self, name: str, function: str, load: dict[str, object]) -> object:
        return Backend(name, self._site.loader("fileserver"), self._enter, self._site.opts["cachedir"]).call(
            function, load
        )

    def engine(self, name: str, kwargs: dict[str, object]) -> None:
        self._enter(self._site.loader("engine"), f"{name}.start")(**kwargs)

    def events(self, name: str, packed: list[bytes]) -> None:
        self._returner(name, "event_return")([as_in_salt(event) for event in packed])

    def job(self, name: str, packed: list[bytes]) -> None:
        job = as_in_salt(packed[0])
        load, minions = job["load"], job["minions"]
        self._returner(name, "prep_jid")(load.get("nocache", False), passed_jid=load["jid"])
        save = self._returner(name, "save_load")
        takes_minions = "minions" in salt.utils.args.get_function_argspec(save).args
        save(load["jid"], load, **({"minions": minions} if takes_minions else {}))

    def job_return(self, name: str, packed: list[bytes]) -> None:
        load = as_in_salt(packed[0])
        self._returner(name, "returner")(load)
        if self._site.opts.get("job_cache_store_endtime") and f"{name}.update_endtime" in self._site.loader("returner"):
            now = salt.utils.jid.jid_to_time(salt.utils.jid.gen_jid(self._site.opts))
            self._returner(name, "update_endtime")(load["jid"], now)

    def old_jobs(self, name: str) -> None:
        if f"{name}.clean_old_jobs" in self._site.loader("returner"):
            self._returner(name, "clean_old_jobs")()

    def _ask_backend(self, function: str, load: dict[str, str]) -> object:
        run = self._enter(self._site.loader("auth"), function)
        # What is listed here does not reach a function's **kwargs.
        unasked = ("eauth",) if salt.utils.args.get_function_argspec(run).keywords else tuple(load)
        call = salt.utils.args.format_call(run, load, expected_extra_kws=unasked)
        return run(*call["args"], **call.get("kwargs", {}))

    def _returner(self, name: str, function: str) -> Any:
        return self._enter(self._site.loader("returner"), f"{name}.{function}")

    def _enter(self, loader: object, name: str) -> Any:
        function = find(loader, name)
        self._entering(function)
        return function
