"""Items in, embeddings out. It knows nothing of the decoder, its blocks or its steps."""

import logging
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from herder.core.errors import HerderError, InvalidRequest, Unavailable
from herder.wire.batches import ReceivedItem
from herder.worker.media import Piece
from herder.worker.vision.base import VisionFamily
from herder.worker.vision.cache import EmbeddingCache

logger = logging.getLogger(__name__)

MAX_HASH_CHARS = 256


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

    def embed(self, pieces: Sequence[Piece]) -> list[Tensor | HerderError]:
        """[tokens, levels, hidden size] for each piece. Only the model's thread may call it."""
        found: dict[Hashable, Tensor | HerderError] = {}
        missing = {}
        for piece in pieces:
            if (cached := self.cache.get(piece.key)) is not None:
                found[piece.key] = cached
            elif piece.item.bare:
                found[piece.key] = Unavailable(
                    f"The worker must compute {_name(piece.item)} again, and was not sent its pixels"
                )
            else:
                missing[piece.key] = piece
        if missing:
            found.update(zip(missing, self._encode(list(missing.values())), strict=True))
        return [found[piece.key] for piece in pieces]

    def _encode(self, pieces: list[Piece]) -> list[Tensor | HerderError]:
        try:
            with torch.inference_mode():
                parts = self.family.encode(pieces).split([len(piece) for piece in pieces])
        except RuntimeError as error:
            # Above all, running out of memory. The encoder keeps no state, so other requests can go on.
            logger.exception("The vision encoder failed")
            cause = type(error).__name__
            return [
                HerderError(f"The vision encoder failed on {_name(each.item)} ({cause})") for each in pieces
            ]
        self.encoded_pieces += len(pieces)
        return [self._keep(*each) for each in zip(pieces, parts, strict=True)]

    def _keep(self, piece: Piece, embeddings: Tensor) -> Tensor | HerderError:
        if not embeddings.isfinite().all():
            return _unfit(piece.item, "its pixels give embeddings that are not numbers")
        self.cache.put(piece.key, embeddings)
        return embeddings


def _name(item: ReceivedItem) -> str:
    return f"the {item.modality} at token {item.span.offset}"


def _unfit(item: ReceivedItem, reason: str) -> InvalidRequest:
    return InvalidRequest(f"Cannot use {_name(item)}: {reason}")
