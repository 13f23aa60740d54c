"""With images and clips too, greedy tokens equal those of `transformers.generate`."""

import pytest
from smg_grpc_proto.generated import common_pb2 as common

from tests.worker.client import start
from tests.worker.models import random_prompt as text
from tests.worker.vision_models import write_idefics3
from tests.worker.vision_prompts import Prompt, Tiny, complete, tokens

pytestmark = pytest.mark.slow


def assortment(model):
    wide, tall, dot = model.image(2, 3), model.image(4, 2), model.image(1, 1)
    prompts = [
        Prompt(text(5), wide, text(6)),
        Prompt(tall, text(2), wide, dot, text(3), tall),
        Prompt(text(9)),
    ]
    if model.gridded:
        clip = model.video(3, 2, 4)
        prompts += [Prompt(text(3), clip, text(4)), Prompt(clip, tall, text(1), model.video(1, 3, 1), dot)]
    return prompts


@pytest.mark.parametrize("step_tokens", [512, 7, 1])
async def test_alone_and_in_a_batch(vision, step_tokens):
    prompts = assortment(vision)
    expected = [vision.greedy(prompt) for prompt in prompts]
    async with start(vision.folder, kv_block_size=4, max_num_batched_tokens=step_tokens) as worker:
        assert await worker.together(*(tokens(worker, prompt) for prompt in prompts)) == expected
        for prompt, right in zip(prompts, expected, strict=True):
            assert worker.engine.flush()
            alone = await complete(worker, prompt)
            assert (alone.cached_tokens, alone.output_ids) == (0, right)


async def test_a_prefix_hit_may_end_anywhere(vision):
    prompt = assortment(vision)[-1 if vision.gridded else 1]
    expected = vision.greedy(prompt, 3)
    async with start(vision.folder, kv_block_size=1, mm_embedding_cache_bytes=0) as worker:
        pool = worker.engine.pool
        assert await tokens(worker, prompt, max_tokens=3) == expected
        for kept in range(len(prompt.ids) - 1, 0, -5):
            evict_down_to(pool, kept)
            again = await complete(worker, prompt, max_tokens=3)
            assert (again.cached_tokens, again.output_ids) == (kept, expected)


def evict_down_to(pool, cached):
    pool._empty = [pool._take() for _ in range(pool.size - cached)]


@pytest.mark.parametrize("caching", [True, False])
async def test_after_preemption(vision, caching):
    prompts = [Prompt(text(3, seed), vision.image(2, 3, seed), text(2)) for seed in range(3)]
    settings = {
        "kv_block_size": 4,
        "num_gpu_blocks_override": 3 * (len(prompts[0].ids) // 4 + 2),
        "no_enable_prefix_caching": not caching,
        "mm_embedding_cache_bytes": 0,
    }
    async with start(vision.folder, **settings) as worker:
        results = await worker.together(*(tokens(worker, prompt, max_tokens=30) for prompt in prompts))
        assert worker.engine.scheduler.preemptions > 0
        assert worker.served.vision.encoder.encoded_pieces > 3 * prompts[0].placed[0][1].pieces
    assert results == [vision.greedy(prompt, 30) for prompt in prompts]


async def test_an_answer_continues_from_its_own_tokens(qwen):
    parts = text(4), qwen.video(2, 3, 4), text(3)
    expected = qwen.greedy(Prompt(*parts))
    async with start(qwen.folder, no_enable_prefix_caching=True) as worker:
        assert await tokens(worker, Prompt(*parts, expected[:5]), max_tokens=7) == expected[5:]


async def test_the_same_text_with_other_images_shares_only_what_precedes_them(vision):
    # Field case 30
    a, b = (Prompt(text(9), vision.image(3, 3, seed), text(20)) for seed in range(2))
    assert a.ids == b.ids
    async with start(vision.folder, kv_block_size=4, mm_embedding_cache_bytes=0) as worker:
        replies = [await complete(worker, prompt) for prompt in (a, b, a)]
        assert worker.served.vision.encoder.encoded_pieces == 2 * a.placed[0][1].pieces
        bare = await worker.complete(a.ids)
    assert [reply.cached_tokens for reply in (*replies, bare)] == [0, 8, (len(a.ids) - 1) // 4 * 4, 8]
    assert [reply.output_ids for reply in replies] == [vision.greedy(prompt) for prompt in (a, b, a)]
    assert replies[0].output_ids != replies[1].output_ids


async def test_events_name_the_items_in_each_block(qwen):
    large, small = qwen.image(2, 3), qwen.image(1, 1)
    async with start(qwen.folder, kv_block_size=4) as worker:
        await complete(worker, Prompt(text(5), large, small, text(5)), max_tokens=1)
        batch = await worker.stub.SubscribeKvEvents(common.SubscribeKvEventsRequest()).read()
    keys = [
        [(key.multimodal.identifier, key.multimodal.offset) for key in block.extra_keys]
        for event in batch.events
        for block in event.stored.blocks
    ]
    assert keys == [[], [(large.hash, 1)], [(large.hash, -3)], [(large.hash, -7), (small.hash, 1)], []]


async def test_a_repeated_item_is_encoded_once(vision):
    image = vision.image(2, 2)
    prompts = [Prompt(text(3), image, image), Prompt(text(8), image, text(2))]
    async with start(vision.folder) as worker:
        for prompt in prompts:
            assert await tokens(worker, prompt) == vision.greedy(prompt)
        assert worker.served.vision.encoder.encoded_pieces == image.pieces


async def test_the_embedding_cache_keeps_the_most_recent_that_fit(qwen):
    # An image's 6 tokens have 3 levels of 128 floats, so two fit.
    async with start(qwen.folder, mm_embedding_cache_bytes=22_000, no_enable_prefix_caching=True) as worker:
        encoder, hits = worker.served.vision.encoder, []
        huge = qwen.image(5, 5)
        a, b, c = (qwen.image(2, 3, seed) for seed in range(3))
        for image in (a, b, a, c, a, huge, c, b, huge):
            before = encoder.encoded_pieces
            await complete(worker, Prompt(image), max_tokens=1)
            hits.append(encoder.encoded_pieces == before)
            kept = sum(each.untyped_storage().nbytes() for each in encoder.cache._entries.values())
            assert 0 < kept <= encoder.cache.nbytes <= 22_000
    assert hits == [False, False, True, False, True, False, True, False, False]


async def test_an_item_that_spans_steps_is_encoded_once_without_a_cache(vision):
    image = vision.image(3, 3)
    async with start(vision.folder, mm_embedding_cache_bytes=0, max_num_batched_tokens=3) as worker:
        await complete(worker, Prompt(text(1), image))
        assert worker.served.vision.encoder.encoded_pieces == image.pieces


async def test_choices_share_their_media(qwen):
    prompt = Prompt(text(3), qwen.image(3, 2), text(1))
    async with start(qwen.folder, kv_block_size=8) as worker:
        replies = await worker.replies(prompt.ids, batches=prompt.batches(), n=3)
    assert [reply.complete.output_ids for reply in replies] == [qwen.greedy(prompt)] * 3


async def test_smolvlm2s_architecture(tmp_path):
    model = Tiny(tmp_path, write_idefics3, model_type="smolvlm")
    prompt = Prompt(text(3), model.image(1, 2), text(4))
    async with start(tmp_path) as worker:
        assert await tokens(worker, prompt) == model.greedy(prompt)
