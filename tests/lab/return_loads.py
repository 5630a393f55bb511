"""The scenarios of `bench` in which every minion returns a highstate.

Only the first minion subscribes, and it tells the others of a job. They may also share request connections, so a fleet
can be larger than the limit on open files allows.
"""

import asyncio
import contextlib
import http.client
import itertools
import json
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from automation_loads import SECRET, post
from estate import Estate, free_port, salt_program, write_files
from highstates import Highstate, show
from loads import LOWER, MB, Cost, Run, together
from meter import peak_resident
from swarm import Minion, NoAnswer, WrongAnswer, expect

PATIENCE = 120
# So long that no command asks the minions whether they are still at work.
APPLY = ["--timeout=600", "*", "state.apply"]
# That of 3008 takes 4 KB of events in 10 ms, so a run would mostly measure what the masters use while they are idle.
SALT_CLIENT = "3007.16"
STREAMS = 4
NODES = 3
PUBLISH_EVERY = 0.2

Job = dict[str, Any]


class Fleet:
    """The minions of a run, and the highstate that they return."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.highstate = Highstate(run.options.return_kb)
        self.ids = [minion.id for minion in run.minions]

    async def connect(self, nodes: Sequence[Estate]) -> None:
        async def sign_in(minion: Minion) -> None:
            async with minion.turn:
                await minion.sign_in(timeout=PATIENCE, subscribe=False)

        self.run.swarm.share_connections(self.run.options.connections, [node.config["ret_port"] for node in nodes])
        await self.run.each_minion(sign_in)
        # Subscribing is not acknowledged.
        for _ in range(10):
            with contextlib.suppress(NoAnswer):
                await self.run.swarm.publish("test.true")
                await self.hear("test.true", 3)
                return
        raise NoAnswer("the first minion hears no publications")

    async def hear(self, function: str, patience: float = PATIENCE) -> Job:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                async for _, job in self.run.swarm.jobs():
                    if job["fun"] == function:
                        return dict(job)
        raise NoAnswer(f"no {function} was published within {patience} s")

    async def answer(self, minion: Minion, job: Job) -> None:
        async with minion.turn:
            await minion.return_job(job, self.highstate.packed, out="highstate")

    async def answer_at_once(self, job: Job) -> None:
        await together(self.answer(minion, job) for minion in self.run.minions)

    async def start_job(self) -> Job:
        await self.run.swarm.publish("state.apply")
        return await self.hear("state.apply")

    async def see(self, argv: list[str]) -> tuple[float, float | None]:
        """Checks what a command shows. Gives its seconds, and its peak in MB unless it ended too soon to tell."""
        shown = await asyncio.to_thread(show, argv, self.highstate, self.ids)
        return shown.seconds, shown.peak_bytes / MB or None


def lookup(node: Estate, job: Job) -> list[str]:
    return [*node.master_argv("salt-run", "run"), "--out=json", "jobs.lookup_jid", job["jid"]]


async def highstate(run: Run) -> None:
    """`cmd '*' state.apply`, answered at once, and then jobs.lookup_jid: peak memory of the master and the commands"""
    await run.start()
    fleet = Fleet(run)
    await fleet.connect([run.estate])
    await run.settle()
    before = run.meter.memory().pss / MB
    run.report("connected_mb", "PSS before the job, MB", before, LOWER)

    async def answer() -> Job:
        job = await fleet.hear("state.apply")
        await fleet.answer_at_once(job)
        return job

    def report(key: str, what: str, seconds: float, command_mb: float | None) -> None:
        peak = run.meter.peak_pss() / MB
        run.report(f"{key}_s", f"{what}: seconds", seconds, LOWER)
        run.report(f"{key}_peak_mb", "  the master's peak PSS, MB", peak, LOWER)
        run.report(f"{key}_growth_mb", "  of that, beyond what it had before the job", peak - before, LOWER)
        run.report(f"{key}_command_mb", "  the command's peak RSS, MB", command_mb, LOWER)

    run.meter.reset_peak()
    job, shown = await together([answer(), fleet.see([*run.estate.master_argv("salt", "cmd"), *APPLY])])
    report("job", "the job", *shown)
    run.report("timeouts", "  time-outs", run.swarm.timeouts.total())
    await run.settle()
    run.meter.reset_peak()
    report("lookup", "the lookup", *await fleet.see(lookup(run.estate, job)))


async def returns(run: Run) -> None:
    """highstate returns, a few at a time, while Salt's own `salt` shows them"""
    await run.start()
    fleet = Fleet(run)
    await fleet.connect([run.estate])
    salt = salt_program(SALT_CLIENT, "salt")

    async def answer(cost: Cost) -> None:
        job = await fleet.hear("state.apply")
        await run.each_minion(lambda minion: cost.timed(fleet.answer(minion, job)))

    async with run.measuring() as cost:
        argv = [salt, "-c", str(run.estate.conf_dir), "--out=json", "--out-indent=-1", *APPLY]
        await together([answer(cost), fleet.see(argv)])
    run.report_cost(cost, "return")


def read_returns(stream: http.client.HTTPResponse, fleet: Fleet) -> None:
    """Until every minion's has come."""
    missing = set(fleet.ids)
    for line in stream:
        if not line.startswith(b"data: "):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if "/ret/" in event["tag"]:
            expect("a return on /events", event["data"]["return"], fleet.highstate.states)
            missing.discard(event["data"]["id"])
        if not missing:
            return
    raise WrongAnswer(f"a stream ended with {len(missing)} returns missing")


