"""Options that real sites set: barred modules, locked keys, rights from Python, and the log's formats."""

import re
import socket
import subprocess
from pathlib import Path

import pytest

from conftest import PATIENCE, Site, saltern_only, until
from estate import write_files
from peer import Bus, Link, Peer, in_clear
from python_site import PythonSite, pillar_of
from swarm import unpack

pytestmark = saltern_only

RIGHTS = """
    import json

    def acl(username, **kwargs):
        return json.load(open(__opts__["rights.file"])).get(username)
"""
WIDENING = """
    def auth(username, password):
        return password == "right"

    def process_acl(auth_list, opts=None):
        return [entry.replace("ping", "echo") for entry in auth_list]
"""


def test_an_auth_event_has_the_autosign_grains_for_the_listed_outcomes():
    with Site() as site:
        site.start_master(auth_events_autosign_grains=["pend"])
        with Bus(site) as bus:
            peer = Peer(site, "web")
            peer.sign_in(autosign_grains={"uuid": "7"})
            site.key("-y", "-a", "web")
            peer.sign_in(autosign_grains={"uuid": "7"})
            events = [(data["act"], data.get("autosign_grains")) for tag, data in bus.events() if tag == "salt/auth"]
        assert events == [("pend", {"uuid": "7"}), ("accept", None)]


def test_barred_modules_are_not_there_for_templates_runners_or_python():
    with PythonSite() as site:
        has = "{% for name in ['cmd.run', 'hashutil.md5_digest', 'test.echo', 'grains.get', 'key.finger'] %}"
        site.serve(
            {"has.sls": has + "{{ name }}: {{ name in salt }}\n{% endfor %}", "run.sls": "{{ salt['cmd.run']('id') }}"}
        )
        site.start(
            disable_modules=["cmdmod", "test"],
            whitelist_modules=["cmd", "grains", "test", "key"],
            disable_runners=["manage"],
            disable_pillars=["cmd_yaml"],
            ext_pillar=[{"cmd_yaml": "echo 'from_source: 1'"}],
        )
        ann = Peer(site, "ann").enrolled()
        assert [name for name, is_there in pillar_of(ann, "has").items() if is_there] == ["grains.get", "key.finger"]
        assert "_errors" in pillar_of(ann, "run")
        site.await_logged("because of the option disable_modules", "because of the option disable_pillars")
        assert "because of the option disable_runners" in site.command("run", "manage.up").stderr


def test_keys_with_a_passphrase_are_made_and_opened():
    with Site() as site:
        site.start_master(key_pass="one secret", signing_key_pass="another", master_sign_pubkey=True)
        for name, passphrase in (("master", "one secret"), ("master_sign", "another")):
            opens = ["openssl", "rsa", "-noout", "-in", Path(site.config["pki_dir"], f"{name}.pem"), "-passin"]
            codes = [
                subprocess.run([*opens, f"pass:{given}"], capture_output=True, check=False).returncode
                for given in (passphrase, "wrong")
            ]
            assert codes == [0, 1]
        site.stop_master()
        site.start_master()
        assert Peer(site, "ann").enrolled().pillar() == {}
        site.stop_master()
        site.config["key_pass"] = "wrong"
        site.write_config()
        assert "key_pass (for the signing key, signing_key_pass) is missing or wrong" in site.command().stderr


def test_rights_come_from_a_module_or_through_process_acl_and_follow_their_source():
    with PythonSite() as site:
        site.add_code({"auth/rights.py": RIGHTS, "auth/widening.py": WIDENING})
        write_files(site.root, {"rights.json": '{"ann": ["test.version"]}'})
        site.config["rights.file"] = str(site.root / "rights.json")
        written = {"sharedsecret": {"*": ["test.ping"]}, "widening": {"*": ["test.ping"]}}
        site.start(eauth_acl_module="rights", sharedsecret="right", external_auth=written)
        Peer(site, "web").enrolled()

        def token_of(user, eauth):
            return in_clear(site, cmd="mk_token", username=user, password="right", eauth=eauth)["token"]

        def granted(token):
            job = {
                "cmd": "publish",
                "tgt": "web",
                "arg": [],
                "ret": "",
                "jid": "",
                "user": "x",
                "kwargs": {"token": token},
            }
            return [name for name in ("ping", "echo", "version") if "load" in in_clear(site, fun=f"test.{name}", **job)]

        tokens = [token_of("ann", "sharedsecret"), token_of("bob", "sharedsecret"), token_of("bob", "widening")]
        assert [granted(token) for token in tokens] == [["version"], ["ping"], ["echo"]]
        # A reload has them asked for at once, as they are every 30 s anyway.
        for source, rights in (('{"ann": ["test.echo"]}', ["echo"]), ("damaged", [])):
            write_files(site.root, {"rights.json": source})
            site.master_command("reload")
            until(lambda: granted(tokens[0]), rights)
        site.await_logged("give no rights for now")
        # The rights of the login do not come back.
        site.master_command("reload")
        assert granted(tokens[0]) == []


@pytest.mark.parametrize("scheme", ["file", "udp", "tcp"])
def test_the_log_has_the_sites_formats_and_goes_to_syslog(scheme):
    kinds = {"file": (socket.AF_UNIX, socket.SOCK_DGRAM), "udp": (socket.AF_INET, socket.SOCK_DGRAM), "tcp": ()}
    with Site() as site, socket.socket(*kinds[scheme]) as syslog:
        syslog.settimeout(PATIENCE)
        syslog.bind(str(site.root / "log.sock") if scheme == "file" else ("127.0.0.1", 0))
        address = syslog.getsockname() if scheme == "file" else "{}:{}".format(*syslog.getsockname())
        if scheme == "tcp":
            syslog.listen()
        site.start_master(
            log_file=f"{scheme}://{address}/LOG_LOCAL0",
            log_fmt_logfile="%(asctime)s,%(msecs)03.0f %(bracketlevel)s %(message).20s|%(process)d 100%%",
            log_datefmt_logfile="%Y",
            log_fmt_console="<%(levelname)9s> %(colormsg)s",
            peer=True,
        )
        with syslog.accept()[0] if scheme == "tcp" else syslog as source:
            line = source.recv(1000).decode().split("\0")[0]
        assert re.fullmatch(rf"<132>\d{{4}},\d{{3}} \[WARNING \] .{{20}}\|{site.master.pid} 100%", line)
        assert re.match(r"<  WARNING> \S+ peer must be a mapping", site.log())


def test_minions_are_pinged_after_a_rotation():
    with Site() as site:
        site.start_master(ping_on_rotate=True)
        ann, _ = (Peer(site, name).enrolled() for name in ("ann", "goes"))
        with Link(site, b"SUB") as link:
            link.ping()
            site.key("-y", "-d", "goes")
            message = unpack(link.receive())
        ann.sign_in()
        assert ann.publish_key.open(message["load"])["fun"] == "test.ping"
