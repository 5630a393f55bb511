#!/usr/bin/env python3
"""Renders seeded random templates and YAML documents with `master` and with stock Salt, and compares.

A sample passes when both give the same value or both fail. Each batch is one pillar with an SLS for
each sample, so that a run needs few processes.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "lab"))

from samples import KINDS

from pillar_cases import laid_out, parse_pillar, render_with_stock
from pillar_stock import DEFAULT_VERSION, Stock

BATCH = 250
GRAINS = {"os": "Debian", "cpus": 4, "roles": ["web", "db"], "site": {"name": "ams", "rack": {"row": 4}}}
FAILED = "(fails)"
# Where Python prints a memory address, saltern refuses to print.
ADDRESS = re.compile(r"(?i) at 0x[0-9a-f]{6}")


def render_with_master(master, case):
    """The pillar, and the log."""
    with laid_out(case) as (root, job):
        command = [master, "-c", job["config"], "pillar", "render", job["id"], "--grains", job["grains"]]
        done = subprocess.run(
            [*command, "--out", "json"], capture_output=True, text=True, env={**os.environ, **job["env"]}, check=False
        )
        if done.returncode not in (0, 1) or not done.stdout or "internal error" in done.stderr:
            faults = [line for line in done.stderr.splitlines() if "internal error" in line]
            shown = "\n".join(faults) or done.stderr[-2000:]
            sys.exit(f"master broke down, with status {done.returncode}:\n{shown}")
        return parse_pillar(done.stdout, root), done.stderr


def compare(master, stock, samples, config, tally):
    """Yields a report for each of `samples`, a mapping from name to files, on which the two differ."""
    files = {path: text for own in samples.values() for path, text in own.items()}
    files["top.sls"] = json.dumps({"base": {"*": list(samples)}})
    case = {"id": "web01", "grains": GRAINS, "config": config, "files": files}
    theirs = render_with_stock(stock, case)
    if not isinstance(theirs, dict):
        sys.exit(f"stock Salt gave no pillar for {', '.join(samples)}")
    ours, log = render_with_master(master, case)
    for name, own in samples.items():
        want, got = (json.dumps(side[name], ensure_ascii=False) if name in side else FAILED for side in (theirs, ours))
        if want == got or (got == FAILED and ADDRESS.search(want)):
            tally["both fail" if got == FAILED else "equal"] += 1
            continue
        tally["differ"] += 1
        shown = [f"  {path}: {text!r}" for path, text in own.items() if path != f"{name}.sls" or len(own) == 1]
        cause = re.search(rf"/{name}[./][^:\s]*:\d+: (.*)", log) if got == FAILED else None
        shown += [f"  salt:    {want}", f"  saltern: {got} {cause[1] if cause else ''}"]
        yield "\n".join([f"DIFFERS {name} {config or ''}", *shown])


def batch_config(rng):
    config: dict[str, object] = {"allow_undefined": True} if rng.random() < 0.25 else {}
    if rng.random() < 0.5:
        flags = ("trim_blocks", "lstrip_blocks", "keep_trailing_newline")
        config["jinja_sls_env"] = {flag: True for flag in flags if rng.random() < 0.6}
    return config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--master", required=True, help="the binary to test")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=BATCH, help="samples of each kind")
    parser.add_argument("--kind", action="append", choices=KINDS, help="default: all")
    parser.add_argument("--salt", default=DEFAULT_VERSION, help="Salt's version")
    args = parser.parse_args()
    if args.count < 1:
        parser.error("--count must be at least 1")
    passed = True
    with Stock(args.salt) as stock:
        for kind in args.kind or KINDS:
            tally: Counter[str] = Counter()
            for first in range(0, args.count, BATCH):
                rng = random.Random(f"{args.seed} {kind} {first}")
                config = batch_config(rng)
                names = [f"{kind}{number}" for number in range(first, min(first + BATCH, args.count))]
                samples = {name: KINDS[kind](rng, name) for name in names}
                for report in compare(args.master, stock, samples, config, tally):
                    print(report)
            print(f"{kind}: {tally['equal']} equal, {tally['both fail']} fail in both, {tally['differ']} differ")
            # A run in which nothing renders has compared nothing.
            passed &= tally["differ"] == 0 and tally["equal"] > 0
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
