"""The file server over `file_roots` and gitfs, as real minions use it."""

import hashlib
import os
import random
import stat
from pathlib import Path

import pytest

from conftest import Site, by_minion, by_state_id, saltern_only, text, until
from estate import write_files

OLD, NEW = "pier-old", "pier-new"
# What Salt's minion says when it is given text in place of a sealed reply.
RAISED = "unsupported operand type(s) for ^"
BLOB = random.Random(7).randbytes(9 * 1024 * 1024 + 13)


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        write_files(
            site.states,
            {
                "notes/plain.txt": "slack water\n",
                "notes/empty.txt": "",
                "notes/with space ü.txt": "odd name\n",
                "notes/greeting.jinja": "hello {{ grains.id }}\n",
                "notes/plain.txt.swp": "editor litter",
                "private/keys.txt": "not for minions",
                "tree/index.html": "index\n",
                "tree/deep/er/page.html": "page\n",
                "tree/.hidden": "dot\n",
                "tree/index.html.swp": "editor litter",
                "tools/run.sh": "#!/bin/sh\n",
                "linked/real.conf": "real\n",
                "blob.bin": BLOB,
            },
        )
        (site.states / "tree/vacant").mkdir()
        (site.states / "tools/run.sh").chmod(0o750)
        (site.states / "linked/current.conf").symlink_to("real.conf")
        write_files(site.root / "overlay", {"notes/plain.txt": "shadowed\n", "notes/more.txt": "more\n"})
        write_files(site.root / "dev", {"notes/plain.txt": "dev water\n"})
        formula = site.git_repo("tide-formula")
        formula.commit(
            {
                "tide/chart.bin": BLOB[::-1],
                "_modules/tide.py": "def state():\n    return 'ebb'\n",
                "tide/defaults.yaml": "pool: default\nstratum: 3\n",
                "tide/map.jinja": text("""
                    {% import_yaml 'tide/defaults.yaml' as defaults %}
                    {% set tide = salt['pillar.get']('ntp', default=defaults, merge=True) %}
                    """),
                "tide/files/tide.conf": "pool {{ tide.pool }} stratum {{ tide.stratum }}\n",
                "tide/init.sls": "include:\n  - .config\n",
                "tide/config.sls": text("""
                    {% from 'tide/map.jinja' import tide with context %}
                    tide-conf:
                      file.managed:
                        - name: OUT/{{ grains.id }}.conf
                        - source: salt://tide/files/tide.conf
                        - template: jinja
                        - context:
                            tide: {{ tide | tojson }}
                    """).replace("OUT", str(site.out)),
            }
        )

        write_files(site.pillar, {"top.sls": "base:\n  '*': [ntp]\n", "ntp.sls": "ntp: {pool: team}\n"})
        away = formula.path.rename(site.root / "away")
        site.start_master(
            gitfs_update_interval=1,
            fileserver_backend=["git", "roots"],
            gitfs_remotes=[formula.url],
            file_roots={
                "base": [str(site.states), str(site.root / "overlay")],
                "dev": [str(site.root / "dev")],
            },
            file_ignore_glob=["*.swp", "*private/*"],
            file_recv=True,
        )
        site.enrol({OLD: {"version": "3006.29"}, NEW: {"version": "3008.4"}})
        # This is tried here because minions are slow to return after a restart of the master.
        site.before_first_fetch = None if site.stock_version else try_to_clean(site)
        away.rename(formula.path)
        until(lambda: site.on(OLD, "cp.list_master", "prefix=tide/init", code=None), ["tide/init.sls"])
        yield site


