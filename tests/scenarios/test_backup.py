"""The commands of `docs/backup.md`, on a master whose disk is lost under a running minion."""

import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

from conftest import Site, saltern_only
from estate import write_files

pytestmark = saltern_only

BACK_UP, RESTORE = re.findall(r"```sh\n(.*?)```", (Path(__file__).parents[2] / "docs/backup.md").read_text(), re.S)


def run(site, commands):
    """With the master's `root_dir` in place of `/`."""
    root = site.config["root_dir"]
    commands = re.sub(r" /(?=etc|var| |\n)", f" {root}/", commands).replace("/root/", f"{site.out}/")
    commands = commands.replace("master check", shlex.join(site.master_argv("", "check")))
    return subprocess.run(["bash", "-e", "-c", commands], capture_output=True, text=True, check=False)


def test_a_minion_carries_on_with_a_restored_master():
    with Site() as site:
        cachedir = Path(site.config["root_dir"], "var/cache/salt/master")
        secret = site.gpg().encrypt("hunter2").replace("\n", "\n  ")
        write_files(site.pillar, {"top.sls": "base: {'*': [db]}", "db.sls": f"#!yaml|gpg\npassword: |\n  {secret}"})
        site.start_master(cachedir=str(cachedir))
        site.enrol({"web": {"grains": {"role": "front"}}})
        site.on("web", "mine.send", "tide", "mine_function=test.echo", "text=high")
        assert run(site, BACK_UP).returncode in (0, 1)
        assert (site.out / "salt-backup.tgz").stat().st_mode & 0o077 == 0
        assert site.on("web", "test.ping")

        site.stop_master(signal.SIGKILL)
        shutil.rmtree(site.conf_dir)
        shutil.rmtree(cachedir)
        restored = run(site, RESTORE)
        assert restored.returncode == 0, restored.stdout + restored.stderr
        site.start_master()
        assert site.runner("mine.get", "role:front", "tide", "grain") == {"web": "high"}
        site.await_answers("web")
        assert site.on("web", "pillar.items") == {"password": "hunter2"}
