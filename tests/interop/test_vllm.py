"""Herder in front of real vLLM. With HERDER_RECORD=1, this also renews the recordings."""

import asyncio
import json
import os

import pytest

from tests.interop import peers
from tests.interop.scenarios import ANSWER, GREEDY, MODEL, PROMPT_TOKENS, QUESTION, SCENARIOS
from tests.interop.tape import Tape
from tests.server.rig import eventually

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", params=["grpc", "http"])
def vllm(request, tmp_path_factory, smollm):
    folder = tmp_path_factory.mktemp("vllm")
    events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"ipc://{folder}/events"}
    flags = ["--max-model-len", "2048", "--block-size", "32", "--enable-prompt-tokens-details"]
    with peers.vllm(
        folder, smollm, MODEL, request.param, *flags, "--kv-events-config", json.dumps(events)
    ) as url:
        yield url


def test_the_expected_answer_is_that_of_transformers(smollm):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)

    output = model.generate(**inputs, max_new_tokens=7, do_sample=False)[0]

    assert (inputs["input_ids"].shape[1], tokenizer.decode(output[PROMPT_TOKENS:])) == (PROMPT_TOKENS, ANSWER)


if os.environ.get("HERDER_RECORD"):

    async def test_record(rig, vllm, smollm):
        async with Tape(vllm.partition(":")[0], vllm).serving() as url:
            client = await rig.gateway(url, tokenizer_path=str(smollm), disable_retries=True)
            await asyncio.sleep(1)  # For the subscription to KV events.
            for scenario in SCENARIOS:
                await scenario(client)


@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_scenario(rig, vllm, scenario):
    await scenario(await rig.gateway(vllm))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_stops_the_engine(rig, vllm, stream):
    client = await rig.gateway(vllm, load_monitor_interval=0.1)

    async def running(count):
        return (await client.get("/get_loads")).data.get("aggregate", {}).get("total_running_reqs") == count

    endless = GREEDY | {"stream": stream, "max_tokens": 2000, "ignore_eos": True}
    _, writer = await client.open_raw("/v1/chat/completions", endless)
    await eventually(lambda: running(1))
    writer.close()

    # Generating the rest would take minutes.
    await eventually(lambda: running(0), seconds=15)


async def test_the_router_foresees_what_the_engine_has_cached(rig, vllm):
    client = await rig.gateway(vllm)
    body = {"prompt": "Counting sheep. " * 50, "max_tokens": 1}

    for name in "first", "second":
        await client.post("/v1/completions", body, headers={"x-request-id": name})

    second = (await client.get("/routing/requests/second")).data
    assert second["cached_tokens"] >= 128
    assert abs(second["expected_cached_tokens"] - second["cached_tokens"]) <= 64


async def test_embeddings_equal_the_built_in_engines(rig, tmp_path, minilm, start):
    own = start("worker", minilm, "--port", 0, "--served-model-name", "vectors")
    with peers.vllm(tmp_path, minilm, "vectors", "grpc", "--runner", "pooling") as url:
        clients = [await rig.gateway(each) for each in (url, own.expect(r"grpc://[\d.:]+")[0])]
        theirs, ours = [
            await each.openai.embeddings.create(model="vectors", input=["A sheep."]) for each in clients
        ]

    assert theirs.data[0].embedding == pytest.approx(ours.data[0].embedding, abs=1e-4)
