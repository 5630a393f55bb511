"""Looks up each sdb:// URI in the options on standard input, and prints each one's value or fault. Both are msgpack."""

from __future__ import annotations

import os
import sys
from typing import Any

sys.path[:] = filter(None, sys.path)

import msgpack  # noqa: E402 - nothing may be imported from the working directory
import salt.config  # noqa: E402
import salt.utils.sdb  # noqa: E402


def answer(uri: str, opts: dict[str, Any]) -> dict[str, object]:
    try:
        value = salt.utils.sdb.sdb_get(uri, opts)
        # Salt's way of saying that it found nobody to ask.
        if value == uri:
            return {"fault": "the configuration has no such profile with a driver"}
        msgpack.packb(value)
    except (Exception, SystemExit) as error:
        return {"fault": f"{type(error).__name__}: {error}"[:1000]}
    return {"value": value}


def resolved(value: Any, opts: dict[str, Any], answers: dict[str, dict[str, object]]) -> object:
    """Changes the options in place and in order, so a profile can take its password from an earlier one."""
    if isinstance(value, str) and value.startswith("sdb://"):
        if value not in answers:
            answers[value] = answer(value, opts)
        return answers[value].get("value", value)
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = resolved(value[key], opts, answers)
    return value


def main() -> None:
    written = msgpack.unpackb(sys.stdin.buffer.read(), raw=False, strict_map_key=False)
    # A driver may print.
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    opts = salt.config.apply_master_config(written, salt.config.DEFAULT_MASTER_OPTS.copy())
    answers: dict[str, dict[str, object]] = {}
    resolved(opts, opts, answers)
    out.write(msgpack.packb(answers))
    out.flush()
    os._exit(0)


main()
