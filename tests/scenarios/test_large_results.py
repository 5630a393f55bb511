"""Results that are too large for memory reach commands, the API and orchestrations whole, in Salt's formats."""

import copy
import http.client
import itertools
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import msgpack
import pytest
import salt.config
import salt.output
import yaml

from api import file_users
from commands import answering, play, start
from conftest import PATIENCE, Site, json_documents, saltern_only
from estate import write_files
from peer import Peer, job_return

pytestmark = saltern_only

IDS = ["ann", "bob", "cy", "dee"]
MB = 1 << 20
JIDS = (f"202601011200000000{number:02}" for number in itertools.count())


def highstate(name, states=60):
    """About 250 KB for 60 states, with one that has failed."""
    return {
        f"file_|-{name}-{n}_|-/etc/é/{n}_|-managed": {
            "result": n != 3,
            "changes": {"diff": f"+{name} has line {n}\n" * 220} if n % 4 else {},
            "comment": "tide " * (20 if n % 4 else 800),
            "__run_num__": states - n,
            "start_time": "10:00:00.5",
            "duration": 1.25 * n,
        }
        for n in range(states)
    }


RETURNS = {name: highstate(name) for name in IDS}


def run_states(job, name):
    return {} if job["fun"] == "test.ping" else {"return": RETURNS[name], "out": "highstate"}


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.configure_api()
        site.start_master(
            external_auth=file_users(site.root, {"mara": "neap"}, {"mara": [".*", "@runner", "@jobs"]}),
            netapi_enable_clients=["local", "local_batch", "runner"],
            timeout=PATIENCE,
        )
        site.start_api()
        site.token = site.api.login("mara", "neap")["token"]
        site.peers = {name: Peer(site, name).enrolled() for name in IDS}
        yield site


def store(site, returns, out=None):
    """A job as Salt's `local_cache` leaves it. Minions with the same return share its file."""
    jid, files = next(JIDS), {}
    folder = site.job_folder(jid)
    load = {"fun": "state.apply", "arg": [], "tgt": "*", "jid": jid}
    write_files(folder, {"jid": jid, ".load.p": msgpack.packb(load), ".minions.p": msgpack.packb(list(returns))})
    for name, value in returns.items():
        (folder / name).mkdir()
        path = folder / name / "return.p"
        if files.setdefault(id(value), path) is path:
            path.write_bytes(msgpack.packb({"return": value, "retcode": 0, "success": True}))
        else:
            os.link(files[id(value)], path)
        write_files(folder / name, {"out.p": msgpack.packb(out)} if out else {})
    return jid


def salts_text(site, value, outputter, **options):
    opts = salt.config.master_config(str(site.conf_dir / "master")) | {"color": False, **options}
    return salt.output.out_format(copy.deepcopy(value), outputter, opts) + "\n"


def assert_same(text, expected):
    """pytest would take minutes to show the difference of such long texts."""
    at = len(os.path.commonprefix([text, expected]))
    assert text[max(0, at - 200) : at + 200] == expected[max(0, at - 200) : at + 200]


