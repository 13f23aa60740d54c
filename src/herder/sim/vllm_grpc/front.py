from pathlib import Path

import grpc
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import add_VllmEngineServicer_to_server

from herder.sim.backend import Backend
from herder.sim.sockets import cut_connections
from herder.sim.vllm_grpc.service import VllmService
from herder.wire.herder_service import capabilities_handler

OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    # By default gRPC cancels calls at random once 1,000 wait to be accepted.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


class GrpcFront:
    scheme = "grpc"

    def __init__(self, backend: Backend) -> None:
        self._tls = backend.spec.tls
        self._service = VllmService(backend)
        self._server = grpc.aio.server(options=OPTIONS)
        add_VllmEngineServicer_to_server(self._service, self._server)  # type: ignore[no-untyped-call]
        if backend.spec.transport.wants_rdma:
            self._server.add_generic_rpc_handlers([capabilities_handler(self._service.capabilities)])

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
        self._service.media.receiver.close()
