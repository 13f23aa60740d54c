"""Gets a request's tensors to one worker."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from herder.core.errors import Fault, WorkerError
from herder.engines.base import TensorOptions
from herder.engines.grpc.service import Reader, Send
from herder.wire.herder_service import PROTOBUF_MAX_BYTES
from herder.wire.paths import Recipient
from herder.wire.sender import TensorSender
from herder.wire.shipment import Outgoing, Payload
from herder.wire.tensors import Buffer

log = logging.getLogger(__name__)

INLINE_ONLY_SECS = 30.0
NOT_TAKEN = "worker_could_not_read"

Compose = Callable[[list[Payload]], Iterable[Buffer]]
"""Makes the encoded request, given a payload for each tensor."""


class TensorDelivery:
    def __init__(self, sender: TensorSender) -> None:
        self._sender = sender
        self._inline_until = 0.0
        self.max_message_bytes = PROTOBUF_MAX_BYTES
        self.recipient = Recipient()
        """As the worker describes itself."""

    async def send(
        self, tensors: Sequence[Outgoing], compose: Compose, options: TensorOptions, send: Send, read: Reader
    ) -> None:
        """A worker may be unable to follow a reference, whatever it said: it may run as another user, or
        behind a firewall. It then gets the tensors inline, and so do the next requests for a while."""
        to = Recipient(
            runtime=self.recipient.runtime,
            shm_namespace_id=self.recipient.shm_namespace_id,
            pulls=self.recipient.pulls if options.pulls is None else options.pulls,
            mode=options.mode,
            shm_min_bytes=options.shm_min_bytes,
        )
        inline_for = NOT_TAKEN if time.monotonic() < self._inline_until else None
        if refusal := await self._attempt(tensors, compose, to, inline_for, send, read):

            def read_inline(message: bytes) -> bool:
                self._suspend_references(refusal)
                return read(message)

            await self._attempt(tensors, compose, to, NOT_TAKEN, send, read_inline)

    async def _attempt(
        self,
        tensors: Sequence[Outgoing],
        compose: Compose,
        to: Recipient,
        inline_for: str | None,
        send: Send,
        read: Reader,
    ) -> WorkerError | None:
        """Returns the error of a worker that failed without reading what it was referred to."""
        shipment = await self._sender.ship(tensors, to, inline_for)

        def release_and_read(message: bytes) -> bool:
            self._sender.release(shipment)
            return read(message)

        try:
            message = deque(compose(shipment.take_payloads()))
            check_size(message, self.max_message_bytes)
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


def check_size(message: Iterable[Buffer], limit: int) -> None:
    if (size := sum(map(len, message))) > limit:
        too_large = f"Preprocessed, the media are {size:,} bytes; the worker takes {limit:,} inline"
        raise WorkerError(too_large, Fault.CLIENT, status=413, code="request_too_large")
