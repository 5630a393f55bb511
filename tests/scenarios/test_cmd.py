"""`master cmd` against scripted minions, and its text against that of Salt's own outputters."""

import copy
import json
import os
import pty
import signal
import subprocess

import pytest
import salt.config
import salt.output

from commands import play, start
from conftest import PATIENCE, Site, saltern_only, until
from estate import write_files
from peer import Link, Peer

pytestmark = saltern_only

IDS = ["ann", "bob", "cy"]


def state(number, result, changes, **more):
    timing = {"__run_num__": number, "start_time": "10:00:00.5", "duration": 400.25 * number}
    return {"result": result, "changes": changes, "comment": "First\nsecond ", **timing, **more}


DATA = {"z": [1, "a\nb", {"k": None}, [True, 1.5]], "é": "", "n": {}}
STEP = {"out": "highstate", "ret": {"bob": {"a_|-b_|-b_|-c": state(0, True, {"x": 1})}}}
STATES = {
    "file_|-conf_|-/etc/app_|-managed": state(2, True, {"diff": "-a\n+b", "mode": [1]}),
    "pkg_|-app_|-app_|-installed": state(0, True, {}, warnings=["old option " * 12 + "here", "another"]),
    "cmd_|-go_|-go_|-run": state(3, False, {}, __parallel__=True),
    "user_|-u_|-u_|-present": state(1, None, {"new": "u"}),
    "salt_|-step_|-step_|-state": state(4, True, STEP),
}


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.start_master(gather_job_timeout=1, nodegroups={"pair": "L@ann,bob", "rest": "* and not N@pair"})
        site.peers = {name: Peer(site, name).enrolled() for name in IDS}
        for number, (name, peer) in enumerate(site.peers.items()):
            peer.pillar(grains={"id": name, "site": {"rack": f"r{number}"}, "ipv4": [f"10.0.{number}.1"]})
        yield site


@pytest.mark.parametrize(
    ("value", "own", "flags", "options"),
    [
        *[(DATA, None, [f"--out={name}"], {"output": name}) for name in ("nested", "json", "yaml", "txt", "highstate")],
        *[
            (DATA, None, [f"--out={name}", "--out-indent", str(indent)], {"output": name, "output_indent": indent})
            for name in ("json", "yaml")
            for indent in (-1, 3)
        ],
        *[
            (STATES, "highstate", [f"--state-output={mode}"], {"state_output": mode})
            for mode in ("full", "terse", "mixed", "changes", "full_id")
        ],
        (STATES, "highstate", ["--state-verbose=False"], {"state_verbose": False}),
        (["No matching sls", "Two\nlines"], "highstate", [], {}),
        ("Busy\nnow", "highstate", [], {}),
        ("a\nb", "txt", [], {}),
    ],
)
def test_the_text_is_salts(site, value, own, flags, options):
    fields = {"return": value} | ({"out": own} if own else {})
    for colour in (False, True):
        done = play(site, "ann", "a.b", *flags, *["--force-color"] * colour, answer=lambda *_: fields)
        opts = salt.config.master_config(str(site.conf_dir / "master")) | options | {"color": colour}
        assert done.out == salt.output.out_format({"ann": copy.deepcopy(value)}, own, opts) + "\n"


@pytest.mark.parametrize("name", ["nested", "highstate", "json", "yaml", "txt"])
def test_a_terminal_gets_colour_but_no_control_characters_from_a_minion(site, name):
    bad = "\x1b[2J\x9b2J\x07"
    fields = {"return": {f"a_|-{bad}_|-b_|-c": state(0, True, {bad: bad}, comment=bad, warnings=[bad])}}
    ours, theirs = pty.openpty()
    play(site, "ann", "a.b", "--out", name, answer=lambda *_: fields, stdout=theirs)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(1 << 16).decode()
    assert "2J" in shown
    assert not [part for part in ("\x1b[2J", "\x9b", "\x07") if part in shown]
    assert ("\x1b[0;" in shown) == (name in ("nested", "highstate"))


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (["-L", "ann cy"], ["ann", "cy"]),
        (["-E", "a|b"], ["ann", "bob"]),
        (["-G", "site|rack|r1", "--delimiter", "|"], ["bob"]),
        (["-P", "site:rack:r[02]"], ["ann", "cy"]),
        (["-S", "10.0.2.0/24"], ["cy"]),
        (["-C", "N@pair and not G@site:rack:r0"], ["bob"]),
        (["-N", "rest"], ["cy"]),
    ],
)
def test_targets_and_their_previews(site, target, expected):
    assert json.loads(site.cli("salt", *target, "--preview-target", "--out=json").stdout) == expected
    assert play(site, *target, "test.ping").jobs[0]["minions"] == expected


