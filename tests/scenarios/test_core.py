"""The first day: minions connect, get their secrets from git, and apply states."""

import hashlib
import stat

import pytest

from conftest import KEY_IS_PENDING, MINION_IS_READY, Site, by_state_id, text, until, yaml_block

FLEET = {
    "web-old": {"version": "3006.9", "grains": {"roles": ["web"], "site": "quay"}},
    "web-lts": {"version": "3006.29", "grains": {"roles": ["web", "proxy"], "site": "quay"}},
    "db-main": {"version": "3007.16", "grains": {"roles": ["db"], "site": "quay"}},
    "db-next": {"version": "3008.4", "grains": {"roles": ["db"], "site": "ridge"}},
}
SECRET = "brine & 'pepper': 7#ü"
DB_SECRET = "only-the-quay-database-knows"
MOTD = "motd: calm seas\n"


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        gpg = site.gpg()
        site.repo = site.git_repo("pillar")
        site.repo.commit(
            {
                "top.sls": text("""
                    base:
                      '*':
                        - ledger
                        - motd
                      'roles:web':
                        - match: grain
                        - roles.web
                      'G@roles:db and G@site:quay':
                        - match: compound
                        - roles.db
                    """),
                "ledger/init.sls": text("""
                    #!jinja|yaml|gpg
                    {% set ports = {'quay': 8100, 'ridge': 8200} %}
                    ledger:
                      host: {{ grains['id'] }}.{{ grains['site'] }}.example.invalid
                      port: {{ ports[grains['site']] }}
                      roles: {{ salt['grains.get']('roles', []) | tojson }}
                      tls: false
                      password: """)
                + yaml_block(gpg.encrypt(SECRET), 4),
                "motd.sls": MOTD,
                "roles/web.sls": "ledger:\n  workers: 4\n",
                "roles/db.sls": "#!yaml|gpg\ndb_password: " + yaml_block(gpg.encrypt(DB_SECRET), 2),
            }
        )
        (site.states / "ledger").mkdir()
        (site.states / "top.sls").write_text("base:\n  '*':\n    - ledger\n")
        (site.states / "ledger/ledger.conf").write_text(
            "listen {{ pillar.ledger.host }}:{{ pillar.ledger.port }}\npassword {{ pillar.ledger.password }}\n"
        )
        (site.states / "ledger/init.sls").write_text(
            text("""
            ledger-conf:
              file.managed:
                - name: OUT/{{ grains.id }}/{{ pillar.get('conf_name', 'ledger.conf') }}
                - source: salt://ledger/ledger.conf
                - template: jinja
                - makedirs: true
                - mode: '0600'
            """).replace("OUT", str(site.out))
        )
        site.start_master(
            minimum_auth_version=2,  # 3006.9 speaks version 2
            ext_pillar=[{"git": [f"master {site.repo.url}"]}],
            git_pillar_update_interval=2,
        )
        site.enrol(FLEET)
        yield site


@pytest.fixture
def newcomer(site, request):
    """A running minion whose key waits for acceptance."""
    name = "new-" + hashlib.sha256(request.node.name.encode()).hexdigest()[:6]
    site.launch(name, grains={"site": "quay"})
    site.await_log(name, KEY_IS_PENDING)
    yield name
    site.halt(name)


def on_fleet(site, *args):
    return site.salt("-L", ",".join(FLEET), *args)


def test_minions_of_every_release_answer(site):
    assert on_fleet(site, "test.ping") == dict.fromkeys(FLEET, True)
    assert site.salt("web-*", "test.version") == {"web-old": "3006.9", "web-lts": "3006.29"}
    assert site.salt("db-*", "test.version") == {"db-main": "3007.16", "db-next": "3008.4"}


def test_pillar_from_git_is_rendered_decrypted_and_given_only_to_whom_the_top_file_names(site):
    def ledger(host, port, roles, **more):
        own = {"host": f"{host}.example.invalid", "port": port, "roles": roles, **more}
        return {"motd": "calm seas", "ledger": {"tls": False, "password": SECRET, **own}}

    pillars = site.salt("-L", "web-old,web-lts,db-main", "pillar.items")
    pillars["db-next"] = site.on("db-next", "pillar.items", "unmask=True")  # 3008 masks by default
    assert pillars == {
        "web-old": ledger("web-old.quay", 8100, ["web"], workers=4),
        "web-lts": ledger("web-lts.quay", 8100, ["web", "proxy"], workers=4),
        "db-main": {**ledger("db-main.quay", 8100, ["db"]), "db_password": DB_SECRET},
        "db-next": ledger("db-next.ridge", 8200, ["db"]),
    }


