"""Starts TokenSpeed's engine, without the gateway that it would bring along."""

from herder.engines.launchers.base import Invocation, Launcher, Seat
from herder.wire.zmq_addresses import handshake_port


class TokenSpeed(Launcher):
    title = "TokenSpeed"
    package = "tokenspeed"
    modes = ("grpc", "zmq")
    reserved = (
        *("--model", "--host", "--port", "--headless", "--zmq-engine-index"),
        *("--data-parallel-address", "--data-parallel-rpc-port"),
    )

    @property
    def gpus(self) -> int:
        if self.flags.given("--world-size"):
            return self.flags.size("--world-size")
        return super().gpus * self.flags.size("--attn-tp-size")

    def invocation(self, seat: Seat) -> Invocation:
        words = ["smg_grpc_servicer.tokenspeed"]
        if self.mode == "zmq":
            words = [
                *("tokenspeed.cli", "serve", "--headless", "--zmq-engine-index", "0"),
                *("--data-parallel-address", "127.0.0.1"),
                *("--data-parallel-rpc-port", str(handshake_port(str(seat.sockets)))),
            ]
        # It derives further ports from these two, so a headless engine needs its own as well.
        words += ["--model", self.model, "--host", seat.host, "--port", str(seat.port)]
        words += self.flags.default("--dist-init-addr", f"127.0.0.1:{seat.spare_port}")
        # Without these it passes over constraints and logprobs in silence.
        words += self.flags.default("--grammar-backend", "xgrammar")
        words += self.flags.default("--enable-output-logprobs")
        # The servicer's own publisher of KV events would listen on every interface.
        return Invocation([*words, *self.flags.words], {"SMG_TOKENSPEED_SERVICER_KV_EVENTS": "0"})
