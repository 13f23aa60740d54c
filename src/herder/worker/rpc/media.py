"""Reads a request's images and clips."""

from collections import Counter
from collections.abc import Sequence

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import InvalidRequest
from herder.core.media import Modality
from herder.wire.batches import ReceivedItem, batches_of
from herder.wire.tensors import byte_size
from herder.worker.media import PromptMedia
from herder.worker.served import ServedModel, Vision
from herder.worker.stepper import Place

MODALITIES: tuple[Modality, ...] = ("image", "video")
MAX_ITEMS = 999
"""Of one modality in one request, as in vLLM."""


def item_limits(vision: Vision) -> dict[Modality, int]:
    return {each: MAX_ITEMS if each in vision.encoder.family.modalities else 0 for each in MODALITIES}


async def receive(request: pb.GenerateRequest, model: ServedModel, place: Place) -> list[ReceivedItem]:
    if not (batches := batches_of(request)):
        return []
    if model.vision is None:
        field = "mm_inputs" if request.HasField("mm_inputs") else "extra_mm_inputs"
        raise InvalidRequest(f"{field} is set, and {model.name} takes no media")
    if sum(len(batch.mm_placeholders) for batch in batches) > MAX_ITEMS * len(MODALITIES):
        raise InvalidRequest(f"A request may have at most {MAX_ITEMS} images and {MAX_ITEMS} clips")
    tensors = [
        each for batch in batches for each in (batch.pixel_values, *batch.model_specific_tensors.values())
    ]
    model.engine.hold_media(place, sum(byte_size(each.dtype, each.shape) for each in tensors if each.dtype))
    return await model.vision.receiver.receive(request)


def read_media(items: Sequence[ReceivedItem], vision: Vision, prompt_length: int) -> PromptMedia:
    for modality, count in Counter(item.modality for item in items).items():
        if count > MAX_ITEMS:
            raise InvalidRequest(f"The request has {count} {modality} items, and the limit is {MAX_ITEMS}")
    for item in items:
        vision.encoder.check(item)
    return PromptMedia(items, vision.encoder.family.positions(items, prompt_length))
