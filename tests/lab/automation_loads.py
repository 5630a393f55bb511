"""The scenarios of `bench` for the HTTP API and the reactor. Each ends in a job that one minion runs and returns."""

import asyncio
import http.client
import itertools
import json
import signal
import ssl
import subprocess
from collections.abc import Callable, Coroutine
from typing import Any

from estate import Daemon, free_port, write_files
from loads import MB, START_LIMIT, Run, divide, together
from swarm import Minion, NoAnswer, expect

PATIENCE = 60
STAGES = 10
SECRET = "slack water"
REACTION = """\
{% set order = data['data'] %}
answer:
  local.test.echo:
    - tgt: {{ data['id'] | json }}
    - args:
      - text: {{ (order['service'] ~ ' ' ~ order['number']) | json }}
"""


async def echo_jobs(run: Run, on_return: Callable[[str], None] = lambda _: None) -> None:
    """Each minion runs the `test.echo` jobs that name it, until cancelled."""
    queues: dict[Minion, asyncio.Queue[dict[str, Any]]] = {minion: asyncio.Queue() for minion in run.minions}

    async def hand_out() -> None:
        async for minion, job in run.swarm.jobs():
            if (job["tgt"], job["fun"]) in ((minion.id, "test.echo"), ([minion.id], "test.echo")):
                queues[minion].put_nowait(job)

    async def work(minion: Minion) -> None:
        while True:
            job = await queues[minion].get()
            text = job["arg"][0]["text"]
            async with minion.turn:
                await minion.return_job(job, text)
            on_return(text)

    await together([hand_out(), *map(work, queues)])


async def beside(background: Coroutine[Any, Any, None], work: Coroutine[Any, Any, None]) -> None:
    """Ends when `work` does, or with the first error of either."""
    tasks = [asyncio.ensure_future(background), asyncio.ensure_future(work)]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()


def post(connection: http.client.HTTPConnection, path: str, body: object, token: str = "") -> Any:
    headers = {"Accept": "application/json", "Content-Type": "application/json"}
    connection.request("POST", path, json.dumps(body), headers | ({"X-Auth-Token": token} if token else {}))
    with connection.getresponse() as response:
        content = response.read()
    expect(f"the status of POST {path}", response.status, 200)
    return json.loads(content)["return"][0]


async def api(run: Run) -> None:
    """`local` calls with a token over HTTPS; stock's salt-api is counted too"""
    port, key, certificate = free_port(), run.estate.root / "api.key", run.estate.root / "api.crt"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=lab -addext subjectAltName=IP:127.0.0.1".split()
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=certificate)
    await run.start(
        rest_cherrypy={"host": "127.0.0.1", "port": port, "ssl_key": str(key), "ssl_crt": str(certificate)},
        netapi_enable_clients=["local"],
        sharedsecret=SECRET,
        external_auth={"sharedsecret": {"deploy": [".*"]}},
        timeout=PATIENCE,
    )
    await run.connect_all()
    connections = {
        minion: http.client.HTTPSConnection("127.0.0.1", port, timeout=PATIENCE, context=trust)
        for minion in run.minions
    }
    numbers = itertools.count()

    async def log_in() -> str:
        credentials = {"username": "deploy", "password": SECRET, "eauth": "sharedsecret"}
        connection = connections[run.minions[0]]
        for _ in range(2 * START_LIMIT):
            try:
                return str((await asyncio.to_thread(post, connection, "/login", credentials))["token"])
            except ConnectionError:
                await asyncio.sleep(0.5)
            finally:
                connection.close()
        raise NoAnswer(f"no API within {START_LIMIT} s")

    async def apply_load() -> None:
        token = await log_in()

        async def call(minion: Minion) -> None:
            text = f"call {next(numbers)}"
            chunk = {"client": "local", "tgt": minion.id, "fun": "test.echo", "kwarg": {"text": text}}
            expect("answer", await asyncio.to_thread(post, connections[minion], "/", [chunk], token), {minion.id: text})

        await run.each_minion(call)
        async with run.measuring() as cost:
            for connection in connections.values():
                connection.close()  # the server may have given up on it during the wait
            await run.keep_busy(lambda minion: cost.timed(call(minion)), run.options.seconds)
        run.report_cost(cost, "call")

    stock = run.estate.stock_version and Daemon(run.estate.master_argv("salt-api"), run.estate.root / "api.out")
    try:
        await beside(echo_jobs(run), apply_load())
    finally:
        if stock:
            stock.stop(signal.SIGKILL)


async def reactor(run: Run) -> None:
    """minions fire events, and each makes the reactor send its sender a job: cost, and does memory grow?"""
    write_files(run.estate.config["file_roots"]["base"][0], {"reactor/answer.sls": REACTION})
    await run.start(reactor=[{"lab/service/*/down": ["salt://reactor/answer.sls"]}])
    await run.connect_all()
    numbers = itertools.count()
    expected: dict[str, asyncio.Event] = {}

    def note_return(text: str) -> None:
        expect(f"whether the job for '{text}' is the first", text in expected, True)
        expected.pop(text).set()

    async def react(minion: Minion) -> None:
        order = {"service": "nginx", "number": next(numbers)}
        returned = expected[f"nginx {order['number']}"] = asyncio.Event()
        async with minion.turn:
            await minion.request("_minion_event", tag="lab/service/nginx/down", pretag=None, data=order)
        try:
            await asyncio.wait_for(returned.wait(), PATIENCE)
        except TimeoutError:
            raise NoAnswer(f"no reaction within {PATIENCE} s") from None

    async def apply_load() -> None:
        await run.settle()
        await run.each_minion(react)
        async with run.measuring() as cost:
            for _ in range(STAGES):
                await run.keep_busy(lambda minion: cost.timed(react(minion)), run.options.seconds / STAGES)
                run.result.series.append({"requests": len(cost.latencies), "anonymous": run.meter.memory().anonymous})
        run.report_cost(cost, "reaction")
        warm, end = run.result.series[2], run.result.series[-1]
        growth = divide(end["anonymous"] - warm["anonymous"], end["requests"] - warm["requests"])
        run.report("warm_mb", "own memory after 30% of the run, MB", warm["anonymous"] / MB)
        run.report("end_mb", "own memory at the end, MB", end["anonymous"] / MB)
        run.report("growth", "growth between them, bytes per reaction", growth)

    await beside(echo_jobs(run, note_return), apply_load())


SCENARIOS = {"api": (api, 8, 15), "reactor": (reactor, 8, 15)}
