"""The status and headers of every route, beside those of a real `salt-api`."""

import pytest

from api import file_users
from conftest import Site, saltern_only
from estate import DEFAULT_SALT, write_files
from peer import Peer

pytestmark = saltern_only

LOGIN = {"username": "mara", "password": "neap", "eauth": "file"}
RUNNER = [{"client": "runner", "fun": "test.arg"}]
REQUESTS = [
    *(("GET", path, None) for path in ("/", "/login", "/jobs", "/jobs/1", "/keys", "/keys/ann", "/keys/nobody")),
    *(("GET", path, None) for path in ("/minions/nobody", "/events", "/stats", "/run", "/hook", "/token", "/nothing")),
    *(("GET", path, None) for path in ("/app", "/static/a.css", "/static/none.css", "/ws")),
    ("HEAD", "/", None),
    ("OPTIONS", "/login", None),
    ("PUT", "/", RUNNER),
    ("POST", "/", RUNNER),
    ("POST", "/", "{"),
    ("POST", "/login", LOGIN),
    ("POST", "/login", LOGIN | {"password": "spring"}),
    ("POST", "/token", [LOGIN]),
    ("POST", "/run", [RUNNER[0] | LOGIN]),
    ("POST", "/run", RUNNER),
    ("POST", "/minions", [{"tgt": "ann", "fun": "test.ping"}]),
    ("POST", "/keys", {"mid": "new", **LOGIN}),
    ("POST", "/hook/a", {"b": 1}),
    ("POST", "/logout", {}),
]


def answers(site):
    write_files(site.root, {"web/index.html": "<p>", "web/a.css": "p {}"})
    site.configure_api(app=str(site.root / "web/index.html"), static=str(site.root / "web"))
    rights = file_users(site.root, {"mara": "neap"}, {"mara": [".*", "@runner", "@wheel", "@jobs"]})
    site.start_master(external_auth=rights, netapi_enable_clients=["local", "local_async", "runner", "wheel"])
    Peer(site, "ann").file_key()
    site.start_api()
    found = {}
    for token in (None, site.api.login("mara", "neap")["token"]):
        for method, path, body in REQUESTS:
            with site.api.open(method, path, body, token) as reply:
                found[method, path, str(body)[-30:], bool(token)] = reply.status, reply.headers
    return found


def test_every_route_has_salts_status_and_headers():
    with Site(f"stock:{DEFAULT_SALT}") as stock, Site() as site:
        theirs, ours = answers(stock), answers(site)
    for request, (status, headers) in theirs.items():
        st, h = ours[request]
        print(request, status, st, "missing", sorted(set(map(str.lower, headers)) - set(map(str.lower, h))), {k: (v[:40], h[k][:40]) for k, v in headers.items() if k in h and h[k] != v and k.lower() not in ("date", "content-length", "server", "vary", "x-auth-token", "access-control-expose-headers")})
    assert 0
