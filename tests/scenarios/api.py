"""Clients of the HTTP API."""

import base64
import hashlib
import http.client
import json
import os
import struct


class Api:
    def __init__(self, port, patience):
        self.port, self.patience = port, patience
        self.url = f"http://127.0.0.1:{port}"
        self.trust = None  # an ssl.SSLContext turns on HTTPS

    def connect(self):
        if self.trust:
            return http.client.HTTPSConnection("127.0.0.1", self.port, timeout=self.patience, context=self.trust)
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.patience)

    def open(self, method, path, body=None, token=None, headers=None):
        """Sends a list or a dict as JSON, and any other `body` as it is."""
        headers = {"Accept": "application/json", "Content-Type": "application/json", **(headers or {})}
        if token:
            headers["X-Auth-Token"] = token
        connection = self.connect()
        connection.request(method, path, json.dumps(body) if isinstance(body, (list, dict)) else body, headers)
        return connection.getresponse()

    def request(self, *args, **options):
        """The status and the body, which is parsed where it is JSON."""
        with self.open(*args, **options) as response:
            content = response.read().decode()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.loads(content) if is_json and content else content

    def is_up(self):
        try:
            return bool(self.request("GET", "/"))
        except OSError:
            return False

    def login(self, username, password, eauth="file", **more):
        credentials = {"username": username, "password": password, "eauth": eauth, **more}
        status, body = self.request("POST", "/login", credentials)
        assert status == 200, body
        return body["return"][0]

    def call(self, token, **lowstate):
        """The result of one chunk."""
        status, body = self.request("POST", "/", [lowstate], token)
        assert status == 200, body
        return body["return"][0]

    def events(self, token=None, headers=None):
        """Subscribes at once; the iterator gives (tag, data) until the stream ends."""
        stream = self.open("GET", "/events", token=token, headers=headers)
        assert (stream.status, stream.headers.get_content_type()) == (200, "text/event-stream")
        assert stream.readline() == b"retry: 400\n"
        events = (json.loads(line[6:]) for line in stream if line.startswith(b"data: "))
        return ((event["tag"], event["data"]) for event in events)


class Websocket:
    def __init__(self, api, path):
        self.connection, key = api.connect(), base64.b64encode(os.urandom(16))
        headers = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
        self.connection.request("GET", path, headers={**headers, "Sec-WebSocket-Key": key})
        self.response = self.connection.getresponse()
        proof = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        assert (self.response.status, self.response.headers["Sec-WebSocket-Accept"]) == (101, proof.decode())

    def send(self, text):
        self.connection.sock.sendall(bytes([0x81, 0x80 | len(text), 0, 0, 0, 0]) + text.encode())

    def receive(self):
        """The next text, or None once the server closes."""
        read = self.response.fp.read
        message = b""
        while True:
            kind, length = read(2)
            if length > 125:
                (length,) = struct.unpack(">H", read(2)) if length == 126 else struct.unpack(">Q", read(8))
            message += read(length)
            if kind & 0x80:  # the last fragment
                return message.decode() if kind in (0x80, 0x81) else None


def file_users(folder, passwords, rights):
    """`external_auth` for users whose passwords are in a file."""
    lines = (f"{name}:{hashlib.sha256(word.encode()).hexdigest()}\n" for name, word in passwords.items())
    (folder / "users").write_text("".join(lines))
    return {"file": {"^filename": str(folder / "users"), "^hashtype": "sha256", **rights}}
