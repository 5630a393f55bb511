"""Finding and mending pillar faults: the log, `pillar errors`, healing, `explain`, `diff` and `check`."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, saltern_only, text, until, yaml_block
from estate import GpgHome, write_files

pytestmark = saltern_only

SECRET = "brine-7f3a-plaintext"
MASK = "**********"
SAFE_MESSAGE = "Rendering SLS 'app.ports' failed. Please see master log for details."
TOP = text("""
    base:
      '*':
        - app
      'G@role:db':
        - database
      'nobody*':
        - absent
    """)
APP = text("""
    include:
      - .ports
    {% for name in ['a', 'b'] %}
    user_{{ name }}: {shell: sh}
    {% endfor %}
    app:
      port: 8080
    """)
PORTS = "app:\n  name: shop\n  port: 80\n  open: [22, 80]\n"
BROKEN_PORTS = text("""
    {% for n in range(3) %}
    filler{{ n }}: x
    {% endfor %}
    app: {{ grains.rol }}
    """)


def with_secret(site, plaintext):
    return "#!yaml|gpg\ndatabase:\n  password: " + yaml_block(site.gpg_home.encrypt(plaintext), 4)


def master(site, *args, code=0):
    argv = [site.master_kind, "-c", str(site.conf_dir), *args]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert code is None or done.returncode == code, done.stdout + done.stderr
    return done


def report(site, *args, code=0):
    return json.loads(master(site, *args, "--out", "json", code=code).stdout)


def held_errors(site, minion):
    """What the minion's daemon holds, as opposed to what a fresh render gives."""
    return site.on(minion, "pillar.get", "_errors", code=None)


def serve(site, files):
    """Commits, and waits until the daemon serves that commit."""
    commit = site.repo.commit(files)
    until(lambda: commit[:7] in master(site, "pillar", "explain", "web", code=None).stdout, True)
    return commit


def break_pillar_of(site, minion):
    commit = serve(site, {"app/ports.sls": BROKEN_PORTS})
    site.on(minion, "saltutil.refresh_pillar")
    until(lambda: held_errors(site, minion), [SAFE_MESSAGE])
    return commit


@contextlib.contextmanager
def branch(site, name, files):
    site.repo.git("checkout", "-q", "-b", name)
    try:
        commit = site.repo.commit(files)
    finally:
        site.repo.git("checkout", "-q", "master")
    yield commit
    site.repo.git("branch", "-q", "-D", name)


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.gpg()
        site.repo = site.git_repo("pillar")
        site.repo.commit({"top.sls": TOP, "app/init.sls": APP, "app/ports.sls": PORTS})
        site.repo.commit({"database.sls": with_secret(site, SECRET)})
        site.start_master(ext_pillar=[{"git": [f"master {site.repo.url}"]}], git_pillar_update_interval=1)
        site.enrol({"web": {"grains": {"role": "web"}}, "db": {"version": "3006.29", "grains": {"role": "db"}}})
        yield site


def test_a_fault_is_logged_once_listed_and_healed_by_the_fix(site):
    assert report(site, "pillar", "errors") == {}
    since = len(site.log())
    commit = break_pillar_of(site, "web")
    site.on("web", "pillar.items", code=None)

    log = site.log()[since:]
    assert log.count("app/ports.sls:4: ") == 1
    for words in ("did you mean 'role'?", "4 | app: {{ grains.rol }}", "stage: jinja", commit[:7]):
        assert words in log
    assert log.index("reached from app/init.sls:2") < log.index("reached from top.sls:3")

    (minion, entry), *others = report(site, "pillar", "errors", code=1).items()
    assert (minion, others, entry["renders_now"]) == ("web", [], False)
    assert [(e["path"], e["line"], e["message"]) for e in entry["errors"]] == [("app/ports.sls", 4, SAFE_MESSAGE)]
    assert "It still fails." in master(site, "pillar", "errors", "web", code=1).stdout
    master(site, "pillar", "errors", "db")

    site.repo.commit({"app/ports.sls": PORTS})
    until(lambda: site.on("web", "pillar.get", "app:name"), "shop")
    assert held_errors(site, "web") == ""
    until(lambda: report(site, "pillar", "errors", code=None), {})


def test_a_mark_outlasts_a_clean_fetch_and_a_kill_and_healing_can_be_turned_off(site):
    site.restart_master(saltern={"heal_pillar": False})
    break_pillar_of(site, "db")
    serve(site, {"app/ports.sls": PORTS})
    assert "_errors" not in site.on("db", "pillar.items")
    time.sleep(4)
    assert held_errors(site, "db") == [SAFE_MESSAGE]
    assert report(site, "pillar", "errors", code=1)["db"]["renders_now"] is True

    site.restart_master(signal.SIGKILL, saltern={})
    until(lambda: held_errors(site, "db"), "")
    until(lambda: report(site, "pillar", "errors", code=None), {})


