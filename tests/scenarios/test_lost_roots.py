"""A pillar or file root that is unmounted never passes for an empty one."""

import shutil

import pytest

from api import Api
from conftest import Site, saltern_only, until
from estate import free_port, write_files
from peer import Peer, Refused

pytestmark = saltern_only

RULES = {"top.sls": "base: {'*': [rules]}", "rules.sls": "allow: [ssh]"}


@pytest.fixture
def site():
    with Site() as site:
        write_files(site.pillar, RULES)
        write_files(site.states, {"motd": "calm seas"})
        yield site


def start(site, **options):
    site.start_master(**options)
    return Peer(site, "ann").enrolled()


@pytest.mark.parametrize("leaves_mountpoint", [False, True])
def test_a_root_that_has_served_is_an_error_until_it_is_back(site, leaves_mountpoint):
    write_files(site.root, {"defaults/motd": "a default"})
    site.config["file_roots"]["base"].append(str(site.root / "defaults"))
    monitor = Api(free_port(), 60)
    ann = start(site, saltern={"metrics": f"127.0.0.1:{monitor.port}"})
    assert (ann.pillar(), ann.fetch("motd"), ann.fetch("motd")) == ({"allow": ["ssh"]}, "calm seas", "calm seas")
    for root in (site.pillar, site.states):
        root.rename(f"{root}.away")
        if leaves_mountpoint:
            root.mkdir()
    for _ in range(2):
        assert f"{site.pillar} has served files" in ann.pillar()["_errors"][0]
        for request in ("_serve_file", "_file_hash", "_file_list", "_dir_list", "_symlink_list"):
            with pytest.raises(Refused):
                ann.ask(request, path="motd", saltenv="base", loc=0)
        until(lambda: monitor.request("GET", "/readyz")[0], 503)
        site.stop_master()
        checked = site.command("check")
        assert checked.returncode == 1 and f"{site.states} has served files" in checked.stdout
        site.start_master()
    for root in (site.pillar, site.states):
        root.with_name(f"{root.name}.away").rename(root)
    assert (ann.pillar(), ann.fetch("motd")) == ({"allow": ["ssh"]}, "calm seas")


def test_a_root_may_be_emptied_replaced_or_taken_out(site):
    ann = start(site)
    assert ann.fetch("motd")
    (site.states / "motd").unlink()
    assert ann.fetch("motd") is None
    shutil.rmtree(site.pillar)
    write_files(site.pillar, RULES | {"rules.sls": "allow: [web]"})
    assert ann.pillar() == {"allow": ["web"]}
    shutil.rmtree(site.pillar)
    for roots in ({}, site.config["pillar_roots"]):
        site.config["pillar_roots"] = roots
        site.write_config()
        site.master_command("reload")
        assert ann.pillar() == {}


def test_patterns_and_dynamic_environments_depend_on_the_folder_that_holds_them(site):
    formulas, branches = site.root / "formulas", site.root / "branches"
    write_files(formulas, {"ntp/ntp.sls": "{}"})
    write_files(
        branches,
        {f"{env}/{name}": text.replace("base", env) for env in ("base", "dev") for name, text in RULES.items()},
    )
    ann = start(site, file_roots={"base": [f"{formulas}/*"]}, pillar_roots={"__env__": [f"{branches}/__env__"]})
    assert (ann.pillar(pillarenv="dev"), ann.fetch("ntp.sls")) == ({"allow": ["ssh"]}, "{}")
    shutil.rmtree(branches / "dev")
    assert ann.pillar() == {"allow": ["ssh"]}
    site.stop_master()
    shutil.rmtree(formulas)
    shutil.rmtree(branches)
    site.start_master()
    assert f"{branches} has served files" in ann.pillar()["_errors"][0]
    with pytest.raises(Refused):
        ann.fetch("ntp.sls")


