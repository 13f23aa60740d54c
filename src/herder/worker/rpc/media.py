"""Reads a request's images and clips."""

from collections import Counter
from collections.abc import Sequence

from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import InvalidRequest
from herder.wire.batches import ReceivedItem, batches_of
from herder.wire.tensors import byte_size
from herder.worker.media import PromptMedia
from herder.worker.served import ServedModel, Vision
from herder.worker.stepper import Place

MAX_ITEMS = 999
"""Of one modality in one request, as in vLLM."""


async def receive(
    request: pb.GenerateRequest, model: ServedModel, place: Place, needs_pixels: bool = True
) -> list[ReceivedItem]:
    if not (batches := batches_of(request)):
        return []
    if model.vision is None:
        field = "mm_inputs" if request.HasField("mm_inputs") else "extra_mm_inputs"
        raise InvalidRequest(f"{field} is set, and {model.name} takes no media")
    counts: Counter[int] = Counter()
    for batch in batches:
        counts[batch.modality or common.IMAGE] += len(batch.mm_placeholders)
    if (count := max(counts.values())) > MAX_ITEMS:
        raise InvalidRequest(f"The request has {count} items of one modality, and the limit is {MAX_ITEMS}")
    tensors = [
        each for batch in batches for each in (batch.pixel_values, *batch.model_specific_tensors.values())
    ]
    model.engine.hold_media(place, sum(byte_size(each.dtype, each.shape) for each in tensors if each.dtype))
    return await model.vision.receiver.receive(request, needs_pixels)


def read_media(items: Sequence[ReceivedItem], vision: Vision, prompt_length: int) -> PromptMedia:
    for item in items:
        vision.encoder.check(item)
    return PromptMedia(items, vision.encoder.family.positions(items, prompt_length))
