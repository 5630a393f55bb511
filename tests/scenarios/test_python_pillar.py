"""Python within a pillar, under each release of Salt. `MASTER=stock:VERSION` shows that Salt gives the same."""

import json
import os

import pytest

from conftest import saltern_only, text, until
from peer import Peer
from python_site import PythonSite, pillar_of

CODE = {
    "modules/probe.py": """
        import ipaddress

        SEEN = []

        def context():
            return [__grains__["id"], __grains__["rack"], __opts__["site_name"], __salt__["grains.get"]("rack")]

        def shapes():
            return {"pair": (1, 2), "set": {3}, "bytes": b"raw", "big": 2**70, 4: None}

        def kinds(*args):
            return [type(arg).__name__ for arg in args]

        def enrich(data, **more):
            data["inner"].update(more)

        def remember():
            SEEN.append(__grains__["id"])
            __context__.setdefault("seen", []).append(__grains__["id"])
            return [SEEN, __context__["seen"]]

        def default():
            return __salt__["pillar.get"]("absent", "plain")

        def mark():
            __grains__["marked"] = "by a module"

        def address():
            return ipaddress.ip_address("10.0.0.1") + 1

        def racks():
            return {name: it["rack"] for name, it in __salt__["saltutil.runner"]("cache.grains", tgt="bob").items()}

        def helped():
            return __utils__["helper.double"](__grains__["rack"])
        """,
    "modules/by_grain.py": """
        def __virtual__():
            return "choosy" if __grains__.get("rack") == 1 else (False, "only for rack 1")

        def yes():
            return True
        """,
    "modules/hashutil.py": """
        def md5_digest(text):
            return "the site's own"
        """,
    "utils/helper.py": """
        def double(number):
            return 2 * number
        """,
    "sdb/drawer.py": """
        def get(key, profile=None):
            return key.upper()
        """,
    "renderers/shout.py": """
        import io

        def render(data, saltenv="base", sls="", argline="", **kwargs):
            return io.StringIO(data.read().replace("NAME", f"{argline}-{sls}-{__grains__['rack']}"))
        """,
    "pillar/marker.py": """
        def ext_pillar(minion_id, pillar, word, extra_minion_data=None):
            if "early" in pillar:
                return {"seen": __salt__["pillar.get"]("early", "nothing")}
            if "marked" in pillar:
                pillar["marked"]["in_place"] = minion_id
                return {"marked": {"word": word, "extra": extra_minion_data, "rack": __grains__["rack"]}}
        """,
}
FILES = {
    "context.sls": "context: {{ salt['probe.context']() | json }}\nhelped: {{ salt.probe.helped() }}\n",
    "shapes.sls": """
        {% set shapes = salt['probe.shapes']() %}
        printed: {{ shapes | string | json }}
        decoded: {{ shapes['bytes'].decode() }}
        kinds: {{ salt['probe.kinds']((1,), [1], 'a'.encode(), 2**70, none, 1.5) | json }}
        {% set inner = {'a': 1} %}
        {% do salt['probe.enrich']({'inner': inner}, b=2) %}
        changed: {{ inner | json }}
        """,
    "remember.sls": "{% do salt['probe.remember']() %}\nseen: {{ salt['probe.remember']() | json }}\n",
    "present.sls": "present: {{ ['choosy.yes' in salt, salt['probe.none'] is defined, 'test.echo' in salt] | json }}\n",
    "salts.sls": """
        echo: {{ salt['test.echo']('hi') }}
        own: {{ salt['hashutil.md5_digest']('x') }}
        text: {{ tplpath | is_text_file }}
        ini: {{ salt['slsutil.serialize']('configparser', {'a': {'b': 1}}) | trim | json }}
        """,
    "shouted.sls": "#!jinja|shout loud|yaml\nshouted: NAME-{{ 1 + 1 }}\n",
    "includer.sls": "include:\n  - json:\n      defaults: {flavour: plain}\n",
    "json.sls": """
        #!py
        import json

        def run():
            return {"py": [json.dumps(flavour), __sls__, __env__, __salt__["probe.context"]()[1]]}
        """,
    "early.sls": "early: bird\ndefault: {{ salt['probe.default']() }}\n",
    "marking.sls": """
        #!py
        def run():
            __grains__["marked"] = "by a file"
            __salt__["probe.mark"]()
            return {}
        """,
    "marks.sls": "marks: [{{ grains['marked'] }}, {{ salt['grains.get']('marked') }}]\n",
    "looked_up.sls": "at: {{ salt['probe.address']() }}\nlogin: {{ salt['config.get']('login') | json }}\n",
    "racks.sls": "racks: {{ salt['probe.racks']() | json }}\n",
    "marked.sls": "marked: {first: true}\n",
}
IN_GIT = {
    "top.sls": "base:\n  'git:true':\n    - match: grain\n    - hosts\n",
    "hosts/list.txt": "one two",
    "hosts/init.sls": text("""
        #!py
        import pathlib

        def run():
            return {"hosts": pathlib.Path(__file__).with_name(__grains__.get("file", "list.txt")).read_text().split()}
        """),
}
RELEASES = ["3006.9", "3006.29", "3007.16", "3008.4"]
if os.environ.get("MASTER", "").startswith("stock:"):
    RELEASES = [os.environ["MASTER"].removeprefix("stock:")]