@pytest.mark.parametrize("left", ["hosts/empty/.keep", "NOT_MOUNTED"])
def test_what_lies_beneath_a_mount_does_not_pass_for_the_root(site, left):
    ann = start(site)
    assert ann.pillar() == {"allow": ["ssh"]}
    site.pillar.rename(site.root / "away")
    write_files(site.pillar, {left: ""})
    assert "has served files" in ann.pillar()["_errors"][0]


def test_a_release_may_replace_another_with_roots_that_are_empty_on_purpose(site):
    for release, spare in (("one", {"spare/a.sls": "{}"}), ("two", {"spare/.gitkeep": ""})):
        write_files(site.root / release, {"dotfiles/.bashrc": "true", "local/.keep": "", **spare})
    current = site.root / "current"
    current.symlink_to("one")
    site.config["pillar_roots"]["base"] += [str(current / name) for name in ("dotfiles", "local", "spare")]
    ann = start(site)
    assert ann.pillar() == {"allow": ["ssh"]}
    current.unlink()
    current.symlink_to("two")
    assert ann.pillar() == {"allow": ["ssh"]}


def test_a_match_of_a_glob_stays_lost_until_it_is_back_or_deleted(site):
    share, away = site.root / "mnt/share", site.root / "away"
    write_files(share / "pillar", RULES)
    ann = start(site, pillar_roots={"base": [f"{site.root}/mnt/*/pillar"]})
    assert ann.pillar() == {"allow": ["ssh"]}
    share.rename(away)
    share.mkdir()
    for read_again in (site.restart_master, lambda: site.master_command("reload")):
        read_again()
        assert "has served files" in ann.pillar()["_errors"][0] and site.command("check").returncode == 1
    away.rename(share)
    assert "reload" in ann.pillar()["_errors"][0]
    site.master_command("reload")
    assert ann.pillar() == {"allow": ["ssh"]}
    shutil.rmtree(share)
    site.master_command("reload")
    assert ann.pillar() == {}


def test_a_dynamic_environment_and_a_file_tree_are_roots_too(site):
    prod, tree = site.root / "branches/prod", site.root / "tree"
    write_files(prod, {name: text.replace("base", "prod") for name, text in RULES.items()})
    write_files(tree, {"hosts/ann/rank": "mate"})
    roots = {"__env__": [f"{site.root}/branches/__env__"]}
    ann = start(site, pillar_roots=roots, ext_pillar=[{"file_tree": {"root_dir": str(tree)}}])
    for root in (prod, tree):
        assert ann.pillar(pillarenv="prod") == {"allow": ["ssh"], "rank": "mate"}
        root.rename(site.root / "away")
        root.mkdir()
        site.restart_master()
        assert "_errors" in ann.pillar(pillarenv="prod")
        site.await_logged(f"{root} has served files")
        (site.root / "away").rename(root)
    shutil.rmtree(prod)
    assert ann.pillar(pillarenv="prod") == {"rank": "mate"}


def test_a_template_that_reads_a_lost_file_root_fails(site):
    write_files(site.pillar, {"rules.sls": "motd: {{ salt['slsutil.file_exists']('motd') }}"})
    ann = start(site)
    assert ann.pillar() == {"motd": True}
    shutil.rmtree(site.states)
    assert "_errors" in ann.pillar()
    site.await_logged(f"slsutil.file_exists: {site.states} has served files")


def test_a_root_that_has_never_existed_draws_a_warning_unless_it_is_salts_default(site):
    site.config["file_roots"]["base"].append(str(site.root / "typo"))
    assert start(site).fetch("motd") == "calm seas"
    site.await_logged(f"file_roots has {site.root}/typo, which is no directory")
    assert f"{site.root}/typo" in site.command("check").stdout
    site.stop_master()

    repo, since = site.git_repo("both"), len(site.log())
    repo.commit(RULES)
    del site.config["file_roots"], site.config["pillar_roots"]
    git = {"ext_pillar": [{"git": [f"master {repo.url}"]}], "gitfs_remotes": [repo.url]}
    assert start(site, fileserver_backend=["roots", "gitfs"], **git).pillar() == {"allow": ["ssh"]}
    assert "/srv/" not in site.log()[since:] + site.command("check").stdout
