"""`master simulate`, on a master of its own and on one that it is given."""

import json
import os
import resource
import signal
import subprocess
import tempfile
import time

from conftest import PATIENCE, Site, master_under_test, saltern_only, until
from estate import free_port, write_files

pytestmark = saltern_only


def simulate(*args, **options):
    argv = [master_under_test(), "simulate", "--out=json", "--idle=0", *args]
    return subprocess.run(argv, capture_output=True, text=True, timeout=2 * PATIENCE, check=False, **options)


def test_both_kinds_of_minion_come_through_a_restart_and_nothing_is_left():
    # pytest's own folders are too deep for a socket's path.
    with tempfile.TemporaryDirectory() as folder:
        done = simulate("--minions=40", env=os.environ | {"TMPDIR": folder})
        assert os.listdir(folder) == []
    assert done.returncode == 0, done.stdout + done.stderr
    stages = json.loads(done.stdout)["stages"]
    counts = {stage["name"]: (stage["served"], stage["sign_ins"], stage["events"]) for stage in stages}
    assert counts["start"] == counts["restart_3007"] == (40, 40, 40)
    assert counts["restart_3006"] == (40, 0, 0)
    assert counts["job"] == counts["highstate"] == counts["job_3006"] == counts["job_3007"] == (40, 0, 40)
    assert counts["grain_job"] == (10, 0, 10) and counts["match_again"] == (0, 0, 0)


def test_the_sizes_show_on_the_masters_disk():
    def stored(*sizes):
        done = simulate("--minions=4", "--no-restarts", *sizes)
        assert done.returncode == 0, done.stdout + done.stderr
        disk = {stage["name"]: stage["master_disk_bytes"] for stage in json.loads(done.stdout)["stages"]}
        return disk["start"], disk["highstate"] - disk["job"]

    cache, returns = stored("--grains-kb=3", "--pillar-kb=0", "--return-kb=1")
    assert cache < 400_000 and returns < 400_000
    cache, returns = stored("--grains-kb=100", "--pillar-kb=150", "--return-kb=250")
    assert cache > 1_000_000 and returns > 1_000_000


def test_a_master_that_dies_while_the_fleet_is_idle_fails_the_run():
    argv = [master_under_test(), "simulate", "--minions=2", "--no-restarts", f"--idle={int(PATIENCE)}"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as running:
        assert any(line.startswith("grain_job") for line in running.stderr)
        # Past the last stage before the idle one, which prints no line.
        time.sleep(1)
        (master,) = subprocess.check_output(["pgrep", "-P", str(running.pid)]).split()
        os.kill(int(master), signal.SIGKILL)
        assert "the master ended" in running.stderr.read()
    assert running.returncode == 1


def test_a_given_master_is_judged_by_its_pillar():
    with Site() as site:
        write_files(site.pillar, {"top.sls": "base: {'*': [a], '*-00002': [absent]}", "a.sls": "a: 1"})
        site.start_master(auto_accept=True)
        address = f"--master=127.0.0.1:{site.config['ret_port']}"
        assert simulate(address, "--minions=2").returncode == 0
        done = simulate(address, "--minions=5")
        (stage,) = json.loads(done.stdout)["stages"]
        assert (done.returncode, stage["served"]) == (1, 4)
        assert ["absent" in cause for cause in stage["faults"]] == [True]


def test_pending_keys_are_explained_and_an_interrupt_ends_it():
    with Site() as site:
        site.start_master()
        argv = [site.master_kind, "simulate", "--minions=2", f"--master=127.0.0.1:{site.config['ret_port']}"]
        running = site.daemon(argv, "simulate.out")
        until(lambda: "master key -y -a 'sim-" in (site.root / "simulate.out").read_text(), True)
        running.stop(signal.SIGINT)
        assert running.process.returncode == 1


def test_what_cannot_work_is_refused_with_its_cause():
    done = simulate("--minions=1000", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)))
    assert done.returncode == 1 and "1024 open files allows 376 minions" in done.stderr
    done = simulate("--minions=1", "--patience=1", f"--master=127.0.0.1:{free_port()}")
    assert done.returncode == 1 and json.loads(done.stdout)["stages"][0]["served"] == 0
