"""Divides one machine's ports, GPUs and cores among the workers of `herder serve`."""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from herder.core.errors import SetupError


@contextlib.contextmanager
def reserved_ports(host: str, first: int, count: int) -> Iterator[list[int]]:
    """Ports from `first` up, or any free ones for 0, which nothing else can take within the scope."""
    if first + count > 2**16:
        raise SetupError(f"--worker-base-port {first} leaves no room for {count} workers")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as held:
        ports = []
        for port in range(first, first + count) if first else [0] * count:
            try:
                listener = held.enter_context(socket.create_server((host.strip("[]"), port), family=family))
            except OSError as error:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
                raise SetupError(
                    f"a worker cannot listen on {address(host, port)}: {reason}; "
                    "see --worker-host and --worker-base-port"
                ) from None
            ports.append(listener.getsockname()[1])
        yield ports


def address(host: str, port: int) -> str:
    """Where a client on this machine reaches a server that listens on `host`."""
    host = host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def replica_environ(environ: Mapping[str, str], index: int, count: int, device: str) -> dict[str, str]:
    own = dict(environ)
    if count > 1:
        if device in ("auto", "cuda") and (gpus := _gpus(environ)):
            own["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        # Workers that each take every core slow one another down many times over.
        own.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // count)))
    return own


def _gpus(environ: Mapping[str, str]) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in environ:
        return environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
