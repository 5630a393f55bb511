"""Git over HTTP, HTTPS and SSH, from real servers that want credentials."""

import subprocess

import pytest

from conftest import Site, saltern_only, until
from estate import write_files
from git_servers import Sshd, Tunnel, git_server, ssh_key
from peer import Peer

pytestmark = saltern_only

ANN = "ann:open sesame"
LOGIN = [{"user": "ann"}, {"password": "open sesame"}]


@pytest.fixture
def site():
    with Site() as site:
        site.repo = site.git_repo("pillar")
        site.repo.commit({"top.sls": "base:\n  '*': [one]\n", "one.sls": "one: 1\n"})
        yield site


@pytest.fixture
def sshd(site, monkeypatch):
    site.ssh = site.root / "home/.ssh"
    monkeypatch.setenv("HOME", str(site.ssh.parent))
    sshd = Sshd(site)
    write_files(site.ssh, {"known_hosts": sshd.known_as(sshd.host_keys["ed25519"])})
    return sshd


def start(site, url, options):
    site.stop_master()
    site.start_master(ext_pillar=[{"git": [{f"master {url}": options}]}], git_pillar_update_interval=0.2)
    return Peer(site, f"minion-{next(site.serial_numbers)}").enrolled()


def test_http_needs_the_right_password_and_the_mirror_outlives_a_change_of_it(site):
    with git_server(site, login=ANN) as server:
        url = server.url
        assert start(site, url, []).pillar()["_errors"]
        site.await_logged("asks for a user and password")
        assert start(site, url, [*LOGIN, {"insecure_auth": True}]).pillar() == {"one": 1}
        assert start(site, url.replace("//", "//ann:stale@"), []).pillar() == {"one": 1}
        site.await_logged("refused the user and password")
        minion = start(site, url.replace("//", "//ann:open%20sesame@"), [])
        site.repo.commit({"one.sls": "one: 2\n"})
        until(minion.pillar, {"one": 2})
    assert "sesame" not in site.log() and "stale" not in site.log()
    assert subprocess.run(["grep", "-rqE", "sesame|stale", site.config["cachedir"]], check=False).returncode == 1


def test_https_refuses_an_unknown_certificate(site):
    with git_server(site, "https", login=ANN) as server:
        assert start(site, server.url, LOGIN).pillar()["_errors"]
        site.await_logged("certificate is not trusted")
        assert start(site, server.url, [*LOGIN, {"ssl_verify": False}]).pillar() == {"one": 1}


def test_https_takes_a_trusted_certificate(site, monkeypatch):
    with git_server(site, "https", login=ANN) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(site.root / "certificate.pem"))
        assert start(site, server.url, LOGIN).pillar() == {"one": 1}


def test_https_refuses_a_trusted_certificate_of_another_host(site, monkeypatch):
    with git_server(site, "https", login=ANN) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(site.root / "certificate.pem"))
        assert start(site, server.url.replace("127.0.0.1", "localhost"), LOGIN).pillar()["_errors"]
        site.await_logged("is for another host")


def test_a_proxy_is_used_and_its_password_is_not_shown(site):
    with (
        git_server(site, "https", login=ANN) as server,
        git_server(site, handler=Tunnel, login="bob:brine", port=server.server_port) as proxy,
    ):
        # The proxy's own port speaks no TLS, so only the tunnel leads to the repository.
        place = f"127.0.0.1:{proxy.server_port}"
        url, options = proxy.url.replace("http:", "https:"), [*LOGIN, {"ssl_verify": False}]
        assert start(site, url, [*options, {"proxy": f"http://bob:pepper@{place}"}]).pillar()["_errors"]
        site.await_logged("proxy")
        assert start(site, url, [*options, {"proxy": f"http://bob:brine@{place}"}]).pillar() == {"one": 1}
    assert "pepper" not in site.log() and "brine" not in site.log()


