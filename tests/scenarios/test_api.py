"""The HTTP API, with real minions."""

import io
import json
import tarfile
import urllib.parse

import pytest
import yaml

from api import Websocket, file_users
from conftest import Site, saltern_only, until
from estate import write_files

WEB, DB = "web-a", "db-a"
PASSWORDS = {"mara": "spring tide ü", "intern": "neap tide 2"}
RIGHTS = {"mara": [".*", "@runner", "@wheel", "@jobs"], "intern": [{"web-*": ["test.ping", "test.echo"]}]}
CLIENTS = ["local", "local_async", "local_batch", "local_subset", "runner", "runner_async", "wheel", "wheel_async"]
MARA = {"username": "mara", "password": PASSWORDS["mara"], "eauth": "file"}
AS_FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        write_files(site.pillar, {"top.sls": "base: {'*': [tide]}", "tide.sls": "tide: high"})
        write_files(site.states, {"greet.sls": "greet: {salt.function: [{name: test.ping}, {tgt: '*'}]}"})
        page = site.root / "page"
        write_files(page, {"index.html": "<p>app", "static/salt-auth.txt": "file"})
        site.configure_api(webhook_disable_auth=True, app=str(page / "index.html"), static=str(page / "static"))
        site.start_master(
            netapi_enable_clients=CLIENTS,
            external_auth=file_users(site.root, PASSWORDS, RIGHTS),
            nodegroups={"front": "web-*"},
            timeout=60,
        )
        site.start_api()
        site.enrol({WEB: {"grains": {"role": "web"}}, DB: {"grains": {"role": "db"}}})
        yield site


@pytest.fixture(scope="module")
def token(site):
    return log_in(site, "mara")


def log_in(site, user):
    return site.api.login(user, PASSWORDS[user])["token"]


def test_a_session_lasts_from_login_to_logout_by_header_or_cookie(site):
    ping = [{"client": "local", "tgt": WEB, "fun": "test.ping"}]
    assert site.api.request("POST", "/login", {**MARA, "password": "guess"})[0] == 401
    assert [site.api.request("POST", "/", ping, token)[0] for token in (None, "0" * 64)] == [401, 401]
    with site.api.open("POST", "/login", urllib.parse.urlencode(MARA), headers=AS_FORM) as response:
        (login,) = json.load(response)["return"]
    assert (login["user"], login["eauth"], login["perms"]) == ("mara", "file", sorted(RIGHTS["mara"]))
    assert login["expire"] - login["start"] == pytest.approx(12 * 3600, abs=5)
    cookie = {"Cookie": response.headers["Set-Cookie"].split(";")[0]}
    assert (response.headers["X-Auth-Token"], cookie["Cookie"]) == (login["token"], f"session_id={login['token']}")
    assert site.api.request("POST", "/", ping, headers=cookie) == (200, {"return": [{WEB: True}]})
    assert site.api.request("POST", "/logout", token=login["token"]) == (200, {"return": "Your token has been cleared"})
    assert site.api.request("POST", "/", ping, login["token"])[0] == 401


def test_local_takes_targets_arguments_and_options(site, token):
    def local(**low):
        return site.api.call(token, client="local", **low)

    given = local(tgt="front", tgt_type="nodegroup", fun="test.arg", arg=["a; $(b)", 2, "c=3"], kwarg={"d": [None]})
    named = {name: value for name, value in given[WEB]["kwargs"].items() if not name.startswith("__")}
    assert (list(given), given[WEB]["args"], named) == ([WEB], ["a; $(b)", 2], {"c": 3, "d": [None]})
    assert local(tgt="role|db", tgt_type="grain", delimiter="|", fun="test.echo", arg="one") == {DB: "one"}
    assert local(tgt="nobody", fun="test.ping") == {}
    several = local(tgt=WEB, fun=["test.ping", "test.echo"], arg=[[], ["hi"]])
    assert several == {WEB: {"test.ping": True, "test.echo": "hi"}}
    listed = local(tgt=[WEB, "typo"], tgt_type="list", fun="test.ping")
    assert listed[WEB] is True and listed.get("typo", "Minion did not return").startswith("Minion did not return")

    full = local(tgt=WEB, fun="test.retcode", arg=[3], full_return=True, metadata={"ticket": 7})[WEB]
    assert full == {"ret": True, "retcode": 3, "jid": full["jid"]}
    (info,) = site.api.request("GET", f"/jobs/{full['jid']}", token=token)[1]["info"]
    assert (info["Metadata"], info["User"]) == ({"ticket": 7}, "mara")


