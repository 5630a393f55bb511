"""Rights, tokens and the wheel over the request port, and security rules 18 to 23."""

import json
import os
import subprocess
import time
from pathlib import Path

import msgpack
import pytest

from conftest import Site, by_minion, json_documents, saltern_only, until
from estate import DEFAULT_SALT, salt_program, write_files
from peer import Bus, Peer, in_clear, publish

PASSWORDS = {name: f"{name}-Tq8" for name in ("mara", "intern", "keeper", "dev-1", "guest", "mallory")}
RIGHTS = {
    "mara": [".*", "@runner", "@wheel"],
    "mallory": [".*"],
    "intern": [{"web*": ["test.ping", {"test.echo": {"args": ["calm"]}}]}],
    "keeper": [
        "@jobs",
        {"@wheel": ["key.list", {"key.finger": {"kwargs": {"match": "web1"}}}]},
        {"@test": [{"arg": {"args": ["calm"]}}]},
    ],
    "dev-*": ["test.version"],
    "*": ["test.true"],
}


def start(site, **options):
    write_files(site.root, {"users": "".join(f"{name}:{word}\n" for name, word in PASSWORDS.items())})
    backends = {"file": {"^filename": str(site.root / "users"), **RIGHTS}, "sharedsecret": {"bot": ["test.ping"]}}
    usual = {"external_auth": {**backends, "auto": {"mara": [".*"]}}, "sharedsecret": "shared-Pn5"}
    # The back end `auto` admits everybody, if it gets to run.
    options["saltern"] = {"python": False, **options.get("saltern", {})}
    site.start_master(**{**usual, "token_file": str(site.root / "token"), **options})


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        blacklist = {"users": ["mallory"], "modules": ["system.*"]}
        remote = {"git_url": "https://ann:url-Rr1@git.example.test/x", "db": {"host": "h", "password": "db-Ss2"}}
        # The modes of rule 23 must not depend on it.
        usual_umask = os.umask(0)
        try:
            start(site, publisher_acl_blacklist=blacklist, log_level="debug", **remote)
        finally:
            os.umask(usual_umask)
        site.enrol({"web1": {}})
        Peer(site, "db1").file_key()
        yield site


@pytest.fixture
def bare():
    with Site() as site:
        yield site


def login(user):
    return {"eauth": "file", "username": user, "password": PASSWORDS[user]}


def token_of(site, user, **more):
    return in_clear(site, cmd="mk_token", **login(user), **more)


def job(site, credentials, target="web1", fun="test.ping", arg=(), **more):
    """The minions that it went to, or the name of the error."""
    reply = publish(site, target, fun=fun, arg=list(arg), key="", kwargs=credentials, **more)
    return reply["error"]["name"] if "error" in reply else sorted(reply["load"]["minions"])


def wheel(site, fun, **arguments):
    data = in_clear(site, cmd="wheel", fun=fun, **login("mara"), **arguments)["data"]
    assert data["success"], data
    return data["return"]


def flags(user):
    return ["--eauth=file", f"--username={user}", f"--password={PASSWORDS[user]}"]


def reload(site, **options):
    site.config.update(options)
    write_files(site.conf_dir, {"master": json.dumps(site.config)})
    site.master_command("reload")


def test_a_token_has_salts_record(site):
    token = token_of(site, "intern", token_expire=5)
    assert sorted(token) == ["eauth", "expire", "name", "start", "token"]
    assert (token["name"], token["eauth"], round(token["expire"] - token["start"])) == ("intern", "file", 43200)
    assert in_clear(site, cmd="get_token", token=token["token"]) == token
    assert in_clear(site, cmd="get_token", token="0" * 64) == {}
    assert in_clear(site, cmd="mk_token", **{**login("intern"), "password": PASSWORDS["mara"]}) == ""


def test_a_token_that_salts_own_code_issues_works_while_its_file_stays(site):
    program = """if True:
        import json, sys, salt.auth, salt.config
        print(salt.auth.LoadAuth(salt.config.master_config(sys.argv[1])).mk_token(json.loads(sys.argv[2]))["token"])
    """
    argv = [salt_program(DEFAULT_SALT, "python"), "-c", program, site.conf_dir / "master", json.dumps(login("intern"))]
    token = {"token": subprocess.check_output(argv, text=True).strip()}
    assert job(site, token, "web*") == ["web1"]
    assert job(site, token, "*") == "AuthorizationError"
    assert job(site, {"token": f"../tokens/{token['token']}"}, "web*") == "AuthenticationError"
    Path(site.config["cachedir"], "tokens", token["token"]).unlink()
    assert job(site, token, "web*") == "AuthenticationError"


