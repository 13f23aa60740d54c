"""Starts SGLang's server."""

from herder.engines.launchers.base import Invocation, Launcher, Seat


class Sglang(Launcher):
    title = "SGLang"
    package = "sglang"
    modes = ("grpc", "http")
    reserved = ("--model", "--model-path", "--host", "--port", "--grpc-mode")
    host_variable = "SGLANG_HOST_IP"

    @property
    def claimed(self) -> tuple[str, ...]:
        return (*super().claimed, "--tokenizer-path")

    @property
    def gpus(self) -> int:
        # With data-parallel attention, the ranks divide the tensor-parallel group among them.
        return super().gpus // (self.ranks if self.flags.given("--enable-dp-attention") else 1)

    def invocation(self, seat: Seat) -> Invocation:
        words = ["sglang.launch_server", "--model-path", self.model]
        words += ["--host", seat.host, "--port", str(seat.port)]
        words += ["--grpc-mode"] if self.mode == "grpc" else self.flags.default("--enable-cache-report")
        # The servicer's own publisher of KV events would listen on every interface.
        return Invocation([*words, *self.flags.words], {"SMG_SGLANG_SERVICER_KV_EVENTS": "0"})
