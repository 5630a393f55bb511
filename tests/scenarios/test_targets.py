"""A target means the same to every command and runner, and presence is asked for where addresses do not tell."""

import json

import pytest

from conftest import Site, saltern_only, until
from peer import Bus, Peer


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        groups = {"web": "web*", "listed": ["web", "gone"], "nested": "N@web or N@listed"}
        site.start_master(nodegroups=groups, gather_job_timeout=2, publisher_acl_blacklist={"modules": ["cmd.*"]})
        site.enrol({"web": {}})
        yield site


@pytest.mark.parametrize(
    ("target", "kind"), [("listed", "nodegroup"), ("nested", "nodegroup"), ("N@listed", "compound")]
)
def test_only_the_keys_of_silent_minions_are_removed(site, target, kind):
    Peer(site, "gone").file_key()
    assert site.runner("manage.down", "removekeys=True", f"tgt={target}", f"tgt_type={kind}", "timeout=5") == ["gone"]
    assert (site.key_states("web"), site.key_states("gone")) == (["minions"], [])


@saltern_only
@pytest.mark.parametrize(("target", "kind"), [("typo", "nodegroup"), ("web and", "compound"), ("(", "pcre")])
def test_no_key_is_removed_if_no_job_can_be_sent(site, target, kind):
    assert site.cli("salt-run", "manage.down", "removekeys=True", f"tgt={target}", f"tgt_type={kind}").returncode
    assert site.key_states("web") == ["minions"]


def test_salts_own_command_hears_of_unknown_ids_and_of_no_match(site):
    Peer(site, "never-started").file_key()
    assert "ghost" in site.stock("salt", "-C", "L@web,ghost", "test.ping").stdout
    assert site.stock("salt", "-G", "os:Nope", "test.ping").returncode == 2
    assert site.stock("salt", "-C", "web and", "test.ping").returncode == 2
    site.key("-y", "-d", "never-started")


@saltern_only
@pytest.mark.parametrize("flags", [[], ["--async"]])
@pytest.mark.parametrize(
    ("words", "cause"),
    [(["web", "cmd.run", "true"], "publisher_acl_blacklist"), (["-C", "webs and", "a.b"], "the target is malformed")],
)
def test_each_refusal_fails_salts_own_command(site, flags, words, cause):
    assert site.stock("salt", *flags, *words).returncode == (1 if flags else 2)
    site.await_logged(cause)


@saltern_only
def test_minions_that_share_an_address_are_pinged(site):
    Peer(site, "twin").enrolled().pillar()

    def connections():
        minions = json.loads(site.master_command("status", "--out", "json"))["minions"]
        return {minion["id"]: minion["connected"] for minion in minions}

    until(connections, {"twin": None, "web": None})
    assert "2 unknown" in site.master_command("status")
    with Bus(site) as bus:
        assert site.runner("manage.present", "subset=[web]") == ["web"]
        assert [job["tgt"] for tag, job in bus.events() if tag.startswith("salt/job/") and "tgt" in job] == [["web"]]
    assert site.runner("manage.not_present") == ["twin"]
