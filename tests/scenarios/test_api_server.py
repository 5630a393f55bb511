"""The HTTP API as a server: its settings, TLS, files, bad input and limits."""

import contextlib
import json
import os
import socket
import ssl
import subprocess

import pytest

from api import Api, Websocket, file_users
from conftest import PATIENCE, Site, saltern_only, until
from estate import free_port, write_files

pytestmark = saltern_only
PASSWORDS = {"mara": "spring tide", "remote": "far away"}
RUNNER = {"client": "runner", "fun": "test.arg"}


@contextlib.contextmanager
def serving(site=None, limits=None, options=None, **settings):
    with contextlib.nullcontext(site) if site else Site() as site:
        site.configure_api(**settings)
        site.start_master(
            netapi_enable_clients=["runner", "local"],
            external_auth=file_users(site.root, PASSWORDS, {"*": [".*", "@runner"]}),
            token_expire_user_override=True,
            saltern=limits or {},
            **options or {},
        )
        yield site


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        page = site.root / "page"
        write_files(page, {"index.html": "<p>app", "static/js/a.js": "a" * 200_000, "secret": "marker"})
        (page / "static/out").symlink_to(page / "secret")
        acl = {"users": {"remote": ["192.0.2.1"], "*": ["127.0.0.1"]}}
        with serving(site, app=str(page / "index.html"), static=str(page / "static"), api_acl=acl):
            site.token = log_in(site)
            yield site


def log_in(site, **more):
    return site.api.login("mara", PASSWORDS["mara"], **more)["token"]


def connect(site, sent=b""):
    link = socket.create_connection(("127.0.0.1", site.api.port), PATIENCE)
    link.sendall(sent)
    return link


def rest_of(link):
    with link, link.makefile("rb") as stream:
        return stream.read()


def make_certificate(folder, key=None):
    folder.mkdir(exist_ok=True)
    request = "openssl req -x509 -nodes -subj /CN=lab -addext subjectAltName=IP:127.0.0.1".split()
    key = ["-key", key] if key else ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", folder / "key"]
    subprocess.run([*request, *key, "-out", folder / "crt"], check=True, capture_output=True)
    return ssl.create_default_context(cafile=folder / "crt")


