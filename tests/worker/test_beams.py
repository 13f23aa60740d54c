"""Beam search and the logprob modes, through a gateway."""

import asyncio

import pytest
import torch

from tests.worker.client import start, until
from tests.worker.models import EOS, random_prompt

pytestmark = pytest.mark.slow

PROMPT = random_prompt(21)
COMPLETIONS = "/v1/completions"


@pytest.fixture
async def client(rig, worker):
    return await rig.gateway(f"grpc://{worker.address}")


async def complete(client, **fields):
    body = {"prompt": PROMPT, "max_tokens": 12, "return_token_ids": True} | fields
    reply = await client.post(COMPLETIONS, body)
    assert reply.status == 200, reply.raw
    return reply.data["choices"]


def searched(reference, width, n, ends=(), **options):
    """Each result's tokens, and its rating."""
    ids, ends = torch.tensor([PROMPT]), [EOS, *ends]
    output = reference.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        num_beams=width,
        num_return_sequences=n,
        max_new_tokens=12,
        eos_token_id=ends,
        pad_token_id=EOS,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    rows = [row[len(PROMPT) :].tolist() for row in output.sequences]
    lengths = [next((place for place, id in enumerate(row, 1) if id in ends), len(row)) for row in rows]
    return [row[:length] for row, length in zip(rows, lengths, strict=True)], output.sequences_scores.tolist()


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
async def test_beams_equal_those_of_transformers(client, reference, early_stopping):
    ends, lengths = list(range(2, 320, 3)), set()
    for width, n, length_penalty in (2, 1, 1.0), (4, 4, 0.0), (5, 3, 2.0), (3, 3, -0.5):
        options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
        tokens, ratings = searched(reference, width, n, ends, **options)

        choices = await complete(client, beam_width=width, n=n, stop_token_ids=ends, **options)

        assert [choice["token_ids"] for choice in choices] == tokens
        own = [each["cumulative_logprob"] / len(each["token_ids"]) ** length_penalty for each in choices]
        assert own == pytest.approx(ratings, abs=1e-3)
        lengths.update(map(len, tokens))
    assert len(lengths) > 1, "the penalty must have had lengths to weigh"


async def test_vllm_s_spelling_with_penalties(client, reference):
    tokens, _ = searched(reference, 3, 3, repetition_penalty=1.5, min_new_tokens=4)

    choices = await complete(client, use_beam_search=True, n=3, repetition_penalty=1.5, min_tokens=4)

    assert [choice["token_ids"] for choice in choices] == tokens


async def test_each_step_has_its_width(client, reference):
    def best(beams, width):
        options = [
            (score + float(logprob), [*ids, token])
            for score, ids in beams
            for token, logprob in enumerate(reference.logprobs(PROMPT + ids)[-1])
        ]
        return sorted(options, reverse=True)[:width]

    beams = best(best(best(best([(0.0, [])], 1), 4), 2), 2)

    choices = await complete(client, beam_width=[1, 4, 2], n=2, max_tokens=4, ignore_eos=True)

    assert [choice["token_ids"] for choice in choices] == [ids for _, ids in beams]


async def test_beams_share_the_prompt_s_blocks_and_free_them(client, worker):
    most = 0

    def count(spans, compute=worker.engine.compute):
        nonlocal most
        most = max(most, worker.engine.pool.used)
        return compute(spans)

    worker.engine.compute = count

    await complete(client, prompt=random_prompt(165), beam_width=8, max_tokens=6)

    assert worker.engine.counters["prompt_tokens_computed"] == 165
    assert (10 < most <= 10 + 8, worker.engine.pool.used) == (True, 0)


@pytest.mark.parametrize(
    "cramped",
    [
        {"num_gpu_blocks_override": 10, "kv_block_size": 4, "max_model_len": 40},
        {"max_num_batched_tokens": 3, "no_enable_prefix_caching": True},
    ],
)
async def test_all_kinds_share_a_cramped_engine(rig, tiny, reference, cramped):
    async with start(tiny, **cramped) as worker:
        client = await rig.gateway(f"grpc://{worker.address}")

        *searches, plain = await asyncio.gather(
            *(complete(client, beam_width=width, n=2) for width in (4, 6)), complete(client, temperature=0)
        )

        for choices, width in zip(searches, (4, 6), strict=True):
            assert [choice["token_ids"] for choice in choices] == searched(reference, width, 2)[0]
        assert (plain[0]["token_ids"], worker.engine.pool.used) == (reference.greedy(PROMPT, 12), 0)


async def test_a_client_that_leaves_ends_its_search(client, worker):
    body = {"prompt": PROMPT, "beam_width": 4, "max_tokens": 400, "ignore_eos": True}
    _, writer = await client.open_raw(COMPLETIONS, body)
    await until(lambda: len(worker.engine.scheduler.running) == 4)

    writer.close()

    await until(lambda: not worker.engine.places)
    assert (worker.engine.pool.used, worker.engine.scheduler.parked) == (0, set())


async def test_what_a_search_cannot_honour_is_refused(rig, client):
    for fields, named in [
        ({"beam_width": 2, "n": 3}, "beam_width"),
        ({"beam_width": 2, "top_p": 0.5}, "top_p"),
        ({"beam_width": 2, "stop": "a"}, "stop"),
        ({"beam_width": 100}, "--max-num-seqs"),
    ]:
        reply = await client.post(COMPLETIONS, {"prompt": PROMPT} | fields)
        assert (reply.status, named in reply.raw) == (400, True), reply.raw
    for protocol in "grpc", "http":
        other = await rig.gateway(await rig.worker(protocol))
        for fields in {"beam_width": 2}, {"logprobs": True, "logprobs_mode": "filtered"}:
            assert (await other.chat(**fields)).status == 400


async def test_both_logprob_modes_in_one_batch_equal_a_direct_calculation(client, worker, reference):
    sampling = {"temperature": 0.7, "top_k": 4, "seed": 3, "logprobs": 5, "ignore_eos": True}
    sampling["logit_bias"] = {"7": 2.5}

    (raw,), (filtered,) = await worker.together(
        *(complete(client, logprobs_mode=mode, **sampling) for mode in ("raw", "filtered"))
    )

    ids = raw["token_ids"]
    rows = reference.logprobs(PROMPT + ids)[len(PROMPT) - 1 : -1]
    shaped = (rows + 2.5 * (torch.arange(rows.shape[1]) == 7)) / 0.7
    narrowed = shaped.masked_fill(shaped < shaped.topk(4).values[:, -1:], -torch.inf).log_softmax(-1)
    assert filtered["token_ids"] == ids
    for choice, table in (raw, rows), (filtered, narrowed):
        expected = table[range(len(ids)), ids].tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)
        assert choice["cumulative_logprob"] == pytest.approx(sum(expected), abs=1e-3)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"]]
        assert max(best) == pytest.approx(float(table.max()), abs=1e-4)
    assert max(map(len, filtered["logprobs"]["top_logprobs"])) <= 4
