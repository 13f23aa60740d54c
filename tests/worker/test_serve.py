"""`run`, in a process of its own."""

import dataclasses
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import grpc
import pytest
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from herder.core.errors import SetupError
from herder.settings.gateway import GatewaySettings
from herder.settings.transport import TransportSettings
from herder.settings.worker import EngineSettings, WorkerSettings
from herder.worker.serve import run
from tests.worker.client import request

PROGRAM = """
import sys
from herder.settings.worker import WorkerSettings
from herder.worker.serve import run
settings = WorkerSettings(port=0, threads=1, max_num_seqs=1, shutdown_timeout=float(sys.argv[2]))
run(sys.argv[1], settings, lambda url: print(url, flush=True))
"""


@contextmanager
def worker_process(folder, shutdown_timeout, prelude=""):
    command = [sys.executable, "-c", prelude + PROGRAM, str(folder), str(shutdown_timeout)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("grpc://127.0.0.1:")
            with grpc.insecure_channel(url.removeprefix("grpc://")) as channel:
                yield process, VllmEngineStub(channel), int(url.rpartition(":")[2])
        finally:
            process.kill()


def long_call(stub, **size):
    call = stub.Generate(request("a", stream=True, ignore_eos=True, **size), timeout=200)
    assert next(call).chunk.token_ids
    return call


@pytest.mark.slow
def test_ctrl_c_fails_open_requests_and_exits_cleanly(tiny):
    with worker_process(tiny, 0) as (process, stub, port):
        with pytest.raises(SetupError, match="already in use"):
            run(str(tiny), WorkerSettings(port=port), print)
        call = long_call(stub, n=500, max_tokens=500)
        process.send_signal(signal.SIGINT)
        with pytest.raises(grpc.RpcError) as caught:
            list(call)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert "shutting down" in caught.value.details()
        assert process.wait(100) == 0


@pytest.mark.slow
def test_sigterm_can_wait_for_open_requests(tiny):
    with worker_process(tiny, 1000) as (process, stub, _):
        call = long_call(stub, n=1, max_tokens=200)
        process.terminate()
        assert list(call)[-1].complete.finish_reason == "length"
        assert process.wait(100) == 0


def test_a_busy_port_is_reported_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        port = other.getsockname()[1]
        with pytest.raises(SetupError, match=f"Cannot listen on 127.0.0.1:{port}: Address already in use"):
            run(str(tmp_path), WorkerSettings(port=port), print)
    with pytest.raises(SetupError, match=r"no config\.json"):
        run(str(tmp_path), WorkerSettings(port=port), print)


def test_engine_and_gateway_flags_can_share_a_command():
    kinds = EngineSettings, GatewaySettings, TransportSettings
    engine, gateway, transport = ({each.name for each in dataclasses.fields(kind)} for kind in kinds)
    assert engine & gateway == transport


CRASHING = """
from herder.worker.scheduler import Scheduler
Scheduler.advance = None
"""


@pytest.mark.slow
def test_a_crashed_step_ends_the_process_with_an_error(tiny):
    with worker_process(tiny, 0, CRASHING) as (process, stub, _):
        with pytest.raises(grpc.RpcError, match="internal error"):
            list(stub.Generate(request("a"), timeout=200))
        assert process.wait(100) == 1
