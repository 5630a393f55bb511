"""A thousand simulated minions behind HAProxy, while nodes are killed and PostgreSQL restarts."""

import asyncio
import contextlib
import resource
from collections import Counter
from pathlib import Path

from cluster import Cluster
from conftest import PATIENCE, saltern_only, until
from estate import write_files
from peer import publish
from swarm import NoAnswer, Swarm, WrongAnswer

pytestmark = saltern_only

MINIONS = 1000


class Fleet:
    """Unlike real minions, these would run a job twice if it came twice."""

    def __init__(self, cluster, swarm):
        self.cluster, self.swarm = cluster, swarm
        self.runs, self.acknowledged, self.returning = Counter(), set(), set()

    async def work(self):
        async for minion, job in self.swarm.jobs():
            self.runs[job["jid"], minion.id] += 1
            task = asyncio.ensure_future(self.answer(minion, job))
            self.returning.add(task)
            task.add_done_callback(self.returning.discard)

    async def answer(self, minion, job):
        with contextlib.suppress(NoAnswer, WrongAnswer):
            async with minion.turn:
                load = {"jid": job["jid"], "fun": job["fun"], "return": minion.id}
                if await minion.request("_return", 5, 2, **load) is None:
                    self.acknowledged.add((job["jid"], minion.id))

    async def until(self, condition):
        async with asyncio.timeout(PATIENCE):
            while not condition():
                await asyncio.sleep(0.01)

    async def publish(self, node):
        """Gives the job's id once the node has taken one."""
        async with asyncio.timeout(PATIENCE):
            while not (jid := (await asyncio.to_thread(publish, node, "*")).get("load", {}).get("jid")):
                await asyncio.sleep(0.2)
        return jid

    async def interrupt_a_job(self, node, fault):
        """The fault strikes while returns are coming in."""
        jid = await self.publish(node)
        await self.until(lambda: sum(done == jid for done, _ in self.acknowledged) > 20)
        await asyncio.to_thread(fault)

    async def reach_all(self, node):
        async with asyncio.timeout(PATIENCE):
            while True:
                jid = await self.publish(node)
                await asyncio.sleep(1)
                await self.until(lambda: not self.returning)
                if sum(done == jid for done, _ in self.acknowledged) == MINIONS:
                    return


async def bad_day(cluster):
    first, second, third = cluster.nodes
    swarm = Swarm(first.config, [f"minion-{number}" for number in range(MINIONS)])
    with contextlib.closing(swarm):
        pair = {name: Path(first.config["pki_dir"], name).read_bytes() for name in ("master.pem", "master.pub")}
        for node in (second, third):
            write_files(node.config["pki_dir"], pair)
        cluster.start().balance()
        for start in range(0, MINIONS, 50):
            await asyncio.gather(*(minion.sign_in(PATIENCE) for minion in swarm.minions[start : start + 50]))
        fleet = Fleet(cluster, swarm)
        working = asyncio.ensure_future(fleet.work())
        await fleet.reach_all(first)

        await fleet.interrupt_a_job(first, first.kill)
        await fleet.interrupt_a_job(second, cluster.postgres.stop)
        await asyncio.to_thread(second.kill)
        await asyncio.to_thread(second.start_master)
        await asyncio.to_thread(cluster.postgres.start)
        await asyncio.to_thread(first.start)
        await fleet.interrupt_a_job(first, third.kill)
        await asyncio.to_thread(third.start)
        await fleet.reach_all(third)
        assert not working.done()
        working.cancel()
        return fleet


def test_no_acknowledged_return_is_lost_and_no_job_runs_twice():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with Cluster(3) as cluster:
        fleet = asyncio.run(bad_day(cluster))
        assert set(fleet.runs.values()) == {1}
        assert len({jid for jid, _ in fleet.acknowledged}) >= 5

        def stored():
            return set(map(tuple, cluster.postgres.sql("select jid, id from salt_returns where return #>> '{}' = id")))

        until(lambda: len(fleet.acknowledged - stored()), 0)
        for node in cluster.nodes:
            # It waits until the node has caught up on the job cache.
            node.runner("jobs.list_jobs")
            assert all((node.job_folder(jid) / name / "return.p").exists() for jid, name in fleet.acknowledged)
