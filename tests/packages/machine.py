"""A fresh Debian root with its own systemd, in namespaces of its own. Its only network is its own loopback."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

PATIENCE = float(os.environ.get("LAB_PATIENCE", "180"))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "saltern-packagers")
EXTRAS = "systemd,dbus,ca-certificates,logrotate,pamtester,python3,rpm,man-db,zsh,fish,bash-completion"
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LANG": "C.UTF-8"}


def run(*command, **options):
    """Gives stdout and stderr together; fails showing them."""
    done = subprocess.run(command, check=False, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, f"{command[-1]} exited with {done.returncode}:\n{done.stdout}"
    return done.stdout.strip()


def until(probe, expected):
    deadline = time.monotonic() + PATIENCE
    while (value := probe()) != expected and time.monotonic() < deadline:
        time.sleep(0.5)
    assert value == expected


def pristine_root():
    """Of the host's release, so that the host's virtual environments run in it. It is only ever copied."""
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    root, draft = CACHE / f"root-{suite}-{zlib.crc32(EXTRAS.encode()):08x}", CACHE / "root-draft"
    if not root.exists():
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        run("debootstrap", "--variant=minbase", f"--include={EXTRAS}", suite, draft)
        draft.rename(root)
    return root


class Machine:
    """`packages` is at /packages, and the Salt that runs these tests is on the PATH."""

    def __init__(self, packages):
        self.home = Path(tempfile.mkdtemp(prefix="saltern-machine-"))
        self.root = self.home / "root"
        # On a disk, removing the root can take longer than its test.
        run("mount", "-t", "tmpfs", "-o", "mode=700", "tmpfs", self.home)
        run("cp", "-a", pristine_root(), self.root)
        shutil.copytree(packages, self.root / "packages")
        (self.root / "packages").chmod(0o755)
        # The virtual environment may be under it, and Salt runs as the user salt.
        (self.root / "root").chmod(0o755)
        for program in ("salt", "salt-call", "salt-key", "salt-master", "salt-minion"):
            (self.root / "usr/bin" / program).symlink_to(Path(sys.prefix, "bin", program))

    def __enter__(self):
        try:
            self.boot()
        except BaseException:
            self.discard()
            raise
        return self

    def __exit__(self, *_):
        try:
            print(self.sh("journalctl --no-pager --output cat -n 40"))
        finally:
            self.discard()

    def discard(self):
        self.halt()
        run("umount", "--lazy", self.home)
        self.home.rmdir()

    def boot(self):
        binds = [f"--bind-ro={path}" for path in {sys.prefix, sys.base_prefix} - {"/usr"}]
        apart = ["--register=no", "--keep-unit", "--link-journal=no", "--private-network", "--console=passive"]
        command = ["systemd-nspawn", "--quiet", "--boot", "-D", self.root, *apart, *binds]
        self.nspawn = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        until(self.has_booted, True)

    def has_booted(self):
        assert self.nspawn.poll() is None, "systemd-nspawn has ended"
        find_init = ["pgrep", "-xP", str(self.nspawn.pid), "systemd"]
        self.init = subprocess.run(find_init, check=False, capture_output=True, text=True).stdout.strip()
        return bool(self.init) and self.sh("systemctl is-system-running || true") in ("running", "degraded")

    def halt(self):
        self.nspawn.terminate()
        self.nspawn.wait(PATIENCE)

    def sh(self, script):
        enter = ["nsenter", "--all", "--target", self.init]
        return run(*enter, "bash", "-euo", "pipefail", "-c", script, env=ENVIRONMENT, stdin=subprocess.DEVNULL)

    def write(self, files):
        for name, text in files.items():
            path = self.root / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def unit(self, name, field="ActiveState"):
        return self.sh(f"systemctl show --value --property={field} {name}")

    def ask(self, function, client="master cmd"):
        """What the minion returns, or what went wrong."""
        said = self.sh(f"{client} --out json keel {function} || true")
        try:
            return json.loads(said)["keel"]
        except (ValueError, KeyError):
            return said

    def start_minion(self, key="master key"):
        # Short waits, since the master comes and goes.
        options = "master: 127.0.0.1\nid: keel\nacceptance_wait_time: 1\nrandom_reauth_delay: 1\nrecon_max: 1000\n"
        unit = "[Service]\nExecStart=/usr/bin/salt-minion\nKillSignal=SIGKILL\n"
        self.write({"/etc/salt/minion": options, "/etc/systemd/system/salt-minion.service": unit})
        self.sh("systemctl daemon-reload && systemctl start salt-minion")
        until((self.root / "etc/salt/pki/master/minions_pre/keel").exists, True)
        self.sh(f"{key} -y -a keel")
