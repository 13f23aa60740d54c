"""Both ends of the Pull call, which moves one parcel in pieces.

The claimer sends a `Claim`. The holder sends each piece either as bytes, or as the descriptor of a slot that
NIXL can read. After a descriptor it waits to hear whether that worked, and goes on in bytes if not.
"""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import grpc
import msgspec
import numpy as np
from msgspec.structs import replace

from herder.core.errors import HerderError, InvalidRequest, SetupError, Unavailable
from herder.core.handoff import Rendezvous
from herder.settings.transport import SenderSettings
from herder.settings.worker import HandoffSettings
from herder.wire import nixl
from herder.wire.arena import Arena
from herder.wire.descriptor import STAMP_BYTES, Descriptor
from herder.wire.herder_service import PULL
from herder.wire.puller import Puller
from herder.wire.tensors import Buffer
from herder.worker.handoff.addresses import Addresses
from herder.worker.handoff.outbox import Outbox

if TYPE_CHECKING:
    from herder.worker.rpc.status import Context

logger = logging.getLogger(__name__)
T = TypeVar("T")

PIECE_BYTES = 4 * 2**20
SLOTS = 32
BYTES, SLOT = b"B", b"S"
READ, UNREAD = b"read", b"unread"
NIXL_REST_SECS = 60
"""How long NIXL is left alone after it failed, so that not every pull waits for it to fail again."""
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", PIECE_BYTES + len(BYTES)),
    ("grpc.enable_http_proxy", 0),
    # Else a worker that has just returned would inherit the backoff from when it was down.
    ("grpc.use_local_subchannel_pool", 1),
)


class Claim(msgspec.Struct, frozen=True, kw_only=True):
    room: int
    identity: bytes
    start: int
    """The claimer already has the tokens before this one."""
    size: int
    nixl: bool


class PullFailed(Unavailable):
    pass


def check_transport(settings: HandoffSettings, addresses: Addresses) -> None:
    if addresses.bound.is_loopback:
        # UCX would listen on every interface.
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    if settings.handoff_transport == "nixl":
        try:
            nixl.Agent("herder-probe").close()
        except nixl.NixlError as error:
            raise SetupError(f"--handoff-transport nixl cannot be used: {error}") from None


def _nixl_settings(settings: HandoffSettings) -> SenderSettings:
    """A read that hangs must leave time to send the parcel the other way."""
    return SenderSettings(
        rdma_listen_port=0,
        rdma_pool_slots=SLOTS,
        rdma_slot_bytes=PIECE_BYTES + STAMP_BYTES,
        rdma_read_timeout_s=settings.handoff_timeout_secs / 8,
        rdma_landing_wait_s=settings.handoff_timeout_secs / 8,
    )


class _OnFirstUse(Generic[T]):
    """One end of NIXL. An agent costs memory and a thread, so none starts before a pull needs it."""

    def __init__(self, settings: HandoffSettings, start: Callable[[], Awaitable[T]]) -> None:
        self._wanted = settings.handoff_transport != "plain"
        self._start = start
        self._task: asyncio.Task[T | None] | None = None

    async def get(self) -> T | None:
        if self._wanted and self._task is None:
            self._task = asyncio.create_task(self._try())
        return await self.started()

    async def started(self) -> T | None:
        return await asyncio.shield(self._task) if self._task else None

    async def _try(self) -> T | None:
        try:
            return await self._start()
        except (nixl.NixlError, OSError) as error:
            logger.info("Handoffs go over gRPC: %s", error)
            return None


