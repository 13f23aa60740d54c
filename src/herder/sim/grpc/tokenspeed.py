"""`tokenspeed.grpc.scheduler.TokenSpeedScheduler`, and on an encode worker `TokenSpeedEncoder` too."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import grpc
from smg_grpc_proto.generated import tokenspeed_encoder_pb2 as encoder_pb
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.tokenspeed_encoder_pb2_grpc import add_TokenSpeedEncoderServicer_to_server
from smg_grpc_proto.generated.tokenspeed_scheduler_pb2_grpc import (
    TokenSpeedSchedulerServicer,
    add_TokenSpeedSchedulerServicer_to_server,
)

from herder.sim.answer import Answer, Limits
from herder.sim.backend import Backend
from herder.sim.grpc import tokenspeed_media
from herder.sim.grpc.scheduler import SchedulerExchange, SchedulerService, room_of
from herder.sim.script import SimCall, refusal
from herder.wire.batches import MODALITY_NUMBERS, ReceivedItem
from herder.wire.receiver import TensorReceiver

VERSION = "0.1.1"
DEFAULT_ARGS = {"enable_output_logprobs": True, "stream_output": False}
UNREPORTED = ("num_waiting_uncached_tokens", "gen_throughput", "cache_hit_rate", "utilization")


class TokenSpeedExchange(SchedulerExchange):
    response = pb.GenerateResponse

    def __init__(self, backend: Backend, call: SimCall, context: Any) -> None:
        super().__init__(backend, call, context)
        self._args = args = DEFAULT_ARGS | dict(backend.spec.server_args)
        self._cumulative = args.get("skip_tokenizer_init") and not args["stream_output"]
        self._so_far: defaultdict[int, list[int]] = defaultdict(list)

    def place(self) -> None:
        request, call, spec = self.request, self.call, self.backend.spec
        if spec.role == "encode":
            raise refusal("Generate is unavailable on TokenSpeed encode workers", "FAILED_PRECONDITION")
        if request.HasField("data_parallel_rank"):
            call.rank = request.data_parallel_rank
        if request.HasField("kv_bootstrap_info"):
            call.rooms = [room_of(request.kv_bootstrap_info)]
            if call.rank is None and spec.role != "regular":
                call.rank = call.rooms[0].number % spec.ranks
        call.embedding_rooms = {
            each.item_index: room_of(each) for each in request.encode_bootstrap_info.items
        }
        if any(index >= len(request.mm_inputs.items) for index in call.embedding_rooms):
            raise refusal("An item_index of encode_bootstrap_info is out of range for mm_inputs")
        if call.embedding_rooms and spec.role != "prefill":
            raise self.backend.station.fabric.mismatch("Only a prefill worker receives embeddings")

    async def media(self, receiver: TensorReceiver) -> Sequence[ReceivedItem]:
        if not self.request.HasField("mm_inputs"):
            return ()
        support = self.backend.spec.media
        items = await tokenspeed_media.receive(receiver, support, self.request.mm_inputs)
        tokenspeed_media.check_layout(items, self.call.prompts[0])
        return items

    def limits(self) -> Limits:
        sampling = self.sampling
        if self.request.top_logprobs_num > 0:
            raise refusal("top_logprobs_num > 0 is not supported")
        if sampling.HasField("top_k") and (sampling.top_k == 0 or sampling.top_k < -1):
            raise refusal(f"top_k must be -1 (disable) or at least 1, got {sampling.top_k}.")
        return replace(super().limits(), seed=sampling.sampling_seed)

    def shown(self, choice: int, ids: Sequence[int], finished: Answer | None) -> Sequence[int]:
        """The stop token is cut, but still counted."""
        if self._cumulative and self.request.stream:
            self._so_far[choice] += ids
            ids = self._so_far[choice]
        cuts = (
            finished is not None and not self.sampling.no_stop_trim and self.stop_token(finished) is not None
        )
        return ids[:-1] if cuts else ids

    def sends_chunk(self, ids: Sequence[int], position: int) -> bool:
        return bool(ids) or position == 0

    def reason(self, finished: Answer) -> str:
        if finished.finish_reason == "abort":
            raise refusal("aborted", 500)
        return super().reason(finished)

    def score(self, message: Any, ids: Sequence[int], first: bool) -> None:
        if self._args["enable_output_logprobs"]:
            self.score_output(message.output_logprobs, ids, 0)
            for _ in ids:
                message.output_logprobs.top_logprobs.add()

    async def aborted(self) -> None:
        raise refusal("aborted", 500)


class TokenSpeedService(SchedulerService, TokenSpeedSchedulerServicer):
    pb = pb
    exchange = TokenSpeedExchange
    max_ping_strikes = 0

    def mount(self, server: grpc.aio.Server) -> None:
        super().mount(server)
        add_TokenSpeedSchedulerServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        if self.spec.role == "encode":
            add_TokenSpeedEncoderServicer_to_server(self, server)  # type: ignore[no-untyped-call]

    async def Encode(self, request: encoder_pb.EncodeRequest, context: Any) -> encoder_pb.EncodeResponse:
        """Accepted only means queued: after `end_after(0)` the embedding never comes."""
        async with self.reporting(context):
            with self.recording("Encode", request, context) as call:
                call.id = request.request_id
                if len(request.mm_inputs.items) != 1 or len(request.items) != 1:
                    raise refusal("EncodeRequest must contain exactly one mm item and one room assignment")
                room = request.items[0].bootstrap_room
                call.media = await tokenspeed_media.receive(
                    self.receiver, self.spec.media, request.mm_inputs, room
                )
                await self.backend.encode(call, room)
        return encoder_pb.EncodeResponse(accepted=True)

    async def Abort(self, request: Any, context: Any) -> Any:
        found = await self.abort(request.request_id.__eq__)
        return pb.AbortResponse(success=found, message="Aborted" if found else "Request not found")

    def model_info(self) -> dict[str, Any]:
        support = self.spec.media
        return super().model_info() | {
            "supports_multimodal": bool(support.modalities),
            "supported_modalities": sorted(MODALITY_NUMBERS[each] for each in support.modalities),
            "model_dtype": support.dtype,
            "multimodal_encoder_dtype": support.dtype,
        }

    def server_args(self) -> dict[str, Any]:
        spec, model = self.spec, self.model_info()
        window = spec.engine.max_running
        own = {
            "model": model["model_path"],
            "tokenizer": model["tokenizer_path"],
            "block_size": spec.engine.block_size,
            "max_num_seqs": window and window * spec.ranks,
        }
        return (
            super().server_args() | DEFAULT_ARGS | own | ({"dp_size": spec.ranks} if spec.ranks > 1 else {})
        )

    def scheduler_info(self) -> dict[str, Any]:
        return super().scheduler_info() | {"shm_namespace_id": self.shm_namespace_id}

    def server_info(self) -> dict[str, Any]:
        return super().server_info() | {"tokenspeed_version": VERSION}

    def load(self, rank: int) -> dict[str, Any] | None:
        """`token_usage` counts idle cached blocks too, so a worker with no request can look full."""
        if self.spec.role == "encode" or (load := super().load(rank)) is None:
            return None
        cache = self.backend.engines[rank].cache
        return {name: value for name, value in load.items() if name not in UNREPORTED} | {
            "active_token_usage": load["token_usage"],
            "token_usage": len(cache) / max(cache.capacity, 1),
            "num_used_tokens": len(cache) * cache.block_size,
        }

    async def GetLoads(self, request: Any, context: Any) -> Any:
        return await self.aggregated_loads("tokenspeed", request)