@pytest.mark.parametrize(
    ("content_type", "body", "status", "reason"),
    [
        ("application/json", '[{"client":\n oops}]', 400, "JSON document: expected a JSON value (line 2, column 2)"),
        ("application/json", b'"\xff"', 400, "not UTF-8"),
        ("application/json", "[" * 100_000, 400, "nested too deeply"),
        ("application/json", "", 400, "must be a list"),
        ("application/json", "[1]", 400, "must be a mapping"),
        ("application/x-yaml", "a: [", 400, "Invalid YAML document"),
        ("application/x-yaml", "!!python/object/apply:os.getcwd []", 400, "Invalid YAML document"),
        ("text/yaml", "- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), 400, "expands"),
        ("text/xml", "<a/>", 406, "text/xml"),
        ("text/plain", {"client": "wheel", "fun": "key.list_all"}, 400, "netapi_enable_clients"),
        ("text/plain", {"client": "runer"}, 400, "did you mean 'runner'"),
        ("text/plain", {"client": "runner", "fun": "no.such"}, 400, "'no.such' is not supported"),
        ("text/plain", {"client": "local", "fun": "test.ping"}, 400, "'tgt' is missing"),
        ("text/plain", {"client": "local", "fun": "a.b", "tgt": "*", "timeout": -1}, 400, "'timeout'"),
        ("text/plain", {"client": "local", "fun": "a.b", "tgt": "x", "tgt_type": "nodegroup"}, 400, "nodegroup 'x'"),
        ("text/plain", {**RUNNER, "kwarg": [1]}, 400, "'kwarg'"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body_is_refused_with_the_reason(site, content_type, body, status, reason):
    answer = site.api.request("POST", "/", body, site.token, {"Content-Type": content_type})
    assert answer[0] == status and reason in answer[1]["return"], answer


def test_a_mark_and_crlf_read_like_a_clean_body(site):
    body = "\ufeffclient: runner\r\nfun: test.arg\r\narg: é\r\n".encode()
    answer = site.api.request("POST", "/", body, site.token, {"Content-Type": "text/yaml; charset=utf-8"})
    assert answer == (200, {"return": [{"args": ["é"], "kwargs": {}}]})


def test_an_oversized_body_gets_413_however_it_is_sent(site):
    declared = connect(site, b"POST /run HTTP/1.1\r\nHost: lab\r\nContent-Length: 9999999999\r\n\r\n")
    assert rest_of(declared).startswith(b"HTTP/1.1 413")
    for body in (b" " * (2 << 20), (b" " * (1 << 16) for _ in range(32))):
        status, answer = site.api.request("POST", "/run", body)
        assert status == 413 and "max_request_body_size" in answer["return"]


def test_paths_methods_and_formats_that_are_not_served(site):
    def status(method, path, **headers):
        return site.api.request(method, path, token=site.token, headers=headers)[0]

    assert [status("GET", "/nowhere"), status("GET", "/hook"), status("DELETE", "/")] == [404, 405, 405]
    assert [status("GET", "/", Accept="text/csv"), status("GET", "/jobs/1"), status("GET", "/ws")] == [406, 400, 400]
    assert [status("POST", "/hook/a%0A%0Ab"), status("GET", f"/events?token={site.token}")] == [400, 400]
    assert [site.api.request(*asked)[0] for asked in (("POST", "/hook"), ("GET", "/stats"))] == [401, 401]
    assert site.api.request("POST", "/login", {"username": "remote", "password": "far away", "eauth": "file"})[0] == 401


def test_files_are_served_and_none_from_outside_their_root(site):
    assert site.api.request("GET", "/jobs", headers={"Accept": "text/html,*/*;q=0.8"}) == (200, "<p>app")
    assert site.api.request("GET", "/app/deep/link") == (200, "<p>app")
    with site.api.open("GET", "/static/js/a.js") as script:
        assert (script.headers.get_content_type(), len(script.read())) == ("text/javascript", 200_000)
    unchanged = {"If-Modified-Since": script.headers["Last-Modified"]}
    assert site.api.request("GET", "/static/js/a.js", headers=unchanged)[0] == 304
    for path in ("../secret", "%2e%2e%2fsecret", f"/{site.root}/page/secret", "out", "js", "a%00", ""):
        assert site.api.request("GET", f"/static/{path}")[0] in (403, 404), path


def test_another_site_may_ask_but_not_with_the_cookie(site):
    foreign = {"Origin": "https://other.example"}
    with site.api.open("OPTIONS", "/", headers={**foreign, "Access-Control-Request-Method": "POST"}) as allowed:
        assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (200, foreign["Origin"])
        assert "X-Auth-Token" in allowed.headers["Access-Control-Allow-Headers"]
    cookie = {"Cookie": f"theme=dark; session_id={site.token}"}
    assert site.api.request("POST", "/", RUNNER, headers={**cookie, "Origin": site.api.url})[0] == 200
    assert site.api.request("POST", "/", RUNNER, headers={**cookie, **foreign})[0] == 401
    assert site.api.request("POST", "/", RUNNER, site.token, foreign)[0] == 200


def test_rule_22_a_stream_ends_when_its_token_expires(site):
    def stream_of_short_token():
        token = log_in(site, token_expire=2)
        return token, site.api.open("GET", "/events", token=token)

    # On a slow machine a token may expire before it is used.
    token, stream = next(pair for pair in (stream_of_short_token() for _ in range(20)) if pair[1].status == 200)
    assert stream.read().startswith(b"retry: 400\n")
    assert site.api.request("POST", "/", RUNNER, token)[0] == 401


def test_clients_that_stall_are_closed():
    secure = free_port()
    with Site() as site, contextlib.ExitStack() as stack:
        make_certificate(site.root)
        files = {"ssl_crt": str(site.root / "crt"), "ssl_key": str(site.root / "key")}
        options = {"rest_tornado": {"address": "127.0.0.1", "port": secure, **files}}
        stack.enter_context(serving(site, {"api_seconds": 5}, options, webhook_disable_auth=True))
        in_handshake = socket.create_connection(("127.0.0.1", secure), PATIENCE)
        silent, in_head = connect(site), connect(site, b"GET / HTTP/1.1\r\nHo")
        in_body = connect(site, b"POST /run HTTP/1.1\r\nHost: lab\r\nContent-Length: 10\r\n\r\n[")
        assert [rest_of(link) for link in (silent, in_head, in_handshake)] == [b""] * 3
        assert rest_of(in_body).startswith(b"HTTP/1.1 408")

        with connect(site, f"GET /events HTTP/1.1\r\nHost: lab\r\nX-Auth-Token: {log_in(site)}\r\n\r\n".encode()):
            for _ in range(40):
                site.api.request("POST", "/hook", {"padding": "x" * 250_000})
            site.await_logged("it has stopped reading (saltern: api_seconds)")


def test_connections_calls_and_streams_are_limited():
    monitor = Api(free_port(), PATIENCE)
    limits = {"api_connections": 8, "api_calls": 1, "api_streams": 1, "metrics": f"127.0.0.1:{monitor.port}"}
    with serving(limits=limits) as site:
        token = log_in(site)
        events = site.api.events(token)
        with contextlib.ExitStack() as strangers:
            for _ in range(20):
                strangers.enter_context(connect(site))
            site.await_logged("others need the room (saltern: api_connections)")
        until(site.api.is_up, True)
        status, answer = site.api.request("GET", "/events", token=token)
        assert status == 503 and "api_streams" in answer["return"]

        sleeper = site.api.connect()
        sleeper.request("POST", "/", json.dumps({**RUNNER, "fun": "test.sleep", "arg": [200]}), {"X-Auth-Token": token})
        assert next(tag for tag, _ in events if tag.startswith("salt/run/")).endswith("/new")
        status, answer = site.api.request("POST", "/", RUNNER, token)
        assert status == 503 and "api_calls" in answer["return"]
        metrics = monitor.request("GET", "/metrics")[1].splitlines()
        expected = ['api_open{kind="call"} 1', 'api_requests_total{result="failed",route="/"} 1']
        assert {f"saltern_{line}" for line in expected} <= set(metrics)


def test_rest_tornado_serves_beside_rest_cherrypy_and_a_reload_applies_settings():
    tornado = Api(free_port(), PATIENCE)
    section = {"address": "127.0.0.1", "port": tornado.port, "disable_ssl": True, "websockets": True}
    options = {"rest_tornado": {**section, "cors_origin": ["https://a.example"], "num_proceses": 2}}
    with serving(options=options, root_prefix="/salt", webhook_url="/in/bound") as site:
        site.await_logged("num_proceses", "did you mean 'num_processes'")
        token = tornado.login("mara", PASSWORDS["mara"])["token"]
        for origin, allowed in (("https://a.example", "https://a.example"), ("https://b.example", None)):
            answer = tornado.open("GET", "/", headers={"Origin": origin})
            assert answer.headers["Access-Control-Allow-Origin"] == allowed
        events = tornado.events(token)
        statuses = [site.api.request("POST", path, {}, token)[0] for path in ("/in/bound", "/salt/in/bound/x")]
        assert statuses == [404, 200]
        assert tornado.request("POST", "/hook/y?a=1", {}, token)[0] == 200
        (first, _), (second, data) = next(events), next(events)
        assert (first, second, data["get"]) == ("salt/netapi/hook/x", "salt/netapi/hook/y", {"a": "1"})
        Websocket(tornado, f"/all_events/{token}")

        site.config["rest_cherrypy"]["authorized_ips"] = ["192.0.2.1"]
        site.config["rest_tornado"]["port"] = free_port()
        write_files(site.conf_dir, {"master": json.dumps(site.config)})
        site.master_command("reload")
        site.await_logged("until a restart: rest_tornado")
        assert (site.api.request("GET", "/salt")[0], tornado.request("GET", "/")[0]) == (403, 200)


def test_tls_is_the_default_and_a_reload_renews_the_certificate():
    with Site() as site:
        folder = site.root / "tls"
        first = make_certificate(folder)
        with serving(site, disable_ssl=False, ssl_crt=str(folder / "crt"), ssl_key=str(folder / "key")):
            assert not rest_of(connect(site, b"GET /")).startswith(b"HTTP")
            site.api.trust = first
            assert site.api.call(log_in(site), **RUNNER) == {"args": [], "kwargs": {}}
            site.api.trust = make_certificate(folder)
            assert not site.api.is_up()
            site.master_command("reload")
            assert site.api.is_up()

            make_certificate(site.root / "other")
            os.replace(site.root / "other/key", folder / "key")
            site.master_command("reload")
            site.await_logged("is not the key of ssl_crt; the API keeps the certificate that it has")
            assert site.api.is_up()
            with pytest.raises(subprocess.CalledProcessError) as checked:
                site.master_command("check")
            assert "is not the key of ssl_crt" in checked.value.stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_key_that_only_root_can_read_serves_after_the_daemon_has_changed_its_user():
    with Site() as site:
        folder = site.root / "tls"
        site.root.chmod(0o755)
        trust = make_certificate(folder)
        files = {"ssl_crt": str(folder / "crt"), "ssl_key": str(folder / "key")}
        with serving(site, options={"user": "nobody"}, disable_ssl=False, **files):
            site.api.trust = trust
            assert site.api.is_up()
            site.api.trust = make_certificate(folder, key=folder / "key")
            site.master_command("reload")
            assert site.api.is_up()
