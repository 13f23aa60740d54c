"""TokenSpeed's itemized media, and what it refuses."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from herder.core.media import MediaSupport, Tensor
from herder.sim.grpc.scheduler import check_placed, extent, ranges_of
from herder.sim.script import refusal
from herder.wire.batches import MODALITY_NUMBERS, NO_PIXELS, ReceivedItem
from herder.wire.descriptor import Descriptor
from herder.wire.receiver import TensorReceiver
from herder.wire.shm import TransferFailed
from herder.wire.tensors import BadTensor

GRIDS = {"image": "image_grid_thw", "video": "video_grid_thw"}


async def receive(
    receiver: TensorReceiver, support: MediaSupport, inputs: Any, room: int | None = None
) -> list[ReceivedItem]:
    """`room` is that of an `Encode` call."""
    if not inputs.items:
        raise refusal("MultimodalInputs.items is empty")
    try:
        return [await _read(receiver, support, item, room) for item in inputs.items]
    except BadTensor as error:
        raise refusal(error.message) from None
    except TransferFailed as error:
        raise refusal(error.message, 500) from None


def check_layout(items: Sequence[ReceivedItem], prompt: Sequence[int]) -> None:
    tokens: dict[str, int] = {}
    for item in items:
        token = item.placeholder_token
        if token is not None and (first := tokens.setdefault(item.modality, token)) != token:
            raise refusal(f"Conflicting placeholder_token_id for {item.modality.upper()}: {first} != {token}")
        check_placed(item, prompt)
    if any(a.span.offset + a.span.length > b.span.offset for a, b in pairwise(items)):
        raise refusal("Multimodal items overlap, or are not in prompt order")


async def _read(receiver: TensorReceiver, support: MediaSupport, item: Any, room: int | None) -> ReceivedItem:
    modality = next((each for each in support.modalities if MODALITY_NUMBERS[each] == item.modality), None)
    if modality is None:
        raise refusal(f"Unsupported multimodal item modality: {item.modality}")
    side = item.model_specific_tensors
    if modality == "video" and GRIDS["video"] not in side:
        raise refusal("VIDEO MultimodalItem must carry video_grid_thw")
    for owner, grid in GRIDS.items():
        if grid in side and (owner != modality or list(side[grid].shape) != [1, 3]):
            raise refusal(f"A {grid} belongs to one {owner} item, and has the shape [1, 3]")
    if any(tensor.HasField("remote") for tensor in side.values()):
        raise refusal("Only an encoder_input can be remote")
    ranges = ranges_of(item.placeholders)
    return ReceivedItem(
        modality=modality,
        hash=item.content_hash.hex(),
        encoder_input=await _encoder_input(receiver, item, room),
        side_tensors={name: await receiver.read(tensor) for name, tensor in side.items()},
        placeholder_token=item.placeholder_token_id if item.HasField("placeholder_token_id") else None,
        span=extent(ranges),
        ranges=ranges,
    )


async def _encoder_input(receiver: TensorReceiver, item: Any, room: int | None) -> Tensor:
    if room is None and not item.HasField("encoder_input"):
        return NO_PIXELS
    data = item.encoder_input
    if room is not None and data.HasField("remote") and Descriptor.decode(data.remote.descriptor).key != room:
        raise refusal("The key of a remote tensor must be its item's bootstrap_room")
    return await receiver.read(data)
