"""The back ends of `external_auth`: password files, a real `slapd`, and PAM with real accounts. Security rule 19."""

import grp
import hashlib
import json
import os
import pty
import secrets
import shutil
import socket
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, by_minion, saltern_only, until
from directory_server import BASE, PASSWORDS, READER, READER_PASSWORD, Directory
from estate import free_port, write_files
from peer import in_clear
from steering import Trail, answer, ended, queue, show

pytestmark = saltern_only

SEARCH = {"binddn": READER, "bindpw": READER_PASSWORD, "filter": "uid={{ username }}"}
DIRECT = {"binddn": "uid={{username}},ou=People," + BASE}


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture(scope="module")
def directory():
    with Site() as site:
        yield Directory(site)


def groups_of(site, eauth, *logins):
    """For each name and password, the groups in the token, or None if the login is refused."""

    def log_in(login):
        token = in_clear(site, cmd="mk_token", eauth=eauth, username=login[0], password=login[1])
        return sorted(token.get("groups", [])) if token else None

    with ThreadPoolExecutor(len(logins)) as pool:
        return list(pool.map(log_in, logins))


def with_file(site, content, **settings):
    write_files(site.root, {"users": content})
    settings = {f"^{name}": value for name, value in {"filename": str(site.root / "users"), **settings}.items()}
    site.start_master(external_auth={"file": settings})


def with_ldap(site, directory, saltern=None, holders=None, **options):
    options = {"server": "127.0.0.1", "port": directory.port, "basedn": BASE, **options}
    options = {f"auth.ldap.{name}": value for name, value in options.items()}
    site.start_master(external_auth={"ldap": holders or {"ops%": [".*"]}}, saltern=saltern or {}, **options)


@pytest.mark.parametrize("lookup", [SEARCH, DIRECT, {**DIRECT, "basedn": ""}], ids=["search", "direct", "no basedn"])
def test_no_spelling_of_a_name_escapes_its_limits(site, directory, lookup):
    site.configure_api()
    with_ldap(site, directory, holders={"omar": ["test.ping"], "le*": ["test.echo"], "*": [".*"]}, **lookup)
    for spelling in ("omar", "OMAR", "\uff4fmar", "om\u00adar"):
        session = site.api.login(spelling, PASSWORDS["omar"], "ldap")
        assert (session["user"], session["perms"]) == ("omar", ["test.ping"])
    assert site.api.login("LENA", PASSWORDS["lena"], "ldap")["perms"] == ["test.echo"]
    assert site.api.login("o(x),*", PASSWORDS["o(x),*"], "ldap")["perms"] == [".*"]


def test_no_spelling_of_a_name_escapes_the_blacklist_or_the_api_acl(site, directory):
    site.configure_api(api_acl={"users": {"lena": ["192.0.2.1"], "*": ["*"]}})
    site.config["publisher_acl_blacklist"] = {"users": ["omar"]}
    with_ldap(site, directory, holders={"*": [".*"]}, **SEARCH)
    login = {"username": "LENA", "password": PASSWORDS["lena"], "eauth": "ldap"}
    assert site.api.request("POST", "/login", login)[0] == 401
    assert site.api.login("OMAR", PASSWORDS["omar"], "ldap")["user"] == "omar"


def test_a_text_file_reads_like_a_clean_one_and_is_read_for_each_login(site):
    with_file(site, "\ufeffzoë:pässword\r\n\r\n#gone:old\r\nshort\r\nempty:\r\nlast:one")
    logins = [("zoë", "pässword"), ("last", "one"), ("#gone", "old"), ("empty", ""), ("zoë", "one"), ("zoë ", "x")]
    assert groups_of(site, "file", *logins) == [[], [], None, None, None, None]
    (site.root / "users").unlink()
    assert groups_of(site, "file", ("last", "one")) == [None]
    site.await_logged(f"there is no file {site.root}/users")


