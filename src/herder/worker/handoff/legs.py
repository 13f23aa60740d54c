"""A request's part in a split deployment, in vLLM's `kv_transfer_params`."""

from typing import Annotated, Self

import msgspec
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import InvalidRequest
from herder.core.handoff import Rendezvous


class Leg(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    do_remote_decode: bool = False
    """Keep the prompt's blocks for a decode worker."""
    do_remote_prefill: bool = False
    remote_host: str = ""
    remote_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0
    remote_room: int | None = None
    remote_embeddings: tuple[Rendezvous, ...] = ()

    @classmethod
    def read(cls, request: pb.GenerateRequest) -> Self:
        try:
            leg = msgspec.json.decode(request.kv_transfer_params_json or "{}", type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidRequest(f"kv_transfer_params_json is malformed: {error}") from None
        params = request.sampling_params
        if leg.do_remote_prefill and leg.remote_room is None:
            raise InvalidRequest("kv_transfer_params_json is not from one of Herder's own prefill workers")
        if leg.do_remote_prefill and params.HasField("prompt_logprobs"):
            raise InvalidRequest("prompt_logprobs come from the prefill worker, and this is the decode leg")
        if leg.do_remote_decode and params.n > 1:
            raise InvalidRequest(f"n is {params.n}, and a prefill leg takes one sequence")
        return leg

    @classmethod
    def receipt(cls, where: Rendezvous) -> str:
        """The decode leg of the blocks that wait there."""
        leg = cls(
            do_remote_prefill=True,
            remote_host=where.host,
            remote_port=where.port or 0,
            remote_room=where.room,
        )
        return msgspec.json.encode(leg).decode()

    @property
    def prefilled_at(self) -> Rendezvous | None:
        if not self.do_remote_prefill or self.remote_room is None:
            return None
        return Rendezvous(self.remote_host, self.remote_port, self.remote_room)

    @property
    def needs_pixels(self) -> bool:
        return not (self.do_remote_prefill or self.remote_embeddings)
