"""Webhooks that check a git host's secret, and fetch what was pushed."""

import hmac
import json
import urllib.parse

import pytest

from api import file_users
from conftest import Site, saltern_only, until

pytestmark = saltern_only
SECRET = "héron gris 7"
SIGNATURES = {
    "github": lambda body, key: {"X-Hub-Signature-256": "sha256=" + hmac.new(key, body, "sha256").hexdigest()},
    "gitea": lambda body, key: {"X-Gitea-Signature": hmac.new(key, body, "sha256").hexdigest()},
    "gitlab": lambda _, key: {"X-Gitlab-Token": key},
}


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.repos = {name: site.git_repo(name) for name in ("states", "formula")}
        for name, repo in site.repos.items():
            repo.commit({name: ""})
        (site.root / "secret").write_text(f"\ufeff{SECRET}\r\n")
        secret_file = {"secret_file": str(site.root / "secret")}
        site.configure_api()
        site.start_master(
            fileserver_backend=["gitfs"],
            gitfs_remotes=[repo.url for repo in site.repos.values()],
            gitfs_update_interval=3600,
            external_auth=file_users(site.root, {"mara": "neap"}, {"mara": [".*", "@jobs"]}),
            saltern={
                "webhooks": {"git": {**secret_file, "fetch": True}, "ci": secret_file, "x": {"secret_file": "no"}}
            },
        )
        site.start_api()
        site.token = site.api.login("mara", "neap")["token"]
        until(lambda: site.runner("fileserver.file_list"), ["formula", "states"])
        yield site


def call(site, path, body, forge="github", secret=SECRET, headers=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return site.api.request("POST", path, body, headers=SIGNATURES[forge](body, secret.encode()) | (headers or {}))


def next_hook(events):
    return next((tag, data) for tag, data in events if tag.startswith("salt/netapi/hook"))


@pytest.mark.parametrize("forge", SIGNATURES)
def test_a_push_fetches_only_its_remote_and_only_with_the_secret(site, forge):
    for name, repo in site.repos.items():
        repo.commit({f"{name}-{forge}": ""})
    url, events = site.repos["states"].url, site.api.events(site.token)
    field = {"project": {"git_ssh_url": f"git@forge.invalid:{url[8:]}.git"}}
    push = field if forge == "gitlab" else {"repository": {"clone_url": f"https://forge.invalid/{url[8:]}.git"}}

    assert call(site, "/hook/git/refused", push, forge, "a guess")[0] == 401
    assert site.api.request("POST", "/hook/git/refused", push, site.token)[0] == 401
    assert f"states-{forge}" not in site.runner("fileserver.file_list")

    assert call(site, "/hook/git/push", push, forge)[0] in (200, 202)
    tag, data = next_hook(events)
    assert (tag, data["post"], data["fetched"], data["failed"]) == ("salt/netapi/hook/git/push", push, [url], [])
    assert "X-Gitlab-Token" not in data["headers"]
    files = site.runner("fileserver.file_list")
    assert f"states-{forge}" in files and f"formula-{forge}" not in files


def test_a_push_as_a_form_and_a_fetch_that_fails(site):
    repo, events = site.repos["formula"], site.api.events(site.token)
    body = urllib.parse.urlencode({"payload": json.dumps({"repository": {"url": repo.url}})}).encode()
    away = repo.path.rename(repo.path.with_name("away"))
    try:
        status, reply = call(site, "/hook/git", body, headers={"Content-Type": "application/x-www-form-urlencoded"})
        assert status in (200, 202) and next_hook(events)[1]["failed"] == [repo.url]
        assert status == 202 or (not reply["success"] and f"cannot fetch {repo.url}" in reply["errors"][0])
    finally:
        away.rename(repo.path)


def test_a_push_may_have_25_megabytes_and_nothing_else_may(site):
    repo, events = site.repos["states"], site.api.events(site.token)
    repo.commit({"vendored": ""})
    added = [f"formulas/vendor/a/long/way/down/file-{number:07}.sls" for number in range(480_000)]
    push = json.dumps({"ref": "master", "repository": {"clone_url": repo.url}, "commits": [{"added": added}]})
    assert 24e6 < len(push) < 25e6
    assert call(site, "/hook/git/large", push.encode())[0] in (200, 202)
    tag, data = next_hook(events)
    assert (tag, data["post"]["ref"], data["fetched"]) == ("salt/netapi/hook/git/large", "master", [repo.url])
    assert "vendored" in site.runner("fileserver.file_list")
    for path, length in (("/hook/git", 27e6), ("/hook/other", 2e6)):
        assert site.api.request("POST", path, b"", site.token, {"Content-Length": str(int(length))})[0] == 413


def test_a_secret_opens_only_its_own_path(site):
    events = site.api.events(site.token)
    assert call(site, "/hook/cider", {})[0] == 401
    assert call(site, "/hook/ci", {"build": 7}) == (200, {"success": True})
    assert next_hook(events)[0] == "salt/netapi/hook/ci"


def test_a_hook_whose_secret_is_missing_lets_no_one_in(site):
    assert call(site, "/hook/x", {}, secret="")[0] == 500
    site.await_logged("saltern: webhooks: x: secret_file", "is unusable")
