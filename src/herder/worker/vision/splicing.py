"""Puts embeddings in the place of a step's placeholders.

Only the pieces that the step's spans touch are encoded, so whatever the prefix cache covers never is.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from herder.core.errors import HerderError
from herder.wire.batches import ReceivedItem
from herder.worker.media import Piece, Positions, PromptMedia
from herder.worker.scheduler import Span
from herder.worker.sequence import Sequence
from herder.worker.vision.encoder import VisionEncoder

Runs = list[tuple[int, Tensor]]
"""A span's embeddings, each with the position in the sequence at which it starts."""


class Splicer:
    def __init__(self, encoder: VisionEncoder) -> None:
        self._encoder = encoder
        self._unfinished: dict[Hashable, Tensor] = {}
        """The piece in which the last step ended, kept whether or not the cache has room for it."""

    def gather(self, spans: list[Span]) -> tuple[dict[Sequence, Runs], dict[Sequence, HerderError]]:
        carried, self._unfinished = self._unfinished, {}
        runs, failures = {}, {}
        for span in spans:
            if media := span.sequence.media:
                items = media.within(span.start, span.end)
                try:
                    runs[span.sequence] = [
                        run for item in items for run in self._runs(span, media, item, carried)
                    ]
                except HerderError as error:
                    failures[span.sequence] = error
        return runs, failures

    def splice(self, inputs: dict[str, Any], spans: list[Span], runs: Mapping[Sequence, Runs]) -> None:
        """Turns the decoder's `inputs` for the spans as text into those for the spans with their media."""
        family, device = self._encoder.family, inputs["input_ids"].device
        if any(span.sequence.media and span.sequence.media.positions is not None for span in spans):
            positions = np.concatenate([_positions(span) for span in spans], axis=1)
            inputs["position_ids"] = torch.from_numpy(positions)[:, None].to(device)
        rows: list[int] = []
        parts, length = [], 0
        for span in spans:
            for position, part in runs.get(span.sequence, ()):
                first = length + position - span.start
                rows += range(first, first + len(part))
                parts.append(part)
            length += span.length
        if parts:
            embeddings, indices = torch.cat(parts), torch.tensor(rows, device=device)
            tokens = family.model.get_input_embeddings()(inputs.pop("input_ids"))
            inputs["inputs_embeds"] = tokens.index_copy_(1, indices, embeddings[None, :, 0])
            inputs |= family.decoder_inputs(embeddings, indices, length)

    def _runs(
        self, span: Span, media: PromptMedia, item: ReceivedItem, carried: Mapping[Hashable, Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        first = bisect_right(item.ranges, span.start, key=lambda run: run.offset + run.length)
        last = bisect_left(item.ranges, span.end, key=lambda run: run.offset)
        pieces = [Piece(item, index) for index in range(first, last)]
        if (given := media.embeddings.get(item.span.offset)) is not None:
            ready = list(given[first:last])
        else:
            ready = [carried[piece.key] for piece in pieces[:1] if piece.key in carried]
        embedded = [*ready, *self._encoder.embed(pieces[len(ready) :])]
        for piece, embeddings in zip(pieces, embedded, strict=True):
            if isinstance(embeddings, HerderError):
                raise embeddings
            run = item.ranges[piece.index]
            if run.offset + run.length > span.end:
                self._unfinished[piece.key] = embeddings
            start = max(span.start, run.offset)
            yield start, embeddings[start - run.offset : span.end - run.offset]


def _positions(span: Span) -> Positions:
    counted = np.broadcast_to(np.arange(span.start, span.end), (3, span.length))
    media = span.sequence.media
    if media is None or media.positions is None:
        return counted
    given = media.positions[:, span.start : span.end]
    # Generated tokens count on from the highest position, which is the prompt's last token's.
    shift = media.positions[:, -1].max() + 1 - span.sequence.prompt_length
    return np.concatenate([given, counted[:, given.shape[1] :] + shift], axis=1)
