"""Built-in workers in their roles, behind a gateway."""

import asyncio
import json

import grpc
import pytest

from herder.core.errors import SetupError
from tests.conftest import download
from tests.media.samples import data_url, png
from tests.worker.client import failure, load, request, start, until
from tests.worker.models import random_prompt
from tests.worker.test_vision_gateway import image_part, noise
from tests.worker.vision_models import write_qwen3_vl

pytestmark = pytest.mark.slow

PLAIN = {"handoff_transport": "plain"}
COMPLETIONS = "/v1/completions"


async def split(rig, model, *roles, **settings):
    """A client, and a worker for each role."""
    settings = PLAIN | settings
    workers = [await rig.stack.enter_async_context(start(model, role=role, **settings)) for role in roles]
    return await rig.gateway(*(f"grpc://{worker.address}" for worker in workers)), *workers


async def greedy(client, **fields):
    path = "/v1/chat/completions" if "messages" in fields else COMPLETIONS
    reply = await client.post(path, {"temperature": 0, "max_tokens": 8, "return_token_ids": True} | fields)
    assert reply.status == 200, reply.raw
    return [choice["token_ids"] for choice in reply.data["choices"]]


async def counters(worker):
    return json.loads(await worker.channel.unary_unary("/herder.v1.Worker/GetCounters")(b""))


def prefill_leg(worker, prompt):
    message = request(prompt, max_tokens=1)
    message.kv_transfer_params_json = '{"do_remote_decode": true}'
    return worker.stub.Generate(message).read()


def decode_leg(worker, prompt, prefilled):
    message = request(prompt)
    message.kv_transfer_params_json = prefilled.complete.kv_transfer_params_json
    return worker.stub.Generate(message).read()


@pytest.mark.parametrize("transport", ["plain", "nixl"])
async def test_smollm2_split_gives_one_worker_s_tokens(rig, smollm, transport, request):
    if transport == "nixl":
        request.getfixturevalue("nixl_on_loopback")
    client, prefill, decode = await split(rig, smollm, "prefill", "decode", handoff_transport=transport)
    prompt = list(prefill.served.tokenizer.encode("A shepherd counts her flock. " * 30 + "She has").ids)

    (tokens,) = await greedy(client, prompt=prompt)

    theirs = await counters(decode)
    assert (theirs["prompt_tokens_computed"], theirs["prompt_tokens_received"]) == (0, len(prompt))
    assert (theirs[f"bytes_pulled_{transport}"] > 2**23, theirs["nixl_fallbacks"]) == (True, 0)
    await until(lambda: prefill.engine.flush())
    assert tokens == await prefill.tokens(prompt, max_tokens=8)


async def test_smolvlm_split_three_ways_gives_one_worker_s_tokens(rig):
    model = download("HuggingFaceTB/SmolVLM-256M-Instruct")
    client, encode, prefill, decode = await split(rig, model, "encode", "prefill", "decode")
    image = {"type": "image_url", "image_url": {"url": data_url(png((200, 20, 20), (64, 64)))}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "Which colour is this?"}]}]
    fields = {"messages": messages, "mm_processor_kwargs": {"do_image_splitting": False}}

    tokens = await greedy(client, **fields)

    made = [await counters(worker) for worker in (encode, prefill, decode)]
    assert [each["pieces_encoded"] for each in made] == [1, 0, 0]
    assert (made[1]["prompt_tokens_computed"] > 64, made[2]["prompt_tokens_computed"]) == (True, 0)
    assert tokens == await greedy((await split(rig, model, "regular"))[0], **fields)


async def test_samples_beams_constraints_and_other_block_sizes(rig, tiny):
    prefill = await rig.stack.enter_async_context(start(tiny, role="prefill", kv_block_size=5, **PLAIN))
    decode = await rig.stack.enter_async_context(start(tiny, role="decode", **PLAIN))
    client = await rig.gateway(*(f"grpc://{worker.address}" for worker in (prefill, decode)))
    alone, _ = await split(rig, tiny, "regular")

    for fields in {"n": 3, "temperature": 1, "seed": 1}, {"beam_width": 3, "n": 2}, {"regex": "[a-c]{5}"}:
        for length in 1, 16, 70:
            asked = {"prompt": random_prompt(length), **fields}
            assert await greedy(client, **asked) == await greedy(alone, **asked), asked

    assert decode.engine.counters["prompt_tokens_computed"] == 0
    await until(lambda: not prefill.engine.pool.used and not decode.engine.pool.used)


async def test_an_encoder_batches_items_and_positions_survive_the_split(rig, tmp_path, smollm):
    model = write_qwen3_vl(tmp_path, smollm)
    client, encode, prefill, _ = await split(rig, model, "encode", "prefill", "decode", encoder_flush_ms=2000)
    content = [image_part(noise(96, 64, seed)) for seed in range(3)] + [{"type": "text", "text": "And?"}]
    messages = [{"role": "user", "content": content}]

    tokens = await greedy(client, messages=messages)

    assert tokens == await greedy((await split(rig, model, "regular"))[0], messages=messages)
    made = await counters(encode)
    assert (made["pieces_encoded"], made["batches"], made["handoffs_pending"]) == (3, 1, 0)
    assert (await counters(prefill))["pieces_encoded"] == 0


async def test_an_unclaimed_handoff_expires_and_decode_then_computes(rig, tiny, reference):
    _, prefill, decode = await split(rig, tiny, "prefill", "decode", handoff_ttl_secs=0.05)
    prompt = random_prompt(40)
    prefilled = await prefill_leg(prefill, prompt)

    await until(lambda: prefill.engine.counters["handoffs_expired"] == 1)
    reply = await decode_leg(decode, prompt, prefilled)

    assert (list(reply.complete.output_ids), reply.complete.cached_tokens) == (
        reference.greedy(prompt, 12),
        0,
    )
    assert (prefill.engine.pool.used, decode.engine.counters["prompts_recomputed"]) == (0, 1)


async def test_another_prompt_s_cache_is_never_used(rig, tiny, reference):
    _, prefill, decode = await split(rig, tiny, "prefill", "decode")
    other = random_prompt(40, seed=1)

    reply = await decode_leg(decode, other, await prefill_leg(prefill, random_prompt(40)))

    assert (list(reply.complete.output_ids), prefill.engine.pool.used) == (reference.greedy(other, 12), 0)


async def test_a_decode_that_fails_frees_prefill_s_blocks_at_once(rig, tiny):
    client, prefill, decode = await split(rig, tiny, "prefill", "decode", handoff_ttl_secs=3600)
    decode.engine.close()

    reply = await asyncio.wait_for(client.post(COMPLETIONS, {"prompt": random_prompt(40)}), 60)

    await until(lambda: not prefill.engine.pool.used)
    assert (reply.status, prefill.engine.counters["handoffs_aborted"] > 0) == (503, True)


async def test_a_role_that_does_not_fit_is_refused(tiny, worker):
    with pytest.raises(SetupError, match="--role encode needs a vision model"):
        load(tiny, role="encode")
    refusal = await failure(prefill_leg(worker, [5]))
    assert (refusal.code(), "no --role" in refusal.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)