def test_a_text_file_has_the_fields_and_the_hash_that_it_is_given(site):
    digest = hashlib.sha512(b"tide").hexdigest()
    with_file(site, f"{digest}|x|ann\n", hashtype="sha512", field_separator="|", username_field=3, password_field="1")
    assert groups_of(site, "file", ("ann", "tide"), ("ann", digest)) == [[], None]


def test_what_htpasswd_writes_is_read(site):
    kinds, password = ["m", "B", "s", "2", "5", "5r1234"], "a pässword that is longer than any digest " * 2
    password = password[:60]

    def line(kind):
        return subprocess.check_output(["htpasswd", f"-nb{kind}", kind, password], text=True)

    with_file(site, "".join(map(line, kinds)) + "locked:!\n", filetype="htpasswd")
    assert groups_of(site, "file", *((kind, password) for kind in kinds)) == [[]] * 6
    assert groups_of(site, "file", ("locked", "!"), *((kind, password[1:]) for kind in kinds)) == [None] * 7
    site.await_logged("users:13: the password is locked")


def test_an_htdigest_line_counts_only_in_its_realm(site):
    lines = (f"{who}:{hashlib.md5(f'{who}:tide'.encode()).hexdigest()}\n" for who in ("ann:sea", "ben:lake"))
    with_file(site, "".join(lines), filetype="htdigest", realm="sea")
    assert groups_of(site, "file", ("ann", "tide"), ("ann", "ebb"), ("ben", "tide")) == [[], None, None]


@pytest.mark.parametrize("lookup", [SEARCH, DIRECT, {"anonymous": True, "filter": "(uid={{ username }})"}])
def test_ldap_proves_the_password_and_takes_a_name_as_text(site, directory, lookup):
    with_ldap(site, directory, auth_by_group_membership_only=True, **lookup)
    assert groups_of(site, "ldap", *PASSWORDS.items()) == [["ops"], [], ["ops"]]
    right = PASSWORDS["lena"]
    wrong = [("lena", ""), ("lena", PASSWORDS["omar"]), ("len*", right), ("lena)(uid=*", right), ("nobody", right)]
    assert groups_of(site, "ldap", *wrong) == [None] * 5
    assert [word for word in (READER_PASSWORD, *PASSWORDS.values()) if word in site.log()] == []


@pytest.mark.parametrize(
    "way",
    [
        {"activedirectory": True, "accountattributename": "uid", "groupclass": "groupOfNames"},
        {
            "freeipa": True,
            "accountattributename": "member",
            "group_basedn": f"ou=Groups,{BASE}",
            "group_filter": "(member=uid={{ username }},ou=People," + BASE + ")",
        },
    ],
)
def test_ldap_finds_groups_by_their_members_names(site, directory, way):
    with_ldap(site, directory, **SEARCH, **way)
    assert groups_of(site, "ldap", *list(PASSWORDS.items())[:2]) == [["admins"], []]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"bindpw": "stale"}, "cannot bind as auth.ldap.binddn"),
        ({"filter": "(|(uid={{ username }})(sn=shared))"}, "auth.ldap.filter finds 3 entries"),
    ],
)
def test_ldap_says_why_nobody_gets_in(site, directory, options, reason):
    with_ldap(site, directory, **{**SEARCH, **options})
    assert groups_of(site, "ldap", ("lena", PASSWORDS["lena"])) == [None]
    site.await_logged(reason)


@pytest.mark.parametrize("kind", ["tls", "starttls"])
def test_ldap_verifies_the_certificate_unless_told_not_to(site, directory, kind):
    scheme, port = ("ldaps", directory.tls_port) if kind == "tls" else ("ldap", directory.port)
    options = {kind: True, "uri": f"{scheme}://127.0.0.1:{free_port()} {scheme}://127.0.0.1:{port}", **DIRECT}
    trusting = {"ldap_ca_file": str(directory.certificate)}
    for saltern, no_verify, groups in (({}, False, None), (trusting, False, ["ops"]), ({}, True, ["ops"])):
        with_ldap(site, directory, saltern, no_verify=no_verify, **options)
        assert groups_of(site, "ldap", ("lena", PASSWORDS["lena"])) == [groups]
        site.stop_master()
    assert "certificate verify failed" in site.log()


