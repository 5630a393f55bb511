"""Rolling back, holding back a bad commit, and finding the minions that have an old pillar."""

import json
import signal

import pytest

from api import Api
from cluster import Cluster, moved
from conftest import PATIENCE, Site, json_documents, saltern_only, until
from estate import DEFAULT_SALT, free_port, write_files
from peer import Bus, Peer

pytestmark = saltern_only

TOP = "base: {'*': [a]}"
BREAKS_DB = "edition: %d\n{%% if grains.id == 'db' %%}{{ nothing }}{%% endif %%}"


def edition(repo, number):
    return repo.commit({"top.sls": TOP, "a.sls": f"edition: {number}"})


def remote_options(repo):
    return {"ext_pillar": [{"git": [f"master {repo.url}"]}], "pillar_roots": {}}


@pytest.fixture
def site():
    with Site() as site:
        site.repo, site.monitor = site.git_repo("pillar"), Api(free_port(), PATIENCE)
        site.first = edition(site.repo, 1)
        site.config.update(remote_options(site.repo), saltern={"metrics": f"127.0.0.1:{site.monitor.port}"})
        yield site


def update(site):
    return site.command("run", "git_pillar.update", "--out=json")


def gauge(site, name):
    lines = site.monitor.request("GET", "/metrics")[1].splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(f"saltern_{name}{{")]


def restart(site, *peers):
    site.stop_master(signal.SIGKILL)
    site.start_master()
    for peer in peers:
        peer.sign_in()


def test_a_pin_holds_for_pillar_files_and_salts_tools_whatever_happens_to_the_remote(site):
    site.config["saltern"]["salt_version"] = DEFAULT_SALT
    site.start_master(fileserver_backend=["gitfs"], gitfs_remotes=[site.repo.url])
    web = Peer(site, "web").enrolled()
    assert web.pillar() == {"edition": 1}
    second = edition(site.repo, 2)
    update(site)
    (log,) = json.loads(site.master_command("git", "log", "--out", "json"))["remotes"]
    assert [(line["commit"], line["served"]) for line in log["commits"]] == [(second, True), (site.first, False)]

    refused = site.command("git", "pin", "0" * 40)
    assert refused.returncode == 1 and "no remote has the commit" in refused.stderr
    assert web.pillar() == {"edition": 2}
    site.master_command("git", "pin", site.first[:8])
    assert (web.pillar(), web.fetch("a.sls")) == ({"edition": 1}, "edition: 1")
    site.await_logged("AUDIT", f"pinned master of {site.repo.url} at {site.first}")

    site.repo.git("checkout", "-q", "--orphan", "anew")
    edition(site.repo, 3)
    site.repo.git("branch", "-M", "master")
    site.repo.git("reflog", "expire", "--expire=now", "--all")
    site.repo.git("gc", "-q", "--prune=now")
    for number in range(4, 44):
        edition(site.repo, number)
        assert "is pinned" in update(site).stderr
    restart(site, web)
    assert (web.pillar(), web.fetch("a.sls")) == ({"edition": 1}, "edition: 1")
    assert json.loads(site.master_command("pillar", "render", "web", "--out", "json")) == {"edition": 1}
    # Its first run makes the clone that the daemon then fills.
    by_salt = ["salt-run", "--out=json", "pillar.show_pillar", "web"]
    until(lambda: json_documents(site.stock(*by_salt).stdout)[-1:], [{"edition": 1}])
    assert "PINNED" in site.command("status").stdout and gauge(site, "git_pinned") == [1]

    site.master_command("git", "unpin")
    assert (web.pillar(), web.fetch("a.sls"), gauge(site, "git_pinned")) == ({"edition": 43}, "edition: 43", [0])


def test_a_pin_is_for_the_branch_of_its_commit_and_the_gate_tries_new_branches(site):
    repo = site.repo
    shared = repo.commit({"top.sls": "{{ saltenv }}: {'*': [a]}"})
    repo.git("checkout", "-qb", "dev")
    first_of_dev = repo.commit({"a.sls": "edition: 10"})
    site.config["saltern"]["hold_failing_pillar"] = 0
    site.start_master(ext_pillar=[{"git": [{f"__env__ {repo.url}": [{"fallback": "master"}]}]}])
    peers = {env: Peer(site, env).enrolled() for env in ("base", "dev", "qa")}

    def editions():
        return [peer.pillar(pillarenv=env).get("edition") for env, peer in peers.items()]

    assert editions() == [1, 10, 1]
    repo.commit({"a.sls": "edition: 11"})
    update(site)
    assert f"{first_of_dev:.8}  dev" in site.master_command("git", "log")
    for words in ([first_of_dev], ["dev~1"], [first_of_dev, "--branch", "origin/dev"]):
        assert " as dev of " in site.master_command("git", "pin", *words)
        assert editions() == [1, 10, 1]
        site.master_command("git", "unpin")
    assert "several branches" in site.command("git", "pin", site.first).stderr
    assert "of no branch" in site.command("git", "pin", first_of_dev, "--remote", "master").stderr
    assert " as master of " in site.master_command("git", "pin", shared)
    site.master_command("git", "pin", first_of_dev, "--branch", "master")
    assert editions() == [10, 11, 10]
    site.master_command("git", "unpin")

    repo.git("checkout", "-qb", "qa")
    repo.commit({"a.sls": "{{ nothing }}"})
    assert "held back" in update(site).stderr and editions() == [1, 11, 1]
    repo.commit({"a.sls": "edition: 20"})
    update(site)
    assert editions() == [1, 11, 20]