def test_rights_go_by_name_and_the_star_is_for_everybody_else(site):
    assert job(site, login("mara"), "*") == ["db1", "web1"]
    assert job(site, {"token": token_of(site, "intern")["token"]}, "web*") == ["web1"]
    assert job(site, login("guest"), fun="test.true") == ["web1"]
    assert job(site, {"eauth": "sharedsecret", "username": "bot", "password": "shared-Pn5"}) == ["web1"]
    for user, fun in (("intern", "test.true"), ("guest", "test.ping"), ("keeper", "test.ping"), ("mara", "system.x")):
        assert job(site, login(user), fun=fun) == "AuthorizationError"
    for credentials in ({"token": "0" * 64}, {"eauth": "sharedsecret", "username": "bot", "password": "wrong"}):
        assert job(site, credentials) == "AuthenticationError"


@saltern_only
def test_rule_19_rule_20_and_rule_21_for_jobs(site):
    intern = login("intern")
    assert job(site, intern, fun="test.echo", arg=["calm"]) == ["web1"]
    assert job(site, login("dev-1"), fun="test.version") == ["web1"]
    with Bus(site) as bus:
        for target in ("db1", "*", "nothing"):
            assert job(site, intern, target) == "AuthorizationError"
        for arg in (["calmer"], ["text=storm"], [{"__kwarg__": True, "text": "storm"}]):
            assert job(site, intern, fun="test.echo", arg=arg) == "AuthorizationError"
        assert job(site, intern, fun=["test.ping", "test.true"], arg=[[], []]) == "AuthorizationError"
        assert job(site, login("mallory")) == "AuthorizationError"
        for odd in ({"eauth": "auto"}, {"password": None}, {"username": ["mara"]}, {"token": 7}):
            assert job(site, {**login("mara"), **odd}) == "AuthenticationError"
        assert [tag for tag, _ in bus.events() if tag.endswith("/new")] == []
        assert job(site, intern, "w*") == ["web1"]
        [sent] = [data for tag, data in bus.events() if tag.endswith("/new")]
    assert (sent["user"], sent["tgt"], sent["tgt_type"]) == ("intern", ["web1"], "list")
    assert "external_auth: auto is not supported without `saltern: python`" in site.log()


@saltern_only
def test_only_the_same_job_of_the_same_user_may_reuse_an_id(site):
    jid = "20260101120000123456"
    assert [job(site, login("mara"), target, jid=jid) for target in ("db1", "web1")] == [["db1"], ["web1"]]
    assert (
        job(site, login("mara"), fun="test.true", jid=jid)
        == job(site, login("intern"), jid=jid)
        == "AuthorizationError"
    )


@saltern_only
def test_rule_21_for_runners_and_the_wheel(site):
    def allows(user, cmd, fun, **more):
        return "tag" in in_clear(site, cmd=cmd, fun=fun, **login(user), **more)

    assert allows("keeper", "runner", "jobs.list_jobs")
    assert allows("keeper", "runner", "test.arg", kwarg={"arg": ["calm"], "kwarg": {}})
    assert allows("keeper", "wheel", "key.list", match="acc")
    assert allows("keeper", "wheel", "key.finger", match="web1")
    assert not allows("keeper", "runner", "test.arg", kwarg={"arg": ["storm"], "kwarg": {}})
    assert not allows("keeper", "runner", "cache.grains")
    assert not allows("keeper", "wheel", "key.list_all")
    assert not allows("keeper", "wheel", "key.finger", match="web1", kwarg={"match": "db1"})
    assert not allows("keeper", "wheel", "key.finger", arg=["db1"])
    assert not allows("mallory", "runner", "jobs.list_jobs")
    assert not allows("mallory", "wheel", "key.list_all")
    refusal = in_clear(site, cmd="wheel", fun="file_roots.write", **login("mara"))["error"]["message"]
    assert "'file_roots.write' is not supported" in refusal