@pytest.fixture(scope="module", params=RELEASES)
def site(request):
    with PythonSite() as site:
        site.add_code(CODE)
        site.serve(FILES)
        repo = site.git_repo("pillar")
        repo.commit(IN_GIT)
        sources = [{"git": [f"master {repo.url}"]}, {"marker": "ebb"}]
        site.config.update(desk={"driver": "drawer"}, login={"password": "sdb://desk/key"})
        site.start(version=request.param, site_name="harbour", ext_pillar=sources)
        site.release = request.param
        site.ann, site.bob = Peer(site, "ann").enrolled(), Peer(site, "bob").enrolled()
        yield site


def test_a_module_sees_the_minions_grains_and_the_masters_options(site):
    for peer, rack in [(site.ann, 1), (site.bob, 2)] * 2:
        expected = {"context": [peer.id, rack, "harbour", rack], "helped": 2 * rack}
        assert pillar_of(peer, "context", rack=rack) == expected


def test_values_keep_their_types_and_changes_in_place_show(site):
    assert pillar_of(site.ann, "shapes", rack=1) == {
        "printed": "{'pair': (1, 2), 'set': {3}, 'bytes': b'raw', 'big': 1180591620717411303424, 4: None}",
        "decoded": "raw",
        "kinds": ["tuple", "list", "bytes", "int", "NoneType", "float"],
        "changed": {"a": 1, "b": 2},
    }


def test_a_modules_state_lasts_for_one_render(site):
    for peer in [site.ann, site.bob] * 2:
        assert pillar_of(peer, "remember", rack=1) == {"seen": [[peer.id] * 2] * 2}


def test_whether_a_function_exists_may_depend_on_the_minion(site):
    for rack in (1, 2, 1):
        assert pillar_of(site.ann, "present", rack=rack) == {"present": [rack == 1, False, True]}


def test_salts_other_functions_and_filters_and_a_module_in_place_of_a_built_in_one(site):
    expected = {"echo": "hi", "own": "the site's own", "text": True, "ini": "[a]\nb = 1"}
    assert pillar_of(site.ann, "salts", rack=1) == expected


def test_other_renderers_join_the_pipeline(site):
    for _ in range(2):
        expected = {"shouted": "loud-shouted-3-2", "py": ['"plain"', "json", "base", 3]}
        assert pillar_of(site.ann, "shouted", "includer", rack=3) == expected
    assert site.stock_version or not list(site.pillar.rglob("__pycache__"))


def test_a_source_gets_the_pillar_so_far_and_extra_minion_data(site):
    found = site.bob.pillar(grains={"id": "bob", "sls": ["marked"], "rack": 5}, extra_minion_data={"tide": "low"})
    assert found == {"marked": {"first": True, "in_place": "bob", "word": "ebb", "extra": {"tide": "low"}, "rack": 5}}


def test_pillar_get_gives_plain_values_and_a_source_sees_the_files_as_its_salt_shows_them(site):
    seen = "bird" if site.release >= "3008" else "nothing"
    assert pillar_of(site.ann, "early", rack=1) == {"early": "bird", "default": "plain", "seen": seen}


def test_what_python_changes_in_the_grains_later_templates_see(site):
    assert pillar_of(site.ann, "marking", "marks", rack=1) == {"marks": ["by a file", "by a module"]}


def test_an_address_prints_and_sdb_is_resolved_at_any_depth(site):
    assert pillar_of(site.ann, "looked_up", rack=1) == {"at": "10.0.0.2", "login": {"password": "KEY"}}


def test_salts_runners_read_the_minion_data_cache(site):
    pillar_of(site.bob, rack=9)
    until(lambda: pillar_of(site.ann, "racks", rack=1), {"racks": {"bob": 9}})


def test_python_in_git_reads_the_files_beside_it(site):
    assert pillar_of(site.ann, git=True) == {"hosts": ["one", "two"]}


@saltern_only
def test_a_fault_in_git_is_told_by_the_repositorys_paths(site):
    assert "_errors" in pillar_of(site.ann, git=True, file="none.txt")
    site.await_logged("hosts/init.sls:5: FileNotFoundError", "'hosts/none.txt'")


@saltern_only
def test_check_and_explain_list_the_calls(site):
    grains = site.root / "grains.json"
    grains.write_text(json.dumps({"id": "ann", "sls": ["context", "includer"], "rack": 1}))
    checked = json.loads(site.master_command("check", "--grains", str(grains), "--out", "json"))
    found = {finding["cause"].replace(str(site.pillar), ""): finding["minions"] for finding in checked["python"]}
    assert sorted(cause for cause, minions in found.items() if minions) == [
        "/context.sls:1: the function probe.context runs in Python",
        "/context.sls:2: the function probe.helped runs in Python",
        "/json.sls:1: the renderer py runs in Python",
    ]
    for use in ("ext_pillar: marker", "salts.sls:3: the filter is_text_file", "hosts/init.sls:1: the renderer py"):
        assert any(cause.endswith(f"{use} runs in Python") for cause in found)
    explained = json.loads(site.master_command("pillar", "explain", "ann", "--grains", str(grains), "--out", "json"))
    assert {"function probe.context", "renderer py", "ext_pillar marker"} <= {
        call["call"] for call in explained["python"] if call["milliseconds"] > 0
    }
