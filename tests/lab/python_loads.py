"""The scenarios of `bench` for a site's own Python. The workload's pillar gets one more SLS, which calls a module."""

import itertools

import loads
from estate import salt_program, write_files
from loads import MB, Run, together
from swarm import Minion

LEAKING_RENDERS = 5000
MODULE = """\
import sys

def tag(prefix):
    LEAK
    return f"{prefix}-{__grains__['host']}-{__grains__['deploy_id']}"
"""
# It outlasts the module, and goes only with the process.
LEAK = "sys.warnoptions.append(b'x' * 1_000_000)"


def add_call(run: Run, leak: str) -> None:
    config = run.estate.config
    write_files(run.estate.root / "modules", {"asset.py": MODULE.replace("LEAK", leak)})
    files = {"top.sls": "base:\n  '*': [asset]\n", "asset.sls": "asset: {{ salt['asset.tag']('rack') }}\n"}
    write_files(config["pillar_roots"]["base"][0], files)
    config.update(module_dirs=[str(run.estate.root / "modules")], saltern={"python": salt_program("3008.4", "python")})
    run.further_pillar = lambda grains: {"asset": f"rack-{grains['host']}-{grains['deploy_id']}"}


async def python(run: Run) -> None:
    """steady requests for a pillar with one call of the site's own module"""
    add_call(run, "")
    await loads.pillar(run)


async def python_leak(run: Run) -> None:
    """5,000 such pillars from a module that leaks 1 MB with each call; not for stock, which would take 5 GB"""
    add_call(run, LEAK)
    await run.start()
    await run.connect_all()
    numbers = itertools.count()

    async with run.measuring() as cost:

        async def lane(minion: Minion) -> None:
            while next(numbers) < LEAKING_RENDERS:
                with run.tolerating():
                    await cost.timed(run.pillar(minion))

        await together(map(lane, run.minions))
    run.report_cost(cost, "pillar")
    run.report("end_mb", "PSS at the end, MB", run.meter.memory().pss / MB)


SCENARIOS = {"python": (python, 50, 15), "python-leak": (python_leak, 8, 0)}
