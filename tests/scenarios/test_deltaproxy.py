"""A control proxy sends its sub-proxies' events over its own connection."""

from conftest import Site, saltern_only, until
from estate import Daemon, salt_program, write_files
from peer import Bus, Peer

PILLAR = {
    "top.sls": "base: {control: [control], switch: [switch]}",
    "control.sls": "proxy: {proxytype: deltaproxy, ids: [switch]}",
    "switch.sls": "proxy: {proxytype: dummy}\nbeacons: {probe: [{interval: 1}]}",
}
BEACON = "__proxyenabled__ = ['*']\ndef validate(config): return True, ''\ndef beacon(config): return [{'up': 1}]\n"


def test_the_beacons_of_a_real_sub_proxy_reach_the_bus():
    with Site() as site:
        write_files(site.pillar, PILLAR)
        write_files(site.root, {"beacons/probe.py": BEACON})
        # The proxies of later releases wait a minute for themselves when they start.
        site.start_master(auto_accept=True, minimum_auth_version=2)
        home = site.configure_minion("control", metaproxy="deltaproxy", beacons_dirs=[str(site.root / "beacons")])
        (home / "proxy").write_text((home / "minion").read_text())
        with Bus(site) as bus:
            argv = [salt_program("3006.9", "salt-proxy"), "-c", str(home), "--proxyid", "control"]
            site.minions["control"] = Daemon(argv, home / "minion.out")
            until(lambda: any(tag.startswith("salt/beacon/switch/probe") for tag, _ in bus.events()), True)


@saltern_only
def test_a_minion_may_use_the_tags_of_its_own_sub_proxies_and_no_others():
    with Site() as site:
        write_files(site.pillar, PILLAR)
        site.start_master()
        control, switch, web = (Peer(site, name).enrolled() for name in ("control", "switch", "web"))
        control.pillar()
        web.pillar(pillar_override={"proxy": {"proxytype": "deltaproxy", "ids": ["switch"]}})
        with Bus(site) as bus:
            for sender, other in ((control, "switch"), (control, "web"), (web, "switch"), (switch, "control")):
                event = {"tag": f"salt/beacon/{other}/probe/", "data": {"by": sender.id}}
                sender.ask("_minion_event", events=[event], pretag=None)
            assert [(data["by"], data["id"]) for _, data in bus.events()] == [("control", "switch")]
