"""Pillar and states that live in git. Updates arrive by the master's own polling."""

import contextlib

import pytest

from conftest import Site, until
from estate import write_files
from git_servers import git_server
from peer import Peer

LOGIN = [{"user": "deploy"}, {"password": "t1de:table@9"}, {"insecure_auth": True}]


def top(saltenv, *names):
    return f"{saltenv}:\n  '*': [{', '.join(names)}]\n"


@pytest.fixture(scope="module")
def site():
    with Site() as site, contextlib.ExitStack() as servers:
        common = site.git_repo("common")
        common.commit(
            {
                "top.sls": top("base", "common", "vendor.cache.settings"),
                "common.sls": "tier: production\nntp: {pool: common, burst: true}\nadmins: [ada, bo]\n",
            }
        )
        common.git("checkout", "-q", "-b", "next")
        common.commit({"top.sls": top("staging", "common"), "common.sls": "tier: staging\n"})

        team = site.git_repo("team")
        team.git("checkout", "-q", "-b", "main")
        team.commit(
            {
                "top.sls": top("base", "outside"),
                "outside.sls": "outside_the_root: true\n",
                "data/pillar/top.sls": top("base", "team"),
                "data/pillar/team.sls": "ntp: {pool: team}\nadmins: [cy]\nteam: harbour\n",
            }
        )

        vendor = site.git_repo("vendor")
        vendor.commit({"settings.sls": "cache: {megabytes: 512}\n"})

        site.private = site.git_repo("private")
        site.private.commit({"top.sls": top("base", "private"), "private.sls": "licence: first\n"})

        site.dynamic = site.git_repo("dynamic")
        site.dynamic.commit({"top.sls": top('"{{ saltenv }}"', "branch"), "branch.sls": "branch: master\n"})
        site.dynamic.git("checkout", "-q", "-b", "topic")
        site.dynamic.commit({"branch.sls": "branch: topic\n"})

        states = site.state_repo = site.git_repo("states")
        states.commit({"release.txt": "tagged", "both.txt": "from git"})
        states.git("tag", "-a", "v1.0", "-m", "first release")
        states.commit({"release.txt": "master"})
        states.git("checkout", "-q", "-b", "qa")
        states.commit({"release.txt": "qa", "qa-only.txt": "qa"})
        states.git("checkout", "-q", "master")

        formula = site.git_repo("formula")
        formula.commit({"release.txt": "formula"})

        site.assets = site.git_repo("assets")
        site.assets.commit({"README": "outside the root", "dist/css/site.css": "first"})

        site.repo = site.private
        site.server = servers.enter_context(git_server(site, login="deploy:t1de:table@9"))
        write_files(site.states, {"both.txt": "from roots", "local.txt": "only on the master"})
        site.start_master(
            ext_pillar=[
                {
                    "git": [
                        f"master {common.url}",
                        {f"next {common.url}": [{"env": "staging"}]},
                        {f"main {team.url}": [{"env": "base"}, {"root": "data/pillar"}]},
                        {f"master {vendor.url}": [{"mountpoint": "vendor/cache"}]},
                        {f"master {site.server.url}": LOGIN},
                    ]
                },
                {"git": [{f"__env__ {site.dynamic.url}": [{"fallback": "master"}]}]},
            ],
            git_pillar_update_interval=0.5,
            fileserver_backend=["gitfs", "roots"],
            gitfs_remotes=[
                states.url,
                formula.url,
                {
                    site.server.url.replace("private", "assets"): [
                        *LOGIN,
                        {"root": "dist"},
                        {"mountpoint": "salt://www/static"},
                    ]
                },
            ],
            gitfs_update_interval=0.5,
        )
        site.ann = Peer(site, "ann").enrolled()
        yield site


def pillar(site, pillarenv="base"):
    return site.ann.pillar(pillarenv=pillarenv)


def served(site, path, saltenv="base"):
    return site.ann.fetch(path, saltenv)


def restart(site, **options):
    site.stop_master()
    site.start_master(**options)
    site.ann.sign_in()


def test_pillar_remotes_merge_in_order_with_their_root_and_mountpoint(site):
    data = pillar(site)
    assert "_errors" not in data
    assert data["ntp"] == {"pool": "team", "burst": True}  # mappings merge, the later remote wins
    assert data["admins"] == ["cy"]  # lists are replaced
    assert data["team"] == "harbour" and "outside_the_root" not in data
    assert data["cache"] == {"megabytes": 512}  # named by another remote's top file


