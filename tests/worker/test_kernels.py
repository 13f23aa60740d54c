"""Each Triton kernel beside its reference, under Triton's interpreter."""

import importlib.util
from itertools import product

import pytest
import torch
from torch.testing import assert_close

from herder.core.errors import SetupError
from herder.worker.kernels.choice import choose_kernels
from herder.worker.kernels.reference import NO_EXPERT, Kernels
from tests.worker.client import start
from tests.worker.models import random_prompt, write_model

pytestmark = pytest.mark.slow

REFERENCE = Kernels()
SHAPES = list(product([0, 1, 3], [2, 64, 80, 256, 258]))
"""Tokens and head sizes. The empty ones and the largest fall back."""


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return choose_kernels("triton", torch.device("cpu"))


def launched(kernels):
    return sum(kernels.counters().values())


@pytest.mark.parametrize(("tokens", "size"), SHAPES)
def test_normalizing_heads(kernels, tokens, size):
    heads, weights = torch.randn(tokens, 7, size)[:, :5], torch.randn(5, size)

    assert_close(
        kernels.normalize_heads(heads, weights, 1e-6), REFERENCE.normalize_heads(heads, weights, 1e-6)
    )
    assert launched(kernels) == (tokens > 0 and size <= 256)


@pytest.mark.parametrize(("tokens", "size"), SHAPES)
def test_rotating_and_storing(kernels, tokens, size):
    heads, angles = torch.randn(tokens, 10, size), torch.randn(2, tokens, 1, size)
    caches, slots = torch.randn(2, 9, 2, size).repeat(2, 1, 1, 1, 1), torch.tensor([8, 0, 3])[:tokens]

    ours, theirs = (
        each.rotate_and_store(heads[:, :8], heads[:, 8:], *angles, *cache, slots)
        for each, cache in zip((kernels, REFERENCE), caches, strict=True)
    )

    assert_close((ours, caches[0]), (theirs, caches[1]))
    assert launched(kernels) == (tokens > 0 and size <= 256)


@pytest.mark.parametrize(("tokens", "size"), SHAPES)
@pytest.mark.parametrize("context", [1, 64, 65, 131])
def test_attending(kernels, tokens, size, context):
    queries, cache = torch.randn(tokens, 6, size), torch.randn(2, 200, 2, size)
    slots = torch.randint(200, (tokens, context))
    lengths = torch.tensor([context, 1, context // 2 + 1])[:tokens, None, None, None]
    mask = torch.where(torch.arange(context) < lengths, 0.0, -torch.inf) if tokens > 1 else None

    ours, theirs = (each.attend_decoding(queries, *cache, slots, mask) for each in (kernels, REFERENCE))

    assert_close(ours, theirs)
    assert launched(kernels) == (tokens > 0 and size <= 256)


@pytest.mark.parametrize("count", [0, 1, 1023, 1024, 1025])
def test_localizing_experts(kernels, count):
    ids = torch.randint(NO_EXPERT, 12, (count, 1))

    assert kernels.localize_experts(ids, range(4, 8)).equal(REFERENCE.localize_experts(ids, range(4, 8)))
    assert launched(kernels) == (count > 0)


async def test_a_model_gives_the_same_tokens_with_either(tmp_path):
    model, prompts = write_model(tmp_path, "qwen3", head_dim=24), [random_prompt(5), random_prompt(18)]
    answers = []

    for name in "torch", "triton":
        async with start(model, kernels=name) as worker:
            answers.append(await worker.together(*(worker.tokens(each, max_tokens=6) for each in prompts)))

    assert answers[0] == answers[1]
    assert len(worker.served.model_counters()) == 3


def test_triton_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")

    with pytest.raises(SetupError, match="needs a GPU"):
        choose_kernels("triton", torch.device("cpu"))
