"""A highstate's return, and a check of gigabytes of output that must show it once for each minion."""

import fcntl
import hashlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from meter import peak_resident
from swarm import Prepacked, WrongAnswer, expect

ID_END = b".example.com"
ID_START = re.compile(rb"[a-z]+-\d{5}\.dc\d$")
LONGEST_ID_START = 24
# What follows an id differs only between a heading and a summary, and for the first and last minion.
MOST_PIECES = 8
READ_BYTES = 1 << 20


class Highstate:
    """The results of `file.managed` for files that need no change: 750 of them take 245 KB."""

    def __init__(self, kilobytes: int) -> None:
        self.states: dict[str, dict[str, Any]] = {}
        size = 0
        while size < 1000 * kilobytes:
            key, result = _state(len(self.states))
            self.states[key] = result
            size += len(Prepacked({key: result}).data) - 1
        self.packed = Prepacked(self.states)

    def check_json(self, piece: bytes) -> None:
        try:
            shown, _ = json.JSONDecoder().raw_decode(piece.decode().lstrip('": '))
        except ValueError as error:
            raise WrongAnswer(f"a return is not JSON: {error}") from None
        expect("a return", shown, self.states)

    def check_text(self, piece: bytes) -> None:
        shown = re.findall(r"ID: (.*)\n *Function: file.managed\n *Name: (.*)\n *Result: True\n", piece.decode())
        expect("the states shown", shown, [(state["__id__"], state["name"]) for state in self.states.values()])


@dataclass
class Shown:
    """What a command that showed a highstate took."""

    seconds: float
    peak_bytes: int


class Transcript:
    """Cuts output at each minion's id. All return the same, so few pieces differ, and only those are kept."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.followers: Counter[tuple[str, int]] = Counter()  # how often each piece came after each id
        self._minion = ""
        self._rest = b""

    def add(self, data: bytes) -> None:
        text, start = self._rest + data, 0
        searched = max(0, len(self._rest) - len(ID_END))
        while (end := text.find(ID_END, searched)) >= 0:
            searched = end + len(ID_END)
            if found := ID_START.search(text, max(start, end - LONGEST_ID_START), end):
                self._note(text[start : found.start()])
                self._minion, start = text[found.start() : searched].decode(), searched
        self._rest = text[start:]

    def finish(self) -> None:
        self._note(self._rest)

    def _note(self, piece: bytes) -> None:
        if piece not in self.pieces:
            if len(self.pieces) == MOST_PIECES:
                raise WrongAnswer(f"minions are shown differently, such as {piece[:200]!r}")
            self.pieces.append(piece)
        self.followers[self._minion, self.pieces.index(piece)] += 1


def show(argv: list[str], highstate: Highstate, minion_ids: list[str]) -> Shown:
    """Runs a command, which must print each minion's return once: as JSON if it is asked to, and else as text."""
    transcript, peak, started = Transcript(), 0, time.monotonic()
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as command,
    ):
        assert command.stdout
        fcntl.fcntl(command.stdout, fcntl.F_SETPIPE_SZ, READ_BYTES)
        try:
            while data := os.read(command.stdout.fileno(), READ_BYTES):
                peak = max(peak, peak_resident(command.pid))
                transcript.add(data)
        except WrongAnswer:
            command.kill()
            raise
        if command.wait():
            errors.seek(0)
            said = errors.read()[-300:] or transcript.pieces[-1:]
            raise WrongAnswer(f"{' '.join(argv[3:])} ended with status {command.returncode}: {said!r:.300}")
    seconds = time.monotonic() - started
    transcript.finish()
    returns = {number for number, piece in enumerate(transcript.pieces) if b"app-config-0" in piece}
    for number in returns:
        (highstate.check_json if "--out=json" in argv else highstate.check_text)(transcript.pieces[number])
    shown: Counter[str] = Counter()
    for (minion, number), times in transcript.followers.items():
        shown[minion] += times if number in returns else 0
    expect("the number of returns shown", shown.total(), len(minion_ids))
    expect("how often a return is shown for", dict(+shown), dict.fromkeys(minion_ids, 1))
    return Shown(seconds, peak)


def _state(number: int) -> tuple[str, dict[str, Any]]:
    name = f"/etc/app/conf.d/part-{number:05}-{hashlib.sha256(str(number).encode()).hexdigest()[:8]}.conf"
    return f"file_|-app-config-{number}_|-{name}_|-managed", {
        "changes": {},
        "comment": f"File {name} is in the correct state",
        "name": name,
        "result": True,
        "__sls__": f"app.config.part{number % 40}",
        "__run_num__": number,
        "start_time": f"06:{number // 60 % 60:02}:{number % 60:02}.{number * 7919 % 999_999:06}",
        "duration": round(number * 1.37 % 50, 3),
        "__id__": f"app-config-{number}",
    }
