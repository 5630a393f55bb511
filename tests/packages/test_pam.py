"""Logging in through PAM under the unit's restrictions."""

import pytest

from machine import until

LOG_IN = "master run --eauth pam --username {} --password {} test.stdout_print 2>&1 || true"


@pytest.mark.parametrize("user", ["root", "keeper"])
def test_pam_checks_real_accounts(machine, user):
    machine.write({"/etc/salt/master": f"user: {user}\nexternal_auth: {{pam: {{ops%: ['@test', test.ping]}}}}\n"})
    machine.sh("""
        groupadd ops && useradd -m -G ops carol && useradd -G ops -e 2000-01-01 gone && useradd dave
        printf '%s:brine-Xw3\\n' carol gone dave | chpasswd
        useradd -m -G shadow keeper
        dpkg -i /packages/1/*.deb && systemctl start saltern
    """)
    assert machine.sh(f"stat -c %U /proc/{machine.unit('saltern', 'MainPID')}") == user
    assert machine.sh(LOG_IN.format("carol", "brine-Xw3")) == "bar"
    for name, password in (("carol", "wrong"), ("gone", "brine-Xw3"), ("dave", "brine-Xw3")):
        assert "Authentication failure" in machine.sh(LOG_IN.format(name, password))

    machine.start_minion()
    login = "--eauth pam --username carol --password brine-Xw3"
    until(lambda: machine.ask("test.ping", client=f"runuser -u carol -- master cmd {login}"), True)
    # Salt's own client listens on the event bus, which is open to the master's group.
    machine.sh(f"usermod -aG {user} carol")
    until(lambda: machine.ask("test.ping", client=f"runuser -u carol -- salt --log-file ~carol/log {login}"), True)
