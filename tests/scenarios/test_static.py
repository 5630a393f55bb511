"""The static binary needs nothing from its host: no library, no program, no /etc, /dev or /proc."""

import os
import shutil
import socket
import subprocess

import pytest

from conftest import PATIENCE, Site, master_under_test, saltern_only, yaml_block
from estate import write_files
from git_servers import git_server
from peer import Peer

pytestmark = saltern_only


class Jail(Site):
    """The master's root directory is the estate's."""

    def master_argv(self, stock_name, *subcommand):
        as_root = ["--map-root-user"] if os.getuid() else []
        return ["unshare", *as_root, f"--root={self.root}", "/binary", "-c", str(self.conf_dir), *subcommand]


@pytest.fixture
def site():
    if "INTERP" in subprocess.check_output(["readelf", "--program-headers", master_under_test()], text=True):
        pytest.skip("MASTER is not static; packaging/build makes one that is")
    with Jail() as site:
        shutil.copy(site.master_kind, site.root / "binary")
        # So that the estate's paths mean the same inside and outside.
        itself = site.root / site.root.relative_to("/")
        itself.parent.mkdir(parents=True)
        itself.symlink_to("/")
        site.config["user"] = "root"
        yield site


def test_it_serves_a_secret_from_git_in_an_empty_chroot(site):
    repo = site.git_repo("pillar")
    secret = "#!yaml|gpg\nsecret: " + yaml_block(site.gpg().encrypt("brine"), 2)
    repo.commit({"top.sls": "base:\n  '*': [secret]\n", "secret.sls": secret})
    write_files(site.states, {"motd": "calm seas"})
    site.start_master(ext_pillar=[{"git": [f"master {repo.url}"]}])
    ann = Peer(site, "ann").enrolled()
    assert (ann.pillar(), ann.fetch("motd")) == ({"secret": "brine"}, "calm seas")
    assert site.key_states("ann") == ["minions"]


def test_host_names_resolve_whatever_modules_nsswitch_names(site):
    # Left to itself, glibc would give up at the first module, which it cannot load.
    services = "hosts: mdns4_minimal [UNAVAIL=return] resolve myhostname files\npasswd: sss systemd\n"
    write_files(site.root / "etc", {"nsswitch.conf": services, "hosts": "127.0.0.1 git.test\n"})
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        site.start_master(ext_pillar=[{"git": [f"master http://git.test:{server.getsockname()[1]}/pillar.git"]}])
        with server.accept()[0] as connection:
            assert b"Host: git.test" in connection.recv(4096)


@pytest.mark.parametrize("bundle", ["etc/ssl/certs/ca-certificates.crt", "etc/pki/tls/certs/ca-bundle.crt"])
def test_it_finds_the_ca_bundle_of_debian_and_of_red_hat(site, bundle):
    site.repo = site.git_repo("pillar")
    site.repo.commit({"top.sls": "base:\n  '*': [one]\n", "one.sls": "one: 1\n"})
    with git_server(site, "https") as server:
        write_files(site.root, {bundle: (site.root / "certificate.pem").read_text()})
        site.start_master(ext_pillar=[{"git": [f"master {server.url}"]}])
        assert Peer(site, "ann").enrolled().pillar() == {"one": 1}
