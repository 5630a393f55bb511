"""The scenarios of `bench` in which the daemon drives a highstate: as a rollout, and from the queue."""

import asyncio
import contextlib
import json
import subprocess
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from highstates import Highstate
from loads import LOWER, MB, Run, together
from return_loads import PATIENCE, Job
from swarm import Minion, NoAnswer, WrongAnswer, expect

POLL_EVERY = 1


class Workers:
    """Minions that each subscribe, and answer the jobs that are meant for them."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.highstate = Highstate(run.options.return_kb)
        self.runs: Counter[str] = Counter()
        self._targets: dict[tuple[str, str], set[str]] = {}

    def _is_meant(self, minion: Minion, job: Job) -> bool:
        if job["tgt_type"] != "list":
            return True
        # The waves of a job share its id, and no minion.
        wave = job["jid"], job["tgt"][0]
        if wave not in self._targets:
            self._targets[wave] = set(job["tgt"])
        return minion.id in self._targets[wave]

    async def _answer(self, minion: Minion, job: Job) -> None:
        async with minion.turn:
            if job["fun"] == "state.apply":
                self.runs[minion.id] += 1
                await minion.return_job(job, self.highstate.packed, out="highstate")
            else:
                await minion.return_job(job, {} if job["fun"] == "saltutil.find_job" else True)

    @contextlib.asynccontextmanager
    async def answering(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as tasks:

            async def listen() -> None:
                async for minion, job in self.run.swarm.jobs():
                    if self._is_meant(minion, job):
                        tasks.create_task(self._answer(minion, job))

            listener = tasks.create_task(listen())
            yield
            listener.cancel()

    async def command(self, name: str, *words: str) -> str:
        argv = [*self.run.estate.master_argv("salt-run", name), *words]
        done = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True, check=False)
        if done.returncode:
            raise WrongAnswer(f"`{name}` failed: {done.stderr.strip():.200}")
        return done.stdout

    async def await_end(self, work: str) -> None:
        """Then checks that each minion has run it once, and counts as ok."""
        count, grew = 0, time.monotonic()
        while True:
            shown: dict[str, Any] = json.loads(await self.command("jobs", "show", work, "--out=json"))
            if shown["status"] != "running":
                break
            if len(shown["ok"]) > count:
                count, grew = len(shown["ok"]), time.monotonic()
            elif time.monotonic() - grew > PATIENCE:
                raise NoAnswer(f"only {count} minions have finished")
            await asyncio.sleep(POLL_EVERY)
        ids = sorted(minion.id for minion in self.run.minions)
        expect("the outcome", (shown["status"], shown["causes"]), ("done", {}))
        expect("the minions that are ok", sorted(shown["ok"]), ids)
        expect("how often a minion ran it", dict(self.runs), dict.fromkeys(ids, 1))

    def report(self, seconds: float, cpu: float) -> None:
        self.run.report("all_s", "until all have run it, s", seconds, LOWER)
        self.run.report("cpu_ms", "master CPU per minion, ms", 1000 * cpu / len(self.run.minions), LOWER)
        self.run.report("peak_pss_mb", "peak PSS, MB", self.run.meter.peak_pss() / MB, LOWER)
        self.run.report("timeouts", "time-outs", self.run.swarm.timeouts.total())


async def rollout(run: Run) -> None:
    """`rollout '*' state.apply` with canaries and a check, in waves of a tenth; not for stock"""
    await run.start()
    await run.connect_all()
    workers = Workers(run)
    run.meter.reset_peak()
    async with workers.answering(), run.measuring() as cost:
        words = ["--async", "--out=json", "*", "state.apply", "--canary=2", "--check=test.true"]
        await workers.await_end(json.loads(await workers.command("rollout", *words))["id"])
    workers.report(cost.wall, cost.master_cpu)


async def queue(run: Run) -> None:
    """`cmd --queue-for 1h '*' state.apply` for minions that are away, and then connect at once; not for stock"""
    await run.start()
    workers = Workers(run)

    async def connect(minion: Minion) -> None:
        async with minion.turn:
            await minion.sign_in(timeout=PATIENCE)

    async with workers.answering():
        work = (await workers.command("cmd", "--async", "--queue-for=1h", "*", "state.apply")).split()[-1]
        run.meter.reset_peak()
        async with run.measuring() as cost:
            await together([*map(connect, run.minions[1:]), workers.await_end(work)])
    workers.report(cost.wall, cost.master_cpu)


SCENARIOS = {"rollout": (rollout, 2000, 0), "queue": (queue, 2000, 0)}