async def streams(run: Run) -> None:
    """four readers of /events while all minions return a highstate at once; not for stock"""
    port = free_port()
    await run.start(
        rest_cherrypy={"host": "127.0.0.1", "port": port, "disable_ssl": True},
        sharedsecret=SECRET,
        external_auth={"sharedsecret": {"dashboard": [".*", "@runner", "@jobs"]}},
    )
    fleet = Fleet(run)
    await fleet.connect([run.estate])
    with contextlib.ExitStack() as stack:
        readers = []
        for _ in range(STREAMS):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
            stack.callback(connection.close)
            login = post(connection, "/login", {"username": "dashboard", "password": SECRET, "eauth": "sharedsecret"})
            connection.request("GET", "/events", headers={"X-Auth-Token": login["token"]})
            stack.callback(connection.sock.shutdown, socket.SHUT_RDWR)  # ends a reader that an error has left waiting
            readers.append(asyncio.to_thread(read_returns, connection.getresponse(), fleet))
        run.meter.reset_peak()
        async with run.measuring() as cost:
            await together([fleet.answer_at_once(await fleet.start_job()), *readers])
    run.report("all_s", "until every reader has every return, s", cost.wall, LOWER)
    run.report("cpu_ms", "master CPU per return, ms", 1000 * cost.master_cpu / len(fleet.ids), LOWER)
    run.report("peak_pss_mb", "peak PSS, MB", run.meter.peak_pss() / MB, LOWER)
    run.report("timeouts", "time-outs", run.swarm.timeouts.total())


def publish_ping(node: Estate, minion_id: str) -> tuple[str, float]:
    """The job's id, and the seconds that the command took."""
    started = time.monotonic()
    try:
        done = node.cli("salt", "--async", minion_id, "test.ping", timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"a job was not published within {PATIENCE} s") from None
    if done.returncode:
        raise WrongAnswer(f"a job was refused: {done.stderr.strip():.200}")
    return done.stdout.split()[-1], time.monotonic() - started


async def await_returns(node: Estate, count: int) -> None:
    """Until the node's job cache has that many, or has stopped growing."""
    jobs, stored, grew = Path(node.config["cachedir"], "jobs"), 0, time.monotonic()
    while stored < count:
        now = await asyncio.to_thread(lambda: len(list(jobs.glob("*/*/*/return.p"))))
        if now > stored:
            stored, grew = now, time.monotonic()
        elif time.monotonic() - grew > PATIENCE / 2:
            raise NoAnswer(f"a node has only {stored} of {count} returns")
        await asyncio.sleep(0 if stored >= count else 1)


async def cluster(run: Run) -> None:
    """three nodes take a highstate's returns at once, while jobs are published on each; for postgresql:BINARY"""
    if not run.postgres:
        raise RuntimeError("this scenario needs --master postgresql:BINARY")
    await run.start()
    fleet = Fleet(run)
    with contextlib.ExitStack() as stack:
        nodes = [run.estate, *(stack.enter_context(Estate(run.estate.master_kind)) for _ in range(NODES - 1))]
        for node in nodes[1:]:
            key = run.swarm.master_key
            write_files(node.config["pki_dir"], {"master.pem": key.private_pem, "master.pub": key.public_pem})
            node.use_store(run.postgres.url)
            node.start_master(**run.options.settings)
        await fleet.connect(nodes)
        job = await fleet.start_job()
        publishing: dict[str, float] = {}
        arrived = asyncio.Event()

        async def load(started: float) -> None:
            await fleet.answer_at_once(job)
            run.report("acknowledged_s", "until all returns are acknowledged, s", time.monotonic() - started, LOWER)
            for node in nodes:
                await await_returns(node, len(fleet.ids))
            run.report("everywhere_s", "until every node has them all, s", time.monotonic() - started, LOWER)
            arrived.set()

        async def publish() -> None:
            turns = itertools.cycle(nodes)
            while not arrived.is_set():
                jid, seconds = await asyncio.to_thread(publish_ping, next(turns), fleet.ids[0])
                publishing[jid] = seconds
                await asyncio.sleep(PUBLISH_EVERY)

        async with run.measuring() as cost:
            await together([publish(), load(time.monotonic())])
        heard = Counter([(await fleet.hear("test.ping", 10))["jid"] for _ in publishing])
        expect("how often a minion heard the job", dict(heard), dict.fromkeys(publishing, 1))
        for node in nodes:
            await fleet.see(lookup(node, job))
        peak = max(peak_resident(node.master.pid) for node in nodes if node.master)
    count = len(fleet.ids)
    database_bytes = int(run.postgres.sql("select pg_database_size('salt')")[0][0])
    run.report("publish_s", "the slowest publish meanwhile, s", max(publishing.values()), LOWER)
    run.report("published", "jobs published meanwhile", len(publishing))
    run.report("timeouts", "time-outs", run.swarm.timeouts.total())
    run.report("cpu_ms", "each node's CPU per return, ms", 1000 * cost.master_cpu / NODES / count, LOWER)
    run.report("store_cpu_ms", "PostgreSQL's CPU per return, ms", 1000 * cost.store_cpu / count, LOWER)
    run.report("store_kb", "the database's size per return, KB", database_bytes / 1000 / count, LOWER)
    run.report("peak_mb", "the highest peak RSS of a node, with a lookup, MB", peak / MB, LOWER)


SCENARIOS = {
    "highstate": (highstate, 1500, 0),
    "returns": (returns, 500, 0),
    "streams": (streams, 400, 0),
    "cluster": (cluster, 3000, 0),
}