def test_batches_and_subsets(site, token):
    low = {"client": "local_batch", "tgt": "*-a", "fun": "grains.get", "arg": ["role"], "batch": "50%"}
    results = site.api.request("POST", "/", [low], token)[1]["return"]
    assert sorted(results, key=list) == [{DB: "db"}, {WEB: "web"}]
    picked = site.api.call(token, client="local_subset", tgt="*-a", fun="test.ping", subset=1)
    assert picked in ({WEB: True}, {DB: True})


def test_runners_and_the_wheel_at_once_and_in_the_background(site, token):
    low = {"client": "runner", "fun": "test.arg", "arg": ["1", "a=[2]"], "kwarg": {"b": "3"}, "c": 4}
    assert site.api.call(token, **low) == {"args": [1], "kwargs": {"a": [2], "b": "3", "c": 4}}
    full = site.api.call(token, client="runner", fun="fileserver.envs", full_return=True)
    assert full["tag"] == f"salt/run/{full['data']['jid']}/ret"
    assert [full["data"][name] for name in ("return", "success", "user")] == [["base"], True, "mara"]
    keys = site.api.call(token, client="wheel", fun="key.name_match", match="web-*")
    assert (keys["tag"], keys["data"]["return"]) == (f"salt/wheel/{keys['data']['jid']}", {"minions": [WEB]})

    for client, function in (("runner_async", "fileserver.envs"), ("wheel_async", "key.list_all")):
        started = site.api.call(token, client=client, fun=function)
        assert started["tag"] == f"salt/{client.removesuffix('_async').removesuffix('ner')}/{started['jid']}"


def test_a_runner_that_outlasts_its_timeout_gives_504(site, token):
    slow = {"client": "runner", "fun": "test.sleep", "arg": [30], "timeout": 0.2}
    assert site.api.request("POST", "/", slow, token)[0] == 504


def test_run_takes_a_password_or_a_token_in_any_format(site):
    low = {"client": "local", "tgt": WEB, "fun": "test.arg_repr", "arg": ["7", "x"]}
    assert site.api.request("POST", "/run", [low])[0] == 401
    by_form = site.api.request("POST", "/run", urllib.parse.urlencode({**low, **MARA}, True), headers=AS_FORM)
    assert by_form[1]["return"][0][WEB]["args"] == "(7, 'x')"
    status, (record,) = site.api.request("POST", "/token", MARA)
    assert (status, record["name"], record["eauth"]) == (200, "mara", "file")
    as_yaml = {"Content-Type": "application/x-yaml", "Accept": "application/x-yaml"}
    body = yaml.safe_dump([{"client": "local", "tgt": WEB, "fun": "test.ping", "token": record["token"]}])
    assert site.api.request("POST", "/run", body, headers=as_yaml) == (200, f"return:\n- {WEB}: true\n")


def test_minions_and_jobs(site, token):
    assert site.api.request("GET", f"/minions/{DB}", token=token)[1]["return"][0][DB]["role"] == "db"
    status, started = site.api.request("POST", "/minions", {"tgt": WEB, "fun": "test.echo", "arg": "later"}, token)
    jid = started["return"][0]["jid"]
    assert status == 202
    assert started == {"return": [{"jid": jid, "minions": [WEB]}], "_links": {"jobs": [{"href": f"/jobs/{jid}"}]}}
    until(lambda: site.api.request("GET", f"/jobs/{jid}", token=token)[1]["return"], [{WEB: "later"}])
    assert site.api.request("GET", "/jobs", token=token)[1]["return"][0][jid]["Arguments"] == ["later"]


@saltern_only
def test_rule_17_every_client_refuses_those_without_the_right(site, token):
    marker, intern = site.out / "marker", log_in(site, "intern")
    job = {"tgt": WEB, "fun": "file.touch", "arg": [str(marker)]}
    calls = {"local": job, "runner": {"fun": "event.send", "tag": "x"}, "wheel": {"fun": "key.gen_accept", "id_": "x"}}
    for client in CLIENTS:
        low = {"client": client, **calls[client.split("_")[0]]}
        for credentials in ({}, {"token": "0" * 64}, {"token": intern, "user": "root"}):
            assert site.api.request("POST", "/run", [{**low, **credentials}])[0] == 401, (client, credentials)
    for target in (DB, "*", "nobody"):
        assert site.api.request("POST", "/", {"client": "local", "tgt": target, "fun": "test.ping"}, intern)[0] == 401
    # A later chunk that is malformed stops the earlier ones too.
    assert site.api.request("POST", "/", [{"client": "local", **job}, {"client": "lokal"}], token)[0] == 400
    assert not marker.exists() and site.key_states("x") == []


