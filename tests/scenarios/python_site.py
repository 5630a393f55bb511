"""An estate with `saltern: python`, for scenarios in which peers play the minions."""

import json
from pathlib import Path

from conftest import PATIENCE, Site, text
from estate import DEFAULT_SALT, salt_program, write_files

# A busy machine must not pass for a module that hangs.
PATIENT = {"render_seconds": PATIENCE, "python_seconds": PATIENCE, "queue_seconds": PATIENCE}


class PythonSite(Site):
    def add_code(self, files):
        write_files(self.root / "code", {name: text(source) for name, source in files.items()})

    def start(self, ours=None, version=DEFAULT_SALT, **options):
        ours = {"python": salt_program(version, "python"), **PATIENT, **(ours or {})}
        self.start_master(saltern=ours, module_dirs=[str(self.root / "code")], **options)

    def serve(self, files):
        """Each minion gets the SLS files that its grain `sls` lists."""
        top = "base:\n  '*': {{ grains.get('sls', []) | json }}\n"
        write_files(self.pillar, {"top.sls": top, **{name: text(source) for name, source in files.items()}})

    def children(self):
        return json.loads(self.master_command("status", "--out", "json"))["python"]

    def descendants(self, pid=None):
        pid = pid or self.master.process.pid
        found = []
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            try:
                found += map(int, listing.read_text().split())
            except OSError:
                continue
        return found + [further for child in found for further in self.descendants(child)]


def pillar_of(peer, *sls, **grains):
    return peer.pillar(grains={"id": peer.id, "sls": list(sls), **grains})


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
