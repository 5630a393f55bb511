"""Git over HTTP and HTTPS, from `git http-backend` behind a password."""

import base64
import contextlib
import os
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from conftest import Site, saltern_only, until
from peer import Peer

pytestmark = saltern_only

LOGIN = [{"user": "ann"}, {"password": "open sesame"}]


class Backend(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.read_body()
        if self.headers["Authorization"] != "Basic " + base64.b64encode(b"ann:open sesame").decode():
            return self.reply(401, b'WWW-Authenticate: Basic realm="git"', b"")
        path, _, query = self.path.partition("?")
        request = {"REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query}
        request |= {"CONTENT_TYPE": self.headers["Content-Type"] or "", "PATH": os.environ["PATH"]}
        request |= {"GIT_PROJECT_ROOT": self.server.root, "GIT_HTTP_EXPORT_ALL": "1"}
        output = subprocess.check_output(["git", "http-backend"], input=body, env=request)
        return self.reply(200, *output.split(b"\r\n\r\n", 1))

    do_POST = do_GET

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def reply(self, status, headers, body):
        head = f"HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {len(body)}\r\n"
        self.wfile.write(head.encode() + headers + b"\r\n\r\n" + body)


@pytest.fixture
def site():
    with Site() as site:
        site.repo = site.git_repo("pillar")
        site.repo.commit({"top.sls": "base:\n  '*': [one]\n", "one.sls": "one: 1\n"})
        yield site


@contextlib.contextmanager
def git_server(site, scheme):
    with ThreadingHTTPServer(("127.0.0.1", 0), Backend) as server:
        server.root = site.repo.path.parent
        if scheme == "https":
            certificate, key = site.root / "certificate.pem", site.root / "key.pem"
            request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=git -addext subjectAltName=IP:127.0.0.1"
            subprocess.run([*request.split(), "-out", certificate, "-keyout", key], capture_output=True, check=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{scheme}://127.0.0.1:{server.server_port}/pillar/.git"
        finally:
            server.shutdown()


def start(site, url, options):
    site.stop_master()
    site.start_master(ext_pillar=[{"git": [{f"master {url}": options}]}], git_pillar_update_interval=0.2)
    return Peer(site, f"minion-{next(site.serial_numbers)}").enrolled()


def test_http_needs_the_right_password_and_the_mirror_outlives_a_change_of_it(site):
    with git_server(site, "http") as url:
        assert start(site, url, []).pillar()["_errors"]
        site.await_logged("asks for a user and password")
        assert start(site, url, [*LOGIN, {"insecure_auth": True}]).pillar() == {"one": 1}
        assert start(site, url.replace("//", "//ann:stale@"), []).pillar() == {"one": 1}
        site.await_logged("refused the user and password")
        minion = start(site, url.replace("//", "//ann:open%20sesame@"), [])
        site.repo.commit({"one.sls": "one: 2\n"})
        until(minion.pillar, {"one": 2})
    assert "sesame" not in site.log() and "stale" not in site.log()


def test_https_refuses_an_unknown_certificate(site):
    with git_server(site, "https") as url:
        assert start(site, url, LOGIN).pillar()["_errors"]
        site.await_logged("certificate")
        assert start(site, url, [*LOGIN, {"ssl_verify": False}]).pillar() == {"one": 1}


def test_https_takes_a_trusted_certificate(site, monkeypatch):
    with git_server(site, "https") as url:
        monkeypatch.setenv("SSL_CERT_FILE", str(site.root / "certificate.pem"))
        assert start(site, url, LOGIN).pillar() == {"one": 1}
