"""Daily work with real minions: arguments, slow jobs, files, events, the caches, stock tools and restarts."""

import json
import random
import signal
from pathlib import Path

import pytest

from conftest import Site, by_minion, by_state_id, json_documents, saltern_only, text, until
from estate import write_files
from peer import Bus, Peer
from swarm import unpack

FLEET = {
    "lts": {"version": "3006.29", "sign_pub_messages": True, "grains": {"site": "quay"}},
    "main": {"version": "3007.16", "sign_pub_messages": True},
}
ARCHIVE = random.Random(5).randbytes(2_500_000)


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        write_files(site.pillar, {"top.sls": "base:\n  '*': [own]\n", "own.sls": "owner: {{ grains.id }}\n"})
        tree = text("""
            tree:
              file.recurse:
                - name: OUT/{{ grains.id }}
                - source: salt://tree
                - keep_symlinks: true
                - include_empty: true
                - file_mode: keep
            """).replace("OUT", str(site.out))
        write_files(site.states, {"archive": ARCHIVE, "tree.sls": tree, "tree/bin/tool": "#!", "tree/ünï/empty": ""})
        (site.states / "tree/bin/tool").chmod(0o751)
        (site.states / "tree/link").symlink_to("bin/tool")
        (site.states / "tree/void").mkdir()
        site.start_master(gather_job_timeout=10)
        site.enrol(FLEET)
        yield site


def test_arguments_are_yaml_and_keywords(site):
    result = site.on("main", "test.arg", "1", "no", "[a, 2]", "two words", "a: b", "port=80", "tls={on: true}", "e=")
    assert result["args"] == [1, False, ["a", 2], "two words", "a: b"]
    keywords = {name: value for name, value in result["kwargs"].items() if not name.startswith("__pub_")}
    assert keywords == {"port": 80, "tls": {"true": True}, "e": ""}


def test_the_last_of_a_repeated_option_counts(site):
    assert by_minion(site.cli("salt", "--out=nested", "-t", "1", "main", "test.ping", "-t", "60", "--out=json")) == {
        "main": True
    }


def test_documentation_is_printed_once_for_each_function(site):
    for options in ([], ["--out=json"]):
        arguments = ["-t", "60", *options, "-L", "lts,main", "sys.doc", "test.echo", "test.false"]
        ours, stock = site.cli("salt", *arguments), site.stock("salt", *arguments)
        assert "test.echo" in stock.stdout
        assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout)


def test_a_job_that_outlasts_the_timeout_is_waited_for(site):
    with Bus(site) as bus:
        assert site.salt("lts", "test.sleep", "4", wait=1) == {"lts": True}
        assert "saltutil.find_job" in [data["fun"] for tag, data in bus.events() if tag.endswith("/new")]


def test_failures_and_absent_minions_set_the_exit_status(site):
    assert site.on("main", "test.false", code=None) is False
    assert "is not available" in site.on("main", "no.such_function", code=1)
    assert site.salt("nobody*", "test.ping", code=2) == {}
    Peer(site, "absent").file_key()
    assert site.salt("absent", "test.ping", code=1, wait=1)["absent"].startswith("Minion did not return.")


def test_files_arrive_whole_with_and_without_compression(site):
    for name, options in (("lts", []), ("main", ["gzip=5"])):
        copy = site.out / f"archive-{name}"
        assert site.on(name, "cp.get_file", "salt://archive", str(copy), *options) == str(copy)
        assert copy.read_bytes() == ARCHIVE
    assert not site.on("main", "cp.get_file", "salt://missing", str(site.out / "missing"), code=None)
    listed = site.on("lts", "cp.list_master", "prefix=tree/")
    assert listed == ["tree.sls", "tree/bin/tool", "tree/link", "tree/ünï/empty"]


def test_a_tree_keeps_its_modes_links_and_empty_parts(site):
    for name, result in site.salt("-L", ",".join(FLEET), "state.apply", "tree").items():
        by_state_id(result)
        copy = site.out / name
        assert (copy / "bin/tool").stat().st_mode & 0o777 == 0o751
        assert (copy / "link").readlink() == Path("bin/tool")
        assert (copy / "void").is_dir() and (copy / "ünï/empty").read_text() == ""


def test_returns_and_minion_events_reach_the_bus_and_the_job_cache(site):
    with Bus(site) as bus:
        assert site.on("lts", "event.send", "shop/opened", "{till: 3}") is True
        events = dict(bus.events())
    assert (events["shop/opened"]["id"], events["shop/opened"]["data"]["till"]) == ("lts", 3)
    jid = next(data["jid"] for tag, data in events.items() if tag.endswith("/new") and data["fun"] == "event.send")
    assert events[f"salt/job/{jid}/ret/lts"]["return"] is True
    until(lambda: json_documents(site.stock("salt-run", "--out=json", "jobs.lookup_jid", jid).stdout), [{"lts": True}])


def test_stock_tools_work_on_the_keys_the_sockets_and_the_minion_data_cache(site):
    assert json.loads(site.stock("salt-key", "--out=json", "-L").stdout) == site.key("-L")
    assert by_minion(site.stock("salt", "--out=json", "-t", "60", "main", "pillar.get", "owner")) == {"main": "main"}
    cached = unpack(Path(site.config["cachedir"], "minions/lts/data.p").read_bytes())
    assert (cached["grains"]["site"], cached["pillar"]) == ("quay", {"owner": "lts"})


@saltern_only
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_rule_6_a_3006_minion_takes_jobs_after_a_restart_without_signing_in(site, how):
    site.await_answers(*FLEET)
    site.stop_master(how)
    # Frozen, so that it cannot sign in before the bus is listened to.
    site.minions["lts"].process.send_signal(signal.SIGSTOP)
    site.start_master()
    with Bus(site) as bus:
        site.minions["lts"].process.send_signal(signal.SIGCONT)
        site.await_answers(*FLEET)
        assert "lts" not in [data["id"] for tag, data in bus.events() if tag == "salt/auth"]
