"""The master under test as the lower master, with a stock `salt-syndic` beside it and a stock master above."""

import pytest

from conftest import Site, by_minion, until
from estate import DEFAULT_SALT
from syndics import start_lower, start_syndic

RIGHTS = {"sharedsecret": {"ann": [{"web": ["test.ping"]}]}}


@pytest.fixture(scope="module")
def upper():
    with Site(f"stock:{DEFAULT_SALT}") as upper, Site() as lower:
        upper.start_master(order_masters=True, syndic_wait=2, auto_accept=True, sharedsecret="x", external_auth=RIGHTS)
        start_lower(lower, upper)
        lower.enrol({"web": {"grains": {"role": "front"}}, "db": {}})
        start_syndic(lower, upper, "branch")
        until(lambda: upper.answering("web", "db", wait=5), ["db", "web"])
        upper.lower = lower
        yield upper


def test_jobs_go_down_and_returns_and_events_come_up(upper):
    assert upper.salt("-G", "role:front", "test.echo", "hello", wait=20) == {"web": "hello"}
    jid = upper.cli("salt", "--async", "db", "test.echo", "later").stdout.split()[-1]
    for site in (upper, upper.lower):
        until(lambda site=site: site.runner("jobs.lookup_jid", jid), {"db": "later"})
    events = upper.watch_events("web")
    upper.lower.on("db", "event.send", "backup/done", "size=3")
    until(lambda: [event["data"]["size"] for event in events.find("syndic/branch/backup/done")], [3])


def test_the_syndic_goes_on_when_the_lower_master_restarts(upper):
    upper.lower.restart_master()
    until(lambda: upper.answering("web", "db", wait=5), ["db", "web"])


def test_the_rights_of_a_user_of_the_upper_master_hold_below_it(upper):
    def as_ann(*args):
        return upper.cli("salt", "--out=json", "-a", "sharedsecret", "--username=ann", "--password=x", *args)

    assert by_minion(as_ann("-t", "20", "web", "test.ping")) == {"web": True}
    events = upper.watch_events("web")
    # Salt's command prints nothing of the refusal.
    assert as_ann("db", "test.ping").stdout == ""
    refusals = events.find(lambda tag, _: tag.startswith("syndic/branch/salt/job/") and tag.endswith("/error"))
    assert [event["error"]["name"] for event in refusals] == ["AuthorizationError"]
