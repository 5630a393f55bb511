"""minionfs, and a back end of the site's own, in their order among the others."""

import hashlib
from pathlib import Path

import pytest

from conftest import saltern_only, until
from estate import write_files
from peer import Peer, Refused
from python_site import PythonSite

SHELF = """
    import hashlib, os

    def init():
        global ROOT
        ROOT = __opts__["shelf.root"]

    def _path(name):
        return os.path.join(ROOT, name)

    def envs():
        if os.path.exists(_path("../broken")):
            raise OSError("the shelf is away")
        return ["base", "shelved"]

    def update():
        open(_path("../updated"), "w").close()

    def find_file(path, saltenv="base", **kwargs):
        envs()
        return {"path": _path(path) if os.path.isfile(_path(path)) else "", "rel": path}

    def file_hash(load, fnd):
        return {"hash_type": "sha256", "hsum": hashlib.sha256(open(fnd["path"], "rb").read()).hexdigest()}

    def serve_file(load, fnd):
        with open(fnd["path"], "rb") as file:
            file.seek(load["loc"])
            return {"dest": fnd["rel"], "data": file.read(__opts__["file_buffer_size"])}

    def file_list(load):
        envs()
        return os.listdir(_path(""))
"""


@pytest.fixture(scope="module")
def site():
    with PythonSite() as site:
        site.add_code({"fileserver/shelf.py": SHELF})
        write_files(site.states, {"both": "from roots"})
        write_files(site.root / "shelf", {"both": "from the shelf", "long": "0123456789" * 500})
        site.config["shelf.root"] = str(site.root / "shelf")
        site.start(
            fileserver_backend=["roots", "minionfs", "shelf"],
            file_recv=True,
            file_buffer_size=1024,
            minionfs_mountpoint="salt://pushed",
            minionfs_blacklist=["db*"],
        )
        site.web, site.db = (Peer(site, name).enrolled() for name in ("web", "db"))
        yield site


def download(peer, path):
    data = b""
    while chunk := peer.ask("_serve_file", path=path, saltenv="base", loc=len(data))["data"]:
        data += chunk.encode() if isinstance(chunk, str) else chunk
    return data


def test_pushed_files_are_served_but_for_top_files_and_barred_minions(site):
    for peer in (site.web, site.db):
        for path in (["etc", "motd"], ["top.sls"]):
            assert peer.ask("_file_recv", path=path, loc=0, data=b"pushed", size=6) is True
    assert download(site.db, "pushed/web/etc/motd") == b"pushed"
    for path in ("pushed/db/etc/motd", "pushed/web/top.sls", "pushed/web/../db/files/etc/motd"):
        assert site.web.fetch(path) is None
    assert site.web.fetch("pushed/web/etc/motd", saltenv="other") is None
    listed = site.web.ask("_file_list", saltenv="base")
    assert listed == ["both", "long", "pushed/web/etc/motd", "pushed/web/top.sls"]
    assert site.web.ask("_file_list", saltenv="base", prefix="pushed/web/etc") == ["pushed/web/etc/motd"]
    assert "pushed/web/etc" in site.web.ask("_dir_list", saltenv="base")


def test_a_back_end_of_the_site_serves_what_those_before_it_lack(site):
    assert sorted(site.web.ask("_file_envs")) == ["base", "shelved"]
    assert download(site.web, "both") == b"from roots"
    assert site.web.fetch("../code/fileserver/shelf.py") is None
    for content in (b"0123456789" * 500, b"changed"):
        (site.root / "shelf/long").write_bytes(content)
        assert download(site.web, "long") == content
        digest, stat = site.web.ask("_file_hash_and_stat", path="long", saltenv="base")
        assert (digest["hsum"], stat) == (hashlib.sha256(content).hexdigest(), None)
    until((site.root / "updated").exists, True)


@saltern_only
def test_a_back_end_that_fails_is_an_error_and_not_a_shorter_list(site):
    (site.root / "broken").touch()
    with pytest.raises(Refused):
        site.web.ask("_file_list", saltenv="base")
    site.await_logged("back end shelf failed", "the shelf is away")
    assert download(site.web, "both") == b"from roots"
    (site.root / "broken").unlink()
    assert download(site.web, "long")
    assert len(list(Path(site.config["cachedir"], "saltern/backends/shelf").glob("*/*"))) == 1
