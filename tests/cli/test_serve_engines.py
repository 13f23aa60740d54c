"""`herder serve --backend`, with stand-ins for the engines' programs."""

import os
import signal

import pytest

from tests.cli.commands import FREE_PORTS, run, status_of, until, until_gone, worker_ports

pytestmark = pytest.mark.slow

SERVING = r"Serving org/model at (\S+)\n"


def pids(starts):
    return [pid for start in starts() for pid in start["pids"]]


def answer(url):
    status, text, errors = run("chat", url, stdin=b"Hello")
    assert status == 0, errors
    return text.strip()


def test_a_command_line_of_smg_serves_through_a_crash(start, engine_starts, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    server = start(
        *("serve", "--backend", "vllm", "--model", "org/model", "--port", 0, "--router-prometheus-port", 0),
        *("--data-parallel-size", 2, "--tensor-parallel-size", 2, "--router-policy", "round_robin"),
        *worker_ports(2),
    )
    url = server.expect(SERVING)[1]
    first, second = engine_starts()
    assert (first["gpus"], second["gpus"]) == ("4,5", "6,7")

    os.kill(first["pids"][0], signal.SIGKILL)
    server.expect(r"the vLLM worker on port \d+ was killed .*; restarting it.* is back")
    until_gone(*first["pids"])
    again = engine_starts()[2]
    assert (again["argv"], again["gpus"]) == (first["argv"], "4,5")
    until(lambda: status_of(f"{url}/readiness") == 200)
    assert answer(url) == "Moo."

    server.signal(signal.SIGINT)
    assert server.wait() == 0
    until_gone(*pids(engine_starts))
    assert "Traceback" not in server.output


@pytest.mark.parametrize(("backend", "mode"), [("sglang", "http"), ("tokenspeed", "grpc")])
def test_engines_and_their_helpers_die_with_a_killed_parent(start, engine_starts, backend, mode):
    argv = ("serve", "org/model", *FREE_PORTS, *worker_ports())
    server = start(*argv, "--backend", backend, "--connection-mode", mode)
    assert answer(server.expect(SERVING)[1]) == "Moo."
    descendants = [process.pid for process in server.process.children(recursive=True)]
    server.process.kill()
    until_gone(*pids(engine_starts), *descendants)


def test_an_engine_that_cannot_start_ends_the_command_with_its_own_words(engine_starts):
    argv = ("serve", "org/model", *FREE_PORTS, *worker_ports(2))
    status, _, errors = run(*argv, "--backend", "sglang", "--dp-size", 2, "--exit-with", 3)
    assert status == 1
    assert "out of memory\n" in errors
    assert errors.endswith("exited with status 3 before it was ready\n")
    assert len(engine_starts()) == 1
    until_gone(*pids(engine_starts))


def test_sigterm_while_an_engine_loads_leaves_nothing_behind(start, engine_starts, tmp_path):
    sockets = tmp_path / "sockets"
    argv = ("serve", "org/model", *FREE_PORTS, "--backend", "vllm", "--zmq-socket-dir", sockets)
    server = start(*argv, "--never-listen")
    until(engine_starts, lambda: server.output)
    (folder,) = sockets.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    server.signal(signal.SIGTERM)
    assert server.wait() == 0
    until_gone(*pids(engine_starts))
    assert not folder.exists()
