"""A PostgreSQL server of a test's own, on loopback, with a standby or a pooler if it needs one."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from estate import free_port, wait_for
from meter import cpu_seconds_below

PASSWORD = "high:water"
# It refuses to run as root.
OWNER = "postgres" if os.geteuid() == 0 else None


def program(name: str) -> str:
    installed = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), key=lambda path: float(path.parts[-3]))
    return str(installed[-1]) if installed else name


class Postgres:
    """Use as a context manager, or call `remove`. Only a `durable` one waits for the disk."""

    def __init__(self, durable: bool = False, tls: bool = False) -> None:
        self.root, self.port = Path(tempfile.mkdtemp(prefix="lab-postgres-")), free_port()
        self.data, self.certificate = self.root / "data", self.root / "server.crt"
        self.url = f"postgresql://salt:{PASSWORD.replace(':', '%3A')}@127.0.0.1:{self.port}/salt"
        (self.root / "password").write_text(PASSWORD)
        if OWNER:
            shutil.chown(self.root, OWNER)
            (self.root / "password").chmod(0o644)
        login = ["--username=admin", "--pwfile=password", "--auth-host=scram-sha-256", "--auth-local=trust"]
        self.run(program("initdb"), "--no-sync", "--encoding=UTF8", "--locale=C", *login, "data")
        settings = {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": self.root}
        settings |= {"fsync": "on" if durable else "off", "dynamic_shared_memory_type": "mmap"}
        if tls:
            request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=lab -addext subjectAltName=IP:127.0.0.1"
            self.run(*request.split(), "-keyout", "server.key", "-out", "server.crt")
            settings |= {"ssl": "on", "ssl_cert_file": self.certificate, "ssl_key_file": self.root / "server.key"}
        with (self.data / "postgresql.conf").open("a") as options:
            options.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        self.start()
        # As docs/cluster.md has it: the owner of a database, and no superuser.
        self.sql(f"create user salt createdb password '{PASSWORD}'", "postgres", "admin")
        self.sql("create database salt", "postgres")

    def __enter__(self) -> "Postgres":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def start(self) -> None:
        self.run(program("pg_ctl"), "--wait", "--timeout=180", "--pgdata=data", "--log=log", "start")

    def stop(self, mode: str = "immediate") -> None:
        """The default is as good as a crash."""
        self.run(program("pg_ctl"), "--wait", "--timeout=180", "--pgdata=data", f"--mode={mode}", "stop")

    def remove(self) -> None:
        if (self.data / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.root, ignore_errors=True)

    def psql(self, database: str = "salt", user: str = "salt") -> list[str]:
        """The command line of a session."""
        where = [f"--host={self.root}", f"--port={self.port}", f"--username={user}", f"--dbname={database}"]
        form = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--field-separator=\t"]
        return [program("psql"), *where, *form]

    def sql(self, statement: str, database: str = "salt", user: str = "salt") -> list[list[str]]:
        rows = self.run(*self.psql(database, user), "--command", statement)
        return [row.split("\t") for row in rows.splitlines()]

    def cpu_seconds(self) -> float:
        return cpu_seconds_below(int((self.data / "postmaster.pid").read_text().split()[0]))

    def run(self, *argv: str) -> str:
        """As the server's owner, in its folder."""
        done = subprocess.run(argv, cwd=self.root, user=OWNER, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{argv[0]} failed: {done.stdout}{done.stderr}")
        return done.stdout


class Standby(Postgres):
    """Follows `primary` by asynchronous streaming replication."""

    def __init__(self, primary: Postgres) -> None:
        self.root, self.port = Path(tempfile.mkdtemp(prefix="lab-standby-")), free_port()
        self.data = self.root / "data"
        if OWNER:
            shutil.chown(self.root, OWNER)
        source = [f"--host={primary.root}", f"--port={primary.port}", "--username=admin"]
        how = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self.run(program("pg_basebackup"), *source, *how, "--pgdata=data")
        with (self.data / "postgresql.conf").open("a") as options:
            options.write(f"port = {self.port}\nunix_socket_directories = '{self.root}'\n")
        self.start()

    def promote(self) -> None:
        self.run(program("pg_ctl"), "--wait", "--timeout=180", "--pgdata=data", "promote")


class Pooler:
    """PgBouncer in session mode, with its defaults otherwise. Use as a context manager."""

    def __init__(self, postgres: Postgres) -> None:
        self.root, self.port = postgres.root, free_port()
        self.url = postgres.url.replace(f":{postgres.port}/", f":{self.port}/")
        (self.root / "users").write_text(f'"salt" "{PASSWORD}"\n')
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "logfile": "pooler.log",
        }
        settings |= {"pool_mode": "session", "auth_type": "scram-sha-256", "auth_file": "users"}
        lines = ["[databases]", f"salt = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.root / "pooler.ini").write_text("\n".join(lines) + "\n")
        for name in ("users", "pooler.ini"):
            (self.root / name).chmod(0o644)

    def __enter__(self) -> "Pooler":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self.process = subprocess.Popen(["/usr/sbin/pgbouncer", "--quiet", "pooler.ini"], cwd=self.root, user=OWNER)

        def listens() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_for(listens, "PgBouncer", 180)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
