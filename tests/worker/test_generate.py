"""What `Generate` puts on the wire."""

import pytest

from tests.worker.client import start
from tests.worker.models import EOS, TOOL, random_prompt

pytestmark = pytest.mark.slow

PROMPT = random_prompt(40)
SAMPLED = {"temperature": 1, "ignore_eos": True}


async def test_a_stream_has_vllms_shape(worker, reference):
    *chunks, last = await worker.replies(PROMPT, stream=True, logprobs=1, prompt_logprobs=0)
    chunks, complete = [reply.chunk for reply in chunks], last.complete
    assert [token for chunk in chunks for token in chunk.token_ids] == reference.greedy(PROMPT, 12)
    for index, chunk in enumerate(chunks):
        assert (chunk.prompt_tokens, chunk.completion_tokens) == (40, len(chunk.token_ids))
        assert chunk.output_logprobs.token_ids == chunk.token_ids
        assert chunk.HasField("input_logprobs") == (index == 0)
    assert (complete.finish_reason, complete.completion_tokens) == ("length", len(chunks[-1].token_ids))
    assert (complete.output_ids, complete.output_logprobs) == (
        chunks[-1].token_ids,
        chunks[-1].output_logprobs,
    )


async def test_text_is_tokenized(worker, reference):
    text = "in the 牧场"
    assert await worker.tokens(text) == reference.greedy(reference.tokenizer.encode(text), 12)


def assert_scored(row, token, logprob, top):
    assert logprob == pytest.approx(row[token].item(), abs=1e-4)
    ids = [token, *(other for other in row.topk(3).indices.tolist() if other != token)][:3]
    assert top.token_ids == ids
    assert top.values == pytest.approx(row[ids].tolist(), abs=1e-4)


async def test_logprobs_are_the_models_own_through_chunks_cache_and_preemption(tiny, reference):
    prompts = [random_prompt(150), random_prompt(141), random_prompt(1)]
    options = SAMPLED | {"temperature": 2, "seed": 1, "max_tokens": 30, "logprobs": 3, "prompt_logprobs": 3}
    async with start(tiny, max_num_batched_tokens=140, num_gpu_blocks_override=20) as worker:
        await worker.tokens(prompts[0])
        replies = await worker.together(*(worker.complete(prompt, **options) for prompt in prompts))
        assert worker.engine.scheduler.preemptions
    for prompt, reply in zip(prompts, replies, strict=True):
        given, drawn = reply.input_logprobs, reply.output_logprobs
        assert (given.token_ids, drawn.token_ids, reply.cached_tokens) == (prompt, reply.output_ids, 0)
        assert not given.token_logprobs[0].HasField("value")
        ids = prompt + list(reply.output_ids)
        logprobs = [each.value for each in given.token_logprobs[1:]] + list(drawn.token_logprobs)
        tops = [*given.top_logprobs[1:], *drawn.top_logprobs]
        for position in zip(reference.logprobs(ids[:-1]), ids[1:], logprobs, tops, strict=True):
            assert_scored(*position)


async def test_logprobs_of_zero_gives_no_alternatives(worker):
    logprobs = (await worker.complete(PROMPT, logprobs=0)).output_logprobs
    assert (len(logprobs.token_logprobs), len(logprobs.top_logprobs)) == (12, 0)
    assert not (await worker.complete(PROMPT)).HasField("output_logprobs")


async def test_a_seed_gives_the_same_tokens_in_a_batch_and_on_another_worker(tiny, worker):
    alone = await worker.tokens(PROMPT, seed=-7, **SAMPLED)
    others = [worker.tokens(PROMPT, **SAMPLED) for _ in range(2)]
    *unseeded, batched = await worker.together(*others, worker.tokens(PROMPT, seed=-7, **SAMPLED))
    assert batched == alone
    assert len({tuple(tokens) for tokens in (alone, *unseeded)}) == 3
    async with start(tiny) as other:
        assert await other.tokens(PROMPT + alone[:5], seed=-7, max_tokens=7, **SAMPLED) == alone[5:]


