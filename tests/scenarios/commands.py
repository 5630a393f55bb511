"""Runs a command, or anything else that publishes jobs, while the scripted minions in `site.peers` answer."""

import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

from conftest import PATIENCE
from peer import Bus, job_return


def start(site, *args, stdout=subprocess.PIPE):
    return subprocess.Popen([*site.master_argv("salt", "cmd"), *args], stdout=stdout, stderr=subprocess.PIPE, text=True)


def answering(site, call, answer):
    """The result of `call()` and the jobs. Each minion returns the fields that `answer` gives, or for None nothing."""
    jobs = []
    with Bus(site) as bus, ThreadPoolExecutor() as pool:
        running = pool.submit(call)
        while not running.done():
            for job in (data for tag, data in bus.events() if tag.startswith("salt/job/") and tag.endswith("/new")):
                jobs.append(job)
                for name in job["minions"]:
                    if (fields := answer(job, name)) is not None:
                        site.peers[name].ask("_return", **job_return(job["jid"]) | fields)
            wait([running], 0.01)
        return running.result(), jobs


def play(site, *args, answer=lambda _job, _name: {}, stdout=subprocess.PIPE):
    """`master cmd ARGS`, with its `out`, `err` and `jobs`."""

    def run():
        with start(site, *args, stdout=stdout) as command:
            try:
                command.out, command.err = command.communicate(timeout=PATIENCE)
            finally:
                command.kill()
        return command

    command, command.jobs = answering(site, run, answer)
    return command
