"""SGLang's gRPC service."""

from collections.abc import Sequence

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from herder.core.call import Call
from herder.core.capabilities import Capabilities
from herder.core.job import Job, TokenSink
from herder.core.media import MediaItem, MediaSupport
from herder.core.prompt import TokenIds
from herder.engines.base import TensorOptions
from herder.engines.grpc import joining
from herder.engines.grpc.framing import field, map_entry, tensor_data
from herder.engines.grpc.packed_ids import add_ids
from herder.engines.grpc.scheduler import SchedulerEngine, SchedulerStream, meeting
from herder.engines.grpc.service import Reader, Send
from herder.engines.handoffs import SGLANG_HANDOFF
from herder.engines.sampling import CONSTRAINTS
from herder.engines.server_args import ServerArgs, sglang_capacity
from herder.wire.shipment import Payload
from herder.wire.tensors import Buffer

INLINE = TensorOptions(mode="inline")


class _Stream(SchedulerStream):
    parse = pb.GenerateResponse.FromString


class SglangGrpc(SchedulerEngine):
    messages = pb
    service = "/sglang.grpc.scheduler.SglangScheduler/"
    runtime = "sglang"

    async def embed(self, job_id: str, ids: TokenIds, call: Call) -> Sequence[float]:
        await self._confirm_model()
        request = pb.EmbedRequest(request_id=job_id, sampling_params=pb.SamplingParams(n=1))
        add_ids(request.tokenized, "input_ids", ids)
        return (await self._ask("Embed", pb.EmbedResponse, request, call)).embedding[:]

    def _capabilities(self, model: pb.GetModelInfoResponse, args: ServerArgs) -> Capabilities:
        # Without a tokenizer it builds no grammar, and does not know which tokens `min_tokens` must bar.
        tokenizes = not args.flag("skip_tokenizer_init")
        images = MediaSupport(modalities=frozenset({"image"}), item_limits=args.item_limits)
        return Capabilities(
            takes_tokens=True,
            generates=model.is_generation,
            embeds=not model.is_generation,
            constraints=CONSTRAINTS if tokenizes and args.text("grammar_backend") != "none" else frozenset(),
            prompt_logprobs=True,
            lacks=frozenset({"seed"} if tokenizes else {"seed", "min_tokens"}),
            cache_events=True,
            media=images if model.supports_vision else MediaSupport(),
            handoff=SGLANG_HANDOFF,
            # The request has a field for the rank, but the servicer never reads it.
            pins_ranks=False,
        )

    def _capacity(self, args: ServerArgs) -> tuple[int, int]:
        return sglang_capacity(args)

    def _stream(self, job: Job, sink: TokenSink) -> _Stream:
        return _Stream(job, sink)

    async def _send(self, job: Job, send: Send, read: Reader) -> None:
        if not job.media or (job.leg and job.leg.role == "decode"):
            return await send(self._request(job), read)
        pixels, sides = joining.encoder_input(job.media, "float32"), joining.side_tensors(job.media)

        def compose(payloads: list[Payload]) -> list[Buffer]:
            data = tensor_data(pb.TensorData, pixels, payloads[0], inline="data")
            inputs = [_placeholders(job.media), *field(pb.MultimodalInputs.PIXEL_VALUES_FIELD_NUMBER, data)]
            for (name, tensor), payload in zip(sides.items(), payloads[1:], strict=True):
                data = tensor_data(pb.TensorData, tensor, payload, inline="data")
                inputs += map_entry(pb.MultimodalInputs.MODEL_SPECIFIC_TENSORS_FIELD_NUMBER, name, data)
            return [self._request(job), *field(pb.GenerateRequest.MM_INPUTS_FIELD_NUMBER, inputs)]

        return await self._media.send([pixels, *sides.values()], compose, INLINE, send, read)

    def _request(self, job: Job) -> bytes:
        request: pb.GenerateRequest = self._generate_request(job)
        if job.leg and job.leg.rendezvous:
            request.disaggregated_params.CopyFrom(pb.DisaggregatedParams(**meeting(job.leg.rendezvous)))
        return request.SerializeToString()


def _placeholders(items: Sequence[MediaItem]) -> bytes:
    ranges = [
        pb.PlaceholderRange(offset=run.offset, length=run.length) for each in items for run in each.ranges
    ]
    inputs = pb.MultimodalInputs(
        modalities=["image"], im_token_id=items[0].placeholder_token, mm_placeholders=ranges
    )
    return inputs.SerializeToString()
