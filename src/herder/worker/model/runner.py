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

SCORED_ROWS = 128
"""Prompt positions whose logits are in memory at once."""


class ModelRunner:
    def __init__(self, model: Any, cache: KvCache) -> None:
        self._decoder = model.get_decoder()
        self._head = model.get_output_embeddings()
        self._cache = cache

    def step(self, spans: list[Span]) -> list[Outcome]:
        with torch.inference_mode():
            ordered = sorted(spans, key=attention_order)
            states = self._forward(ordered)
            last_rows = {}
            for span, end in zip(ordered, accumulate(span.length for span in ordered), strict=True):
                self._score_prompt(span, states[end - span.length : end])
                if span.samples:
                    last_rows[span.sequence] = end - 1
            logits = dict(zip(last_rows, self._logits(states[list(last_rows.values())]), strict=True))
            return [self._choose(span.sequence, logits.get(span.sequence)) for span in spans]

    def _forward(self, spans: list[Span]) -> Tensor:
        ids = [token for span in spans for token in span.sequence.ids[span.start : span.end]]
        positions = [position for span in spans for position in range(span.start, span.end)]
        states: Tensor = self._decoder(
            input_ids=torch.tensor([ids], device=self._cache.device),
            position_ids=torch.tensor([positions], device=self._cache.device),
            use_cache=False,
            attention_plan=plan_attention(self._cache, spans),
        ).last_hidden_state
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
