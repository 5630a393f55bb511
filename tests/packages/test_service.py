"""The packages and their unit under a real systemd, on hosts without a Salt master."""

import pytest

from machine import until

KEYS = "cd /etc/salt/pki/master && sha256sum master.pem master.pub minions/keel"


def test_it_installs_serves_a_minion_upgrades_and_purges(machine):
    machine.sh("dpkg -i /packages/1/*.deb")
    assert machine.sh("systemd-analyze verify saltern.service") == ""
    machine.sh("systemctl preset saltern")
    assert (machine.unit("saltern"), machine.unit("saltern", "UnitFileState")) == ("inactive", "disabled")

    machine.write({"/data/top.sls": "base: {'*': [sea]}", "/data/sea.sls": "sea: calm"})
    machine.sh("echo 'pillar_roots: {base: [/data]}' >>/etc/master && systemctl enable --now saltern")
    machine.start_minion()
    until(lambda: machine.ask("pillar.items"), {"sea": "calm"})
    keys, configuration, pid = machine.sh(KEYS), machine.sh("cat /etc/master"), machine.unit("saltern", "MainPID")

    machine.sh("dpkg -i /packages/2/*.deb")
    assert machine.unit("saltern", "MainPID") not in (pid, "0")
    assert machine.sh("cat /etc/master") == configuration
    until(lambda: machine.ask("pillar.items"), {"sea": "calm"})

    files = machine.sh("dpkg -L saltern | xargs -I@ find @ -maxdepth 0 -type f").split()
    machine.sh("dpkg --purge saltern")
    assert machine.unit("saltern") == "inactive"
    assert [name for name in files if (machine.root / name[1:]).exists()] == []
    assert machine.sh("find /etc /usr /var/lib -name 'saltern*'") == ""
    assert machine.sh(KEYS) == keys


def test_the_rpm_restarts_only_a_running_service_and_stops_it_when_erased(machine):
    # A reinstall runs the scripts as an upgrade does.
    machine.sh("rpm --install /packages/1/*.rpm && rpm --reinstall /packages/1/*.rpm")
    assert (machine.unit("saltern"), machine.unit("saltern", "UnitFileState")) == ("inactive", "disabled")
    machine.sh("systemctl enable --now saltern")
    pid = machine.unit("saltern", "MainPID")
    machine.sh("rpm --reinstall /packages/1/*.rpm")
    assert machine.unit("saltern", "MainPID") not in (pid, "0")
    assert machine.unit("saltern", "UnitFileState") == "enabled"
    assert "still masked" in machine.sh("systemctl mask salt-master && rpm --erase saltern")
    assert machine.unit("saltern") == "inactive"
    assert machine.sh("find /etc /usr -name 'saltern*'") == ""
    assert (machine.root / "etc/salt/pki/master/master.pem").exists()


def test_the_manual_and_the_completions_work(machine):
    machine.sh("dpkg -i /packages/1/*.deb")
    assert "SIGHUP" in machine.sh("man saltern")
    assert "--gen-keys" in machine.sh("man master key")
    assert machine.sh("for page in $(dpkg -L saltern | grep man1/); do man --warnings -l $page >/dev/null; done") == ""
    bash = "COMP_WORDS=(master pillar ren) COMP_CWORD=2; _master master ren pillar; echo $COMPREPLY"
    assert machine.sh(f"set +eu; . /usr/share/bash-completion/completions/master; {bash}") == "render"
    assert machine.sh("fish -c 'complete -C \"master pillar ren\"' | cut -f1") == "render"
    assert machine.sh("zsh -c 'autoload compinit; compinit -D; autoload +X _master; echo $_comps[master]'") == "_master"


def test_the_unit_reloads_and_restarts_a_daemon_that_hangs(machine):
    machine.write({"/etc/systemd/system/saltern.service.d/quick.conf": "[Service]\nWatchdogSec=6\nRestartSec=0\n"})
    machine.sh("dpkg -i /packages/1/*.deb && systemctl start saltern")
    pid = machine.unit("saltern", "MainPID")
    machine.sh("echo 'timeout: 7' >>/etc/master && systemctl reload saltern")
    assert machine.sh("master run config.get timeout") == "7"

    machine.sh("cp /etc/master /etc/good && echo 'transport: tcp' >>/etc/master")
    with pytest.raises(AssertionError, match="Job for saltern.service failed"):
        machine.sh("systemctl reload saltern")
    until(lambda: "transport" in machine.sh("journalctl -u saltern"), True)
    machine.sh("cp /etc/good /etc/master && systemctl kill --signal HUP saltern")
    for _ in range(3):
        fed = machine.unit("saltern", "WatchdogTimestampMonotonic")
        until(lambda fed=fed: machine.unit("saltern", "WatchdogTimestampMonotonic") != fed, True)
    assert (machine.unit("saltern"), machine.unit("saltern", "MainPID")) == ("active", pid)

    machine.sh(f"kill -STOP {pid}")
    until(lambda: (machine.unit("saltern", "NRestarts"), machine.unit("saltern")), ("1", "active"))
    machine.sh("systemctl stop saltern")
    assert machine.unit("saltern", "Result") == "success"

    machine.sh("echo 'transport: tcp' >>/etc/master; ! systemctl start saltern")
    assert (machine.unit("saltern"), machine.unit("saltern", "NRestarts")) == ("failed", "0")


def test_the_confinement_leaves_a_site_what_it_needs(machine):
    commands = {
        "user": "id -un",
        "ssh": "cat /home/keeper/.ssh/known_hosts",
        # As PAM's unix_chkpwd does, it gains a group.
        "helper": "/usr/local/bin/helper -gn",
        "shared": "cat /tmp/note",
    }
    machine.write({
        "/etc/salt/master": "user: keeper\npki_dir: /home/keeper/pki\ncachedir: /usr/local/var/cache\n",
        "/srv/pillar/top.sls": "base: {'*': [probe]}",
        "/srv/pillar/probe.sls": "".join(f"{k}: {{{{ salt.cmd.run('{v}') }}}}\n" for k, v in commands.items()),
    })  # fmt: skip
    machine.sh("""
        useradd -m keeper && useradd carol && echo noted >/tmp/note
        install -d -o keeper -m 700 ~keeper/.ssh && echo known >~keeper/.ssh/known_hosts
        install -g shadow -m 2755 /usr/bin/id /usr/local/bin/helper
        dpkg -i /packages/1/*.deb && systemctl start saltern
    """)
    pillar = machine.sh("master run --out yaml pillar.show_pillar keel").splitlines()
    assert sorted(pillar) == ["helper: shadow", "shared: noted", "ssh: known", "user: keeper"]
    assert machine.sh("stat -c %U ~keeper/pki/master.pem /usr/local/var/cache/saltern").split() == ["keeper"] * 2
    pid = machine.unit("saltern", "MainPID")
    assert "Read-only" in machine.sh(f"nsenter --mount --target {pid} touch /usr/bin/new || true")
    assert machine.sh(f"awk '/core file/ {{print $5, $6}}' /proc/{pid}/limits") == "0 0"
    machine.sh("systemctl reload saltern")

    machine.write({"/etc/salt/master": "publisher_acl: {carol: [test.ping]}\n"})
    machine.sh("systemctl restart saltern")
    machine.start_minion()
    until(lambda: machine.ask("test.ping", client="runuser -u carol -- master cmd"), True)
