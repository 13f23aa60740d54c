"""What a simulated worker says of media, and what it refuses."""

from collections import Counter

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import HerderError
from herder.sim.script import refusal
from herder.sim.spec import SimSpec
from herder.wire.batches import ReceivedItem, batches_of
from herder.wire.receiver import TensorReceiver

DEFAULT_ITEM_LIMIT = 999


class SimMedia:
    def __init__(self, spec: SimSpec) -> None:
        self.receiver = TensorReceiver(spec.transport)
        self._support = support = spec.media
        self._limits = dict.fromkeys(sorted(support.modalities), DEFAULT_ITEM_LIMIT) | dict(
            support.item_limits
        )
        given = spec.shm_namespace_id
        self._namespace = self.receiver.shm_namespace_id if given is None else given

    def server_info(self) -> pb.GetServerInfoResponse:
        support = self._support
        if not support.modalities:
            return pb.GetServerInfoResponse()
        return pb.GetServerInfoResponse(
            shm_namespace_id=self._namespace,
            mm_device_do_normalize=support.dtype == "uint8",
            multimodal_encoder_dtype="bfloat16" if support.dtype == "uint8" else support.dtype,
            mm_item_limits=",".join(f"{modality}={limit}" for modality, limit in self._limits.items()),
            mm_encoder_budget=support.encoder_budget or 0,
            mm_processor="inprocess" if support.link_schemes else "",
            mm_media_ref_schemes=",".join(sorted(support.link_schemes)),
        )

    async def receive(self, request: pb.GenerateRequest) -> list[ReceivedItem]:
        """Links are checked and never fetched."""
        for link in request.media_refs.items:
            if batches_of(request) or link.url.partition(":")[0].lower() not in self._support.link_schemes:
                raise refusal("This worker does not take such media_refs")
        try:
            items = await self.receiver.receive(request)
        except HerderError as error:
            raise refusal(error.message) from None
        for modality, count in Counter(item.modality for item in items).items():
            if count > (limit := self._limits.get(modality, 0)):
                raise refusal(f"At most {limit} {modality}(s) may be provided in one prompt.")
        return items
