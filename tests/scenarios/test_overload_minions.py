"""Real minions of every release beside a master that has no room for their render."""

import contextlib
import fcntl
from concurrent.futures import ThreadPoolExecutor

from conftest import MINION_IS_READY, PATIENCE, Site, saltern_only, until
from estate import write_files
from peer import Peer

pytestmark = saltern_only

RELEASES = {"old": "3006.9", "lts": "3006.29", "main": "3007.16", "new": "3008.4"}
WAITS = "{% do salt['cmd.run']('touch GATE.reached; flock GATE true', python_shell=True) %}"
WAITS_WITH_HOG = "{% if salt['file.file_exists']('GATE.reached') %}{% do salt['cmd.run']('true') %}{% endif %}"
RULES = (
    "rules: {file.managed: [name: 'OUT/{{ grains.id }}', contents: '{{ salt.pillar.get(\"allow\", \"nothing\") }}']}"
)


@contextlib.contextmanager
def overloaded(site):
    """Pillars that wait for a lock take the only seat in the waiting room and the only place in its queue."""
    gate = site.root / "gate"
    with ThreadPoolExecutor(3) as pool, gate.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pool.submit(site.hog.pillar)
        until(gate.with_suffix(".reached").exists, True)
        further = [pool.submit(site.hog.pillar) for _ in range(2)]
        until(lambda: any(request.done() for request in further), True)
        yield
    gate.with_suffix(".reached").unlink()


def await_refusals(site, since):
    def refused():
        lines = [line for line in site.log()[since:].splitlines() if "render_queue_bytes" in line]
        return [name for name in RELEASES if any(f" {name}" in line for line in lines)]

    until(refused, list(RELEASES))


def held(site):
    return site.salt("-L", ",".join(RELEASES), "config.get", "allow")


def test_a_minion_keeps_its_pillar_and_is_healed():
    with Site() as site:
        top = "base: {'hog': [waits], 'not hog': [match: compound, brief, rules]}"
        waits = WAITS.replace("GATE", str(site.root / "gate"))
        write_files(site.pillar, {"top.sls": top, "waits.sls": waits, "rules.sls": "allow: ssh"})
        write_files(site.pillar, {"brief.sls": WAITS_WITH_HOG.replace("GATE", str(site.root / "gate"))})
        write_files(site.states, {"top.sls": "base: {'*': [rules]}", "rules.sls": RULES.replace("OUT", str(site.out))})
        limits = {
            "render_slots": 1,
            "render_waits": 1,
            "render_queue_bytes": 1,
            **dict.fromkeys(("queue_seconds", "render_seconds"), 10 * PATIENCE),
        }
        site.start_master(auto_accept=True, minimum_auth_version=2, worker_threads=1, saltern=limits)
        site.hog = Peer(site, "hog").enrolled()

        with overloaded(site):
            for name, release in RELEASES.items():
                site.launch(name, release)
            await_refusals(site, 0)
        for name in RELEASES:
            site.await_log(name, MINION_IS_READY)
        until(lambda: held(site), dict.fromkeys(RELEASES, "ssh"))

        write_files(site.pillar, {"rules.sls": "allow: web"})
        with overloaded(site):
            since, target = len(site.log()), ["-L", ",".join(RELEASES)]
            site.salt(*target, "saltutil.refresh_pillar", code=None)
            await_refusals(site, since)
            results = site.salt(*target, "state.highstate", code=None)
            assert sorted(results) == sorted(RELEASES) and not any(
                isinstance(result, dict) for result in results.values()
            )
            assert list(site.out.iterdir()) == []
            assert held(site) == dict.fromkeys(RELEASES, "ssh")
        until(lambda: held(site), dict.fromkeys(RELEASES, "web"))
