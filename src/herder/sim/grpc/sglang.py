"""`sglang.grpc.scheduler.SglangScheduler`."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import (
    SglangSchedulerServicer,
    add_SglangSchedulerServicer_to_server,
)

from herder.core.prompt import pack_ids
from herder.sim.answer import Answer, Limits
from herder.sim.backend import checked_logprobs
from herder.sim.grpc.scheduler import (
    SchedulerExchange,
    SchedulerService,
    check_placed,
    extent,
    ranges_of,
    room_of,
)
from herder.sim.script import Reply, refusal
from herder.wire.batches import ReceivedItem
from herder.wire.receiver import TensorReceiver
from herder.wire.tensors import BadTensor, checked

VERSION = "0.5.20"
LOAD_SECTIONS = frozenset({"core", "memory", "spec", "lora", "disagg", "queues", "all"})


class SglangExchange(SchedulerExchange):
    response = pb.GenerateResponse

    def place(self) -> None:
        """The servicer never reads `data_parallel_rank`."""
        if self.request.HasField("disaggregated_params"):
            self.call.rooms = [room_of(self.request.disaggregated_params)]

    async def media(self, receiver: TensorReceiver) -> Sequence[ReceivedItem]:
        """All images of a request make one item, with no hash."""
        batch = self.request.mm_inputs
        if not batch.HasField("pixel_values"):
            return ()
        if "image" not in self.backend.spec.media.modalities:
            raise refusal("This model takes no images")
        tensors = {**batch.model_specific_tensors, "": batch.pixel_values}
        try:
            read = {name: checked(each.dtype, each.shape, each.data) for name, each in tensors.items()}
        except BadTensor as error:
            raise refusal(error.message) from None
        ranges = ranges_of(batch.mm_placeholders)
        item = ReceivedItem(
            modality="image",
            hash="",
            encoder_input=read.pop(""),
            side_tensors=read,
            placeholder_token=batch.im_token_id if batch.HasField("im_token_id") else None,
            span=extent(ranges),
            ranges=ranges,
        )
        check_placed(item, self.call.prompts[0])
        return [item]

    def limits(self) -> Limits:
        checked_logprobs(self.request.top_logprobs_num)
        if self.sampling.stop and self.backend.spec.server_args.get("skip_tokenizer_init"):
            raise refusal("Stop strings need a tokenizer, and this server has skip_tokenizer_init")
        return super().limits()

    def answers(self, reply: Reply) -> list[Answer]:
        if self.limits().max_tokens == 0:  # It only scores or caches the prompt.
            return self.backend.answers(self.call, Limits(n=self.n), Reply([], "length"))
        return super().answers(reply)

    def index(self, choice: int) -> int:
        return choice if self.request.stream else 0

    def score(self, message: Any, ids: Sequence[int], first: bool) -> None:
        top, start = self.request.top_logprobs_num, self.request.logprob_start_len
        self.score_output(message.output_logprobs, ids, top)
        if first and start >= 0:
            self.score_prompt(message.input_logprobs, top, start)

    async def aborted(self) -> None:
        if not self.call.sent:
            raise refusal("Request aborted", 500)
        # The servicer drops the last output of a running request too, so the stream stays open.
        await asyncio.Event().wait()


class SglangService(SchedulerService, SglangSchedulerServicer):
    pb = pb
    exchange = SglangExchange

    def mount(self, server: grpc.aio.Server) -> None:
        super().mount(server)
        add_SglangSchedulerServicer_to_server(self, server)  # type: ignore[no-untyped-call]

    async def Embed(self, request: Any, context: Any) -> Any:
        return await self.embed(pack_ids(request.tokenized.input_ids), request, context)

    async def Abort(self, request: Any, context: Any) -> Any:
        """By prefix, and with success whether or not it found a request."""
        if request.request_id.startswith("HEALTH_CHECK"):
            return pb.AbortResponse(success=False, message=f"Request {request.request_id} not found")
        await self.abort(lambda id: id.startswith(request.request_id))
        return pb.AbortResponse(success=True, message=f"Request {request.request_id} aborted")

    def server_args(self) -> dict[str, Any]:
        spec, model = self.spec, self.model_info()
        args = super().server_args() | {
            "model_path": model["model_path"],
            "tokenizer_path": model["tokenizer_path"],
            "is_embedding": spec.embedding_model,
            "tp_size": 1,
            "dp_size": spec.ranks,
            "enable_dp_attention": False,
            "page_size": spec.engine.block_size,
            "max_running_requests": spec.engine.max_running,
        }
        if limits := spec.media.item_limits:
            args["mm_item_limits"] = ",".join(f"{modality}={limit}" for modality, limit in sorted(limits))
        if spec.server_args.get("skip_tokenizer_init"):
            args["grammar_backend"] = "none"
        return args

    def server_info(self) -> dict[str, Any]:
        return super().server_info() | {"sglang_version": VERSION, "server_type": "grpc"}

    async def GetLoads(self, request: Any, context: Any) -> Any:
        if unknown := set(request.include) - LOAD_SECTIONS:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"Invalid include sections: {sorted(unknown)}"
            )
        return await self.aggregated_loads(VERSION, request)