def test_a_pin_follows_a_respelled_url_and_is_never_lost_in_silence(site):
    edition(site.repo, 2)
    only_branches = ["+refs/heads/*:refs/remotes/origin/*"]
    site.start_master(fileserver_backend=["gitfs"], gitfs_remotes=[site.repo.url], gitfs_refspecs=only_branches)
    web = Peer(site, "web").enrolled()
    site.master_command("git", "pin", site.first)
    assert site.master_command("git", "log").count("PINNED") == 1

    def reload(url):
        site.config.update(ext_pillar=[{"git": [f"master {url}"]}], gitfs_remotes=[], fileserver_backend=["roots"])
        site.write_config()
        return site.command("reload")

    assert reload(f"{site.repo.url}/").returncode == 0 and web.pillar() == {"edition": 1}
    moved_repo = site.git_repo("moved")
    edition(moved_repo, 3)
    assert "has no such remote" in reload(moved_repo.url).stderr and web.pillar() == {"edition": 1}
    restart(site)
    for told in (site.log(), site.command("check").stdout, site.command("git", "log").stderr):
        assert "has no such remote" in told


def test_a_pin_holds_for_both_spellings_of_a_url(site):
    edition(site.repo, 2)
    site.start_master(fileserver_backend=["gitfs"], gitfs_remotes=[f"{site.repo.url}/"])
    web = Peer(site, "web").enrolled()
    site.master_command("git", "pin", site.first)
    assert (web.pillar(), web.fetch("a.sls")) == ({"edition": 1}, "edition: 1")
    site.master_command("git", "unpin", "--remote", site.repo.url)
    assert (web.pillar(), web.fetch("a.sls")) == ({"edition": 2}, "edition: 2")


def test_no_part_of_a_login_or_a_token_in_a_url_is_shown(site):
    place = f"127.0.0.1:{free_port()}"
    urls = [f"https://ann:hush?hush@{place}/a.git", f"https://{place}/b.git?private_token=hush"]
    site.start_master(ext_pillar=[{"git": [f"master {url}" for url in urls]}])
    told = [site.command(*words) for words in (["fleet", "export"], ["git", "log"], ["status"])]
    assert all(f"https://{place}/a.git" in done.stdout for done in told)
    everything = [done.stdout + done.stderr for done in [*told, update(site)]]
    assert "hush" not in "".join([*everything, site.log(), site.monitor.request("GET", "/metrics")[1]])


def test_a_commit_that_breaks_a_pillar_is_held_until_a_good_one_comes(site):
    site.config["saltern"]["hold_failing_pillar"] = 0
    site.start_master()
    web, db = (Peer(site, name).enrolled() for name in ("web", "db"))
    assert [web.pillar(), db.pillar()] == [{"edition": 1}] * 2
    bad = site.repo.commit({"a.sls": BREAKS_DB % 2})
    with Bus(site) as bus:
        done = update(site)
        event = dict(bus.events())["saltern/git/held"]
    assert (event["commit"], event["failing"], event["served"]) == (bad, 1, site.first)
    assert list(json_documents(done.stdout)[-1].values()) == [False]
    for told in (done.stderr, site.log(), site.command("status").stdout):
        assert "held back" in told and "a.sls:2" in told
    restart(site, web, db)
    assert [web.pillar(), db.pillar(), gauge(site, "git_held")] == [{"edition": 1}, {"edition": 1}, [1]]

    site.config["ext_pillar"] = [{"git": [f"master {site.repo.url}/"]}]
    site.write_config()
    assert "a new mirror would serve it" in site.command("reload").stderr and web.pillar() == {"edition": 1}
    site.config.update(remote_options(site.repo))
    site.write_config()

    site.master_command("git", "pin", bad)
    assert web.pillar() == {"edition": 2} and "HELD" not in site.command("status").stdout
    site.repo.commit({"a.sls": BREAKS_DB % 22})
    update(site)
    site.master_command("git", "unpin")
    assert web.pillar() == {"edition": 1}
    site.repo.commit({"top.sls": None})
    assert "no such top file" in update(site).stderr and web.pillar() == {"edition": 1}
    edition(site.repo, 3)
    restart(site, web)
    until(web.pillar, {"edition": 3})
    assert gauge(site, "git_held") == [0]


