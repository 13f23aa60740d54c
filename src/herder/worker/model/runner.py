"""One step of the model: a forward pass over the scheduled spans, then a token for each that is due one."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from herder.worker.kv_copier import KvCopier
from herder.worker.model.attention import KvCache, attention_order, plan_attention
from herder.worker.model.decoder import Decoder
from herder.worker.model.sampler import choose, score
from herder.worker.scheduler import Span
from herder.worker.sequence import Outcome, Sequence
from herder.worker.vision.encoder import VisionEncoder
from herder.worker.vision.splicing import Runs, Splicer

SCORED_ROWS = 128
"""Prompt positions whose logits are in memory at once."""


class ModelRunner:
    def __init__(
        self, decoder: Decoder, cache: KvCache, copier: KvCopier, encoder: VisionEncoder | None
    ) -> None:
        self._decoder = decoder
        self._cache = cache
        self._copier = copier
        self._splicer = Splicer(encoder) if encoder else None

    def step(self, spans: list[Span]) -> list[Outcome]:
        with torch.inference_mode():
            logits = self._copier.prepare(spans)
            computed = [span for span in spans if span.length]
            runs, failures = self._splicer.gather(computed) if self._splicer else ({}, {})
            logits |= self._run([span for span in computed if span.sequence not in failures], runs)
            return [
                choose(logits[span.sequence], span.sequence)
                if span.sequence in logits
                else failures.get(span.sequence)
                for span in spans
            ]

    def _run(self, spans: list[Span], runs: dict[Sequence, Runs]) -> dict[Sequence, Tensor]:
        """The logits of the sequences that are due a token."""
        if not spans:
            return {}
        ordered = sorted(spans, key=attention_order)
        states = self._forward(ordered, runs)
        last_rows = {}
        for span, end in zip(ordered, accumulate(span.length for span in ordered), strict=True):
            self._score_prompt(span, states[end - span.length : end])
            if span.samples:
                last_rows[span.sequence] = end - 1
        if not last_rows:
            return {}
        return dict(zip(last_rows, self._logits(states[list(last_rows.values())]), strict=True))

    def _forward(self, spans: list[Span], runs: dict[Sequence, Runs]) -> Tensor:
        ids = [token for span in spans for token in span.sequence.ids[span.start : span.end]]
        positions = [position for span in spans for position in range(span.start, span.end)]
        inputs: dict[str, Any] = {
            "input_ids": torch.tensor([ids], device=self._cache.device),
            "position_ids": torch.tensor([positions], device=self._cache.device),
        }
        if self._splicer:
            self._splicer.splice(inputs, spans, runs)
        return self._decoder.forward(plan_attention(self._cache, spans), **inputs)

    def _logits(self, states: Tensor) -> Tensor:
        return self._decoder.head(states).float()

    def _score_prompt(self, span: Span, states: Tensor) -> None:
        sequence = span.sequence
        if sequence.prompt_logprobs is None:
            return
        stop = min(span.end, sequence.prompt_length - 1)
        for start in range(len(sequence.prompt_logprobs) - 1, stop, SCORED_ROWS):
            end = min(start + SCORED_ROWS, stop)
            logits = self._logits(states[start - span.start : end - span.start])
            following = sequence.ids[start + 1 : end + 1].tolist()
            sequence.prompt_logprobs += score(logits, following, sequence.params.prompt_logprobs or 0)
