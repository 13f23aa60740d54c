"""A TokenSpeed worker in any of its roles. An encoder describes itself through the scheduler's service."""

import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from google.protobuf.json_format import MessageToDict
from msgspec.structs import replace
from smg_grpc_proto.generated import tokenspeed_encoder_pb2 as encoder_pb
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb
from smg_grpc_proto.generated.common_pb2 import RemoteTensorHandle

from herder.core.call import Call
from herder.core.capabilities import Capabilities, Load
from herder.core.errors import Fault, WorkerError
from herder.core.handoff import HandoffSupport, Rendezvous
from herder.core.job import Job, TokenSink
from herder.core.media import MediaItem
from herder.engines.failures import WorkerErrors
from herder.engines.grpc.framing import field
from herder.engines.grpc.joining import tensors_of
from herder.engines.grpc.scheduler import SchedulerEngine, SchedulerStream, meeting
from herder.engines.grpc.service import Reader, Send
from herder.engines.grpc.tokenspeed.media import encode_items, itemized, media_support
from herder.engines.grpc.tokenspeed.stream import DeltaStream, stream_kind
from herder.engines.handoffs import new_room
from herder.engines.sampling import CONSTRAINTS
from herder.engines.server_args import ServerArgs, tokenspeed_lacks
from herder.net.http2 import Body
from herder.wire.descriptor import Descriptor
from herder.wire.paths import Recipient
from herder.wire.shipment import Payload
from herder.wire.tensors import Buffer

ENCODE = "/tokenspeed.grpc.encoder.TokenSpeedEncoder/Encode"
HANDOFF = HandoffSupport(family="tokenspeed", parallel=True)


class TokenSpeedGrpc(SchedulerEngine):
    messages = pb
    service = "/tokenspeed.grpc.scheduler.TokenSpeedScheduler/"
    runtime = "tokenspeed"
    _stream_kind: type[SchedulerStream] = DeltaStream

    @asynccontextmanager
    async def encode(self, item: MediaItem, call: Call) -> AsyncIterator[Rendezvous]:
        """The service has no call that withdraws an item: the worker drops what prefill never claims."""
        await self._confirm_model()
        items = itemized([item], self._info.capabilities.media.dtype)
        room, accepted = 0, False

        def compose(payloads: list[Payload]) -> list[Buffer]:
            nonlocal room
            room = _room_for(payloads[0])
            assignment = encoder_pb.EncodeItemAssignment(bootstrap_room=room)
            head = encoder_pb.EncodeRequest(request_id=f"encode-{uuid.uuid4().hex}", items=[assignment])
            inputs = field(encoder_pb.EncodeRequest.MM_INPUTS_FIELD_NUMBER, encode_items(items, payloads))
            return [head.SerializeToString(), *inputs]

        async def send(request: Body, read: Reader) -> None:
            with WorkerErrors():
                await self._channel.stream(ENCODE, request, read, self._metadata(call))

        def read(message: bytes) -> bool:
            nonlocal accepted
            accepted = encoder_pb.EncodeResponse.FromString(message).accepted
            return True

        await self._media.send(tensors_of(items), compose, self.tensor_options, send, read)
        if not accepted:
            raise WorkerError("The encoder did not accept the item", Fault.BUSY, status=503)
        port = self._target.bootstrap_port or self._info.kv.bootstrap_port
        yield Rendezvous(self._target.url.host, port, room)

    def _capabilities(self, model: pb.GetModelInfoResponse, args: ServerArgs) -> Capabilities:
        media, role = media_support(model, args), args.role
        return Capabilities(
            takes_tokens=True,
            generates=role != "encode",
            constraints=frozenset() if args.text("grammar_backend") in ("", "none") else CONSTRAINTS,
            lacks=tokenspeed_lacks(args),
            cache_events=role != "encode",
            flushes=role != "encode",
            media=media,
            handoff=HANDOFF,
            encodes=media.modalities if role == "encode" else frozenset(),
            takes_embeddings=role == "prefill",
            # It reports `dp_size` only if it takes a rank. In a handoff, the room decides instead.
            pins_ranks=role == "regular" and args.count("dp_size") > 1,
        )

    def _capacity(self, args: ServerArgs) -> tuple[int, int]:
        ranks = args.count("dp_size") or 1
        return ranks, (args.count("max_num_seqs") or args.count("max_running_requests")) // ranks

    def _adopt(self, model: pb.GetModelInfoResponse, server: pb.GetServerInfoResponse) -> None:
        self._stream_kind = stream_kind(ServerArgs(MessageToDict(server.server_args)))
        namespace = ServerArgs(MessageToDict(server.scheduler_info)).text("shm_namespace_id")
        self._media.recipient = Recipient(runtime=self.runtime, shm_namespace_id=namespace)

    def _read_load(self, rank: pb.SchedulerLoad) -> Load:
        """`token_usage` counts the cached blocks too, which would make an idle worker look full."""
        load = super()._read_load(rank)
        active = rank.HasField("active_token_usage")
        return replace(load, token_usage=rank.active_token_usage) if active else load

    def _stream(self, job: Job, sink: TokenSink) -> SchedulerStream:
        return self._stream_kind(job, sink)

    async def _send(self, job: Job, send: Send, read: Reader) -> None:
        if not job.media:
            return await send(self._request(job), read)
        encodes = not (job.embeddings or (job.leg and job.leg.role == "decode"))
        items = itemized(job.media, self._info.capabilities.media.dtype if encodes else None)

        def compose(payloads: list[Payload]) -> list[Buffer]:
            inputs = field(pb.GenerateRequest.MM_INPUTS_FIELD_NUMBER, encode_items(items, payloads))
            return [self._request(job), *inputs]

        return await self._media.send(tensors_of(items), compose, self.tensor_options, send, read)

    def _request(self, job: Job) -> bytes:
        request: pb.GenerateRequest = self._generate_request(job)
        if job.sampling.seed is not None:
            request.sampling_params.sampling_seed = job.sampling.seed % 2**63
        if self._target.url.rank is not None and self._info.capabilities.pins_ranks:
            request.data_parallel_rank = self._target.url.rank
        if job.leg and job.leg.rendezvous:
            request.kv_bootstrap_info.CopyFrom(pb.KvBootstrapInfo(**meeting(job.leg.rendezvous)))
        if job.leg and job.leg.role == "prefill":
            _add_encoders(request, job.embeddings)
        return request.SerializeToString()


def _room_for(encoder_input: Payload) -> int:
    """An encoder pulls a tensor only if its slot's key is the item's room."""
    if isinstance(encoder_input, RemoteTensorHandle):
        return Descriptor.decode(encoder_input.descriptor).key
    return new_room()


def _add_encoders(request: pb.GenerateRequest, embeddings: Sequence[Rendezvous]) -> None:
    for index, where in enumerate(embeddings):
        request.encode_bootstrap_info.items.add(item_index=index, **meeting(where))
