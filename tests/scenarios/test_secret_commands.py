"""`master secret`, beside GnuPG and stock Salt."""

import json
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, json_documents, saltern_only, yaml_block
from estate import GpgHome, write_files

pytestmark = saltern_only

RECIPES = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
MESSAGE = re.compile(rb"-----BEGIN PGP MESSAGE-----.*?-----END PGP MESSAGE-----", re.S)


@pytest.fixture
def site():
    with Site() as site:
        site.gpg()
        site.write_config()
        yield site


def encrypt(site, secret, *args, config=None):
    argv = [site.master_kind, "-c", config or site.conf_dir, "secret", "encrypt", *args]
    return subprocess.run(argv, input=secret, capture_output=True, text=True, timeout=PATIENCE, check=False)


def listed(site, *args):
    return json.loads(site.command("secret", "list", "--out", "json", *args).stdout)["secrets"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_gnupg_and_salt_open_what_is_encrypted(site):
    secret = "two\nlines é"
    assert site.gpg_home.gpg("--decrypt", stdin=encrypt(site, secret).stdout) == secret
    block = encrypt(site, secret, "--yaml", "on").stdout
    write_files(site.pillar, {"top.sls": "base: {'*': [a]}", "a.sls": f"#!yaml|gpg\n{block}"})
    by_salt = site.stock("salt-run", "--out=json", "pillar.show_pillar", "web")
    assert json_documents(by_salt.stdout)[-1] == {"on": secret}
    assert json.loads(site.master_command("pillar", "render", "web", "--out", "json")) == {"on": secret}
    empty = encrypt(site, "")
    assert (empty.returncode, empty.stdout) == (2, "") and "empty" in empty.stderr


@pytest.mark.parametrize("algorithm", ["rsa2048", "future-default"])
def test_a_public_key_needs_no_master(site, algorithm):
    home = site.gpg_home
    home.gpg("--passphrase", "", "--quick-gen-key", "other", algorithm, "default" if "-" in algorithm else "encr")
    write_files(site.out, {"key.asc": home.gpg("--armor", "--export", "other")})
    done = encrypt(site, "hunter2", "--public-key", site.out / "key.asc", config="/nowhere")
    assert home.gpg("--decrypt", stdin=done.stdout) == "hunter2"


def test_the_recipe_for_a_new_key_changes_only_the_messages(site):
    message = site.gpg_home.encrypt
    in_quotes = json.dumps(message("quoted"))
    files = {
        "top.sls": "base: {'*': [a, b]}",
        "a.sls": f"#!yaml|gpg\n# é\nx:\n  one: {yaml_block(message('1'), 4)}  two: {in_quotes}",
        "b.sls": f"#!yaml|gpg\nthree: {yaml_block(message('3'), 2)}".replace("\n", "\r\n"),
    }
    write_files(site.pillar, files)
    copy = site.out / "pillar"
    write_files(copy, files)
    (copy / "a.sls").chmod(0o640)
    write_files(site.out, {"grains": "id: web"})
    before = contents(copy)
    (recipe,) = re.findall(r"```sh\n(gpg --homedir.*?)```", RECIPES, re.S)
    recipe = recipe.replace("/etc/salt/gpgkeys", str(site.gpg_home.path)).replace("~/", f"{site.out}/")
    recipe = recipe.replace("pillar diff", f"pillar diff --grains {site.out}/grains")
    subprocess.run(["bash", "-ec", recipe.replace("master ", shlex.join(site.master_argv("")) + " ")], check=True)

    after = contents(copy)
    assert {path: MESSAGE.sub(b"", it) for path, it in after.items()} == {
        path: MESSAGE.sub(b"", it) for path, it in before.items()
    }
    assert (copy / "a.sls").stat().st_mode & 0o777 == 0o640
    old, new = listed(site), listed(site, "--dir", str(copy))
    assert [(Path(it["path"]).name, it["line"], it["opens"]) for it in old[:1]] == [("a.sls", 5, True)]
    (key,) = {key for it in new for key in it["recipients"]}
    assert len(new) == 3 and key in site.gpg_home.gpg("--list-keys", "--with-colons", "salt-2027")
    site.master_command("secret", "rekey", "--dir", str(copy), "--to", key)
    assert contents(copy) == after


def test_the_list_has_every_source_or_names_it(site):
    message = site.gpg_home.encrypt("1")
    write_files(site.out, {"stack/stack.cfg": "x.yml", "stack/x.yml": message, "tree/hosts/web/word": message})
    sources = [{"stack": f"{site.out}/stack/stack.cfg"}, {"file_tree": {"root_dir": f"{site.out}/tree"}}]
    site.config["ext_pillar"] = [*sources, {"cmd_yaml": "true"}, {"gpg": {}}]
    site.write_config()
    assert [Path(it["path"]).name for it in listed(site)] == ["x.yml", "word"]
    shown = site.master_command("secret", "list")
    assert "NOT SEARCHED: ext_pillar: cmd_yaml" in shown and "NOT SEARCHED: orchestrations" in shown


def test_a_message_within_a_message_is_listed_and_not_left_on_the_old_key(site):
    inner = site.gpg_home.encrypt("1")
    write_files(site.pillar, {"a.sls": "#!gpg|yaml|gpg\n" + site.gpg_home.encrypt(f"a: {json.dumps(inner)}")})
    assert [(it["line"], it["opens"]) for it in listed(site)] == [(2, True)] * 2
    site.gpg_home.gpg("--passphrase", "", "--quick-gen-key", "newer", "rsa2048", "encr")
    done = site.command("secret", "rekey", "--dir", str(site.pillar), "--to", "newer")
    assert done.returncode == 2 and "a.sls:2: it holds other messages" in done.stderr


@pytest.mark.parametrize("moment", ["drafts", "renames"])
def test_an_interrupted_rekey_changes_all_files_or_none(site, moment):
    message = site.gpg_home.encrypt("1")
    site.gpg_home.gpg("--passphrase", "", "--quick-gen-key", "newer", "future-default", "default")
    write_files(site.pillar, {f"{number:03}.sls": message for number in range(300)})
    with open(site.pillar / "image.bin", "wb") as unrelated:
        unrelated.truncate(33 << 20)
    argv = [site.master_kind, "-c", site.conf_dir, "secret", "rekey", "--dir", site.pillar, "--to", "newer"]
    has_begun = {
        "drafts": lambda: any(site.pillar.glob(".rekey-*")),
        "renames": lambda: (site.pillar / "000.sls").read_text() != message,
    }[moment]
    with subprocess.Popen(argv) as rekey:
        while rekey.poll() is None and not has_begun():
            pass
        rekey.send_signal(signal.SIGINT)
    changed = {path.read_text() != message for path in site.pillar.glob("*.sls")}
    assert len(changed) == 1 and not any(site.pillar.glob(".rekey-*"))
    assert moment == "drafts" or changed == {True}


def test_one_secret_that_does_not_open_leaves_every_file_as_it_was(site):
    stranger = GpgHome(site.out / "stranger")
    site.cleanups.append(stranger.stop_agent)
    site.gpg_home.gpg("--passphrase", "", "--quick-gen-key", "newer", "rsa2048", "encr")
    write_files(site.pillar, {"a.sls": site.gpg_home.encrypt("1"), "z.sls": "\n" + stranger.encrypt("2")})
    before = contents(site.pillar)
    done = site.command("secret", "rekey", "--dir", str(site.pillar), "--to", "newer")
    assert done.returncode == 2 and "z.sls:2" in done.stderr and contents(site.pillar) == before
    assert [it["opens"] for it in listed(site)] == [True, False]
    assert site.command("secret", "list").returncode == 1