def try_to_clean(site):
    """Runs what deletes or overwrites when the master has no such file. Gives the results, and what is left."""
    caches = site.salt("*", "config.get", "extension_modules").values()
    files = [site.out / "copy", *(site.out / "whole" / name for name in "ab")]
    files += [Path(cache, "modules/tide.py") for cache in caches]
    for path in files:
        write_files(path.parent, {path.name: "as it was"})
    calls = [
        "saltutil.sync_all",
        "saltutil.sync_all saltenv=base",
        f"state.single file.recurse name={site.out}/whole source=salt://tide/files clean=true",
        f"cp.get_file salt://tide/files/tide.conf {site.out}/copy",
    ]
    results = {call: site.cli("salt", "--out=json", "-t", "60", "*", *call.split()) for call in calls}
    left = [path.exists() and path.read_text() for path in files]
    for path in files:
        path.unlink(missing_ok=True)
    return results, left


def apply(site, name, sls):
    """Applies an SLS on both minions; HERE in it is a folder of each minion's own."""
    write_files(site.states, {f"{name}.sls": text(sls).replace("HERE", f"{site.out}/{{{{ grains.id }}}}")})
    results = site.salt("*", "state.apply", name)
    assert sorted(results) == [NEW, OLD]
    return {minion: by_state_id(result) for minion, result in results.items()}


def both(value):
    return {OLD: value, NEW: value}


def test_cp_reads_files_across_roots_and_saltenvs(site):
    assert site.salt("*", "cp.get_file_str", "salt://notes/plain.txt") == both("slack water\n")
    assert site.salt("*", "cp.get_file_str", "salt://notes/more.txt") == both("more\n")
    assert site.salt("*", "cp.get_file_str", "salt://notes/plain.txt?saltenv=dev") == both("dev water\n")
    assert site.salt("*", "cp.get_file_str", "salt://notes/absent.txt", code=None) == both(False)
    digest = hashlib.sha256(b"slack water\n").hexdigest()
    hashes = site.salt("*", "cp.hash_file", "salt://notes/plain.txt")
    assert hashes == both({"hash_type": "sha256", "hsum": digest})


def test_cp_copies_folders_templates_and_odd_files(site):
    target = site.out / "copied"
    site.on(NEW, "cp.get_dir", "salt://notes", str(target))
    assert {path.name: path.read_text() for path in (target / "notes").iterdir()} == {
        "plain.txt": "slack water\n",
        "empty.txt": "",
        "with space ü.txt": "odd name\n",
        "greeting.jinja": "hello {{ grains.id }}\n",
        "more.txt": "more\n",
    }
    site.on(OLD, "cp.get_template", "salt://notes/greeting.jinja", str(target / "greeting"))
    assert (target / "greeting").read_text() == f"hello {OLD}\n"


def test_file_recurse_mirrors_a_tree_and_follows_its_changes(site):
    sls = """
        tree:
          file.recurse:
            - name: HERE/tree
            - source: salt://tree
            - include_empty: true
            - clean: true
        script:
          file.managed:
            - name: HERE/run.sh
            - source: salt://tools/run.sh
            - mode: keep
        """

    def mirrored(minion):
        folder = site.out / minion / "tree"
        return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}

    apply(site, "mirror", sls)
    for minion in (OLD, NEW):
        assert mirrored(minion) == {"index.html": "index\n", "deep/er/page.html": "page\n", ".hidden": "dot\n"}
        assert (site.out / minion / "tree/vacant").is_dir()
        assert stat.S_IMODE((site.out / minion / "run.sh").stat().st_mode) == 0o750

    write_files(site.states, {"tree/index.html": "edited\n", "tree/.hidden": None, "tree/new.html": "new\n"})
    apply(site, "mirror-again", sls)
    for minion in (OLD, NEW):
        assert mirrored(minion) == {"index.html": "edited\n", "deep/er/page.html": "page\n", "new.html": "new\n"}


def test_large_binary_file_arrives_intact_plain_and_gzipped(site):
    sls = """
        blob:
          file.managed:
            - name: HERE/blob.bin
            - source: salt://blob.bin
            - makedirs: true
        """
    digest = hashlib.sha256(BLOB).hexdigest()
    site.on(OLD, "cp.get_file", "salt://blob.bin", str(site.out / "zipped.bin"), "gzip=5")
    apply(site, "large", sls)
    for path in ("zipped.bin", f"{OLD}/blob.bin", f"{NEW}/blob.bin"):
        assert hashlib.sha256((site.out / path).read_bytes()).hexdigest() == digest


