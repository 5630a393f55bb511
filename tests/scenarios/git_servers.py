"""Servers on loopback for a site's repository `site.repo`: HTTP, HTTPS, a proxy, and OpenSSH."""

import base64
import contextlib
import getpass
import os
import select
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from conftest import PATIENCE
from estate import Daemon, free_port, wait_for, write_files


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


class Backend(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.read_body()
        if self.server.login and self.headers["Authorization"] != basic(self.server.login):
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
        self.wfile.write(head.encode() + headers + b"\r\n\r\n")
        self.send_body(body)

    def send_body(self, body):
        self.wfile.write(body)


class Tunnel(Backend):
    """A proxy that leads to the server's `port` on loopback, whichever host is asked for."""

    def do_CONNECT(self):
        if self.headers["Proxy-Authorization"] != basic(self.server.login):
            return self.reply(407, b'Proxy-Authenticate: Basic realm="proxy"', b"")
        with socket.create_connection(("127.0.0.1", self.server.port)) as far, contextlib.suppress(ConnectionError):
            self.wfile.write(b"HTTP/1.1 200 -\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while (ready := select.select(other, [], [], PATIENCE)[0]) and (data := ready[0].recv(1 << 16)):
                other[ready[0]].sendall(data)
        return None


@contextlib.contextmanager
def git_server(site, scheme="http", handler=Backend, login=None, **attributes):
    """Gives the server, with its `url`. For HTTPS, its certificate is `certificate.pem` in the site's root."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"{scheme}://127.0.0.1:{server.server_port}/{site.repo.path.name}/.git"
        vars(server).update(attributes, root=site.repo.path.parent, login=login, url=url)
        if scheme == "https":
            certificate, key = site.root / "certificate.pem", site.root / "key.pem"
            request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=git -addext subjectAltName=IP:127.0.0.1"
            subprocess.run([*request.split(), "-out", certificate, "-keyout", key], capture_output=True, check=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def ssh_key(path, kind, *options, passphrase=""):
    """Makes a key pair and gives its public half."""
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path, *options], check=True)
    return path.with_name(f"{path.name}.pub").read_text()


class Sshd:
    """OpenSSH with its own host keys. It lets the current user in with the keys given to `authorize`."""

    def __init__(self, site):
        self.folder, self.port = site.root / "sshd", free_port()
        self.host_keys = {kind: ssh_key(self.folder / kind, kind) for kind in ("ed25519", "ecdsa", "rsa")}
        self.url = f"ssh://{getpass.getuser()}@127.0.0.1:{self.port}{site.repo.path}"
        settings = [f"ListenAddress 127.0.0.1:{self.port}", f"AuthorizedKeysFile {self.folder}/authorized"]
        settings += ["StrictModes no", "PidFile none", "PasswordAuthentication no", "KbdInteractiveAuthentication no"]
        settings += [f"HostKey {self.folder / kind}" for kind in self.host_keys]
        write_files(self.folder, {"config": "\n".join(settings)})
        if os.getuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # its service makes this, and containers run none
        log = self.folder / "log"
        site.cleanups.append(Daemon(["/usr/sbin/sshd", "-D", "-e", "-f", self.folder / "config"], log).stop)
        wait_for(lambda: "Server listening" in log.read_text(), "sshd", PATIENCE)

    def authorize(self, public_key):
        write_files(self.folder, {"authorized": public_key})

    def known_as(self, public_key):
        return f"[127.0.0.1]:{self.port} {public_key}"
