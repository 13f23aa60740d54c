import asyncio
import json
import os
import shlex
import socket
import sys

import psutil
import pytest

from herder.cli import supervisor
from herder.cli.child import until_reported
from herder.cli.seats import engine_environ, reserved_ports, worker_environ
from herder.cli.supervisor import Program, Supervisor
from herder.cli.welcome import examples, welcome
from herder.core.errors import SetupError
from tests.cli.commands import alive, until


def supervise(script, startup_timeout=120):
    command = (sys.executable, "-S", "-c", f"import json, os, signal, sys, time\n{script}")
    program = Program(
        command=command, environ=os.environ, greeting=b"m\n", until_ready=until_reported, stop_secs=0.2
    )
    return Supervisor("the worker", program, startup_timeout)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("print(json.dumps({'error': 'no model ' + input()}))", "^no model m$"),
        ("sys.exit(3)", "exited with status 3 before it was ready"),
        ("os.kill(os.getpid(), 9)", "SIGKILL, as when memory runs out"),
    ],
)
async def test_a_first_start_that_fails_is_not_repeated(script, message):
    with pytest.raises(SetupError, match=message):
        await supervise(script).run()


async def test_a_start_has_a_deadline():
    with pytest.raises(SetupError, match="raise --worker-startup-timeout-secs"):
        await supervise("time.sleep(120)", startup_timeout=0.05).run()


async def test_restarts_back_off_and_a_stubborn_worker_is_killed(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF_SECS", 0.01)
    script = f"""
os.chdir({str(tmp_path)!r})
attempt = len(os.listdir())
open(str(attempt), "w").close()
if attempt == 1:
    sys.exit(2)
print("{{}}", flush=True)
if attempt == 3:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if helper := os.fork():
        open(f"pids {{os.getpid()}} {{helper}}", "w").close()
    time.sleep(120)
"""
    task = asyncio.create_task(supervise(script).run())
    try:
        (marker,) = await asyncio.to_thread(until, lambda: list(tmp_path.glob("pids *")))
        processes = [psutil.Process(int(pid)) for pid in marker.name.split()[1:]]
    finally:
        task.cancel()
        await asyncio.wait([task])
    until(lambda: not any(map(alive, processes)))
    waits = [record.getMessage().split()[-2] for record in caplog.records if record.levelname == "WARNING"]
    assert waits == ["0.01", "0.02", "0.04"]


def test_a_worker_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            pytest.raises(SetupError, match=f"127.0.0.1:{port}: Address already in use"),
            reserved_ports("127.0.0.1", port, 1),
        ):
            pass


def test_workers_share_out_the_gpus():
    environ = {"CUDA_VISIBLE_DEVICES": "2, 5"}
    gpus = [worker_environ(environ, index, 3, "auto")["CUDA_VISIBLE_DEVICES"] for index in range(3)]
    assert gpus == ["2", "5", "2"]
    assert worker_environ(environ, 0, 2, "cuda:1")["CUDA_VISIBLE_DEVICES"] == "2, 5"
    assert worker_environ(environ, 0, 1, "auto") == environ


def test_another_engine_gets_gpus_of_its_own():
    def shares(environ, count, each):
        return [engine_environ(environ, at, count, each)["CUDA_VISIBLE_DEVICES"] for at in range(count)]

    assert shares({"CUDA_VISIBLE_DEVICES": "4,5,6,7,0"}, 2, 2) == ["4,5", "6,7"]
    assert shares({"CUDA_VISIBLE_DEVICES": "3,3"}, 2, 1) == ["3", "3"]
    assert shares({"CUDA_VISIBLE_DEVICES": ""}, 2, 1) == ["", ""]
    with pytest.raises(SetupError, match="2 workers need 4 GPUs, and only 3 can be seen"):
        shares({"CUDA_VISIBLE_DEVICES": "0,1,2"}, 2, 2)


def test_the_request_to_try_survives_the_shell():
    model = """/it's a "$(model)" `x`"""
    text = welcome("http://[::1]:1", model, examples(model)[0], needs_key=False)
    words = shlex.split(text.split("\n\n")[2].replace("\\\n", ""))
    assert words[:3] == ["curl", "-g", "http://[::1]:1/v1/chat/completions"]
    assert json.loads(words[-1])["model"] == model
