"""The scenarios of `bench` for pillars that are large, wait for a source, or read the mine."""

import hashlib
from collections.abc import Callable
from typing import Any

import loads
from estate import write_files
from loads import LOWER, MB, Cost, Run, divide, together
from swarm import Minion, Prepacked

Data = dict[str, Any]

RULES = """\
rules:
{%- for number in range(@COUNT@) %}
  rule{{ number }}:
    source: 10.{{ number // 250 % 250 }}.{{ number % 250 }}.0/24
    destination: {{ grains['fqdn_ip4'][0] }}
    port: {{ 1024 + number }}
    action: {{ 'reject' if number % 7 == 0 else 'accept' }}
    comment: {{ grains['deploy_id'] }}
{%- endfor %}
"""
SITES = """\
sites:
{%- for number in range(@COUNT@) %}
  {%- set name = 'site' ~ number %}
  {{ name }}:
    names: [{{ name }}.{{ grains['domain'] }}, www.{{ name }}.{{ grains['domain'] }}]
    root: /srv/{{ name }}/{{ grains['deploy_id'] }}
    tls: {{ number is even }}
{%- endfor %}
"""
PEERS = """\
{%- set target = grains.get('peers') %}
{%- if target %}
peers: {{ salt.saltutil.runner('mine.get', tgt=target, fun='network.ip_addrs', tgt_type='grain') | json }}
{%- endif %}
"""
WAITING_SOURCE = "sleep 1; echo 'from_cmdb: 1'"


def user(number: int) -> Data:
    key = hashlib.sha256(str(number).encode()).hexdigest()
    return {"uid": 2000 + number, "shell": "/bin/bash", "groups": ["staff", "docker"], "key": f"ssh-ed25519 {key}"}


def host(number: int) -> Data:
    address = f"10.2.{number // 250 % 250}.{number % 250}"
    return {"address": address, "rack": number // 40, "aliases": [f"node{number}.example.net"]}


def rule(grains: Data, number: int) -> Data:
    return {
        "source": f"10.{number // 250 % 250}.{number % 250}.0/24",
        "destination": grains["fqdn_ip4"][0],
        "port": 1024 + number,
        "action": "reject" if number % 7 == 0 else "accept",
        "comment": grains["deploy_id"],
    }


def site(grains: Data, number: int) -> Data:
    name = f"site{number}.{grains['domain']}"
    return {"names": [name, f"www.{name}"], "root": f"/srv/site{number}/{grains['deploy_id']}", "tls": number % 2 == 0}


def as_yaml(name: str, entries: dict[str, Data]) -> str:
    lines = [f"{name}:"]
    for key, entry in entries.items():
        lines.append(f"  {key}:")
        for field, value in entry.items():
            is_list = isinstance(value, list)
            lines += [f"    {field}:", *(f"      - {item}" for item in value)] if is_list else [f"    {field}: {value}"]
    return "\n".join(lines) + "\n"


def add_files(run: Run, files: dict[str, str]) -> None:
    """Every minion gets these SLS files beside the workload's."""
    top = f"base:\n  '*': [{', '.join(files)}]\n"
    files = {f"{name}.sls": text for name, text in files.items()}
    write_files(run.estate.config["pillar_roots"]["base"][0], {"top.sls": top, **files})


async def large_pillar(run: Run) -> None:
    """steady requests for a pillar with thousands of accounts and hosts in plain YAML, and rules and sites in Jinja"""

    def count_for(entry: Data, share: float) -> int:
        return max(1, int(share * 1000 * run.options.pillar_kb / len(Prepacked({"name1000": entry}).data)))

    def numbered(name: str, count: int, entry: Callable[[int], Data]) -> dict[str, Data]:
        return {f"{name}{number}": entry(number) for number in range(count)}

    accounts = numbered("user", count_for(user(1000), 0.4), user)
    hosts = numbered("node", count_for(host(1000), 0.2), host)
    rules, sites = (count_for(entry(run.grains[0], 1000), 0.2) for entry in (rule, site))
    add_files(
        run,
        {
            "accounts": as_yaml("accounts", accounts),
            "hosts": as_yaml("hosts", hosts),
            "rules": RULES.replace("@COUNT@", str(rules)),
            "sites": SITES.replace("@COUNT@", str(sites)),
        },
    )
    run.further_pillar = lambda grains: {
        "accounts": accounts,
        "hosts": hosts,
        "rules": numbered("rule", rules, lambda number: rule(grains, number)),
        "sites": numbered("site", sites, lambda number: site(grains, number)),
    }
    await loads.pillar(run)
    run.report("pillar_kb", "size of those four, KB", len(Prepacked(run.further_pillar(run.grains[0])).data) / 1000)


async def waiting(run: Run) -> None:
    """all minions at once fetch a pillar with a command that waits for a second"""
    run.estate.config["ext_pillar"].append({"cmd_yaml": WAITING_SOURCE})
    run.further_pillar = lambda _: {"from_cmdb": 1}
    await run.start()
    await run.connect_all()

    async def fetch(minion: Minion, cost: Cost) -> None:
        with run.tolerating():
            await cost.timed(run.pillar(minion))

    async with run.measuring() as cost:
        await together(fetch(minion, cost) for minion in run.minions)
    run.report("all_s", "until all have pillar, s", cost.wall, LOWER)
    run.report_cost(cost, "pillar")


async def mine(run: Run) -> None:
    """a pillar with one mine.get by grain over all minions, beside a plain one; --seconds is for each kind"""
    addresses = {grains["id"]: grains["fqdn_ip4"] for grains in run.grains}
    servers = {grains["id"]: grains["fqdn_ip4"] for grains in run.grains if "consul_server" in grains["roles"]}
    peers = {"roles:consul_server": servers, "kernel:Linux": addresses}
    add_files(run, {"peers": PEERS})
    run.further_pillar = lambda grains: {"peers": peers[grains["peers"]]} if grains.get("peers") else {}
    await run.start()

    async def enrol(minion: Minion) -> None:
        await minion.sign_in(subscribe=False)
        await run.pillar(minion)
        await minion.request("_mine", data={"network.ip_addrs": addresses[minion.id]}, clear=False)

    async def cpu_ms(target: str) -> float:
        for grains in run.grains:
            grains["peers"] = target
        await run.pillar(run.minions[0])
        async with run.measuring() as cost:
            await run.keep_busy(lambda minion: cost.timed(run.pillar(minion)), run.options.seconds)
        return float(divide(1000 * cost.master_cpu, len(cost.latencies)) or 0)

    await run.each_minion(enrol)
    plain = await cpu_ms("")
    run.report("plain_cpu_ms", "master CPU per plain pillar, ms", plain, LOWER)
    for key, (target, found) in zip(("some", "all"), peers.items(), strict=True):
        cpu = await cpu_ms(target)
        run.report(f"{key}_cpu_ms", f"with a mine.get that finds {len(found)}, ms", cpu, LOWER)
        run.report(f"{key}_times", "  times a plain one", divide(cpu, plain))
    run.report("peak_pss_mb", "peak PSS, MB", run.meter.peak_pss() / MB, LOWER)


SCENARIOS = {"large-pillar": (large_pillar, 8, 15), "waiting": (waiting, 150, 0), "mine": (mine, 2000, 5)}
