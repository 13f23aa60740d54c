"""A worker's end of the tensor transport."""

import asyncio
import logging
from collections.abc import Sequence

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.media import Tensor
from herder.settings.transport import TransportSettings
from herder.wire import shm
from herder.wire.batches import ReceivedItem, batches_of, encoder_key, in_prompt_order, split
from herder.wire.descriptor import TRANSPORT, Descriptor
from herder.wire.nixl import NixlError
from herder.wire.puller import Puller
from herder.wire.tensors import BadTensor, Buffer, check_size, checked

log = logging.getLogger(__name__)


class TensorReceiver:
    """Its methods raise `BadTensor` (INVALID_ARGUMENT) or `TransferFailed` (FAILED_PRECONDITION)."""

    def __init__(self, settings: TransportSettings) -> None:
        """Where the settings ask for RDMA this loads NIXL, which blocks for a moment."""
        self.shm_namespace_id = "" if settings.multimodal_tensor_transport == "inline" else shm.namespace_id()
        """For `GetServerInfoResponse`."""
        self._puller: Puller | None = None
        if settings.wants_rdma:
            try:
                self._puller = Puller(settings)
            except NixlError as error:
                log.warning("This worker cannot pull tensors by RDMA: %s", error)

    @property
    def supports_rdma_pull(self) -> bool:
        """For `WorkerCapabilities`."""
        return self._puller is not None

    async def receive(self, request: pb.GenerateRequest, needs_pixels: bool = True) -> list[ReceivedItem]:
        """The request's items in prompt order. Call it before any wait: a reference does not last."""
        if not (batches := batches_of(request)):
            return []
        pulled = [
            {name: await self.pull(data) for name, data in _tensors(batch).items() if data.HasField("remote")}
            for batch in batches
        ]
        return await asyncio.to_thread(_items, batches, pulled, request.tokenized.input_ids, needs_pixels)

    async def read(self, data: pb.TensorData) -> Tensor:
        """One tensor by itself."""
        return await asyncio.to_thread(
            _read, data, await self.pull(data) if data.HasField("remote") else None
        )

    async def pull(self, data: pb.TensorData) -> Buffer:
        handle = data.remote
        check_size(data.dtype, data.shape, handle.nbytes)
        if handle.transport != TRANSPORT or self._puller is None:
            raise shm.TransferFailed(f"This worker is not set up to pull by {handle.transport[:40]!r}")
        return await self._puller.pull(Descriptor.decode(handle.descriptor), handle.nbytes)

    def close(self) -> None:
        if self._puller:
            self._puller.close()


def _tensors(batch: pb.MultimodalInputs) -> dict[str, pb.TensorData]:
    main = {encoder_key(batch): batch.pixel_values} if batch.HasField("pixel_values") else {}
    return {**batch.model_specific_tensors, **main}


def _items(
    batches: Sequence[pb.MultimodalInputs],
    pulled: Sequence[dict[str, Buffer]],
    ids: Sequence[int],
    needs_pixels: bool,
) -> list[ReceivedItem]:
    items = []
    for batch, remote in zip(batches, pulled, strict=True):
        tensors = {name: _read(data, remote.get(name)) for name, data in _tensors(batch).items()}
        items += split(batch, tensors, ids, needs_pixels)
    return in_prompt_order(items)


def _read(data: pb.TensorData, pulled: Buffer | None) -> Tensor:
    if pulled is not None:
        return checked(data.dtype, data.shape, pulled)
    if data.HasField("inline"):
        return checked(data.dtype, data.shape, data.inline)
    if not data.HasField("shm"):
        raise BadTensor("A tensor has no payload")
    handle = data.shm
    check_size(data.dtype, data.shape, handle.nbytes)
    return checked(data.dtype, data.shape, shm.take_segment(handle.name, handle.offset, handle.nbytes))
