"""The status and headers of every route, beside those of a real `salt-api`."""

from api import file_users
from conftest import Site, saltern_only
from estate import DEFAULT_SALT, write_files
from peer import Peer

pytestmark = saltern_only

LOGIN = {"username": "mara", "password": "neap", "eauth": "file"}
RUNNER = [{"client": "runner", "fun": "test.arg"}]
# Salt answers OPTIONS and `GET /logout` with 500, and has websockets only with a further library.
REQUESTS = [
    *(
        ("GET", path, None)
        for path in ("/", "/login", "/jobs", "/jobs/" + "1" * 20, "/keys", "/keys/ann", "/keys/nobody")
    ),
    *(("GET", path, None) for path in ("/minions/nobody", "/events", "/stats", "/run", "/token", "/nothing")),
    *(("GET", path, None) for path in ("/app", "/static/a.css", "/static/none.css")),
    ("HEAD", "/", None),
    ("PUT", "/", RUNNER),
    ("POST", "/", RUNNER),
    ("POST", "/jobs", RUNNER),
    ("POST", "/", "{"),
    ("POST", "/login", LOGIN),
    ("POST", "/login", LOGIN | {"password": "spring"}),
    ("POST", "/token", [LOGIN]),
    ("POST", "/run", [RUNNER[0] | LOGIN]),
    ("POST", "/run", RUNNER),
    ("POST", "/minions", [{"tgt": "ann", "fun": "test.ping"}]),
    ("POST", "/keys", {"mid": "new", "force": True, **LOGIN}),
    ("POST", "/hook/a", {"b": 1}),
    ("POST", "/logout", {}),
]

# A cookie is set only where it changes, files have no ranges, and the rest is how the body is sent.
MAY_LACK = {"set-cookie", "accept-ranges", "connection", "transfer-encoding", "content-length"}
SAME = ["allow", "content-disposition", "www-authenticate", "access-control-allow-credentials"]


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
        our_status, our_headers = ours[request]
        assert our_status == status, request
        assert "TornadoServer" not in our_headers["server"]
        needed = {name.lower() for name in headers} - MAY_LACK
        assert needed <= {name.lower() for name in our_headers}, request
        same = [name for name in SAME if name in headers and (name, request[1]) != ("allow", "/logout")]
        assert [our_headers[name] for name in same] == [headers[name] for name in same], request
        # Errors are data here, and HTML in Salt.
        if status < 400:
            assert our_headers.get_content_type() == headers.get_content_type(), request
