"""Salt's own tools read Salt's clones of the git remotes. Those follow what the daemon serves, and Salt can go on."""

import shutil
import subprocess
from pathlib import Path

import pytest

from conftest import Site, json_documents, saltern_only, until
from peer import Peer

pytestmark = saltern_only

TOP = "'{{ saltenv }}': {'*': [a]}"


def prepare(site, release, provider):
    site.release, site.pillars, site.files = release, site.git_repo("pillar"), site.git_repo("states")
    publish(site, 1)
    site.pillars.git("branch", "team/dev")
    site.config.update(
        ext_pillar=[{"git": [f"__env__ {site.pillars.url}"]}],
        fileserver_backend=["gitfs"],
        gitfs_remotes=[site.files.url],
        gitfs_provider=provider,
        git_pillar_provider=provider,
        saltern={"salt_version": release},
    )


def publish(site, number):
    site.pillars.commit({"top.sls": TOP, "a.sls": f"edition: {number}"})
    site.files.commit({old.name: None for old in site.files.path.glob("edition-*")} | {f"edition-{number}": ""})


def fetch(site):
    site.runner("git_pillar.update")
    site.runner("fileserver.update")


def tool(site, *args):
    done = site.stock("salt-run", "--out=json", *args, version=site.release)
    assert done.returncode == 0, done.stdout + done.stderr
    return json_documents(done.stdout)[-1]


def assert_tools_see(site, number):
    assert tool(site, "pillar.show_pillar", "web") == {"edition": number}
    assert tool(site, "fileserver.file_list") == [f"edition-{number}"]


@pytest.mark.parametrize(
    ("release", "provider"),
    [("3006.9", "pygit2"), ("3006.29", "gitpython"), ("3007.16", "pygit2"), ("3008.4", "gitpython")],
)
def test_salts_tools_read_what_is_served_and_salt_fetches_again_afterwards(release, provider):
    with Site() as site:
        prepare(site, release, provider)
        site.files.git("branch", "old")
        site.write_config()
        # Salt's master would have made it.
        Path(site.config["cachedir"], "proc").mkdir(parents=True)
        tool(site, "fileserver.update")
        assert tool(site, "pillar.show_pillar", "web") == {"edition": 1}

        site.start_master()
        publish(site, 2)
        site.files.git("branch", "--move", "old", "old/renamed")
        site.files.git("tag", "--annotate", "v2", "--message", "two")
        fetch(site)
        assert_tools_see(site, 2)
        assert tool(site, "fileserver.envs") == ["base", "old/renamed", "v2"]
        site.stop_master()

        publish(site, 3)
        site.master_kind = f"stock:{release}"
        site.start_master(minimum_auth_version=2, worker_threads=3)
        web = Peer(site, "web", version=2).enrolled()
        until(lambda: (web.pillar(), web.ask("_file_list", saltenv="base")), ({"edition": 3}, ["edition-3"]))


def test_new_clones_force_pushes_and_a_mirror_that_is_made_anew():
    with Site() as site:
        prepare(site, "3007.16", "gitpython")
        site.start_master()
        cache = Path(site.config["cachedir"])
        until(lambda: len(list(cache.glob("gitfs/*/_/.git/refs/remotes/origin/master"))), 1)
        publish(site, 2)
        fetch(site)
        assert_tools_see(site, 2)
        assert tool(site, "pillar.show_pillar", "web", "pillarenv=team/dev") == {"edition": 1}

        site.pillars.git("reset", "--hard", "HEAD^")
        publish(site, 3)
        site.pillars.git("branch", "--force", "team/dev")
        site.stop_master()
        shutil.rmtree(cache / "saltern/git")
        site.start_master()
        fetch(site)
        for clone in cache.glob("git*/**/.git"):
            assert len(list(clone.glob("objects/pack/pack-saltern-*.pack"))) == 1
            subprocess.run(["git", "--git-dir", clone, "rev-list", "--objects", "--quiet", "--all"], check=True)
        assert_tools_see(site, 3)
        assert tool(site, "pillar.show_pillar", "web", "pillarenv=team/dev") == {"edition": 3}

        # git does that to a pack which has an object that it is about to write.
        for pack in cache.glob("git*/**/pack-saltern-*.pack"):
            pack.touch()
        fetch(site)
        assert "damaged" not in site.log()

        (clone,) = cache.glob("gitfs/*/_/.git")
        (clone / "refs/remotes/origin/master.lock").touch()
        publish(site, 4)
        fetch(site)
        site.await_logged(f"salt-run and salt-ssh will read old commits of {site.files.url}")
