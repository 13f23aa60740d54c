"""Starts `vllm serve`."""

import json

from herder.core.errors import SetupError
from herder.engines.launchers.base import Invocation, Launcher, Seat
from herder.engines.urls import MAX_IPC_PATH
from herder.wire.zmq_addresses import handshake_port

_TRANSFER = "--kv-transfer-config"


class Vllm(Launcher):
    title = "vLLM"
    package = "vllm"
    modes = ("grpc", "http", "zmq")
    splits = True
    reserved = (
        *("--model", "--host", "--port", "--uds", "--grpc", "--headless"),
        *("--data-parallel-size-local", "--data-parallel-address", "--data-parallel-rpc-port"),
    )
    host_variable = "VLLM_HOST_IP"

    @property
    def claimed(self) -> tuple[str, ...]:
        return (*super().claimed, "--block-size")

    def invocation(self, seat: Seat) -> Invocation:
        words = ["vllm.entrypoints.cli.main", "serve", self.model, *self._transport(seat), *self.flags.words]
        # The servicer's own publisher of KV events would listen on every interface.
        variables = {"SMG_VLLM_SERVICER_KV_EVENTS": "0"}
        if seat.role != "regular":
            words += [_TRANSFER, self._transfer(seat)]
            variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(seat.spare_port)
        return Invocation(words, variables)

    def _transport(self, seat: Seat) -> list[str]:
        if self.mode == "zmq":
            return [
                *("--headless", "--data-parallel-size-local", str(self.ranks)),
                *("--data-parallel-address", "127.0.0.1"),
                *("--data-parallel-rpc-port", str(handshake_port(str(seat.sockets)))),
            ]
        listening = ["--host", seat.host, "--port", str(seat.port)]
        if self.mode == "http":
            return listening + self.flags.default("--enable-prompt-tokens-details")
        return ["--grpc", *listening, *self._events(seat)]

    def _events(self, seat: Seat) -> list[str]:
        # Further ranks derive their endpoints from the first one's, which only works for TCP.
        if self.ranks > 1 or len(bytes(seat.sockets)) > MAX_IPC_PATH:
            return []
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"ipc://{seat.sockets}-kv"}
        return self.flags.default("--kv-events-config", json.dumps(events))

    def _transfer(self, seat: Seat) -> str:
        """The operator's configuration, with this worker's role."""
        try:
            given = json.loads(self.flags.value(_TRANSFER) or ("" if self.flags.given(_TRANSFER) else "{}"))
        except (ValueError, RecursionError):
            given = None
        if not isinstance(given, dict):
            raise SetupError(f"with --topology, {_TRANSFER} must be one JSON object")
        role = "kv_producer" if seat.role == "prefill" else "kv_consumer"
        return json.dumps({"kv_connector": "NixlConnector"} | given | {"kv_role": role})