def test_state_apply_writes_the_secret_and_a_second_run_changes_nothing(site):
    first = on_fleet(site, "state.apply", "ledger")
    for name, options in FLEET.items():
        place = options["grains"]["site"]
        port = {"quay": 8100, "ridge": 8200}[place]
        path = site.out / name / "ledger.conf"
        assert by_state_id(first[name])["ledger-conf"]["changes"]
        assert path.read_text() == f"listen {name}.{place}.example.invalid:{port}\npassword {SECRET}\n"
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    second = on_fleet(site, "state.apply")
    changes = {name: by_state_id(result)["ledger-conf"]["changes"] for name, result in second.items()}
    assert changes == dict.fromkeys(FLEET, {})


def test_dry_run_with_a_pillar_override_reports_and_writes_nothing(site):
    result = site.on("db-main", "state.apply", "test=True", 'pillar={"conf_name": "dry.conf"}')
    state = by_state_id(result)["ledger-conf"]
    assert state["result"] is None
    assert state["name"] == str(site.out / "db-main/dry.conf")
    assert not (site.out / "db-main/dry.conf").exists()


def test_pushed_pillar_commit_becomes_visible(site):
    def fresh():
        return site.on("db-main", "pillar.items").get("motd")

    try:
        site.repo.commit({"motd.sls": "motd: gale warning\n"})
        until(fresh, "gale warning")
        site.on("web-old", "saltutil.refresh_pillar")
        until(lambda: site.on("web-old", "pillar.get", "motd"), "gale warning")
    finally:
        site.repo.commit({"motd.sls": MOTD})
    until(fresh, "calm seas")


def test_broken_sls_gives_errors_stops_the_highstate_and_heals_with_the_fix(site):
    def errors():
        return site.on("web-lts", "pillar.items", code=None).get("_errors")

    message = "Rendering SLS 'motd' failed. Please see master log for details."
    try:
        site.repo.commit({"motd.sls": "motd: {{ no_such_variable }}\n"})
        until(errors, [message])
        result = site.on("web-lts", "state.apply", 'pillar={"conf_name": "broken.conf"}', code=1)
        assert result == ["Pillar failed to render with the following messages:", message]
        assert not (site.out / "web-lts/broken.conf").exists()
    finally:
        site.repo.commit({"motd.sls": MOTD})
    until(errors, None)
    by_state_id(site.on("web-lts", "state.apply", 'pillar={"conf_name": "healed.conf"}'))
    assert SECRET in (site.out / "web-lts/healed.conf").read_text()


def test_pending_key_shows_its_fingerprint_and_gets_no_jobs_until_accepted(site, newcomer):
    assert site.key_states(newcomer) == ["minions_pre"]
    own_fingerprint = site.salt_call(newcomer, "--local", "key.finger")
    assert site.key("-f", newcomer) == {"minions_pre": {newcomer: own_fingerprint}}
    assert site.salt(newcomer, "test.ping", code=2) == {}

    site.key("-y", "-a", newcomer)
    assert site.key_states(newcomer) == ["minions"]
    site.await_log(newcomer, MINION_IS_READY)
    site.await_answers(newcomer)
    assert site.on(newcomer, "pillar.get", "ledger:password") == SECRET


def test_rejected_minion_is_told_so_and_gets_no_jobs(site, newcomer):
    site.key("-y", "-r", newcomer)
    assert site.key_states(newcomer) == ["minions_rejected"]
    site.await_log(newcomer, "has rejected this minion's public key")
    assert site.salt(newcomer, "test.ping", code=2) == {}
    site.await_answers(*FLEET)


def test_deleted_minion_is_cut_off_and_has_to_ask_again(site, newcomer):
    site.key("-y", "-a", newcomer)
    site.await_log(newcomer, MINION_IS_READY)
    site.await_answers(newcomer)

    site.key("-y", "-d", newcomer)
    assert "minions" not in site.key_states(newcomer)
    assert site.salt(newcomer, "test.ping", code=2) == {}
    # The others carry on, and their traffic makes the deleted minion sign in again.
    until(lambda: site.answering(*FLEET) and site.key_states(newcomer), ["minions_pre"])
    site.await_answers(*FLEET)


def test_second_machine_with_a_taken_id_is_denied(site):
    before = site.key("-f", "db-main")["minions"]
    site.launch("clone", id="db-main", grains={"site": "cloned"})
    try:
        until(lambda: site.key_states("db-main"), ["minions", "minions_denied"])
        assert site.key("-f", "db-main")["minions"] == before
        assert site.on("db-main", "grains.get", "site") == "quay"
        assert MINION_IS_READY not in site.minion_log("clone")
    finally:
        site.halt("clone")


def test_minions_stay_up_through_a_master_restart(site):
    keys = site.key("-l", "accepted")
    site.restart_master()
    assert all(site.minions[name].process.poll() is None for name in FLEET)
    assert site.key("-l", "accepted") == keys
    results = on_fleet(site, "state.apply", 'pillar={"conf_name": "restarted.conf"}')
    for name in FLEET:
        by_state_id(results[name])
        assert SECRET in (site.out / name / "restarted.conf").read_text()
