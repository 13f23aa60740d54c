"""Greedy tokens equal those of `transformers.generate`, however the scheduler runs a sequence."""

import pytest

from tests.worker.client import start
from tests.worker.models import MIXTURE, Reference, random_prompt, write_model

pytestmark = pytest.mark.slow

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"rope_theta": 1e4, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": {"family": "llama", "num_key_value_heads": 4, "tie_word_embeddings": True},
    "llama3-rope": {"family": "llama", "rope_parameters": LLAMA3_ROPE | SHORT},
    "linear-rope": {"family": "llama", "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "mistral": {"family": "mistral", "num_key_value_heads": 1},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "qwen3-moe": {"family": "qwen3_moe"} | MIXTURE,
    "qwen3-moe-mixed": {"family": "qwen3_moe", "mlp_only_layers": [0], "norm_topk_prob": True} | MIXTURE,
    "qwen3-yarn": {"family": "qwen3", "rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT},
}


async def check_every_way(worker, reference, prompts, count):
    """The prompts must fit in the cache together, and their replies must not."""
    expected = [reference.greedy(prompt, count) for prompt in prompts]
    scheduler, block_size = worker.engine.scheduler, worker.engine.pool.block_size

    alone = await worker.complete(prompts[0], max_tokens=count)
    assert (alone.cached_tokens, alone.output_ids) == (0, expected[0])

    again = await worker.complete(prompts[0], max_tokens=count)
    assert again.cached_tokens == (len(prompts[0]) - 1) // block_size * block_size > 0
    assert again.output_ids == expected[0]

    half = count // 2
    continued = await worker.complete(prompts[0] + expected[0][:half], max_tokens=count - half)
    assert continued.cached_tokens > len(prompts[0])
    assert continued.output_ids == expected[0][half:]

    assert worker.engine.flush()
    compute, sizes = worker.engine.compute, []
    worker.engine.compute = lambda spans: sizes.append(len(spans)) or compute(spans)
    batch = await worker.together(*(worker.tokens(prompt, max_tokens=5) for prompt in prompts))
    assert batch == [tokens[:5] for tokens in expected]
    assert (max(sizes), scheduler.preemptions) == (len(prompts), 0)

    assert worker.engine.flush()
    assert await worker.together(*(worker.tokens(prompt, max_tokens=count) for prompt in prompts)) == expected
    assert scheduler.preemptions > 0
    assert worker.engine.pool.used == 0


@pytest.mark.parametrize("family", FAMILIES)
async def test_tiny_models(tmp_path, family):
    write_model(tmp_path, **FAMILIES[family])
    prompts = [random_prompt(length) for length in (37, 1, 8, 100)]
    settings = {"kv_block_size": 4, "num_gpu_blocks_override": 46, "max_num_batched_tokens": 50}
    async with start(tmp_path, **settings) as worker:
        await check_every_way(worker, Reference(tmp_path), prompts, count=30)


async def test_smollm2(smollm):
    reference = Reference(smollm)
    texts = [
        "Sheep were among the first animals to be domesticated, and people have kept them ever since for",
        "def fibonacci(n):",
        "The three primary colours are",
    ]
    prompts = [reference.tokenizer.encode(text) for text in texts]
    settings = {"kv_block_size": 4, "num_gpu_blocks_override": 14, "max_num_batched_tokens": 16}
    async with start(smollm, **settings) as worker:
        await check_every_way(worker, reference, prompts, count=16)


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_block_size": 1, "max_num_batched_tokens": 1},
        {"kv_block_size": 7, "max_num_batched_tokens": 13, "max_num_seqs": 2},
        {"no_enable_prefix_caching": True, "num_gpu_blocks_override": 4},
    ],
)
async def test_odd_settings(tiny, reference, settings):
    prompts = [random_prompt(20) + random_prompt(length) for length in (0, 1, 9, 9)]
    async with start(tiny, **settings) as worker:
        results = await worker.together(*(worker.tokens(prompt) for prompt in prompts))
    assert results == [reference.greedy(prompt, 12) for prompt in prompts]


async def test_unwritten_memory_never_reaches_an_answer(worker, reference):
    for keys, values in worker.engine.compute.__self__._cache.layers:
        keys.fill_(float("nan"))
        values.fill_(float("nan"))
    prompts = [random_prompt(length) for length in (3, 18, 40)]
    results = await worker.together(*(worker.tokens(prompt) for prompt in prompts))
    assert results == [reference.greedy(prompt, 12) for prompt in prompts]


async def test_bfloat16_stays_close(tiny, reference):
    prompt = random_prompt(40)
    async with start(tiny, dtype="bfloat16") as worker:
        reply = await worker.complete(prompt, logprobs=0)
    rows = reference.logprobs(prompt + list(reply.output_ids))[len(prompt) - 1 :]
    expected = [row[token].item() for row, token in zip(rows, reply.output_ids, strict=False)]
    assert reply.output_logprobs.token_logprobs == pytest.approx(expected, abs=0.3)