def peak(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def disk_usage(site):
    return sum(path.stat().st_size for path in Path(site.config["cachedir"]).rglob("*.p"))


def test_a_lookup_is_neither_held_in_memory_nor_stored_again(site):
    """It comes first, while the daemon's peak is low."""
    log = "x" * (MB // 2)
    jid = store(site, {f"web{number}": log for number in range(300)})
    size, before, stored = 300 * len(log), peak(site.master.pid), disk_usage(site)
    for runner in ("jobs.lookup_jid", "jobs.print_job"):
        argv = [*site.master_argv("salt-run", "run"), "--out=json", runner, jid]
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as command:
            # It cannot end while more is left than a pipe holds.
            length = sum(len(command.stdout.read(MB)) for _ in range(size // MB - 1))
            assert peak(command.pid) < size / 2
            assert length + len(command.stdout.read()) > size
        assert command.returncode == 0
    with site.api.open("GET", f"/jobs/{jid}", token=site.token) as reply:
        assert sum(map(len, iter(lambda: reply.read(MB), b""))) > 2 * size
    assert list(site.runner("jobs.exit_success", jid).values()) == [True] * 300
    assert peak(site.master.pid) - before < size / 3
    assert disk_usage(site) - stored < MB


@pytest.mark.parametrize("outputter", ["highstate", "nested", "json", "yaml", "txt"])
def test_a_lookup_is_printed_as_salt_prints_it(site, outputter):
    jid = store(site, RETURNS, "highstate")
    shown = site.master_command("run", f"--out={outputter}", "jobs.lookup_jid", jid)
    assert_same(shown, salts_text(site, RETURNS, outputter))
    whole = site.runner("jobs.print_job", jid)
    assert {name: result["return"] for name, result in whole[jid]["Result"].items()} == RETURNS
    if outputter != "highstate":
        shown = site.master_command("run", f"--out={outputter}", "jobs.print_job", jid)
        assert_same(shown, salts_text(site, whole, outputter))


def test_a_damaged_return_fails_the_lookup_by_name(site):
    jid = store(site, {f"web{number}": RETURNS["ann"] for number in range(8)} | {"zed": "short"})
    (site.job_folder(jid) / "zed/return.p").write_bytes(b"\x81\xa6return\xa5sh")
    done = site.command("run", "jobs.lookup_jid", jid)
    assert (done.returncode, done.stdout) == (1, "")
    assert "zed/return.p" in done.stderr
    with pytest.raises(http.client.IncompleteRead):
        site.api.request("GET", f"/jobs/{jid}", token=site.token)
    site.await_logged("cut short", "zed/return.p")


def test_static_prints_one_document(site):
    done = play(site, "--static", "*", "state.apply", answer=run_states)
    assert_same(done.out, salts_text(site, RETURNS, "highstate"))


def test_a_return_that_its_event_has_no_room_for_is_shown_whole(site):
    large = {"log": "tide " * MB}
    done = play(site, "--out=json", "ann", "state.apply", answer=lambda *_: {"return": large})
    assert json.loads(done.out) == {"ann": large}
    call = {"client": "local", "tgt": "ann", "fun": "state.apply"}
    assert answering(site, lambda: site.api.call(site.token, **call), lambda *_: {"return": large})[0] == {"ann": large}


def test_a_command_that_is_cut_off_carries_on_from_the_job_cache():
    with Site() as site:
        site.start_master(saltern={"listener_backlog_bytes": 1})
        peers = [Peer(site, name).enrolled() for name in IDS]
        with start(site, "--out=json", "--show-jid", "-t", str(PATIENCE), "*", "state.apply") as command:
            jid = command.stdout.readline().split()[1]
            command.send_signal(signal.SIGSTOP)
            for peer in peers:
                peer.ask("_return", **job_return(jid, RETURNS[peer.id]))
            site.await_logged("listener_backlog_bytes")
            command.send_signal(signal.SIGCONT)
            shown = json_documents(command.communicate(timeout=PATIENCE)[0])
        assert (command.returncode, shown) == (0, [{name: RETURNS[name]} for name in IDS])


def test_the_api_gives_all_returns(site):
    def post(accept="application/json", **call):
        body = [{"tgt": "*", "fun": "state.apply", **call}]
        (status, reply), _ = answering(
            site, lambda: site.api.request("POST", "/", body, site.token, {"Accept": accept}), run_states
        )
        assert status == 200
        return reply

    assert post(client="local") == {"return": [RETURNS]}
    assert yaml.load(post("application/x-yaml", client="local"), yaml.CSafeLoader) == {"return": [RETURNS]}
    assert post(client="local_batch", batch="4") == {"return": [{name: RETURNS[name]} for name in IDS]}
    (full,) = post(client="local", full_return=True)["return"]
    assert {name: result["ret"] for name, result in full.items()} == RETURNS
    found = site.api.call(site.token, client="runner", fun="jobs.lookup_jid", jid=full["ann"]["jid"])
    assert found == {"outputter": "highstate", "data": RETURNS}


def test_an_orchestration_shows_and_stores_the_returns_of_its_steps(site):
    steps = "states: {salt.state: [tgt: '*', highstate: true]}\nlogs: {salt.function: [name: a.b, tgt: '*']}"
    write_files(site.states, {"inner.sls": steps, "outer.sls": "in: {salt.runner: [name: state.orch, mods: inner]}"})
    done, _ = answering(site, lambda: site.command("run", "--force-color", "state.orch", "outer"), run_states)
    assert done.returncode == 1
    runs = site.runner("jobs.list_jobs", "search_function=runner.state.orch")
    (stored,) = site.runner("jobs.lookup_jid", min(runs)).values()
    result = stored["return"]
    assert_same(done.stdout, salts_text(site, result, "highstate", color=True))
    ((step,),) = (steps.values() for steps in result["data"].values())
    (inner,) = step["changes"]["return"]["data"].values()
    assert [step["changes"]["ret"] for step in inner.values()] == [RETURNS, RETURNS]


def test_scheduled_runs_are_listed_without_their_returns(site):
    for name, peer in site.peers.items():
        peer.ask("_return", **job_return("req", RETURNS[name]) | {"fun": "hourly.run", "metadata": {"by": name}})
    jobs = site.runner("jobs.list_jobs", "search_function=hourly.run")
    assert [(job["Target"], job["Metadata"]) for job in jobs.values()] == [(name, {"by": name}) for name in IDS]