def test_an_edit_in_the_roots_and_a_key_imported_later_both_heal(site):
    other = GpgHome(site.root / "other-home")
    site.cleanups.append(other.stop_agent)
    files = {"top.sls": "base: {web: [local]}\n", "local.sls": "local: [unclosed\n"}
    write_files(site.pillar, files)
    try:
        site.on("web", "saltutil.refresh_pillar")
        until(lambda: bool(held_errors(site, "web")), True)
        write_files(site.pillar, {"local.sls": "local: mended\n"})
        until(lambda: site.on("web", "pillar.get", "local"), "mended")

        write_files(site.pillar, {"local.sls": "#!yaml|gpg\n\nlocal: " + yaml_block(other.encrypt("late"), 2)})
        site.on("web", "saltutil.refresh_pillar")
        until(lambda: bool(held_errors(site, "web")), True)
        (error,) = report(site, "pillar", "errors", code=1)["web"]["errors"]
        assert (error["stage"], error["path"], error["line"]) == ("gpg", str(site.pillar / "local.sls"), 4)
        site.gpg_home.gpg("--import", stdin=other.gpg("--armor", "--export-secret-keys"))
        until(lambda: site.on("web", "pillar.get", "local"), "late")
    finally:
        write_files(site.pillar, dict.fromkeys(files))


def test_explain_shows_targets_files_and_who_set_a_key(site):
    explained = report(site, "pillar", "explain", "db", "app:port")
    targets = [(target["target"], target["line"], target["matched"]) for target in explained["targets"]]
    assert targets == [("*", 2, True), ("G@role:db", 4, True), ("nobody*", 6, False)]
    assert [file["path"] for file in explained["files"]] == ["top.sls", "app/init.sls", "app/ports.sls", "database.sls"]
    assert all(file["milliseconds"] > 0 for file in explained["files"])
    key = explained["key"]
    assert key["value"] == site.on("db", "pillar.get", "app:port") == 8080
    assert [(each["path"], each["line"]) for each in key["set_by"]] == [("app/init.sls", 7)]
    assert [(each["path"], each["line"], each["value"]) for each in key["overridden"]] == [("app/ports.sls", 3, 80)]

    assert "set by      app/init.sls:4" in master(site, "pillar", "explain", "db", "user_b:shell").stdout
    assert "did you mean 'port'?" in master(site, "pillar", "explain", "db", "app:prot", code=1).stdout


def test_explain_masks_secrets_and_takes_other_grains(site):
    assert report(site, "pillar", "explain", "db", "database")["key"]["value"] == {"password": MASK}
    assert SECRET not in master(site, "pillar", "explain", "db", "database:password").stdout
    assert SECRET in master(site, "pillar", "explain", "db", "database:password", "--show-secrets").stdout
    master(site, "pillar", "explain", "web", "database", code=1)
    write_files(site.root, {"grains.yaml": "\ufeffrole: db\r\n"})
    master(site, "pillar", "explain", "web", "database", "--grains", site.root / "grains.yaml")


def test_diff_groups_equal_changes_and_serves_none_of_them(site):
    assert report(site, "pillar", "diff", "master")["groups"] == []
    files = {"app/ports.sls": PORTS.replace("22, 80", "80, 443"), "database.sls": with_secret(site, "rotated-9c1d")}
    with branch(site, "proposal", files) as commit:
        diff = report(site, "pillar", "diff", "proposal", code=1)
        ports = {"key": "app:open", "change": "changed", "before": [22, 80], "after": [80, 443]}
        password = {"key": "database:password", "change": "changed", "before": MASK, "after": MASK}
        assert diff["groups"] == [
            {"minions": ["db", "web"], "changes": [ports]},
            {"minions": ["db"], "changes": [password]},
        ]
        shown = master(site, "pillar", "diff", commit[:10], "--show-secrets", code=1).stdout
        assert f'"{SECRET}" -> "rotated-9c1d"' in shown
        assert "      - 22\n      + 443\n" in shown
        assert site.on("db", "pillar.items")["app"]["open"] == [22, 80]


def test_diff_reports_trouble(site):
    with branch(site, "broken", {"database.sls": "a: 1\na: 2\n"}):
        (error,) = report(site, "pillar", "diff", "broken", code=2)["errors"]
        assert (error["path"], error["line"], error["minions"]) == ("database.sls", 2, ["db"])
    assert "no branch, tag or commit 'nowhere'" in master(site, "pillar", "diff", "nowhere", code=2).stderr
    assert site.repo.url in master(site, "pillar", "diff", "master", "--remote", "unheard-of", code=2).stderr
    assert report(site, "pillar", "errors") == {}


def test_diff_compares_a_working_copy_and_shows_progress_on_a_terminal(site):
    copy = site.root / "working-copy"
    shutil.copytree(site.repo.path, copy)
    write_files(copy, {"app/ports.sls": "app:\n  port: 80\n  name: shop\n  open: [22, 80]\n"})
    (group,) = report(site, "pillar", "diff", "--dir", copy, code=1)["groups"]
    assert [(change["key"], change["change"]) for change in group["changes"]] == [("app", "reordered")]

    ours, theirs = pty.openpty()
    argv = [site.master_kind, "-c", site.conf_dir, "pillar", "diff", "--dir", copy]
    subprocess.run(argv, stdout=subprocess.DEVNULL, stderr=theirs, timeout=PATIENCE, check=False)
    os.close(theirs)
    assert b"Rendered 1 of 2 minions" in os.read(ours, 1000)
    os.close(ours)


