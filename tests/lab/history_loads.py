"""The scenario of `bench` for the history of state runs."""

import asyncio
import contextlib
import json
import random
import sqlite3
import subprocess
import time
from pathlib import Path
from typing import Any

from loads import LOWER, MB, Run
from return_loads import Fleet, Job
from swarm import Minion, Prepacked, expect

HOURS = 30 * 24
HOUR = 3600 * 10**6
FAIL_EVERY = 50
REPORTS = [["--out=json"], ["--out=json", "--since=30d", "--drift", "--slow"], ["--out=html", "--since=30d"]]


def varied(states: dict[str, dict[str, Any]], has_failure: bool) -> Prepacked:
    """One state in a hundred changes, and one in fifty takes over a second."""
    chance, copy = random.Random(1), {}
    for number, (key, state) in enumerate(states.items()):
        duration = chance.uniform(1000, 20_000) if number % 50 == 0 else chance.lognormvariate(2, 1.5)
        copy[key] = state | {"duration": duration, "changes": {"diff": "new"} if number % 100 == 0 else {}}
        if has_failure and number == 7:
            copy[key] |= {"result": False, "comment": "Unable to locate package nginx"}
    return Prepacked(copy)


def fill_month(path: Path) -> int:
    """Copies the runs that are there into each earlier hour, in the order of time. Gives how many there are then."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("create temporary table latest as select * from runs")
        database.execute("delete from runs")
        database.execute("update horizon set whole_since = 0")
        rest = "is_test, is_highstate, verdict, commits, layout, notable, durations"
        jid = "iif(?1 = 0, jid, strftime('%Y%m%d%H%M%S000000', (time - ?1) / 1000000, 'unixepoch'))"
        for hour in reversed(range(HOURS - 1)):
            database.execute(
                f"insert into runs select null, minion, {jid}, time - ?1, {rest} from latest", [hour * HOUR]
            )
        return int(database.execute("select count(*) from runs").fetchone()[0])


async def history(run: Run) -> None:
    """`report` on a month of hourly highstates, made by copying one real hour"""
    await run.start()
    fleet = Fleet(run)
    failing = sorted(fleet.ids[::FAIL_EVERY])
    returns = {has_failure: varied(fleet.highstate.states, has_failure) for has_failure in (False, True)}

    async def one_hour() -> None:
        async def answer(minion: Minion, job: Job) -> None:
            async with minion.turn:
                await minion.return_job(job, returns[minion.id in failing], out="highstate")

        await fleet.connect([run.estate])
        job = await fleet.start_job()
        await run.each_minion(lambda minion: answer(minion, job))

    async def report(words: list[str]) -> float:
        argv = [*run.estate.master_argv("salt-run", "report"), *words]
        began = time.monotonic()
        done = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True, check=False)
        seconds = time.monotonic() - began
        expect("the report's exit status and warnings", (done.returncode, done.stderr), (1, ""))
        if "--out=json" in words:
            expect("the failed minions", json.loads(done.stdout)["failed"], failing)
        return seconds

    await one_hour()
    await report(REPORTS[0])
    path = Path(run.estate.config["cachedir"], "saltern/history/runs.sqlite")
    run.report("runs", "runs in the history", await asyncio.to_thread(fill_month, path))
    run.report("file_mb", "its file, MB", path.stat().st_size / MB, LOWER)
    await run.settle()
    run.meter.reset_peak()
    await one_hour()
    await run.settle()
    for number, words in enumerate(REPORTS):
        run.report(f"report_{number}_s", f"report {' '.join(words)}: seconds", await report(words), LOWER)
    run.report(
        "peak_mb", "the master's peak PSS over one more hour and the reports, MB", run.meter.peak_pss() / MB, LOWER
    )


SCENARIOS = {"history": (history, 2000, 0)}