def test_salts_own_tools_log_in(site):
    assert by_minion(site.stock("salt", *flags("intern"), "-T", "--out=json", "-t60", "web1", "test.ping")) == {
        "web1": True
    }
    assert in_clear(site, cmd="get_token", token=(site.root / "token").read_text())["name"] == "intern"
    (site.root / "token").unlink()
    ran = site.stock("salt-run", *flags("mara"), "--out=json", "test.arg", "1", "sea=calm")
    assert json_documents(ran.stdout)[-1] == {"args": [1], "kwargs": {"sea": "calm"}}
    listed = site.stock("salt-key", *flags("mara"), "--out=json", "-l", "accepted")
    assert json_documents(listed.stdout) == [{"minions": ["db1", "web1"]}]
    if not site.stock_version:
        Peer(site, "waiting").file_key("minions_pre")
        assert "cannot name pending keys" in site.stock("salt-key", *flags("mara"), "-y", "-a", "waiting").stdout
        site.key("-y", "-d", "waiting")


@saltern_only
def test_our_commands_log_in_and_keep_a_token(site):
    assert site.on("web1", "test.ping", *flags("intern"), "-T") is True
    assert site.on("web1", "test.echo", "calm", "-a", "file") == "calm"
    assert "Authorization error" in site.cli("salt", "-a", "file", "web1", "test.true").stderr
    assert site.on("web1", "test.true") is True
    (site.root / "token").unlink()
    assert site.runner(*flags("keeper"), "test.arg", "calm")["args"] == ["calm"]
    assert site.cli("salt-run", *flags("keeper"), "test.arg", "storm").returncode == 1


def test_the_wheel_changes_keys(site):
    for name in ("new1", "new2", "new3"):
        Peer(site, name).file_key("minions_pre")
    assert wheel(site, "key.list", match="pre") == {"minions_pre": ["new1", "new2", "new3"]}
    with Bus(site) as bus:
        assert wheel(site, "key.accept", match="new1") == {"minions": ["new1"]}
        assert [(data["act"], data["id"]) for tag, data in bus.events() if tag == "salt/key"] == [("accept", "new1")]
    assert wheel(site, "key.accept_dict", match={"minions_pre": ["new2"]}) == {"minions": ["new2"]}
    assert wheel(site, "key.name_match", match="new*") == {"minions": ["new1", "new2"], "minions_pre": ["new3"]}
    assert wheel(site, "key.gen_accept", id_="new1") == {}
    pair = wheel(site, "key.gen_accept", id_="new4")
    assert wheel(site, "key.print", match="new4")["minions"]["new4"].strip() == pair["pub"].strip()
    assert wheel(site, "key.finger", match="new1") == site.key("-f", "new1")
    assert len(wheel(site, "key.finger_master", hash_type="md5")["local"]["master.pub"]) == 47
    assert wheel(site, "key.list_all", match="*")["local"] == ["master.pem", "master.pub"]
    assert "BEGIN PUBLIC KEY" in wheel(site, "key.master_key_str")["local"]["master.pub"]
    for path in Path(site.config["pki_dir"]).glob("minions*/new*"):
        path.unlink()


def test_the_wheel_rejects_and_deletes_with_the_root_key(bare):
    bare.start_master()
    Peer(bare, "old1").file_key()
    Peer(bare, "old2").file_key("minions_pre")
    user = bare.config["user"]
    root = {"cmd": "wheel", "user": user, "key": Path(bare.config["cachedir"], f".{user}_key").read_text()}

    def call(fun, *arg, **kwarg):
        return in_clear(bare, **root, fun=fun, arg=arg, kwarg=kwarg)["data"]["return"]

    assert call("key.reject", "old*") == {"minions": ["old1"], "minions_rejected": ["old2"]}
    assert call("key.reject", "old*", include_accepted=True) == {"minions_rejected": ["old1", "old2"]}
    assert call("key.delete", "old1") == call("key.delete_dict", {"minions_rejected": ["old2"]}) == {}
    assert call("key.name_match", "*") == {}
    assert call("key.gen_keys", keyname="spare", keysize=2048) == call("key.finger", "spare.pub")["local"]["spare.pub"]
    if not bare.stock_version:
        assert call("key.gen_signature", None, None, None, auto_create=True, keysize=2048) is True
        assert "must be in pki_dir" in call("key.gen_keys", keydir=str(bare.root))
        assert "Exception occurred in wheel key.gen_accept" in call("key.gen_accept", "../escape")


