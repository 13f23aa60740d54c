"""One step of the model: a forward pass over the scheduled spans, then a token for each that is due one."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from herder.core.errors import HerderError
from herder.worker.model.attention import KvCache, attention_order, plan_attention
from herder.worker.model.sampler import sample, score
from herder.worker.scheduler import Span
from herder.worker.sequence import Outcome, Sample, Sequence
from herder.worker.vision.encoder import VisionEncoder
from herder.worker.vision.splicing import Runs, Splicer

SCORED_ROWS = 128
"""Prompt positions whose logits are in memory at once."""


class ModelRunner:
    def __init__(self, model: Any, cache: KvCache, encoder: VisionEncoder | None = None) -> None:
        self._decoder = model.get_decoder()
        self._head = model.get_output_embeddings()
        self._cache = cache
        self._splicer = Splicer(encoder) if encoder else None

    def step(self, spans: list[Span]) -> list[Outcome]:
        with torch.inference_mode():
            runs, failures = self._splicer.gather(spans) if self._splicer else ({}, {})
            logits = self._run([span for span in spans if span.sequence not in failures], runs)
            sequences = [span.sequence for span in spans]
            return [failures.get(each) or self._choose(each, logits.get(each)) for each in sequences]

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
        return dict(zip(last_rows, self._logits(states[list(last_rows.values())]), strict=True))

    def _forward(self, spans: list[Span], runs: dict[Sequence, Runs]) -> Tensor:
        ids = [token for span in spans for token in span.sequence.ids[span.start : span.end]]
        positions = [position for span in spans for position in range(span.start, span.end)]
        inputs = {
            "input_ids": torch.tensor([ids], device=self._cache.device),
            "position_ids": torch.tensor([positions], device=self._cache.device),
        }
        if self._splicer:
            self._splicer.splice(inputs, spans, runs)
        plan = plan_attention(self._cache, spans)
        states: Tensor = self._decoder(**inputs, use_cache=False, attention_plan=plan).last_hidden_state
        return states[0]

    def _logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._head(states)
        return logits.float()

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

    def _choose(self, sequence: Sequence, logits: Tensor | None) -> Outcome:
        if logits is None:
            return None
        if logits.sum().isnan():
            return HerderError("The model's logits are not numbers; its --dtype may be too narrow")
        try:
            token = sample(logits, sequence)
            finish = sequence.judge(token)
        except HerderError as error:
            return error
        wanted = sequence.params.logprobs
        return Sample(token, None if wanted is None else score(logits[None], [token], wanted)[0], finish)
