"""Divides one machine's ports, GPUs and cores among the workers of `herder serve`."""

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

from herder.cli.process import usable_cores
from herder.core.errors import SetupError
from herder.core.handoff import Role
from herder.core.paths import user_path
from herder.engines.launchers.base import Seat
from herder.engines.urls import ConnectionMode
from herder.settings.commands import ServeSettings
from herder.wire.zmq_addresses import PORTS, handshake_port

# The encoder starts first, so that a model with nothing to encode is refused before any other loads.
ROLES: Mapping[str, tuple[Role, ...]] = MappingProxyType(
    {"single": ("regular",), "pd": ("prefill", "decode"), "epd": ("encode", "prefill", "decode")}
)


@contextlib.contextmanager
def socket_folder(parent: str | None) -> Iterator[Path]:
    """Only its owner can enter it, since an engine's sockets ask for no key."""
    within = user_path(parent or tempfile.gettempdir()).absolute()
    try:
        within.mkdir(0o700, parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="herder-", dir=within, ignore_cleanup_errors=True)
    except OSError as error:
        raise SetupError(f"cannot keep sockets in {within}: {error.strerror}; see --zmq-socket-dir") from None
    with folder as name:
        yield Path(name)


@contextlib.contextmanager
def reserved_seats(settings: ServeSettings, folder: Path) -> Iterator[list[Seat]]:
    roles = [role for role in ROLES[settings.topology] for _ in range(settings.data_parallel_size)]
    host = settings.worker_host.strip("[]")
    with (
        reserved_ports(host, settings.worker_base_port, len(roles)) as ports,
        reserved_ports(host, 0, len(roles)) as spares,
    ):
        paths = [folder / str(port) for port in ports]
        if settings.connection_mode == "zmq":
            paths = _paths_with_free_handshakes(folder, len(roles), {settings.port, settings.prometheus_port})
        yield [
            Seat(role=role, host=host, port=port, spare_port=spare, sockets=path)
            for role, port, spare, path in zip(roles, ports, spares, paths, strict=True)
        ]


def _paths_with_free_handshakes(folder: Path, count: int, taken: set[int]) -> list[Path]:
    """A ZMQ worker's handshake port is a hash of its path."""
    by_port: dict[int, Path] = {}
    for number in range(PORTS):
        path = folder / f"engine-{number}"
        if (port := handshake_port(str(path))) not in taken:
            with contextlib.suppress(SetupError), reserved_ports("127.0.0.1", port, 1):
                by_port.setdefault(port, path)
        if len(by_port) == count:
            return list(by_port.values())
    raise SetupError(f"there are no {count} free ports for ZMQ handshakes on 127.0.0.1")


def url_of(seat: Seat, mode: ConnectionMode) -> str:
    return f"ipc://{seat.sockets}" if mode == "zmq" else f"{mode}://{address(seat.host, seat.port)}"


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


def loopback_variables(settings: ServeSettings, host_variable: str | None = None) -> dict[str, str]:
    """Left alone, the libraries through which workers' processes talk listen on every interface."""
    if settings.worker_host.strip("[]") not in ("127.0.0.1", "::1", "localhost"):
        return {}
    names = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
    if settings.topology != "single" and not settings.wants_rdma:
        names.append("UCX_NET_DEVICES")
    variables = dict.fromkeys(names, "lo" if sys.platform == "linux" else "lo0")
    return variables | ({host_variable: "127.0.0.1"} if host_variable else {})


def worker_environ(
    environ: Mapping[str, str], index: int, count: int, device: str, ranks: int = 1
) -> dict[str, str]:
    """Workers take the GPUs in turn, one for each rank, and share them if there are too few."""
    own = dict(environ)
    if count > 1:
        if device in ("auto", "cuda") and (gpus := _gpus(environ)):
            turns = range(index * ranks, (index + 1) * ranks)
            own["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(gpus[turn % len(gpus)] for turn in turns))
        # Workers that each take every core slow one another down many times over.
        own.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // (count * ranks))))
    return own


def engine_environ(environ: Mapping[str, str], index: int, count: int, gpus_each: int) -> dict[str, str]:
    """Another engine fills a GPU's memory, so it shares none unasked."""
    needed, gpus = count * gpus_each, _gpus(environ)
    if count > 1 and 0 < len(gpus) < needed:
        raise SetupError(
            f"{count} workers need {needed} GPUs, and only {len(gpus)} can be seen; "
            "to share one, list it again in CUDA_VISIBLE_DEVICES"
        )
    if count > 1 and not gpus and "CUDA_VISIBLE_DEVICES" not in environ:
        # ROCm heeds the variable too, and its devices are not counted here.
        environ = {**environ, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(needed)))}
    return worker_environ(environ, index, count, "auto", gpus_each)


def _gpus(environ: Mapping[str, str]) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in environ:
        return environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
