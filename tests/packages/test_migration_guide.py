"""Runs the commands of docs/migration.md, on a host where a real Salt master serves a real minion."""

import re

from conftest import REPO
from machine import until

# What Salt's packages put on a host, as far as it concerns ours.
SALT_HOST = {
    "/etc/salt/master": "user: salt\nworker_threads: 3\n",
    "/etc/salt/master.d/site.conf": "pillar_roots: {base: [/data]}\n",
    "/data/top.sls": "base: {'*': [sea]}",
    "/data/sea.sls": "sea: calm for {{ grains.id }}",
    "/lib/systemd/system/salt-master.service": (
        "[Service]\nType=notify\nNotifyAccess=all\nExecStart=/usr/bin/salt-master\n"
        "[Install]\nWantedBy=multi-user.target\n"
    ),
    "/etc/logrotate.d/salt-common": "/var/log/salt/master {\nweekly\nrotate 7\ncompress\ncreate 0640 salt salt\n}\n",
}
PILLAR = {"sea": "calm for keel"}


def follow(machine, heading):
    section = (REPO / "docs/migration.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    assert blocks
    said = machine.sh("cd /packages/1; export DEBIAN_FRONTEND=noninteractive\n" + "".join(blocks))
    print(f"== {heading}\n{said}")
    return said


def start_salt(machine):
    machine.write(SALT_HOST)
    machine.sh("useradd --system salt && mkdir /var/log/salt && install -o salt -m 640 /dev/null /var/log/salt/master")
    machine.sh("systemctl daemon-reload && systemctl enable --now salt-master")
    machine.start_minion(key="salt-key")
    until(lambda: machine.ask("pillar.items", client="salt"), PILLAR)


def test_the_way_there_and_the_way_back(machine):
    start_salt(machine)
    salt, minion = machine.unit("salt-master", "MainPID"), machine.unit("salt-minion", "MainPID")

    follow(machine, "1. Install")
    follow(machine, "2. Check the configuration")
    assert "1 minion: 1 identical" in follow(machine, "3. Compare every pillar")
    machine.sh("dpkg -i /packages/2/*.deb")
    assert (machine.unit("salt-master", "MainPID"), machine.unit("saltern")) == (salt, "inactive")

    follow(machine, "4. Switch")
    assert machine.unit("salt-master", "MainPID") == "0"
    assert machine.sh(f"stat -c %U /proc/{machine.unit('saltern', 'MainPID')}/task") == "salt"
    until(lambda: machine.ask("pillar.items"), PILLAR)
    follow(machine, "5. Verify")
    # As an upgrade of Salt's package does.
    assert "masked" in machine.sh("! systemctl restart salt-master")
    assert machine.unit("saltern") == "active"

    machine.sh("truncate -s 40M /var/log/salt/master && logrotate /etc/logrotate.conf && systemctl reload saltern")
    assert machine.sh("cd /var/log/salt && stat -c '%n %U' master*").splitlines() == ["master salt", "master.1.gz salt"]

    follow(machine, "The way back")
    until(lambda: machine.ask("pillar.items", client="salt"), PILLAR)
    assert (machine.unit("saltern"), machine.unit("salt-minion", "MainPID")) == ("inactive", minion)
    assert machine.unit("salt-master", "UnitFileState") == "enabled"

    # Without the mask, each displaces the other.
    machine.sh("systemctl start saltern")
    assert machine.unit("salt-master", "MainPID") == "0"

    # At a boot nothing has made /run/salt.
    follow(machine, "4. Switch")
    machine.halt()
    machine.boot()
    assert (machine.unit("saltern"), machine.unit("salt-master")) == ("active", "inactive")
    machine.sh("systemctl start salt-minion")
    until(lambda: machine.ask("pillar.items"), PILLAR)
    assert "still masked" in machine.sh("dpkg --purge saltern")