def test_failures_within_the_allowance_or_from_before_hold_nothing(site):
    site.config["saltern"]["hold_failing_pillar"] = "50%"
    site.start_master(git_pillar_update_interval=1)
    web, db = (Peer(site, name).enrolled() for name in ("web", "db"))
    assert [web.pillar(), db.pillar()] == [{"edition": 1}] * 2
    site.repo.commit({"a.sls": BREAKS_DB % 2})
    until(web.pillar, {"edition": 2})
    site.config["saltern"]["hold_failing_pillar"] = 0
    site.write_config()
    site.master_command("reload")
    site.repo.commit({"a.sls": BREAKS_DB % 3})
    until(web.pillar, {"edition": 3})
    site.repo.commit({"a.sls": "{{ nothing }}"})
    site.await_logged("held back, since the pillar of 1 of 2 minions")
    assert web.pillar() == {"edition": 3}


def test_a_cluster_decides_once_and_every_node_follows_a_pin():
    with Cluster(2, {"hold_failing_pillar": 0}) as cluster:
        one, two = cluster.nodes
        repo = one.git_repo("pillar")
        first = edition(repo, 1)
        cluster.start(**remote_options(repo))
        db = Peer(one, "db").enrolled()
        assert db.pillar() == {"edition": 1}
        until(lambda: two.key_states("db"), ["minions"])
        everywhere = [db, moved(db, two)]
        for node, number in ((one, 2), (two, 3)):
            edition(repo, number)
            update(node)
            until(lambda: [peer.pillar() for peer in everywhere], [{"edition": number}] * 2)
        repo.commit({"a.sls": BREAKS_DB % 4})
        assert "held back" in update(two).stderr
        assert [peer.pillar() for peer in everywhere] == [{"edition": 3}] * 2
        assert (one.log() + two.log()).count("[ERROR   ] The commit") == 1
        two.master_command("git", "pin", first)
        until(lambda: [peer.pillar() for peer in everywhere], [{"edition": 1}] * 2)
        two.kill()
        one.master_command("git", "unpin")
        two.start()
        until(lambda: [peer.pillar() for peer in everywhere], [{"edition": 3}] * 2)


def test_outdated_minions_are_those_whose_daemon_has_not_refreshed():
    def outdated(*args):
        done = site.command("pillar", "outdated", "--out", "json", *args)
        found = json.loads(done.stdout)
        return done.returncode, {
            name: found[name] for name in found if found[name] and name not in ("current", "errors")
        }

    with Site() as site:
        write_files(site.pillar, {"top.sls": "base: {'*': [a], db: [b]}", "a.sls": "a: 1", "b.sls": "b: old-value"})
        site.start_master()
        site.enrol({"web": {}, "db": {}})
        assert outdated() == (0, {})
        write_files(site.pillar, {"b.sls": "b: new-value"})
        # That asks for a pillar of its own, and leaves the daemon's as it is.
        assert site.on("db", "pillar.items")["b"] == "new-value"
        site.restart_master()
        assert outdated() == (1, {"outdated": ["db"]})
        assert outdated("--refresh") == (0, {"outdated": ["db"], "refreshed": ["db"]})
        until(lambda: site.on("db", "pillar.get", "b"), "new-value")

        write_files(site.pillar, {"a.sls": "a: 2", "b.sls": "{{ nothing }}"})
        assert outdated("--refresh") == (1, {"outdated": ["web"], "failing": ["db"], "refreshed": ["web"]})
        write_files(site.pillar, {"b.sls": "b: 3"})
        site.halt("db")
        site.launch("db")
        until(outdated, (0, {}))

        # This refresh has no mark, and is followed by a rollback.
        write_files(site.pillar, {"b.sls": "b: bad"})
        site.on("db", "saltutil.sync_all")
        until(lambda: site.on("db", "match.pillar", "b:bad"), True)
        write_files(site.pillar, {"b.sls": "b: 3"})
        assert outdated("--refresh") == (0, {"unknown": ["db"], "refreshed": ["db"]})
        until(lambda: site.on("db", "match.pillar", "b:bad"), False)
        assert outdated() == (0, {})


def test_a_job_after_a_second_sign_in_does_not_change_a_minions_usual_environment():
    def usual():
        return json.loads(site.master_command("fleet", "export"))["minions"]["web"].get("pillarenv")

    with Site() as site:
        site.start_master()
        site.enrol({"web": {}})
        site.halt("web")
        site.launch("web", pillarenv="base")
        site.await_answers("web")
        until(usual, "base")
        Peer(site, "other").file_key()
        site.key("-y", "-d", "other")
        site.await_answers("web")
        site.on("web", "pillar.items", "pillarenv=dev")
        assert usual() == "base"
