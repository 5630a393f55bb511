"""What the scenarios of jobs, rollouts and the queue share."""

import json
from pathlib import Path

from conftest import until
from estate import write_files


def answer(site, *words):
    done = site.command(*words, "--out", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def show(site, work):
    return answer(site, "jobs", "show", work)


def outcome(found):
    """Its status, and those of its lists that are not empty."""
    lists = ("ok", "failed", "missing", "running", "waiting", "skipped")
    return {"status": found["status"], **{name: found[name] for name in lists if found[name]}}


def ended(site, work):
    until(lambda: (found := show(site, work))["status"] in ("running", "paused") or bool(found["running"]), False)
    return show(site, work)


class Trail:
    """A file to which each minion adds a line when it runs a job."""

    def __init__(self, site):
        self.site = site
        self.path = site.out / f"trail-{next(site.serial_numbers)}"
        self.path.touch()
        self.gate = self.path.with_suffix(".open")

    def job(self, then="true", word=""):
        """`then` is a shell command, in which $ID is the minion's id."""
        command = f"ID={{{{ grains.id }}}}; echo $ID{word} >> {self.path}; {then}"
        return ["cmd.run", f"cmd={command}", "template=jinja", "python_shell=true"]

    def held_job(self):
        """Runs until `release`."""
        return self.job(f"for i in $(seq 1200); do test -e {self.gate} && break; sleep 0.1; done")

    def held_sls(self):
        """The name of a new SLS that does the same."""
        state = f"held: {{cmd.run: [name: {json.dumps(self.held_job()[1][4:])}]}}"
        write_files(self.site.states, {f"{self.path.name}.sls": state})
        return self.path.name

    def release(self):
        self.gate.touch()

    def lines(self):
        return self.path.read_text().split()


def queue(site, *words, span="1h"):
    return site.master_command("cmd", "--async", "--queue-for", span, *words).split()[-1]


def await_busy_answer(site, minion, sls):
    """Waits until the master has asked what the minion is running, and has been told of that SLS."""

    def is_such_answer(path):
        stored = path.read_bytes()
        return sls.encode() in stored and b"\xa3fun" in stored and b"\xa3pid" in stored

    jobs = Path(site.config["cachedir"], "jobs")
    until(lambda: any(map(is_such_answer, jobs.glob(f"*/*/{minion}/return.p"))), True)
