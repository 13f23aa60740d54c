"""Items in, embeddings out. It knows nothing of the decoder, its blocks or its steps."""

import logging
from collections.abc import Hashable
from itertools import groupby

import torch
from torch import Tensor

from herder.core.errors import HerderError, InvalidRequest
from herder.wire.batches import ReceivedItem
from herder.worker.vision.base import VisionFamily
from herder.worker.vision.cache import EmbeddingCache

logger = logging.getLogger(__name__)

MAX_HASH_CHARS = 256


def piece_key(item: ReceivedItem, piece: int) -> Hashable:
    """With the length, even a sender that reuses a hash gets embeddings that fit its placeholders."""
    return item.hash, piece, item.ranges[piece].length


class VisionEncoder:
    def __init__(self, family: VisionFamily, cache_bytes: int) -> None:
        self.family = family
        self.cache = EmbeddingCache(cache_bytes)
        self.encoded_pieces = 0

    def check(self, item: ReceivedItem) -> None:
        """Any thread may call it. An item that passes gives one embedding for each of its placeholders."""
        if item.modality not in self.family.modalities:
            raise _unfit(item, f"this model takes no {item.modality}")
        if len(item.hash) > MAX_HASH_CHARS:
            raise _unfit(item, f"its hash is over {MAX_HASH_CHARS} characters long")
        if "float" not in item.encoder_input.dtype:
            raise _unfit(item, f"its pixels are {item.encoder_input.dtype}, and must be normalized floats")
        try:
            pieces, tokens = self.family.measure(item)
        except ValueError as error:
            raise _unfit(item, str(error)) from None
        lengths = [run.length for run in item.ranges]
        if len(lengths) != pieces or set(lengths) != {tokens}:
            raise _unfit(
                item,
                f"its pixels need {pieces} x {tokens} placeholders, "
                f"and it has {sum(lengths)} in {len(lengths)} unbroken runs",
            )

    def embed(self, item: ReceivedItem, pieces: range) -> list[Tensor]:
        """[tokens, levels, hidden size] for each piece. Only the model's thread may call it."""
        cached = {piece: self.cache.get(piece_key(item, piece)) for piece in pieces}
        found = {piece: embeddings for piece, embeddings in cached.items() if embeddings is not None}
        for missing, group in groupby(pieces, lambda piece: cached[piece] is None):
            if missing:
                run = list(group)
                for piece, embeddings in zip(
                    run, self._encode(item, range(run[0], run[-1] + 1)), strict=True
                ):
                    self.cache.put(piece_key(item, piece), embeddings)
                    found[piece] = embeddings
        return [found[piece] for piece in pieces]

    def _encode(self, item: ReceivedItem, pieces: range) -> Tensor:
        try:
            with torch.inference_mode():
                embeddings = self.family.encode(item, pieces)
        except RuntimeError as error:
            # Above all, running out of memory. The encoder keeps no state, so other requests can go on.
            logger.exception("The vision encoder failed")
            raise HerderError(
                f"The vision encoder failed on {_name(item)} ({type(error).__name__})"
            ) from error
        self.encoded_pieces += len(pieces)
        if not embeddings.isfinite().all():
            raise _unfit(item, "its pixels give embeddings that are not numbers")
        return embeddings


def _name(item: ReceivedItem) -> str:
    return f"the {item.modality} at token {item.span.offset}"


def _unfit(item: ReceivedItem, reason: str) -> InvalidRequest:
    return InvalidRequest(f"Cannot use {_name(item)}: {reason}")