@pytest.mark.parametrize("target", [["-C", "a and ("], ["-E", "("], ["-N", "none"], ["-S", "10.0"], ["-G", "os"]])
def test_a_bad_target_gives_one_line(site, target):
    done = site.cli("salt", *target, "test.ping")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_several_functions(site):
    done = play(site, "ann", "a.b,c.d", "1", ",", "k=[1, 2]", answer=lambda *_: {"retcode": {"a.b": 0, "c.d": 0}})
    assert (done.returncode, done.jobs[0]["arg"]) == (0, [[1], [{"__kwarg__": True, "k": [1, 2]}]])
    assert site.cli("salt", "ann", "a.b,c.d").returncode == 42


def test_batches_subsets_and_static(site, tmp_path):
    def bob_fails(job, name):
        return {"retcode": 3 * (name == "bob" and job["fun"] == "a.b"), "return": ["a.b"]}

    done = play(site, "*", "a.b", "-b", "34%", "--batch-wait", "0.05", answer=bob_fails)
    assert (done.returncode, [job["tgt"] for job in done.jobs]) == (3, ["*", ["ann"], ["bob"], ["cy"]])
    done = play(site, "*", "a.b", "-b", "1", "--failhard", answer=bob_fails)
    assert (done.returncode, [job["tgt"] for job in done.jobs]) == (3, ["*", ["ann"], ["bob"]])
    assert len(play(site, "*", "a.b", "--subset", "2", answer=bob_fails).jobs[1]["tgt"]) == 2
    (tmp_path / "out").write_text("old")
    play(site, "*", "a.b", "--static", "--out=json", "--out-file", tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text()) == dict.fromkeys(IDS, True)


def test_silent_minions_and_the_summary(site):
    with Link(site, b"SUB", "127.0.0.9"), Link(site, source="127.0.0.9") as line:
        site.peers["bob"].ask_on(line, "_mine_flush")
        until(lambda: "1 connected" in subprocess.check_output(site.master_argv("", "status"), text=True), True)
        done = play(site, "*", "a.b", "-t1", "-v", "--summary", answer=lambda _, name: {} if name == "ann" else None)
    assert done.returncode == 1
    assert "bob:\n    Minion did not return. [No response]\n" in done.out
    assert "cy:\n    Minion did not return. [Not connected]\n" in done.out
    assert "did not return: 2\n# of minions with errors: 0\nMinions not connected: cy\n" in done.out


def test_a_batch_summary_counts_those_that_miss_the_ping(site):
    done = play(site, "*", "a.b", "-b1", "-t1", "--summary", answer=lambda _, name: None if name == "cy" else {})
    assert [job["tgt"] for job in done.jobs if job["fun"] == "a.b"] == [["ann"], ["bob"]]
    assert "targeted: 3\n# of minions returned: 2\n# of minions that did not return: 1\n" in done.out


def test_a_target_of_too_many_runs_in_batches(site):
    def targets(*flags):
        return [job["tgt"] for job in play(site, "*", "a.b", *flags).jobs if job["fun"] == "a.b"]

    one_by_one = [["ann"], ["bob"], ["cy"]]
    assert targets("--batch-safe-limit", "3", "--batch-safe-size", "1") == one_by_one
    assert targets("--batch-safe-limit", "4", "--batch-safe-size", "1") == ["*"]
    option = site.conf_dir / "master.d/safe.conf"
    write_files(option.parent, {option.name: "{batch_safe_limit: 2, batch_safe_size: 1}"})
    try:
        assert targets() == targets("--async") == one_by_one
    finally:
        option.unlink()


def test_ctrl_c_tells_how_to_find_the_job(site):
    with start(site, "ann", "a.b", "--show-jid", "-t", "600") as command:
        jid = command.stdout.readline().split()[1]
        command.send_signal(signal.SIGINT)
        assert command.communicate(timeout=PATIENCE)[1].endswith(f"salt-run jobs.lookup_jid {jid}\n")
    assert command.returncode == 1


def test_links_act_as_salts_programs(site, tmp_path):
    for name, args, words in [
        ("salt", ["ann", "a.b", "--async"], "Executed command with job ID: "),
        ("salt-key", ["-l", "acc"], "Accepted Keys:\nann\n"),
        ("salt-run", ["fileserver.envs"], "- base"),
        ("salt-master", ["--help"], "runs the daemon"),
    ]:
        (tmp_path / name).symlink_to(site.master_kind)
        assert words in subprocess.check_output([tmp_path / name, "-c", site.conf_dir, *args], text=True)
        assert subprocess.check_output([tmp_path / name, "--version"], text=True) == site.master_command("--version")
