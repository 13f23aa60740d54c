"""From one position's logits to a token, and to logprobs."""

import math

import numpy as np
import torch
from torch import Tensor

from herder.core.errors import HerderError
from herder.core.job import Logprob
from herder.core.request import Beams
from herder.worker.sequence import Candidate, Outcome, Sample, SamplingParams, Sequence

GREEDY_BELOW = 1e-5
LIKELY_NUCLEUS = 256


def choose(logits: Tensor, sequence: Sequence) -> Outcome:
    if logits.sum().isnan():
        return HerderError("The model's logits are not numbers; its --dtype may be too narrow")
    params = sequence.params
    if params.beams:
        return _candidates(logits, sequence, params.beams)
    try:
        scores = distribution(logits, sequence)
        token = draw(scores, sequence)
        finish = sequence.judge(token)
    except HerderError as error:
        return error
    logprob = None
    if params.logprobs is not None:
        (logprob,) = score((scores if params.filtered_logprobs else logits)[None], [token], params.logprobs)
    kept = logits.clone() if sequence.on_prefilled and not sequence.generated else None
    return Sample(token, logprob, finish, kept)


def distribution(logits: Tensor, sequence: Sequence) -> Tensor:
    """The scores whose softmax is drawn from. A greedy choice skips the temperature and what follows it."""
    params = sequence.params
    scores = logits.clone()
    _bias(scores, sequence)
    _forbid(scores, sequence)
    if not (best := scores.max()).isfinite():
        raise HerderError("No token can be chosen: all are forbidden, or the scores overflowed", status=400)
    if params.temperature >= GREEDY_BELOW:
        _narrow(scores.sub_(best).div_(params.temperature), params)
    return scores


def draw(scores: Tensor, sequence: Sequence) -> int:
    params = sequence.params
    if params.temperature >= GREEDY_BELOW:
        scores = scores + _noise(params.seed, len(sequence.ids), len(scores)).to(scores.device)
    return int(scores.argmax())


def _candidates(logits: Tensor, sequence: Sequence, beams: Beams) -> list[Candidate]:
    """Enough that a whole step's worth is left if every end token is among them."""
    params, logprobs = sequence.params, logits.log_softmax(-1)
    scores = logprobs.clone()
    _bias(scores, sequence)
    _forbid(scores, sequence)
    best = scores.topk(
        min(max(beams.widths) + len(params.eos_token_ids | params.stop_token_ids), len(scores))
    )
    tokens = best.indices.tolist()
    alternatives = score(logits[None], tokens[:1], params.logprobs or 0)[0].alternatives
    return [
        Candidate(value, Logprob(token, own, alternatives))
        for token, value, own in zip(tokens, best.values.tolist(), logprobs[tokens].tolist(), strict=True)
        if value > -math.inf
    ]


def score(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprob]:
    """A token that cannot be drawn is no alternative."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None]).flatten().tolist()
    top = logprobs.topk(min(alternatives, logits.shape[-1]))
    return [
        Logprob(token, logprob, tuple(each for each in zip(ids, values, strict=True) if each[1] > -math.inf))
        for token, logprob, ids, values in zip(
            tokens, chosen, top.indices.tolist(), top.values.tolist(), strict=True
        )
    ]


def _bias(scores: Tensor, sequence: Sequence) -> None:
    params = sequence.params
    if params.logit_bias:
        scores[list(params.logit_bias)] += scores.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty == 1 and not params.frequency_penalty and not params.presence_penalty:
        return
    ids = torch.from_numpy(np.array(sequence.ids, np.int64)).to(scores.device)
    seen = scores[ids]
    scores[ids] = torch.where(seen > 0, seen / params.repetition_penalty, seen * params.repetition_penalty)
    generated, counts = ids[sequence.prompt_length :].unique(return_counts=True)
    scores[generated] -= counts * params.frequency_penalty + params.presence_penalty


def _forbid(scores: Tensor, sequence: Sequence) -> None:
    params = sequence.params
    if sequence.grammar:
        forbidden = np.frombuffer(sequence.grammar.allowed(), np.uint8, len(scores)) == 0
        scores.masked_fill_(torch.from_numpy(forbidden).to(scores.device), -torch.inf)
    if sequence.generated < params.min_tokens:
        ends = list(params.eos_token_ids | params.stop_token_ids)
        before = scores[ends]
        scores[ends] = -torch.inf
        # A finished grammar leaves nothing but the end.
        if sequence.grammar and scores.max() == -torch.inf:
            scores[ends] = before


def _narrow(scores: Tensor, params: SamplingParams) -> None:
    """Applies min_p, top_k and top_p, in vLLM's order, to scores whose maximum is 0."""
    if params.min_p:
        scores.masked_fill_(scores < np.log(params.min_p), -torch.inf)
    if 0 < params.top_k < len(scores):
        scores.masked_fill_(scores < scores.topk(params.top_k).values[-1], -torch.inf)
    if params.top_p < 1:
        total = scores.logsumexp(0)
        # Sorting the whole vocabulary costs milliseconds, and is seldom needed.
        for count in (min(LIKELY_NUCLEUS, len(scores)), len(scores)):
            top = scores.topk(count).values
            last = int(((top - total).exp().cumsum(0) < params.top_p).sum())
            if last < count:
                scores.masked_fill_(scores < top[last], -torch.inf)
                break


def _noise(seed: int, position: int, size: int) -> Tensor:
    """Gumbel noise: the highest of the noisy scores is an exact draw from their softmax.

    It depends on the seed and the position alone, so neither the batch, the device, a preemption nor a move
    to another worker changes a sequence's draws.
    """
    draws = np.random.default_rng([seed % 2**64, position]).standard_exponential(size)
    return torch.from_numpy(draws).float().clamp_min_(1e-30).log_().neg_()
