"""Starts real vLLM and real SMG, on loopback."""

import contextlib
import json
import os
import socket
import tempfile
import time
import urllib.request

import pytest

from herder.wire.zmq_addresses import handshake_port
from tests.cli.commands import Running
from tests.ports import free_port

START_SECONDS = 600
ON_LOOPBACK_AND_SMALL = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SMG_VLLM_SERVICER_KV_EVENTS": "0",
    "SMG_VLLM_SERVICER_WARMUP": "off",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "sm,tcp,self",
}
VLLM_FLAGS = (
    *("--dtype", "float32", "--enforce-eager", "--max-num-seqs", "16", "--gpu-memory-utilization", "0.1"),
    *("--kv-cache-memory-bytes", str(2**29), "--host", "127.0.0.1"),
)
MEDIA_FLAGS = (
    "--max-model-len",
    2048,
    "--limit-mm-per-prompt",
    '{"image":2,"video":1}',
    "--skip-mm-profiling",
)


def peer(variable):
    if not os.path.exists(command := os.environ.get(variable, "")):  # noqa: PTH110
        pytest.fail(f"{variable} must name the peer's command; `make interop` sets it")
    return command


def wait_until_up(running, answers):
    deadline = time.monotonic() + START_SECONDS
    while True:
        with contextlib.suppress(OSError):
            return answers().close()
        assert running.process.poll() is None, running.output[-4000:]
        assert time.monotonic() < deadline, running.output[-4000:]
        time.sleep(0.2)


def _running_vllm(folder, *arguments, **environment):
    variables = [f"{key}={value}" for key, value in (ON_LOOPBACK_AND_SMALL | environment).items()]
    command = ("env", "-C", str(folder), "-u", "PYTHONDONTWRITEBYTECODE", *variables, peer("HERDER_VLLM"))
    return contextlib.closing(Running(folder / "vllm.log", "serve", *arguments, *VLLM_FLAGS, command=command))


@contextlib.contextmanager
def socket_path():
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/engine"


def headless_vllm(folder, model, path, *flags, **environment):
    """It loads its model once a gateway has answered it."""
    link = ("--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", handshake_port(path))
    sizes = ("--data-parallel-size", 1, "--data-parallel-size-local", 1)
    return _running_vllm(folder, model, "--headless", *sizes, *link, *flags, **environment)


@contextlib.contextmanager
def vllm(folder, model, name, protocol, *flags, **environment):
    """The model is named by a relative path, so that recordings hold no path of the machine."""
    (folder / name).symlink_to(model)
    if protocol == "zmq":
        with socket_path() as path, headless_vllm(folder, name, path, *flags, **environment):
            yield f"ipc://{path}"
        return
    port, mode = free_port(), ["--grpc"] * (protocol == "grpc")
    with _running_vllm(folder, name, *mode, "--port", port, *flags, **environment) as running:
        if protocol == "grpc":
            wait_until_up(running, lambda: socket.create_connection(("127.0.0.1", port)))
        else:
            wait_until_up(running, lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/health"))
        yield f"{protocol}://127.0.0.1:{port}"


def nixl_vllm(folder, model, name, protocol, role, *flags, **environment):
    """A prefill or a decode worker. It runs in `folder / role`, which also holds its log."""
    connector = {
        "kv_connector": "NixlConnector",
        "kv_role": {"prefill": "kv_producer", "decode": "kv_consumer"}[role],
        "kv_buffer_device": "cpu",
        "kv_connector_extra_config": {"num_threads": 0},
    }
    (folder / role).mkdir()
    flags = ("--kv-transfer-config", json.dumps(connector), *flags)
    environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = free_port()
    return vllm(folder / role, model, name, protocol, *flags, **environment)


@contextlib.contextmanager
def smg(folder, *flags):
    port = free_port()
    listening = ("--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1")
    arguments = ("launch", *listening, "--prometheus-port", free_port(), *flags)
    with contextlib.closing(Running(folder / "smg.log", *arguments, command=[peer("HERDER_SMG")])) as running:
        wait_until_up(running, lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/readiness"))
        yield f"http://127.0.0.1:{port}"
