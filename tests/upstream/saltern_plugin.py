"""A pytest plugin that makes pytest-salt-factories start $SALTERN_BINARY wherever it would start salt-master.

Without that variable the master stays stock, and the plugin only marks expected failures and records outcomes.
"""

import os
import re
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BINARY = os.environ.get("SALTERN_BINARY")
# These spoil the master that most tests share. The first two sync away the suite's own pillar and tops modules,
# which only salt-master keeps in memory; the last sends SIGUSR1.
RUN_LAST = ["runners/test_manage.py", "runners/test_saltutil.py", "test_sigusr1_handler"]


def expected_failures():
    """The pattern and the reason of each line of expected-failures that applies to this master and release."""
    lines = (HERE / "expected-failures").read_text().splitlines()
    rows = [line.split(maxsplit=3) for line in lines if line.strip() and not line.startswith("#")]
    return [
        (pattern, reason)
        for master, release, pattern, reason in rows
        if (BINARY or master == "any") and fnmatchcase(version("salt"), release)
    ]


def saltern_cmdline(master, *args):
    """Stands in for SaltMaster.cmdline. saltern finds the suite's Python on the path, as it would a site's."""
    # After a failed start the factory adds a log level.
    rest = [arg for arg in args if not arg.startswith("--log-level")]
    return [BINARY, "-c", str(master.config_dir), "-l", "error", *rest]


class Recorder:
    """Writes each outcome as it comes, so that a run that is cut short still counts."""

    def __init__(self, directory):
        self.directory = directory
        self.reports = []

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self.record(report.nodeid, [report])

    def pytest_runtest_logfinish(self, nodeid):
        self.record(nodeid, self.reports)
        self.reports = []

    def pytest_sessionfinish(self):
        for log in Path("/tmp/stsuite").glob("*/logs/*.log"):
            self.save(Path("logs", log.parents[1].name, log.name), log.read_text(errors="replace"))

    def record(self, name, reports):
        failures = [report for report in reports if report.failed]
        skips = [report for report in reports if report.skipped]
        outcome, reason = "passed", ""
        if failures:
            outcome, reason = "failed", f"in {failures[0].when}"
        elif skips and hasattr(skips[0], "wasxfail"):
            outcome, reason = "xfailed", skips[0].wasxfail
        elif skips:
            outcome, reason = "skipped", skips[0].longrepr[2]
        if outcome in ("failed", "xfailed"):
            text = "\n".join(report.longreprtext for report in failures or skips)
            self.save(Path("failures", re.sub(r"[^\w.-]+", "_", name.partition("integration/")[2])[:200]), text + "\n")
        seconds = sum(getattr(report, "duration", 0) for report in reports)
        with open(self.directory / "outcomes.tsv", "a", encoding="utf-8") as out:
            print(outcome, name, f"{seconds:.1f}", " ".join(reason.split()), sep="\t", file=out)

    def save(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="The folder for outcomes.tsv, failures/ and logs/")


def pytest_configure(config):
    if config.getoption("--run-destructive"):
        raise pytest.UsageError("--run-destructive is not allowed")
    config.pluginmanager.register(Recorder(config.getoption("--results")))
    if BINARY:
        from saltfactories.daemons.master import SaltMaster

        SaltMaster.cmdline = saltern_cmdline


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: next((i for i, part in enumerate(RUN_LAST) if part in item.nodeid), -1))
    for pattern, reason in expected_failures():
        for item in items:
            if fnmatchcase(item.nodeid, f"*/integration/{pattern}"):
                item.add_marker(pytest.mark.xfail(reason=reason, run=not reason.startswith("hangs")))
