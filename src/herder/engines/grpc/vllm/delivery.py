"""Gets a job's media to one worker."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from herder.core.errors import Fault, WorkerError
from herder.core.job import Job
from herder.core.media import Dtype
from herder.engines.base import TensorOptions
from herder.engines.grpc.vllm.generate import generate_request
from herder.engines.grpc.vllm.media import Batch, batches, encode_batches, tensors_of
from herder.wire.herder_service import PROTOBUF_MAX_BYTES
from herder.wire.paths import Recipient
from herder.wire.sender import TensorSender
from herder.wire.tensors import Buffer

log = logging.getLogger(__name__)

INLINE_ONLY_SECS = 30.0
NOT_TAKEN = "worker_could_not_read"

Reader = Callable[[bytes], bool]
Send = Callable[[deque[Buffer], Reader], Awaitable[None]]


class MediaDelivery:
    def __init__(self, sender: TensorSender) -> None:
        self._sender = sender
        self._inline_until = 0.0
        self.dtype: Dtype = "float32"
        self.max_message_bytes = PROTOBUF_MAX_BYTES
        self.recipient = Recipient()
        """As the worker describes itself."""

    async def deliver(self, job: Job, options: TensorOptions, send: Send, read: Reader) -> None:
        """A worker may be unable to follow a reference, whatever it said: it may run as another user, or
        behind a firewall. It then gets the tensors inline, and so do the next requests for a while."""
        if job.links:
            return await send(deque([await asyncio.to_thread(generate_request, job)]), read)
        to = Recipient(
            runtime=self.recipient.runtime,
            shm_namespace_id=self.recipient.shm_namespace_id,
            pulls=self.recipient.pulls if options.pulls is None else options.pulls,
            mode=options.mode,
            shm_min_bytes=options.shm_min_bytes,
        )
        grouped = batches(job.media, self.dtype)
        inline_for = NOT_TAKEN if time.monotonic() < self._inline_until else None
        if refusal := await self._attempt(job, grouped, to, inline_for, send, read):

            def read_inline(message: bytes) -> bool:
                self._suspend_references(refusal)
                return read(message)

            await self._attempt(job, grouped, to, NOT_TAKEN, send, read_inline)
        return None

    async def _attempt(
        self,
        job: Job,
        grouped: Sequence[Batch],
        to: Recipient,
        inline_for: str | None,
        send: Send,
        read: Reader,
    ) -> WorkerError | None:
        """Returns the error of a worker that failed without reading what it was referred to."""
        shipment = await self._sender.ship(tensors_of(grouped), to, inline_for)

        def release_and_read(message: bytes) -> bool:
            self._sender.release(shipment)
            return read(message)

        try:
            message = deque([generate_request(job), *encode_batches(grouped, shipment.take_payloads())])
            if (size := sum(map(len, message))) > (limit := self.max_message_bytes):
                too_large = f"Preprocessed, the media are {size:,} bytes; the worker takes {limit:,} inline"
                raise WorkerError(too_large, Fault.CLIENT, status=413, code="request_too_large")
            await send(message, release_and_read)
        except WorkerError as error:
            if error.fault in (Fault.CLIENT, Fault.WORKER) and self._sender.is_unread(shipment):
                return error
            raise
        finally:
            self._sender.release(shipment)
        return None

    def _suspend_references(self, refusal: WorkerError) -> None:
        if (now := time.monotonic()) >= self._inline_until:
            self._inline_until = now + INLINE_ONLY_SECS
            log.warning("A worker took tensors only inline, and gets them so for a while: %s", refusal)