@saltern_only
def test_rule_23_no_secret_is_shown_or_kept(site):
    with Bus(site) as bus:
        token = token_of(site, "mara")["token"]
        both = {**login("mara"), "token": token}
        values, private = wheel(site, "config.values"), wheel(site, "key.gen")["priv"]
        assert wheel(site, "minions.connected") == ["web1"]
        assert job(site, both) == ["web1"]
        assert job(site, {**login("guest"), "password": PASSWORDS["mara"]}) == "AuthenticationError"
        assert in_clear(site, cmd="runner", fun="test.arg", wait=True, kwarg=both, **both)["return"]["kwargs"] == {}
        assert in_clear(site, cmd="wheel", fun="key.list_all", kwarg=both, **both)["data"]["success"]
        heard = repr(bus.events())
    assert (values["db"], values["git_url"]) == ({"host": "h"}, "https://git.example.test/x")
    assert (values["token_expire"], values["external_auth"]["file"]["mara"]) == (43200, RIGHTS["mara"])
    cache = Path(site.config["cachedir"])
    kept = [site.log(), heard, repr(values)]
    for path in (cache / "jobs").rglob("*.p"):
        kept.append(path.read_text(errors="replace"))
    for path in (cache / "saltern/tokens").glob("[0-9a-f]*"):
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        kept.append(path.name + path.read_text(errors="replace"))
    secrets = [token, private.splitlines()[5], "shared-Pn5", "url-Rr1", "db-Ss2", *PASSWORDS.values()]
    assert [secret for secret in secrets if secret in "".join(kept)] == []


@saltern_only
def test_rule_18_tokens_expire_survive_a_restart_and_follow_a_reload(bare):
    start(bare, token_expire_user_override={"file": ["mara"]})
    Peer(bare, "web1").file_key()
    brief, lasting = (
        token_of(bare, "mara", token_expire=1),
        {"token": token_of(bare, "intern", token_expire=1)["token"]},
    )
    assert token_of(bare, "mara", token_expire="soon") == ""
    until(lambda: time.time() > brief["expire"], True)
    assert job(bare, {"token": brief["token"]}) == "AuthenticationError"
    bare.stop_master()
    bare.start_master()
    assert (job(bare, lasting), job(bare, lasting, fun="test.true")) == (["web1"], "AuthorizationError")
    until(lambda: len(os.listdir(Path(bare.config["cachedir"], "saltern/tokens"))), 1)

    file = {**bare.config["external_auth"]["file"], "intern": []}
    reload(bare, external_auth={"file": file}, permissive_acl=True)
    assert (job(bare, lasting), job(bare, lasting, fun="test.true")) == ("AuthorizationError", ["web1"])
    reload(bare, external_auth={})
    assert job(bare, lasting, fun="test.true") == "AuthenticationError"


@saltern_only
def test_salts_tokens_are_taken_over_and_the_greediest_user_loses_the_oldest(bare):
    record, theirs = {"name": "guest", "eauth": "file", "start": 1.0}, Path(bare.config["cachedir"], "tokens")
    live, files = {**record, "expire": time.time() + 3600}, {"c" * 64: msgpack.packb({**record, "expire": 2.0})}
    write_files(theirs, {"a" * 64: msgpack.packb(live), "b" * 64 + ".p": msgpack.packb({"data": live}), **files})
    start(bare, saltern={"tokens": 5})
    assert os.listdir(theirs) == []
    tokens = [letter * 64 for letter in "abc"] + [token_of(bare, "mara")["token"] for _ in range(5)]
    works = [bool(in_clear(bare, cmd="get_token", token=token)) for token in tokens]
    assert works == [True, True, False, False, False, True, True, True]
    bare.await_logged("(saltern: tokens)")


@saltern_only
def test_failed_logins_are_slowed_and_the_right_password_still_works(bare):
    start(bare)
    began = time.monotonic()
    for _ in range(6):
        assert in_clear(bare, cmd="mk_token", **{**login("mara"), "password": "guess"}) == ""
    assert token_of(bare, "mara")["name"] == "mara"
    # Only a lower bound, which no slow machine can miss: the last three pauses.
    assert time.monotonic() - began >= 1 + 2 + 4