@saltern_only
def test_rule_24_nothing_reaches_a_shell(site, token):
    words = f"; touch {site.out}/shell; $(touch {site.out}/shell)"
    assert site.api.request("POST", "/", {"client": "ssh", "tgt": words, "fun": "test.ping"}, token)[0] == 400
    assert site.api.call(token, client="local", tgt=WEB, fun="test.echo", arg=[words]) == {WEB: words}
    assert site.api.call(token, client="runner", fun="test.arg", text=words)["kwargs"] == {"text": words}
    assert not (site.out / "shell").exists()


@saltern_only
def test_rule_22_a_limited_user_sees_only_their_own_jobs_and_only_until_logout(site, token):
    intern = log_in(site, "intern")
    events, socket = site.api.events(intern), Websocket(site.api, f"/ws/{intern}")
    socket.send("websocket client ready")
    assert socket.receive() == "server received message"
    foreign = site.api.call(token, client="local", tgt=WEB, fun="test.ping", full_return=True)[WEB]["jid"]
    site.api.call(token, client="runner", fun="fileserver.envs")
    site.api.request("POST", "/hook/secret", {"a": 1})
    own = site.api.call(intern, client="local", tgt=WEB, fun="test.ping", full_return=True)[WEB]["jid"]
    expected = [f"salt/job/{own}/new", f"salt/job/{own}/ret/{WEB}"]
    assert [next(events)[0] for _ in expected] == expected
    assert [json.loads(socket.receive().removeprefix("data: "))["tag"] for _ in expected] == expected

    (jobs,) = site.api.request("GET", "/jobs", token=intern)[1]["return"]
    assert own in jobs and {job["User"] for job in jobs.values()} == {"intern"}
    assert [site.api.request("GET", f"/jobs/{jid}", token=intern)[0] for jid in (own, foreign)] == [200, 401]
    site.api.request("POST", "/logout", token=intern)
    assert (list(events), socket.receive()) == ([], None)


def test_a_hook_becomes_an_event(site, token):
    assert site.api.request("GET", "/events")[0] == 401
    events, tag = site.api.events(token), "salt/netapi/hook/ci/done"
    headers = {"x-github-event": "push", "Authorization": "Basic c2VjcmV0", "Cookie": f"session_id={token}"}
    # Stock subscribes only after it has answered.
    for _ in range(200 if site.stock_version else 1):
        assert site.api.request("POST", "/hook/ci/done", '{"build": 41}', token, headers) == (200, {"success": True})
    data = next(data for name, data in events if name == tag)
    assert (data["body"], data["post"], data["headers"]["X-Github-Event"]) == ('{"build": 41}', {"build": 41}, "push")
    assert site.stock_version or not {"Authorization", "Cookie", "X-Auth-Token"} & set(data["headers"])


@saltern_only
def test_no_password_or_token_is_written_anywhere(site, token):
    site.api.call(token, client="local", tgt=WEB, fun="test.ping", **MARA)
    for low in ({"client": "runner", "fun": "test.arg"}, {"client": "wheel", "fun": "key.list_all"}):
        assert site.api.request("POST", "/run", [{**low, **MARA}, {**low, "token": token}])[0] == 200
    for path in [site.root / "master.out", *(site.root / "master").rglob("*")]:
        try:
            content = str(path).encode() + path.read_bytes()
        except OSError:
            continue
        assert token.encode() not in content and PASSWORDS["mara"].encode() not in content, path