def test_check_names_what_keeps_users_out(site):
    def check(**options):
        write_files(site.conf_dir, {"master": json.dumps({**site.config, **options})})
        argv = [site.master_kind, "-c", site.conf_dir, "check"]
        return subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False).stdout

    backends = {"pam": {}, "yubico": {"ann": [".*"]}, "file": {"^filename": str(site.root / "absent")}}
    said = check(external_auth=backends, saltern={"pam_helper": str(site.root / "helper"), "python": False})
    for words in ("yubico is not supported without `saltern: python`", "helper is not installed", "there is no file"):
        assert words in said
    said = check(external_auth={"sharedsecret": {"ann": ["("]}, "file": {"^filenam": "x"}, "ldap": {}})
    for words in ("ann has a faulty entry", "sharedsecret must be text", "'^filename'?", "binddn must hold {{ user"):
        assert words in said


@pytest.fixture(scope="module")
def accounts():
    """{role: name} of accounts on this machine, and their password."""
    if os.geteuid() != 0:
        pytest.skip("only root can make the accounts that PAM checks")
    names = {role: f"lab{secrets.token_hex(4)}" for role in ("member", "outsider", "expired", "bare", "group")}
    password = secrets.token_hex(12)

    def run(*argv, stdin=None):
        subprocess.run([f"/usr/sbin/{argv[0]}", *argv[1:]], input=stdin, text=True, check=True)

    run("groupadd", names["group"])
    member = ["--groups", names["group"]]
    traits = {"member": member, "outsider": [], "expired": [*member, "-e", "2000-01-01"], "bare": [*member, "-p", ""]}
    try:
        for role, more in traits.items():
            run("useradd", "--no-create-home", "--shell", "/usr/sbin/nologin", *more, names[role])
        run("chpasswd", stdin="".join(f"{names[role]}:{password}\n" for role in ("member", "outsider", "expired")))
        yield names, password
    finally:
        for role in traits:
            subprocess.run(["/usr/sbin/userdel", names[role]], check=False)
        run("groupdel", names["group"])


def test_rule_19_pam_needs_the_password_of_a_live_account(site, accounts):
    names, password = accounts
    site.start_master(external_auth={"pam": {}})
    member = names["member"]
    assert groups_of(site, "pam", (member, password)) == [sorted([member, names["group"]])]
    wrong = [(member, password[1:]), (member, password + "\nmore"), (names["expired"], password)]
    wrong += [(names["bare"], "anything"), ("--help", password), ("-v", password)]
    assert groups_of(site, "pam", *wrong) == [None] * 6
    assert password[1:] not in site.log()


def test_a_group_of_pam_runs_jobs_from_an_ordinary_account(site, accounts):
    names, password = accounts
    site.start_master(external_auth={"pam": {f"{names['group']}%": ["test.*", "@jobs"]}}, timeout=1)
    site.enrol({"web1": {}})
    site.root.chmod(0o755)
    for folder in ("master", "master/etc", "master/etc/salt"):
        (site.root / folder).chmod(0o755)
    (site.conf_dir / "master").chmod(0o644)
    program, home = shutil.copy(site.master_kind, site.root / "program"), site.root / "home"
    home.mkdir()
    shutil.chown(home, names["member"])
    account = {"user": names["member"], "group": names["member"], "extra_groups": [], "start_new_session": True}

    def command(*words, stdin="", **changes):
        options = {"env": {"HOME": str(home), "PATH": "/usr/bin:/bin"}, **account, **changes}
        argv = [program, "-c", site.conf_dir, *words, "--out=json"]
        return subprocess.run(
            argv, input=stdin, capture_output=True, text=True, timeout=PATIENCE, check=False, **options
        )

    ping = ["cmd", "-t", "60", "web1", "test.ping"]
    outsider = command(*ping, "-a", "pam", stdin=f"{names['outsider']}\n{password}\n")
    assert outsider.returncode == 1 and "Authorization error" in outsider.stderr
    assert by_minion(command(*ping, "-a", "pam", "-T", stdin=f"\n{password}\n")) == {"web1": True}
    assert (home / "salt_token").stat().st_mode & 0o777 == 0o600
    assert by_minion(command(*ping, "--static")) == {"web1": True}
    jobs = json.loads(command("run", "jobs.list_jobs").stdout).values()
    assert names["member"] in {job["User"] for job in jobs}

    # Salt's own tools need the event socket, which is open to the master's group alone.
    events = Path(site.config["sock_dir"], "master_event_pub.ipc")
    for groups, status in (([], 1), ([grp.getgrgid(events.stat().st_gid).gr_name], 0)):
        assert (
            subprocess.run(["test", "-w", events], check=False, **{**account, "extra_groups": groups}).returncode
            == status
        )