class Holder:
    def __init__(self, outbox: Outbox, settings: HandoffSettings, addresses: Addresses) -> None:
        self._outbox = outbox
        self._timeout = settings.handoff_timeout_secs
        self._arena = _OnFirstUse(
            settings, lambda: Arena.open(_nixl_settings(settings), str(addresses.bound))
        )

    async def serve(self, context: "Context") -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._serve(msgspec.json.decode(await context.read() or b"", type=Claim), context)
        except msgspec.DecodeError as error:
            raise InvalidRequest(f"The claim is malformed: {error}") from None
        except TimeoutError:
            raise Unavailable(f"The pull took over {self._timeout:g} s") from None

    async def close(self) -> None:
        if arena := await self._arena.started():
            await arena.close()

    async def _serve(self, claim: Claim, context: "Context") -> None:
        with self._outbox.claim(claim.room) as parcel:
            if claim.identity != parcel.identity:
                raise InvalidRequest("The handoff is of another model, dtype or prompt")
            data = await asyncio.to_thread(parcel.read, max(claim.start, 0))
            if len(data) != claim.size:
                raise InvalidRequest(f"The handoff has {len(data)} bytes, not {claim.size}")
            arena = await self._arena.get() if claim.nixl else None
            for start in range(0, len(data), PIECE_BYTES):
                piece = data[start : start + PIECE_BYTES]
                if not (arena and await _lend(piece, arena, context)):
                    arena = None
                    await context.write(BYTES + piece)


async def _lend(piece: memoryview, arena: Arena, context: "Context") -> bool:
    if (slot := await asyncio.to_thread(arena.slots.fill, [piece])) is None:
        return False
    try:
        await context.write(SLOT + arena.handle(slot).descriptor)
        slot.read = await context.read() == READ
        return bool(slot.read)
    finally:
        arena.slots.free(slot)
        arena.collect()


class Claimer:
    def __init__(self, settings: HandoffSettings, addresses: Addresses, counters: Counter[str]) -> None:
        self._addresses = addresses
        self._counters = counters
        self._timeout = settings.handoff_timeout_secs
        self._puller = _OnFirstUse(settings, lambda: asyncio.to_thread(Puller, _nixl_settings(settings)))
        self._resting_until = 0.0

    async def pull(self, where: Rendezvous, identity: bytes, size: int, start: int = 0) -> memoryview:
        """All of `size` bytes, or `PullFailed`."""
        if not self._addresses.allows(where.host):
            raise PullFailed("The other worker's address is not among this one's --handoff-peers")
        puller = await self._puller.get() if time.monotonic() >= self._resting_until else None
        claim = Claim(room=where.room, identity=identity, start=start, size=size, nixl=puller is not None)
        target = f"ipv6:[{where.host}]" if ":" in where.host else f"ipv4:{where.host}"
        try:
            async with grpc.aio.insecure_channel(f"{target}:{where.port}", CHANNEL_OPTIONS) as channel:
                call: Any = channel.stream_stream(PULL)(timeout=self._timeout)
                return await self._receive(call, claim, where.host, puller)
        except grpc.aio.AioRpcError as error:
            # gRPC's own messages hold the address, which is not for the gateway's clients.
            said = error.details() if (error.details() or "").startswith("The ") else None
            raise PullFailed(said or f"The other worker did not answer ({error.code().name})") from error
        except asyncio.InvalidStateError as error:
            raise PullFailed("The other worker ended the pull early") from error

    async def close(self) -> None:
        if puller := await self._puller.started():
            puller.close()

    async def _receive(self, call: Any, claim: Claim, host: str, puller: Puller | None) -> memoryview:
        landing = np.empty(claim.size, np.uint8).data
        await call.write(msgspec.json.encode(claim))
        done = 0
        while done < claim.size:
            message, size = await call.read() or b"", min(PIECE_BYTES, claim.size - done)
            piece: Buffer | None = memoryview(message)[1:]
            if (lent := message.startswith(SLOT)) and puller:
                piece = await self._read_slot(puller, message[1:], host, size)
                await call.write(UNREAD if piece is None else READ)
            if piece is None:
                continue
            if len(piece) != size:
                raise PullFailed("The other worker ended the pull early")
            landing[done : done + size] = piece
            done += size
            self._counters["bytes_pulled_nixl" if lent else "bytes_pulled_plain"] += size
        return landing

    async def _read_slot(self, puller: Puller, descriptor: bytes, host: str, size: int) -> Buffer | None:
        try:
            return await puller.pull(replace(Descriptor.decode(descriptor), host=host), size)
        except HerderError as error:
            logger.warning("Handoffs go over gRPC for %d s. %s", NIXL_REST_SECS, error.message)
            self._counters["nixl_fallbacks"] += 1
            self._resting_until = time.monotonic() + NIXL_REST_SECS
            return None
