import os
import shutil
from pathlib import Path

import pytest

from machine import Machine, run

REPO = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """The packages in 1/, and a later revision of the .deb in 2/."""
    assert os.getuid() == 0, "the package tests need root, for debootstrap and systemd-nspawn"
    folder, tree = tmp_path_factory.mktemp("packages"), tmp_path_factory.mktemp("tree") / "deb"
    shutil.copytree(os.environ["PACKAGES"], folder / "1")
    run("dpkg-deb", "--raw-extract", *folder.glob("1/*.deb"), tree)
    run("sed", "-i", "/^Version:/s/$/+later/", tree / "DEBIAN/control")
    (folder / "2").mkdir()
    run("dpkg-deb", "--build", "-Znone", tree, folder / "2")
    return folder


@pytest.fixture
def machine(packages):
    with Machine(packages) as machine:
        yield machine
