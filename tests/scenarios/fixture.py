"""Records what a build of saltern leaves on disk and in PostgreSQL, for test_upgrade.py to open with a later build.

`tests/run fixture NAME` writes tests/fixtures/NAME, with a folder for each kind of store:

  files.tar.gz  `pki_dir` and `cachedir`; the keys in it are made for the fixture, and protect nothing
  facts.json    what the minion and the user of the recording hold: their keys, a token, and a job's id
  dump.sql      the database, for PostgreSQL

Nothing in a fixture expires under `OPTIONS`. It lacks only what the master makes anew as needed: the root key,
and `python/`, `spool/` and `ssh/` under `cachedir/saltern`.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import keypool
from cluster import Cluster
from conftest import Site, until
from estate import write_files
from peer import Peer, in_clear, job_return, publish
from postgres import program
from swarm import Sealer

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = ("pki_dir", "cachedir")
TOKEN_SECONDS = 100 * 365 * 86400
OPTIONS = {
    "id": "fixture",
    "minimum_auth_version": 2,
    "publish_session": 0,
    "keep_jobs_seconds": 0,
    "token_expire_user_override": True,
    "sharedsecret": "slack water",
    "external_auth": {"sharedsecret": {"mara": ["@runner"]}},
}
# It fails for a minion without the grain `depth`.
PILLAR = {"top.sls": "base: {'*': [tide]}", "tide.sls": "tide: {{ grains.depth }}"}
HIGHSTATE = {"test_|-moor_|-moor_|-nop": {"result": True, "changes": {"line": "fast"}, "comment": "", "__run_num__": 0}}


class KeepsKeys(Peer):
    """A minion that remembers the keys of its sign-in as text."""

    def sign_in(self, **changes):
        verdict = super().sign_in(**changes)
        self.keys = {name: self.decrypt(verdict[name]).decode() for name in ("aes", "session")}
        return verdict


def configure(site, facts):
    """The remote and the root that `facts` names are gone once the recording has ended."""
    site.config.update(OPTIONS, ext_pillar=[{"git": [f"master {facts['remote']}"]}])
    if "root" in facts:
        site.config["file_roots"]["mounted"] = [facts["root"]]


def unpack_files(folder, site):
    with tarfile.open(folder / "files.tar.gz") as archive:
        archive.extractall(site.root / "unpacked", filter="tar")
    for name in FOLDERS:
        shutil.copytree(site.root / "unpacked" / name, site.config[name], dirs_exist_ok=True)


def returning_minion(site, facts):
    """`ann` as the recording left her: signed in."""
    ann = Peer(site, "ann")
    ann.key = keypool.Key(*(int(prime, 16) for prime in facts["primes"]))
    ann.session, ann.publish_key = Sealer(facts["session"]), Sealer(facts["aes"])
    return ann


def fill(site, facts):
    """Starts the master, and has it store one of everything. Gives the two accepted minions."""
    repo = site.git_repo("pillar")
    facts.update(commit=repo.commit(PILLAR), remote=repo.url)
    configure(site, facts)
    ann, bob = KeepsKeys(site, "ann").file_key(), Peer(site, "bob").file_key()
    for name, state in (("cat", "minions_pre"), ("dan", "minions_rejected"), ("eve", "minions_denied")):
        Peer(site, name).file_key(state)
    site.start_master()
    site.runner("git_pillar.update")
    assert "aes" in ann.sign_in() and "aes" in bob.sign_in()
    assert ann.pillar(grains={"depth": 7}, saltenv="base", extra_minion_data={"berth": 4}) == {"tide": 7}
    assert "_errors" in bob.pillar(grains={"role": "web"})
    ann.ask("_mine", data={"draught": 3}, clear=False)
    jid = publish(site, "*", fun="state.highstate")["load"]["jid"]
    ann.ask("_return", **job_return(jid, HIGHSTATE) | {"fun": "state.highstate"})
    login = {"eauth": "sharedsecret", "username": "mara", "password": "slack water"}
    token = in_clear(site, cmd="mk_token", token_expire=TOKEN_SECONDS, **login)
    assert token["expire"] - token["start"] > TOKEN_SECONDS - 1
    numbers = ann.key.private.private_numbers()
    facts.update(ann.keys, jid=jid, token=token["token"], primes=[f"{numbers.p:x}", f"{numbers.q:x}"])
    return ann, bob


def save(site, facts, folder):
    def without_owner(entry):
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        is_root_key = entry.name == f"cachedir/.{site.config['user']}_key"
        return None if is_root_key else entry

    site.stop_master()
    write_files(folder, {"facts.json": json.dumps(facts, indent=1) + "\n"})
    with tarfile.open(folder / "files.tar.gz", "w:gz") as archive:
        for name in FOLDERS:
            archive.add(site.config[name], name, filter=without_owner)


def record_disk(folder):
    with Site() as site:
        write_files(site.root, {"mounted/motd": "calm seas"})
        facts = {"root": str(site.root / "mounted")}
        ann, _ = fill(site, facts)
        assert ann.fetch("motd", "mounted") == "calm seas"
        # The earliest builds did not remember their roots.
        if not Path(site.config["cachedir"], "saltern/roots").exists():
            del facts["root"]
        save(site, facts, folder)


def record_postgresql(folder):
    """The database is away at the end, so that a return and a change of the mine wait on the node's disk."""
    with Cluster(1) as cluster:
        (node,), postgres, facts = cluster.nodes, cluster.postgres, {}
        ann, bob = fill(node, facts)
        kinds = "select count(distinct kind) from saltern_records where kind in ('mine', 'return', 'token')"
        until(lambda: postgres.sql(kinds), [["3"]])
        postgres.stop("fast")
        until(lambda: node.readiness()[0], 503)
        bob.ask("_return", **job_return(facts["jid"], "late"))
        bob.ask("_mine", data={"draught": 5}, clear=False)
        until(Path(node.config["cachedir"], "saltern/changed-1/mine/bob").exists, True)
        save(node, facts, folder)
        postgres.start()
        dump = postgres.run(program("pg_dump"), "--no-owner", "--inserts", postgres.url)
        # Not every release of PostgreSQL knows these.
        lines = (line for line in dump.splitlines() if not line.startswith(("--", "\\", "SET transaction_timeout")))
        write_files(folder, {"dump.sql": "".join(f"{line}\n" for line in lines if line)})


if __name__ == "__main__":
    (release,) = sys.argv[1:]
    record_disk(FIXTURES / release / "disk")
    record_postgresql(FIXTURES / release / "postgresql")
