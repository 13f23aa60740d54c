"""The tensors of one attempt, staged for one worker."""

from collections.abc import Callable, Hashable, Sequence

from msgspec import Struct
from smg_grpc_proto.generated.common_pb2 import RemoteTensorHandle, ShmHandle

from herder.core.media import Dtype
from herder.wire.arena import Arena
from herder.wire.paths import Choice
from herder.wire.segments import Segment, Segments
from herder.wire.slots import Slot
from herder.wire.tensors import Buffer, byte_size, check_size

Payload = Sequence[Buffer] | ShmHandle | RemoteTensorHandle

SHM_WRITE_FAILED = "shm_write_failed"


class Outgoing(Struct, frozen=True, kw_only=True):
    dtype: Dtype
    shape: tuple[int, ...]
    parts: Callable[[], Sequence[Buffer]]
    """Its bytes, in pieces. It may compute."""
    identity: Hashable
    """Equal only for tensors of equal bytes."""
    encoder_input: bool = False

    @property
    def size(self) -> int:
        return byte_size(self.dtype, self.shape)

    def checked_parts(self) -> Sequence[Buffer]:
        parts = self.parts()
        check_size(self.dtype, self.shape, sum(map(len, parts)))
        return parts


class Shipment:
    def __init__(self, segments: Segments, arena: Arena | None) -> None:
        self._segments = segments
        self._arena = arena
        self._files: list[Segment] = []
        self._slots: list[Slot] = []
        self._payloads: list[Payload] = []
        self.choices: list[Choice] = []
        """The paths that were really taken."""

    def stage(self, tensors: Sequence[Outgoing], choices: Sequence[Choice]) -> None:
        """It blocks."""
        for tensor, choice in zip(tensors, choices, strict=True):
            payload, taken = self._stage(tensor, choice)
            self._payloads.append(payload)
            self.choices.append(taken)

    def take_payloads(self) -> list[Payload]:
        """The shipment lets go of them, so that inline bytes are freed once they are sent."""
        payloads, self._payloads = self._payloads, []
        return payloads

    def unread(self) -> bool:
        return any(file.path.exists() for file in self._files) or not all(slot.read for slot in self._slots)

    def free_slots(self) -> None:
        while self._arena and self._slots:
            self._arena.slots.free(self._slots.pop())

    def remove_files(self) -> None:
        """It blocks."""
        while self._files:
            self._files.pop().remove()

    def _stage(self, tensor: Outgoing, choice: Choice) -> tuple[Payload, Choice]:
        if choice.path == "shm":
            try:
                file = self._segments.offer(tensor.identity, tensor.checked_parts)
            except OSError:
                return tensor.checked_parts(), Choice("inline", SHM_WRITE_FAILED)
            self._files.append(file)
            return ShmHandle(name=file.path.name, nbytes=file.size, owner_id="herder"), choice
        parts = tensor.checked_parts()
        if choice.path == "inline":
            return parts, choice
        if self._arena is None:
            return parts, Choice("inline", "rdma_unavailable")
        if (slot := self._arena.slots.fill(parts)) is None:
            return parts, Choice("inline", "no_free_slot")
        self._slots.append(slot)
        return self._arena.handle(slot), choice