@pytest.mark.parametrize("stream", [False, True])
async def test_choices_are_those_of_consecutive_seeds(worker, stream):
    replies = await worker.replies(PROMPT, n=3, seed=5, stream=stream, **SAMPLED)
    completes = [reply.complete for reply in replies if reply.HasField("complete")]
    assert sorted((each.index, each.cached_tokens) for each in completes) == [(0, 0), (1, 0), (2, 0)]
    for index in range(3):
        streamed = [token for each in replies if each.chunk.index == index for token in each.chunk.token_ids]
        tokens = streamed if stream else completes[index].output_ids
        assert tokens == await worker.tokens(PROMPT, seed=5 + index, **SAMPLED)


async def test_filters_and_penalties_reach_the_sampler(worker, reference):
    greedy = reference.greedy(PROMPT, 12)
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert await worker.tokens(PROMPT, temperature=None, **narrow) == greedy
    assert await worker.tokens(PROMPT, temperature=None, seed=0) != greedy
    penalized = reference.greedy(PROMPT, 40, repetition_penalty=1.5)
    assert penalized != reference.greedy(PROMPT, 40)
    assert await worker.tokens(PROMPT, max_tokens=40, repetition_penalty=1.5) == penalized
    for penalty in ("frequency_penalty", "presence_penalty"):
        repeating = await worker.tokens(PROMPT, max_tokens=40, ignore_eos=True, **{penalty: -2})
        varied = await worker.tokens(PROMPT, max_tokens=40, ignore_eos=True, **{penalty: 2})
        assert len(set(repeating)) < len(set(varied))


async def test_the_end_token(worker):
    eager = {"logit_bias": {EOS: 100}}
    ended = await worker.complete(PROMPT, **eager)
    assert (ended.output_ids, ended.finish_reason, ended.WhichOneof("matched_stop")) == ([EOS], "stop", None)
    delayed = await worker.tokens(PROMPT, min_tokens=3, **eager)
    assert (len(delayed), delayed.index(EOS)) == (4, 3)
    assert await worker.tokens(PROMPT, ignore_eos=True, **eager) == [EOS] * 12


async def test_a_stop_token(worker, reference):
    greedy = reference.greedy(PROMPT, 12)
    reply = await worker.complete(PROMPT, stop_token_ids=[greedy[4]], ignore_eos=True)
    assert reply.output_ids == greedy[: greedy.index(greedy[4]) + 1]
    assert (reply.finish_reason, reply.matched_token_id) == ("stop", greedy[4])


@pytest.mark.parametrize(
    ("stop", "min_tokens", "text", "matched"),
    [
        (["|", ";"], 0, "a;", ";"),
        (["b|값", "c"], 0, "a;b|값", "b|값"),
        ([";"], 2, "a;b|값c;", ";"),
        (["x"], 0, "a;b|값c;d", ""),
    ],
)
async def test_stop_strings(worker, stop, min_tokens, text, matched):
    script = {"choice": {"choices": ["a;b|값c;d"]}}
    reply = await worker.complete("x", stop=stop, min_tokens=min_tokens, **script)
    assert worker.served.tokenizer.decode(list(reply.output_ids)) == text
    assert (reply.finish_reason, reply.matched_stop_str) == ("stop", matched)


@pytest.mark.parametrize(("skip", "reason"), [(False, "stop"), (True, "length")])
async def test_a_skipped_special_token_is_no_stop_string(worker, skip, reason):
    reply = await worker.complete(PROMPT, logit_bias={TOOL: 100}, stop=["<|tool|>"], skip_special_tokens=skip)
    assert reply.finish_reason == reason


async def test_the_context_length_ends_a_sequence_that_fills_the_cache(tiny):
    async with start(tiny, num_gpu_blocks_override=3) as worker:
        for limit in (None, 2**32 - 1):
            reply = await worker.complete(PROMPT, max_tokens=limit, ignore_eos=True)
            assert (reply.completion_tokens, reply.finish_reason) == (8, "length")


@pytest.mark.parametrize(("keep", "kept"), [(10, 10), (-1, 500)])
async def test_truncation_keeps_the_end_of_the_prompt(worker, reference, keep, kept):
    prompt = random_prompt(600)
    reply = await worker.complete(prompt, truncate_prompt_tokens=keep)
    assert (reply.prompt_tokens, reply.output_ids) == (kept, reference.greedy(prompt[-kept:], 12))