def test_check_reports_all_faults_at_once(site):
    clean = report(site, "check")
    assert (clean["errors"], clean["remotes"], clean["minions"]) == ([], 1, 2)

    files = {
        "top.sls": "base: {'*': [forgot], db: [forgto]}\n",
        "forgot.sls": "\ntoken: " + yaml_block(site.gpg_home.encrypt(SECRET), 2),
    }
    gone = {"ext_pillar": [{"git": [f"master {site.repo.url}", f"master {site.repo.url}-gone"]}], "ret_port": "x"}
    extra = Path(site.conf_dir, "master.d/faults.conf")
    write_files(site.pillar, files)
    write_files(extra.parent, {extra.name: json.dumps(gone)})
    try:
        found = report(site, "check", code=1)
    finally:
        write_files(site.pillar, dict.fromkeys(files))
        extra.unlink()
    config, remote, pillar = found["errors"]
    assert "ret_port" in config["cause"]
    assert (remote["area"], remote["minions"]) == ("remote", ["db", "web"])
    assert (pillar["minions"], pillar["line"]) == (["db"], 1)
    assert "did you mean 'forgot'?" in pillar["cause"]
    (warning,) = [each for each in found["warnings"] if each["area"] == "pillar" and each["minions"]]
    assert (warning["path"], warning["line"]) == (str(site.pillar / "forgot.sls"), 3)
    assert "'token' is served as ciphertext" in warning["cause"]


def test_an_endless_render_names_its_limit_while_others_are_served(site):
    loop = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}\n"
    files = {"top.sls": "base: {web: [spin]}\n", "spin.sls": "\n" + loop}
    write_files(site.pillar, files)
    since = len(site.log())
    try:
        results = site.salt("*", "pillar.items", code=None)
    finally:
        write_files(site.pillar, dict.fromkeys(files))
    assert results["db"]["database"]["password"] == SECRET
    assert "(saltern: render_" in results["web"]["_errors"][-1]
    site.await_logged("spin.sls:2: ", "(saltern: render_", since=since)


def check_alone(site, sls, code, **grains):
    """What `check` finds in one SLS of `pillar_roots`, whose neighbour is `map.jinja`."""
    files = {"top.sls": "base: {probe: [odd]}\n", "odd.sls": sls, "map.jinja": ""}
    write_files(site.pillar, files)
    write_files(site.root, {"probe.json": json.dumps({"id": "probe", **grains})})
    try:
        found = report(site, "check", "--grains", site.root / "probe.json", code=code)
    finally:
        write_files(site.pillar, dict.fromkeys(files))
    findings = found["errors" if code else "warnings"]
    return [each for each in findings if each["area"] == "pillar" and each["minions"]]


def test_a_misspelt_import_gets_a_suggestion(site):
    (error,) = check_alone(site, "{% import 'mapp.jinja' as map %}", 1)
    assert error["cause"] == "cannot find the file 'mapp.jinja'; did you mean 'map.jinja'?"


def test_check_warns_of_a_message_that_is_cut_off(site):
    (warning,) = check_alone(site, with_secret(site, SECRET).split("-----END")[0], 0)
    assert "'database:password' is served as ciphertext" in warning["cause"]


def test_rule_25_grains_stay_text_and_object_tags_and_recursion_are_errors(site):
    (error,) = check_alone(site, "{{ grains.note | json }}: 1\n'{% raw %}{{ 7 }}{% endraw %}': 2", 1, note="{{ 7 }}")
    assert error["cause"] == "the key '{{ 7 }}' is set twice"
    (error,) = check_alone(site, "a: !!python/object/apply:os.getcwd []", 1)
    assert "cannot be used" in error["cause"]
    (error,) = check_alone(site, "{% include 'odd.sls' %}", 1)
    assert "endless recursion" in error["cause"]
    assert [Path(link["path"]).name for link in error["chain"]] == ["top.sls", "odd.sls"]


def test_rule_26_no_secret_is_in_the_log_or_in_the_marks(site):
    leaks = [
        "#!gpg|yaml\n" + site.gpg_home.encrypt(f"{SECRET}: 1\n{SECRET}: [2"),
        "#!gpg|jinja -s|yaml\na: {{ grains['" + site.gpg_home.encrypt(SECRET).strip() + "'] }}\n",
    ]
    try:
        for leak in leaks:
            write_files(site.pillar, {"top.sls": "base: {web: [leak]}\n", "leak.sls": leak})
            assert site.on("web", "pillar.items", code=None)["_errors"]
            mark = Path(site.config["cachedir"], "saltern/pillar_errors/web").read_bytes()
            told = master(site, "pillar", "errors", code=1).stdout + master(site, "check", code=1).stdout
            assert SECRET not in told + site.log() + mark.decode(errors="replace")
    finally:
        write_files(site.pillar, {"top.sls": None, "leak.sls": None})