def test_env_option_gives_a_branch_its_own_pillarenv(site):
    assert pillar(site)["tier"] == "production"
    staging = pillar(site, "staging")
    assert staging["tier"] == "staging"
    assert not {"ntp", "team", "cache", "licence", "_errors"} & set(staging)


def test_dynamic_remote_follows_the_pillarenv(site):
    assert pillar(site, "topic") == {"branch": "topic"}
    assert pillar(site, "base")["branch"] == "master"


def test_dynamic_remote_falls_back_until_the_branch_is_pushed(site):
    assert pillar(site, "hotfix") == {"branch": "master"}
    site.dynamic.git("checkout", "-q", "-b", "hotfix")
    site.dynamic.commit({"branch.sls": "branch: hotfix\n"})
    until(lambda: pillar(site, "hotfix"), {"branch": "hotfix"})


def test_http_remotes_are_fetched_with_user_and_password(site):
    site.private.commit({"private.sls": "licence: renewed\n"})
    site.assets.commit({"dist/logo.txt": "anchor"})
    until(lambda: pillar(site).get("licence"), "renewed")
    until(lambda: served(site, "www/static/logo.txt"), "anchor")


def test_force_push_replaces_what_was_served(site):
    site.private.commit({"private.sls": "licence: mistake\nleaked: true\n"})
    site.state_repo.commit({"leaked.txt": "mistake"})
    until(lambda: pillar(site).get("licence"), "mistake")
    until(lambda: served(site, "leaked.txt"), "mistake")

    site.private.git("reset", "-q", "--hard", "HEAD~1")
    site.private.commit({"private.sls": "licence: rewritten\n"})
    site.state_repo.git("reset", "-q", "--hard", "HEAD~1")
    until(lambda: pillar(site).get("licence"), "rewritten")
    assert "leaked" not in pillar(site)
    until(lambda: served(site, "leaked.txt"), None)


def test_branches_and_tags_are_saltenvs(site):
    releases = {saltenv: served(site, "release.txt", saltenv) for saltenv in ("base", "qa", "v1.0")}
    assert releases == {"base": "master", "qa": "qa", "v1.0": "tagged"}
    assert site.ann.ask("_file_list", saltenv="qa") == ["both.txt", "qa-only.txt", "release.txt"]
    assert served(site, "qa-only.txt") is None


def test_saltenv_comes_and_goes_with_its_branch(site):
    def saltenvs():
        return sorted(site.ann.ask("_file_envs"))

    site.state_repo.git("branch", "trial", "qa")
    until(saltenvs, ["base", "qa", "trial", "v1.0"])
    assert served(site, "qa-only.txt", "trial") == "qa"
    site.state_repo.git("branch", "-q", "-D", "trial")
    until(saltenvs, ["base", "qa", "v1.0"])


def test_gitfs_root_is_served_under_its_mountpoint(site):
    files = site.ann.ask("_file_list", saltenv="base")
    assert "www/static/css/site.css" in files
    assert not [name for name in files if "README" in name or "dist/" in name]
    assert {"www/static", "www/static/css"} <= set(site.ann.ask("_dir_list", saltenv="base"))
    assert served(site, "css/site.css") is None


def test_last_fetched_data_is_served_while_the_remote_is_down_even_after_a_restart(site):
    site.private.commit({"private.sls": "licence: before the outage\n"})
    until(lambda: pillar(site).get("licence"), "before the outage")
    login, site.server.login = site.server.login, "locked:out"
    try:
        site.private.commit({"private.sls": "licence: after the outage\n"})
        site.state_repo.commit({"alive.txt": "other remotes still update"})
        until(lambda: served(site, "alive.txt"), "other remotes still update")
        assert pillar(site)["licence"] == "before the outage"

        restart(site)
        data = pillar(site)
        assert data["licence"] == "before the outage" and "_errors" not in data
        assert served(site, "www/static/css/site.css") == "first"
    finally:
        site.server.login = login
    until(lambda: pillar(site).get("licence"), "after the outage")


def test_first_backend_wins_and_the_other_fills_the_gaps(site):
    assert served(site, "both.txt") == "from git"
    assert served(site, "local.txt") == "only on the master"
    restart(site, fileserver_backend=["roots", "gitfs"])
    assert served(site, "both.txt") == "from roots"
    assert served(site, "release.txt") == "master"