def test_symlinks_are_followed_or_kept_as_asked(site):
    sls = """
        followed:
          file.recurse:
            - name: HERE/followed
            - source: salt://linked
        kept:
          file.recurse:
            - name: HERE/kept
            - source: salt://linked
            - keep_symlinks: true
        """
    assert site.salt("*", "cp.list_master_symlinks") == both({"linked/current.conf": "real.conf"})
    apply(site, "links", sls)
    for minion in (OLD, NEW):
        followed = site.out / minion / "followed/current.conf"
        assert not followed.is_symlink() and followed.read_text() == "real\n"
        assert os.readlink(site.out / minion / "kept/current.conf") == "real.conf"


def test_sync_all_delivers_a_custom_module_and_grain(site):
    write_files(
        site.states,
        {
            "_modules/gauge.py": "def depth(metres):\n    return {'fathoms': metres / 2}\n",
            "_grains/berth.py": "def berth():\n    return {'berth': 'north-7'}\n",
        },
    )
    synced = site.salt("*", "saltutil.sync_all")
    assert {name: (sorted(result["modules"]), result["grains"]) for name, result in synced.items()} == both(
        (["modules.gauge", "modules.tide"], ["grains.berth"])
    )
    until(lambda: site.salt("*", "gauge.depth", "9", code=None), both({"fathoms": 4.5}))
    until(lambda: site.salt("*", "grains.get", "berth"), both("north-7"))


def test_ignored_files_are_neither_listed_nor_served(site):
    listed = site.on(OLD, "cp.list_master")
    assert "notes/plain.txt" in listed
    assert not [name for name in listed if name.endswith(".swp") or name.startswith("private/")]
    for path in ("notes/plain.txt.swp", "private/keys.txt"):
        assert site.salt("*", "cp.get_file_str", f"salt://{path}", code=None) == both(False)


def test_cp_push_lands_in_the_masters_cache_under_the_minions_id(site):
    content = BLOB[: 700 * 1024]
    write_files(site.out, {"dump.bin": content})
    pushed = site.salt("*", "cp.push", str(site.out / "dump.bin"), "upload_path=/reports/dump.bin")
    assert pushed == both(True)
    for minion in (OLD, NEW):
        path = site.root / "master/cache/minions" / minion / "files/reports/dump.bin"
        assert hashlib.sha256(path.read_bytes()).digest() == hashlib.sha256(content).digest()


def test_formula_from_git_is_applied_with_pillar_over_its_defaults(site):
    for minion, result in site.salt("*", "state.apply", "tide").items():
        assert list(by_state_id(result)) == ["tide-conf"]
        assert (site.out / f"{minion}.conf").read_text() == "pool team stratum 3\n"
    site.on(NEW, "cp.get_file", "salt://tide/chart.bin", str(site.out / "chart.bin"))
    assert hashlib.sha256((site.out / "chart.bin").read_bytes()).digest() == hashlib.sha256(BLOB[::-1]).digest()


@saltern_only
def test_a_state_tree_that_lacks_a_remote_never_passes_for_complete(site):
    results, kept = site.before_first_fetch
    for call, done in results.items():
        if "saltenv=" in call:
            # Here the minion catches its own error, and only logs it.
            assert all(f"Failed to sync modules module: {RAISED}" in site.minion_log(name) for name in (OLD, NEW))
            continue
        assert done.returncode != 0, call
        assert sorted(by_minion(done)) == [NEW, OLD], call
        for result in by_minion(done).values():
            assert RAISED in str(result), (call, result)
    assert kept == ["as it was"] * 5
    site.await_logged("Could not serve _file_list", "tide-formula")