@pytest.mark.parametrize("eauth", ["pam", "ldap"])
def test_a_rollout_stops_once_its_user_has_left_the_group(site, directory, accounts, eauth):
    names, password = accounts
    if eauth == "pam":
        user = names["outsider"]
        subprocess.run(["gpasswd", "--add", user, names["group"]], check=True)
        site.start_master(external_auth={"pam": {f"{names['group']}%": [".*"]}})
    else:
        user, password = "lena", PASSWORDS["lena"]
        with_ldap(site, directory, **SEARCH)
    site.enrol({"web1": {}})
    trail, login = Trail(site), ["-a", eauth, "--username", user, "--password", password]
    assert answer(site, "rollout", "web1", "test.true", *login)["ok"] == ["web1"]
    work = answer(site, "rollout", "--async", "web1", *trail.held_job(), "--check", "test.ping", *login)["id"]
    until(trail.lines, ["web1"])
    if eauth == "pam":
        subprocess.run(["gpasswd", "--delete", user, names["group"]], check=True)
    else:
        site.config["auth.ldap.groupou"] = "People"
        site.write_config()
        site.master_command("reload")
    trail.release()
    assert "no longer allowed" in ended(site, work)["reason"]


def test_a_directory_that_is_away_holds_up_only_the_queued_jobs_of_its_users(site, directory):
    with_ldap(site, directory, saltern={"login_seconds": 3600}, **SEARCH)
    site.enrol({"web1": {}})
    site.halt("web1")
    work = queue(site, "web1", "test.true", "-a", "ldap", "--username", "lena", "--password", PASSWORDS["lena"])
    site.restart_master(**{"auth.ldap.port": free_port()})
    until(lambda: (show(site, work)["reason"] or "").startswith("held up: "), True)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        site.restart_master(**{"auth.ldap.port": mute.getsockname()[1]})
        site.launch("web1")
        site.await_answers("web1")
        assert ended(site, answer(site, "rollout", "--async", "web1", "test.true")["id"])["ok"] == ["web1"]
        assert show(site, work)["waiting"] == ["web1"]
        site.config["auth.ldap.port"] = directory.port
        site.write_config()
        site.master_command("reload")
    found = ended(site, work)
    assert (found["ok"], found["reason"]) == (["web1"], None)


def test_the_password_is_not_echoed(site):
    site.start_master(external_auth={"sharedsecret": {"ann": ["@test"]}}, sharedsecret="brine-Xw3")
    ours, theirs = pty.openpty()
    argv = ["setsid", "-wc", site.master_kind, "-c", site.conf_dir, "run", "-a", "sharedsecret", "--username=ann"]
    with subprocess.Popen([*argv, "test.stdout_print"], stdin=theirs, stdout=theirs, stderr=theirs) as command:
        until(lambda: bool(termios.tcgetattr(theirs)[3] & termios.ECHO), False)
        os.write(ours, b"brine-Xw3\n")
        assert command.wait(PATIENCE) == 0
    shown = b""
    while b"bar" not in shown:
        shown += os.read(ours, 4096)
    assert b"password: " in shown and b"brine" not in shown
    os.close(ours)
    os.close(theirs)
