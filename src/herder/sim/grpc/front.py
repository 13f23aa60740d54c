from pathlib import Path

import grpc

from herder.sim.backend import Backend
from herder.sim.grpc.mlx import MlxService
from herder.sim.grpc.service import SimService
from herder.sim.grpc.sglang import SglangService
from herder.sim.grpc.tokenspeed import TokenSpeedService
from herder.sim.grpc.trtllm import TrtllmService
from herder.sim.grpc.vllm import VllmService
from herder.sim.sockets import cut_connections

SERVICES: dict[str, type[SimService]] = {
    "vllm": VllmService,
    "sglang": SglangService,
    "tokenspeed": TokenSpeedService,
    "trtllm": TrtllmService,
    "mlx": MlxService,
}
OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # By default gRPC cancels calls at random once 1,000 wait to be accepted.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


class GrpcFront:
    scheme = "grpc"

    def __init__(self, backend: Backend) -> None:
        self._tls = backend.spec.tls
        self._service = service = SERVICES[backend.spec.runtime](backend)
        limits = (
            ("grpc.max_receive_message_length", service.max_message_bytes),
            ("grpc.max_send_message_length", service.max_message_bytes),
            ("grpc.http2.max_ping_strikes", service.max_ping_strikes),
        )
        self._server = grpc.aio.server(options=OPTIONS + limits)
        service.mount(self._server)

    async def listen(self, host: str, port: int) -> int:
        self._service.port = self._bind(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        await self._server.start()
        return self._service.port

    def _bind(self, address: str) -> int:
        try:
            if self._tls is None:
                return self._server.add_insecure_port(address)
            chain, key = (Path(path).read_bytes() for path in self._tls)
            return self._server.add_secure_port(address, grpc.ssl_server_credentials([(key, chain)]))
        except RuntimeError as error:
            raise OSError("the address is in use, or is not this machine's") from error

    async def kill(self) -> None:
        cut_connections(self._service.port)
        await self._server.stop(None)
        self._service.receiver.close()