def test_the_calls_that_saltgui_makes(site):
    """As a browser sends them: JSON as text/plain, and only the cookie for events."""
    assert site.api.request("GET", "/", headers={"Accept": "text/html,*/*;q=0.8"}) == (200, "<p>app")
    assert site.api.request("GET", "/static/salt-auth.txt", headers={"Accept": "text/plain"}) == (200, "file")
    # It would show the page itself as the message of the day.
    for name, kind in (("salt-motd.html", "html"), ("salt-motd.txt", "plain"), ("minions.txt", "plain")):
        assert site.api.request("GET", f"/static/{name}", headers={"Accept": f"text/{kind}"})[0] == 404
    as_text = {"Content-Type": "text/plain;charset=UTF-8"}
    (login,) = site.api.request("POST", "/login", MARA, headers={**as_text, "X-Auth-Token": ""})[1]["return"]
    events = site.api.events(headers={"Cookie": f"session_id={login['token']}", "Accept": "text/event-stream"})

    def ask(client, fun, **more):
        status, body = site.api.request("POST", "/", {"client": client, "fun": fun, **more}, login["token"], as_text)
        assert status == 200, body
        return body["return"][0]["data"]["return"] if client == "wheel" else body["return"][0]

    assert ask("wheel", "config.values")["nodegroups"] == {"front": "web-*"}
    assert ask("wheel", "key.list_all")["minions"] == [DB, WEB]
    assert list(ask("wheel", "key.finger", match="*")["minions"]) == [DB, WEB]
    assert set(ask("wheel", "minions.connected")) <= {DB, WEB}
    assert "Master" in ask("runner", "manage.versions")
    assert isinstance(ask("runner", "jobs.active"), dict)
    assert "jobs.active" in ask("runner", "doc.runner") and "key.accept" in ask("runner", "doc.wheel")
    assert ask("runner", "cache.grains", tgt="*")[DB]["role"] == "db"
    assert ask("runner", "cache.pillar", tgt="*")[DB] == {"tide": "high"}
    (steps,) = ask("runner", "state.orchestrate_show_sls", arg=["*"]).values()
    assert steps["greet"]["__sls__"] == "greet"

    assert ask("local", "grains.items", tgt="*", tgt_type="glob")[WEB]["role"] == "web"
    assert ask("local", "pillar.obfuscate", tgt=WEB, tgt_type="list") == {WEB: {"tide": "<str>"}}
    assert ask("local", "pillar.items", tgt=WEB, tgt_type="list") == {WEB: {"tide": "high"}}
    for function in ("schedule.list", "beacons.list", "beacons.list_available"):
        assert list(ask("local", function, tgt=DB, tgt_type="list", kwarg={"return_yaml": False})) == [DB]
    assert list(ask("local", "mine.valid", tgt=DB, tgt_type="list")) == [DB]
    assert ask("local", "test.providers", tgt=DB, tgt_type="glob")[DB]["test"] == "test"
    assert ask("local", "test.echo", tgt=WEB, tgt_type="glob", arg=["hi"], full_return=False) == {WEB: "hi"}
    assert ask("runner", "state.orchestrate", arg=["greet"], full_return=False)["retcode"] == 0
    assert ask("local", "test.version", tgt="N@front", tgt_type="compound", full_return=True)[WEB]["retcode"] == 0
    jid = ask("local_async", "cmd.run", tgt=WEB, tgt_type="glob", arg=["echo hello"], full_return=False)["jid"]
    assert next(data for tag, data in events if tag == f"salt/job/{jid}/ret/{WEB}")["return"] == "hello"
    # Salt's search fails once the job cache has a job of several functions, as it has from an earlier scenario.
    if not site.stock_version:
        assert list(ask("runner", "jobs.list_jobs", search_function=["state.apply", "cmd.run"])) == [jid]
    assert ask("runner", "jobs.list_jobs")[jid]["User"] == "mara"
    until(lambda: ask("runner", "jobs.list_job", jid=jid)["Result"].get(WEB, {}).get("return"), "hello")
    assert site.api.request("GET", "/stats", token=login["token"])[0] == 200
    assert site.api.request("POST", "/logout", {}, login["token"], as_text)[0] == 200


def test_keys_are_made_and_listed(site, token):
    form = urllib.parse.urlencode({"mid": "fresh", **MARA})
    with site.api.open("POST", "/keys", form, headers=AS_FORM) as response:
        archive = tarfile.open(fileobj=io.BytesIO(response.read()))
    assert response.headers["Content-Disposition"] == 'attachment; filename="saltkeys-fresh.tar"'
    assert b"PRIVATE KEY" in archive.extractfile("minion.pem").read()
    accepted = (site.conf_dir / "pki/master/minions/fresh").read_bytes()
    assert archive.extractfile("minion.pub").read().strip() == accepted.strip()
    assert "fresh" in site.api.request("GET", "/keys", token=token)[1]["return"]["minions"]
    assert list(site.api.request("GET", "/keys/fresh", token=token)[1]["return"]["minions"]) == ["fresh"]
    # Or a later job for '*' would wait for it.
    site.api.call(token, client="wheel", fun="key.delete", match="fresh")


@saltern_only
def test_a_switch_that_is_the_text_false_is_off(site, token):
    def post(path, **fields):
        with site.api.open("POST", path, urllib.parse.urlencode(fields), token, AS_FORM) as response:
            return response.status

    assert [post("/keys", mid="spare", force=word) for word in ("false", "false", "0", "true")] == [200, 409, 409, 200]
    assert post("/", client="wheel", fun="key.reject", match="spare", include_accepted="False") == 200
    assert site.key_states("spare") == ["minions"]
    down = {"fun": "manage.down", "tgt": "spare", "kwarg": {"timeout": 1, "gather_job_timeout": 1}}
    assert site.api.call(token, client="runner", **down, removekeys="false", print_event=False) == ["spare"]
    assert site.key_states("spare") == ["minions"]
    site.api.call(token, client="wheel", fun="key.delete", match="spare")
