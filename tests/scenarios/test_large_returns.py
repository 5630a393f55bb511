"""More returns than the daemon may keep in memory, and readers that are slower than the minions."""

import itertools
import json
import socket
import time

import msgpack
import pytest

from api import Api, Websocket, file_users
from bad_day import MIB, CappedSite
from conftest import PATIENCE, saltern_only, until
from estate import free_port
from peer import Bus, job_return, publish

pytestmark = saltern_only

RESULT = "x" * 900_000
RETURNS = 120


@pytest.fixture(scope="module")
def site():
    with CappedSite(96 * MIB, minion_bytes_per_second=1 << 30, api_seconds=3600) as site:
        site.api = Api(free_port(), PATIENCE)
        site.start_master(
            rest_cherrypy={"port": site.api.port, "host": "127.0.0.1", "disable_ssl": True},
            external_auth=file_users(site.root, {"ops": "labpass"}, {"ops": [".*", "@runner", "@jobs"]}),
        )
        site.ann = site.peer("ann")
        yield site


def give_returns(site, count):
    """Gives the tags of their events."""
    jids = [publish(site, "ann")["load"]["jid"] for _ in range(count)]
    for jid in jids:
        assert site.ann.ask("_return", **job_return(jid, RESULT)) is None
    return [f"salt/job/{jid}/ret/ann" for jid in jids]


def test_a_slow_listener_loses_nothing_and_the_disk_is_given_back(site):
    with Bus(site) as slow:
        tags = give_returns(site, RETURNS)
        assert site.metric('spilled_bytes{queue="listeners"}') > 90 * MIB
        assert [tag for tag, data in slow.events() if data.get("return") == RESULT] == tags
        until(lambda: site.metric('spilled_bytes{queue="listeners"}'), 0)


def test_salts_client_is_told_to_wait_for_a_return_in_its_backlog(site):
    def events(listener):
        for frame in msgpack.Unpacker(listener.makefile("rb", buffering=0), raw=True):
            tag, _, data = frame[b"body"].partition(b"\n\n")
            yield tag.decode(), msgpack.unpackb(data)

    with socket.socket(socket.AF_UNIX) as listener:
        until(lambda: site.metric('connections{kind="listener"}'), 0)
        listener.settimeout(PATIENCE)
        listener.connect(f"{site.config['sock_dir']}/master_event_pub.ipc")
        until(lambda: site.metric('connections{kind="listener"}'), 1)
        last = give_returns(site, 5)[-1]
        jid = last.split("/")[2]
        enquiry = publish(site, "ann", fun="saltutil.find_job", arg=[jid])["load"]["jid"]
        time.sleep(0.3)  # only a listener that stays behind is told
        before = dict(itertools.takewhile(lambda event: event[0] != last, events(listener)))
    # What `get_iter_returns` looks at.
    notice = before[f"salt/job/{enquiry}/backlog"]
    assert (notice["id"], notice["return"]) == ("ann", {"jid": jid})


def test_slow_streams_of_the_api_lose_nothing(site):
    site.cap(256 * MIB)  # for the stacks of the threads that start on demand
    token = site.api.login("ops", "labpass")["token"]
    streams = [site.api.events(token) for _ in range(2)]
    websocket = Websocket(site.api, f"/ws/{token}")
    websocket.send("websocket client ready")
    assert websocket.receive() == "server received message"
    messages = (json.loads(text.removeprefix("data: ")) for text in iter(websocket.receive, None))
    streams.append((message["tag"], message["data"]) for message in messages)
    tags = give_returns(site, 30)
    for stream in streams:
        returned = (tag for tag, data in stream if data.get("return") == RESULT)
        assert list(itertools.islice(returned, len(tags))) == tags
