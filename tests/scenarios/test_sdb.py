"""Options with `sdb://` values: resolved by the site's Python, or an error for whatever uses them."""

import pytest

from conftest import saltern_only
from peer import Peer
from python_site import PythonSite, pillar_of

CODE = {
    "sdb/drawer.py": """
        def get(key, profile=None):
            if key == "jammed":
                raise OSError("the drawer is jammed")
            return {"port": 5432, "branch": "master", "absent": None}.get(key, key.upper())
        """,
    "modules/peek.py": """
        def option(name):
            return "dsn=" + str(__opts__[name]["password"])
        """,
}
USES = [
    "opts['db']['password']",
    "opts.get('db', {}).get('password', 'none')",
    "opts.db.password | default('none')",
    "opts.db.password is string",
    "opts.db | json",
    "'%s' % [opts.db]",
    "opts.db.values() | map('default', 'none') | list",
    "opts.db.values() | select('string') | list",
    "salt['config.get']('db:password')",
    "salt['config.get']('db:password:part', 'no part of KEY')",
    "salt['config.option']('db')",
    "salt['config.items']()['db']['password']",
    "salt['config.dot_vals']('db')['db.password']",
]


def prepare(site, uri):
    site.add_code(CODE)
    site.serve({f"use{number}.sls": f"got: |\n  {{{{ {use} }}}}\n" for number, use in enumerate(USES)})
    site.serve({"other.sls": "got: {{ opts.desk.driver }}", "python.sls": "got: {{ salt['peek.option']('db') }}"})
    site.config.update({"desk": {"driver": "drawer"}, "db": {"password": uri}, "db.password": uri})
    site.config["pillar_safe_render_error"] = False


def test_values_are_resolved_at_any_depth_and_in_options_that_the_master_reads():
    with PythonSite() as site:
        prepare(site, "sdb://desk/key")
        repo = site.git_repo("pillar")
        repo.commit({"top.sls": "base: {'*': [a]}", "a.sls": "listed: {{ opts.listed | json }}"})
        sources = [{"git": [{f"__env__ {repo.url}": [{"base": "sdb://desk/branch"}]}]}]
        site.start(ext_pillar=sources, listed=[{"port": "sdb://desk/port"}, "sdb://desk/absent"])
        ann = Peer(site, "ann").enrolled()
        assert pillar_of(ann, "python") == {"got": "dsn=KEY", "listed": [{"port": 5432}, None]}
        for number, use in enumerate(USES):
            assert ("True" if "is string" in use else "KEY") in pillar_of(ann, f"use{number}")["got"], use
        assert site.runner("config.get", "db:password") == "KEY"


@saltern_only
@pytest.mark.parametrize(
    ("uri", "cause"),
    [("desk/key", "saltern: python"), ("desk/jammed", "the drawer is jammed"), ("attic/key", "no such profile")],
)
def test_a_value_that_is_not_resolved_fails_only_what_uses_it(uri, cause):
    has_python = cause != "saltern: python"
    with PythonSite() as site:
        prepare(site, f"sdb://{uri}")
        site.start() if has_python else site.start_master()
        site.await_logged(f"sdb://{uri}", cause)
        ann = Peer(site, "ann").enrolled()
        assert pillar_of(ann, "other") == {"got": "drawer"}
        for sls in [f"use{number}" for number in range(len(USES))] + ["python"] * has_python:
            pillar = pillar_of(ann, sls)
            assert "got" not in pillar and cause in pillar["_errors"][0], sls
        assert site.cli("salt-run", "config.get", "db").returncode

        site.config["pillar_opts"] = True
        site.write_config()
        site.master_command("reload")
        assert cause in pillar_of(ann, "other")["_errors"][0]

        site.config["ext_pillar"] = [
            {"git": [{"master https://127.0.0.1/p": [{"user": "u"}, {"password": f"sdb://{uri}"}]}]}
        ]
        site.write_config()
        refusal = site.command("reload")
        assert refusal.returncode == 1 and "ext_pillar" in refusal.stderr and cause in refusal.stderr
