"""Real PostgreSQL and Redis on loopback. Import a fixture into a conftest or test module to use it."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from tests.ports import free_port

PASSWORD = "hunter2-of-the-database"
PATIENCE = 120


def program(name, package):
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, debian)])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed (Debian: {package})")


class Server:
    """It keeps its port and its data across `stop` and `start`."""

    stop_signal = signal.SIGTERM

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.process = None
        self.identity = {}

    def start(self):
        log = self.folder / "log"
        with log.open("w") as output:
            self.process = subprocess.Popen(
                self.command(), stdout=output, stderr=output, cwd=self.folder, **self.identity
            )
        deadline = time.monotonic() + PATIENCE
        while "ready to accept connections" not in log.read_text().lower():
            assert self.process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)

    def stop(self):
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait(PATIENCE)
            self.process = None

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        """The server keeps its connections and answers nothing."""
        parent = psutil.Process(self.process.pid)
        parent.suspend()
        children = parent.children(recursive=True)
        try:
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.suspend()
            yield
        finally:
            for process in (*children, parent):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()


class PostgresServer(Server):
    stop_signal = signal.SIGINT  # SIGTERM would wait for the clients to leave.

    def __init__(self, folder):
        super().__init__(folder)
        self.bin = Path(program("initdb", "postgresql")).resolve().parent
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self.identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = "-D data -U herder --pwfile=password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        command = [self.bin / "initdb", *options.split()]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, **self.identity)

    def command(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync=off"
        return [self.bin / "postgres", *options.split()]

    def url(self, database):
        return f"postgresql://herder:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, url, statement):
        command = [self.bin / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", statement, url]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def empty_database(self):
        """The settings of a gateway that uses it."""
        name = f"test_{uuid.uuid4().hex}"
        self.sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return {"history_backend": "postgres", "postgres_db_url": self.url(name)}


class RedisServer(Server):
    def command(self):
        options = f"--bind 127.0.0.1 --port {self.port} --requirepass {PASSWORD} --appendonly yes"
        return [program("redis-server", "redis-server"), *options.split(), "--save", ""]

    def url(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def client(self):
        return pytest.importorskip("redis").Redis.from_url(self.url())

    def empty_database(self):
        """The settings of a gateway that uses it."""
        with self.client() as client:
            client.flushall()
        return {"history_backend": "redis", "redis_url": self.url()}


@contextlib.contextmanager
def running(kind):
    # Not under pytest's own folder, which another user cannot enter.
    with tempfile.TemporaryDirectory(prefix="herder-test-") as folder:
        server = kind(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres_server():
    pytest.importorskip("asyncpg")
    with running(PostgresServer) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    pytest.importorskip("redis")
    with running(RedisServer) as server:
        yield server


def backends(*names):
    """Parameters for the fixture `backend`."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in ("postgres", "redis"))) for name in names]


@pytest.fixture(params=backends("sqlite", "memory", "postgres", "redis"))
def backend(request):
    return request.param


@pytest.fixture
def storage(request, backend, tmp_path):
    """Gateway settings for an empty database of each backend."""
    if backend == "sqlite":
        return {"history_backend": backend, "history_path": str(tmp_path / "history.sqlite3")}
    if backend == "memory":
        return {"history_backend": backend}
    return request.getfixturevalue(f"{backend}_server").empty_database()