@pytest.mark.parametrize("kind", ["ed25519", "rsa", "rsa -m PEM"])
def test_ssh_takes_a_key_with_its_passphrase(site, sshd, kind):
    key = site.root / "deploy"
    sshd.authorize(ssh_key(key, *kind.split(), passphrase="open sesame"))
    pair = [{"privkey": str(key)}, {"pubkey": f"{key}.pub"}]
    assert start(site, sshd.url, [*pair, {"passphrase": "stale"}]).pillar()["_errors"]
    site.await_logged("passphrase")
    minion = start(site, sshd.url, [*pair, {"passphrase": "open sesame"}])
    assert minion.pillar() == {"one": 1}
    site.repo.commit({"one.sls": "one: 2\n"})
    until(minion.pillar, {"one": 2})
    assert "sesame" not in site.log() and "stale" not in site.log()


def test_ssh_tries_each_default_key(site, sshd):
    assert start(site, sshd.url, []).pillar()["_errors"]
    site.await_logged("it asks for an SSH key")
    ssh_key(site.ssh / "id_rsa", "rsa", passphrase="locked")
    ssh_key(site.ssh / "id_ecdsa", "ecdsa")
    assert start(site, sshd.url, []).pillar()["_errors"]
    site.await_logged("it refused the SSH keys")
    sshd.authorize(ssh_key(site.ssh / "id_ed25519", "ed25519"))
    assert start(site, sshd.url, []).pillar() == {"one": 1}


def test_known_hosts_is_read_as_openssh_reads_it(site, sshd):
    sshd.authorize(ssh_key(site.ssh / "id_ed25519", "ed25519"))
    site.config["ext_pillar"] = [{"git": [f"master {sshd.url}"]}]
    site.write_config()
    key, other, port = sshd.host_keys["ed25519"], sshd.host_keys["rsa"], sshd.port
    known = sshd.known_as(key)
    ssh = f"ssh -F none -o BatchMode=yes -o UpdateHostKeys=no -o UserKnownHostsFile={site.ssh}/known_hosts"
    ssh += f" -i {site.ssh}/id_ed25519 -p {port} 127.0.0.1 true"
    verdicts = set()
    for text in (
        f"@revoked * {key}{known}",
        f"{known}@revoked [127.0.0.?]:{port} {key}",
        f"@revoked elsewhere {key}@revoked * {other}{known}",
        f"oldhost ssh-rsa\nx\n|1|broken {key}a ssh-ed25519 !!!\n{known}",
        f"[127.0.0.*]:{port} {key}",
        f"elsewhere,*:{port} {key}".replace("\n", "\r\n"),
        f"*,![127.0.0.1]:{port},!127.0.0.1 {key}",
        f"[127.0.0.1]:1 {key}",
        f"127.0.0.1 {key}",
    ):
        write_files(site.ssh, {"known_hosts": text})
        connects = subprocess.run(ssh.split(), capture_output=True, check=False).returncode == 0
        said = site.command("check").stdout
        assert ("cannot fetch" not in said) == connects, text
        assert ("is marked @revoked" in said) == (not connects and "@revoked" in text)
        verdicts.add(connects)
    assert verdicts == {True, False}


@pytest.mark.parametrize("kind", ["ecdsa", "rsa"])
def test_ssh_needs_the_host_in_known_hosts(site, sshd, kind):
    sshd.authorize(ssh_key(site.ssh / "id_ed25519", "ed25519"))
    stranger = ssh_key(site.root / "stranger", kind)
    for known in ("", sshd.known_as(stranger)):
        write_files(site.ssh, {"known_hosts": known})
        since = len(site.log()) if site.master else 0
        assert start(site, sshd.url, [{"ssl_verify": False}]).pillar()["_errors"]
        site.await_logged("known_hosts", since=since)
    write_files(site.ssh, {"known_hosts": sshd.known_as(sshd.host_keys[kind])})
    subprocess.run(["ssh-keygen", "-H", "-f", site.ssh / "known_hosts"], check=True, capture_output=True)
    with (site.ssh / "known_hosts").open("a") as known_hosts:
        known_hosts.write(f"# a comment\n\n@cert-authority *.example.invalid {stranger}")
    assert start(site, sshd.url, []).pillar() == {"one": 1}
