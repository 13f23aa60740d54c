from collections import Counter

import pytest
import torch

from herder.core.errors import HerderError
from herder.core.prompt import pack_ids
from herder.worker.model.sampler import LIKELY_NUCLEUS, distribution, draw
from herder.worker.sequence import SamplingParams, Sequence

PROBABILITIES = [0.1, 0.4, 0.05, 0.3, 0.15]


def choose(logits, prompt=(0,), generated=(), **params):
    sequence = Sequence(pack_ids(prompt), SamplingParams(max_tokens=9, **params))
    sequence.ids.extend(generated)
    return draw(distribution(torch.as_tensor(logits), sequence), sequence)


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(params, weights):
    logits, draws = torch.tensor(PROBABILITIES).log(), 1000
    counts = Counter(choose(logits, seed=seed, **{"temperature": 1} | params) for seed in range(draws))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[token] / draws for token in range(5)] == pytest.approx(expected, abs=0.045)


def test_a_wide_nucleus_is_found_too():
    logits = torch.linspace(0, -0.01, 4 * LIKELY_NUCLEUS)
    highest = max(choose(logits, temperature=1, top_p=0.5, seed=seed) for seed in range(100))
    assert LIKELY_NUCLEUS < highest <= 2 * LIKELY_NUCLEUS


def test_each_position_draws_anew():
    assert len({choose([0.0] * 1000, generated=[1] * count, temperature=1) for count in range(20)}) > 15


@pytest.mark.parametrize(
    ("logits", "params", "token"),
    [
        ([3.0, 2.0, 0.0], {"repetition_penalty": 2}, 1),
        ([-1.0, -1.5, -9.0], {"repetition_penalty": 2}, 1),
        ([3.0, 1.0, 0.0], {"repetition_penalty": 2, "generated": [0, 0]}, 0),
        ([3.0, 2.0, 0.0], {"presence_penalty": 2, "frequency_penalty": 2}, 0),
        ([0.0, 3.0, 2.0], {"presence_penalty": 0.6, "generated": [1, 1]}, 1),
        ([0.0, 3.0, 2.0], {"presence_penalty": 1.1, "generated": [1]}, 2),
        ([0.0, 3.0, 2.0], {"frequency_penalty": 0.6, "generated": [1, 1]}, 2),
        ([0.0, 3.0, 2.0], {"logit_bias": {0: 2.5, 1: -1}}, 0),
        ([0.0, 3.0, 2.0], {"min_tokens": 1, "eos_token_ids": {1}, "stop_token_ids": {2}}, 0),
        ([0.0, 3.0, 2.0], {"min_tokens": 1, "eos_token_ids": {1}, "generated": [0]}, 1),
        ([0.0, 3.0, 2.0], {"temperature": 1e-30}, 1),
    ],
)
def test_penalties_and_biases(logits, params, token):
    assert choose(logits, **params) == token


def test_no_token_is_made_up_when_none_is_allowed():
    with pytest.raises(HerderError, match="No token can be chosen"):
        choose([1.0, 2.0], min_tokens=1, stop_token_ids=frozenset({0, 1}))
