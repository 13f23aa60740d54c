"""What a worker with a role offers to others, and what it collects from them."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import msgspec
import torch
from blake3 import blake3

from herder.core.errors import InvalidRequest
from herder.core.handoff import Rendezvous
from herder.wire.batches import ReceivedItem
from herder.worker.engine import Engine
from herder.worker.generation import Generation
from herder.worker.handoff.addresses import Addresses
from herder.worker.handoff.legs import Leg
from herder.worker.handoff.outbox import Outbox, Parcel
from herder.worker.handoff.pulls import Claimer, Holder, PullFailed, check_transport
from herder.worker.kv_copier import as_bytes
from herder.worker.sequence import Sequence
from herder.worker.served import ServedModel

logger = logging.getLogger(__name__)

KV_TTL_SECS = 30
EMBEDDINGS_TTL_SECS = 600
"""Prefill starts only when the request's last item is encoded, which can take minutes on a CPU."""
MAX_ARRIVING_BYTES = 4 * 2**30
"""Of KV caches that are being pulled, or wait for blocks."""
COUNTERS = (
    *("handoffs_offered", "handoffs_claimed", "handoffs_expired", "handoffs_aborted"),
    *("bytes_pulled_nixl", "bytes_pulled_plain", "nixl_fallbacks", "pulls_failed", "prompts_recomputed"),
)


class Exchange:
    def __init__(self, model: ServedModel, url: str) -> None:
        config = msgspec.json.encode(model.checkpoint.optional("config.json", dict), order="sorted")
        self.protocol = f"herder-1-{blake3(config + model.dtype.encode()).hexdigest(8)}"
        """Workers whose tensors would not fit each other differ in this."""
        self._model = model
        self._counters = model.engine.counters
        self._counters.update(dict.fromkeys(COUNTERS, 0))
        self._addresses = Addresses(model.roles, url)
        check_transport(model.settings, self._addresses)
        self.outbox = Outbox(model.settings.max_handoffs, self._counters)
        self.holder = Holder(self.outbox, model.settings, self._addresses)
        self._claimer = Claimer(model.settings, self._addresses, self._counters)
        self._pulling_bytes = 0

    async def close(self) -> None:
        self.outbox.close()
        await self.holder.close()
        await self._claimer.close()

    def offer_embeddings(
        self, request_id: str, item: ReceivedItem, pieces: list[torch.Tensor], caller: str
    ) -> Rendezvous:
        parcel = Parcel(
            request_id=request_id,
            identity=self._item_identity(item),
            read=lambda start: as_bytes(torch.stack(pieces)),
            nbytes=sum(piece.nbytes for piece in pieces),
        )
        return self._addresses.rendezvous(self._put(parcel, EMBEDDINGS_TTL_SECS), caller)

    @contextmanager
    def offering_prompt(
        self, request_id: str, engine: Engine, generation: Generation, caller: str
    ) -> Iterator[None]:
        """Keeps the prompt's blocks once they are computed, unless the call fails before it can say where."""
        (sequence,), copier = generation.sequences, self._model.kv_copier
        assert copier

        def offer(logits: torch.Tensor) -> None:
            blocks = engine.pool.share(sequence.blocks)
            parcel = Parcel(
                request_id=request_id,
                identity=self._prompt_identity(sequence),
                read=partial(copier.pack, logits, blocks, sequence.prompt_length),
                release=partial(engine.let_go, blocks),
            )
            generation.receipt = Leg.receipt(
                self._addresses.rendezvous(self._put(parcel, KV_TTL_SECS), caller)
            )

        sequence.on_prefilled = offer
        try:
            yield
        except BaseException:
            self.outbox.abort({request_id})
            raise

    async def collect(self, leg: Leg, engine: Engine, sequences: list[Sequence]) -> None:
        """Gives the sequences what other workers have computed for them."""
        if leg.remote_embeddings:
            await self._collect_embeddings(leg.remote_embeddings, sequences)
        if not (where := leg.prefilled_at):
            return
        try:
            await self._collect_prompt(where, engine, sequences)
        except PullFailed as error:
            self._counters["pulls_failed"] += 1
            if (media := sequences[0].media) and not media.computable:
                raise PullFailed(f"The prompt's KV cache could not be pulled. {error.message}") from error
            self._counters["prompts_recomputed"] += 1
            logger.warning("Computing a prompt whose KV cache could not be pulled. %s", error.message)

    async def _collect_prompt(self, where: Rendezvous, engine: Engine, sequences: list[Sequence]) -> None:
        first, copier = sequences[0], self._model.kv_copier
        assert copier
        start = len(engine.pool.find_prefix(first)) * engine.pool.block_size
        size = copier.packed_size(first.prompt_length - start)
        waiting = {each.arrival for each in engine.scheduler.waiting if each.arrival}
        held = self._pulling_bytes + sum(arrival.cache.nbytes for arrival in waiting)
        if held and held + size > MAX_ARRIVING_BYTES:
            raise PullFailed(f"Over {MAX_ARRIVING_BYTES} bytes of KV cache are on their way here")
        self._pulling_bytes += size
        try:
            data = await self._claimer.pull(where, self._prompt_identity(first), size, start)
        finally:
            self._pulling_bytes -= size
        arrival = copier.unpack(data, start)
        for sequence in sequences:
            sequence.arrival = arrival

    async def _collect_embeddings(self, places: tuple[Rendezvous, ...], sequences: list[Sequence]) -> None:
        media, vision = sequences[0].media, self._model.vision
        if not media or not vision or len(places) != len(media.items):
            raise InvalidRequest("remote_embeddings must name one encoder for each media item")
        family, embeddings = vision.encoder.family, {}
        for item, where in zip(media.items, places, strict=True):
            shape = torch.Size((len(item.ranges), item.ranges[0].length, *family.embedding_shape))
            size = shape.numel() * family.model.dtype.itemsize
            try:
                data = await self._claimer.pull(where, self._item_identity(item), size)
            except PullFailed as error:
                self._counters["pulls_failed"] += 1
                subject = f"The embeddings of the {item.modality} at token {item.span.offset}"
                raise PullFailed(f"{subject} could not be pulled. {error.message}") from error
            pulled = torch.frombuffer(data, dtype=family.model.dtype).view(shape)
            embeddings[item.span.offset] = await asyncio.to_thread(pulled.to, family.model.device)
        for sequence in sequences:
            sequence.media = replace(media, embeddings=embeddings)

    def _put(self, parcel: Parcel, usual_ttl_secs: float) -> int:
        given = self._model.settings.handoff_ttl_secs
        return self.outbox.put(parcel, usual_ttl_secs if given is None else given)

    def _prompt_identity(self, sequence: Sequence) -> bytes:
        length = sequence.prompt_length
        return self._digest(sequence.ids[:length].tobytes(), sequence.media_identities(0, length))

    def _item_identity(self, item: ReceivedItem) -> bytes:
        return self._digest(item.hash, [run.length for run in item.ranges])

    def _digest(self, *parts: object) -> bytes:
        return blake3(msgspec.msgpack.encode((self.protocol, *parts))).digest(16)
