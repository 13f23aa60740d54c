"""Runs `herder` as a user does."""

import contextlib
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request

import psutil

from tests.ports import free_port

HERDER = (sys.executable, "-m", "herder")
FREE_PORTS = ("--port", "0", "--prometheus-port", "0")
PATIENCE = 120


def worker_ports(count=1):
    """Those that `herder serve` picks are free for other tests to take until its workers listen."""
    return "--worker-base-port", str(free_port(count))


def environment(**more):
    return {name: value for name, value in os.environ.items() if not name.startswith("HERDER_")} | more


def run(*argv, command=HERDER, stdin=b"", **variables):
    done = subprocess.run(
        [*command, *map(str, argv)],
        input=stdin,
        capture_output=True,
        env=environment(**variables),
        timeout=PATIENCE,
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def until(condition, describe=lambda: "", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting: {describe()}"
        time.sleep(0.02)
    return result


def status_of(url):
    try:
        with urllib.request.urlopen(url, timeout=PATIENCE) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Running:
    """A command in a session of its own, as in a terminal, with both outputs in one file."""

    def __init__(self, log, *argv, command=HERDER):
        self._log = log
        with log.open("wb") as output:
            self.process = psutil.Popen(
                [*command, *map(str, argv)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment(),
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def expect(self, pattern, patience=PATIENCE):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output, re.DOTALL)
            assert match or not ended, self.output
            return match

        return until(found, lambda: self.output, patience)

    def signal(self, number):
        """To the whole process group, as a terminal sends Ctrl-C."""
        os.killpg(self.process.pid, number)

    def wait(self):
        return self.process.wait(PATIENCE)

    def close(self):
        if self.process.poll() is None:
            for process in [*self.process.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.wait()


def until_gone(*pids):
    def running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return alive(psutil.Process(pid))

    assert pids
    until(lambda: not any(map(running, pids)), lambda: pids)
