"""What each leg contributes to an answer."""

import pytest
from msgspec.json import encode

from herder.api.split.base import decoded
from herder.api.split.generate import GenerateSplit
from herder.api.split.openai import OpenAiSplit
from herder.sim.vocabulary import random_text
from tests.server.split.apis import APIS
from tests.server.split.fleets import open_fleet

PAIRS = ["vllm-grpc", "vllm-http", "vllm-zmq", "sglang-grpc", "sglang-http", "tokenspeed-grpc"]
COMPLETIONS = "/v1/completions"


def outcomes(client, outcome):
    return client.metric("herder_pd_handoffs_total", outcome=outcome)


@pytest.mark.slow
@pytest.mark.parametrize("names", PAIRS)
async def test_cached_tokens_are_prefill_s(rig, names):  # Field case 32
    fleet = await open_fleet(rig, names)

    for api in APIS:
        for stream in False, True:
            for reported in 0, 480, 10_000:
                fleet["prefill"].say(None, cached_tokens=reported)
                fleet["decode"].say(None, cached_tokens=499)

                answer = await APIS[api].ask(fleet.client, random_text(500, api), stream)

                assert answer.cached_tokens == min(reported, answer.prompt_tokens), (api, stream)
                assert 500 <= answer.prompt_tokens < 600


@pytest.mark.parametrize("names", [name for name in PAIRS if name != "tokenspeed-grpc"])
async def test_prompt_logprobs_are_prefill_s(rig, names):
    fleet, plain = await open_fleet(rig, names), await open_fleet(rig, names, "single")
    body = {"prompt": random_text(20, 0), "max_tokens": 3, "echo": True, "logprobs": 1}

    split, alone = [(await each.client.post(COMPLETIONS, body)).data["choices"] for each in (fleet, plain)]

    assert split == alone
    assert None not in split[0]["logprobs"]["token_logprobs"][1:]
    assert len(split[0]["logprobs"]["tokens"]) == 23


@pytest.mark.parametrize("names", PAIRS)
async def test_each_sample_of_each_prompt_has_a_handoff(rig, names):
    fleet, plain = await open_fleet(rig, names), await open_fleet(rig, names, "single")
    body = {"prompt": [random_text(40, 1), random_text(40, 2)], "n": 2, "max_tokens": 3}
    body |= {"temperature": 0, "seed": 5}

    split, alone = [(await each.client.post(COMPLETIONS, body)).data for each in (fleet, plain)]

    assert split["choices"] == alone["choices"]
    assert (split["usage"]["prompt_tokens"], split["usage"]["completion_tokens"]) == (80, 12)
    assert (fleet.fabric.moved, fleet.fabric.recomputed) == (4, 0)
    await fleet.settled()


@pytest.mark.parametrize(("seed", "seeds"), [(5, [5, 6]), (-1, [-1, -1]), (2**63 - 1, [2**63 - 1, -(2**63)])])
def test_the_samples_of_a_relayed_body_get_seeds_that_a_worker_takes_alike(seed, seeds):
    chat = OpenAiSplit(encode({"messages": [], "n": 2, "seed": seed}))
    generate = GenerateSplit(encode({"text": "a", "sampling_params": {"n": 2, "sampling_seed": seed}}))

    assert [strand["seed"] for strand in chat.strands] == seeds
    assert [strand["sampling_params"]["sampling_seed"] for strand in generate.strands] == seeds


@pytest.mark.parametrize(
    ("split", "body"),
    [(OpenAiSplit, {"prompt": "a", "n": 2}), (GenerateSplit, {"text": "a", "sampling_params": {"n": 2}})],
)
def test_no_two_samples_share_the_client_s_request_id(split, body):
    assert [decoded(each["rid"]) for each in split(encode(body | {"rid": "r"})).strands] == ["r_0", "r_1"]


@pytest.mark.parametrize("names", ["vllm-grpc", "vllm-http", "vllm-zmq"])
async def test_a_handoff_that_moves_nothing_is_counted_and_logged(rig, caplog, names):
    fleet = await open_fleet(rig, names, log_worker_addresses=True)
    client = fleet.client
    await APIS["chat"].ask(client, random_text(300, "moved"), True)
    fleet["decode"].hold(head=True)

    _, writer = await client.open_raw(COMPLETIONS, {"prompt": random_text(300, "lost"), "max_tokens": 2})
    await fleet["decode"].called(2)
    fleet.fabric.expire()
    fleet["decode"].release()

    await client.until_metric("smg_pd_kv_transfer_failures_total", 1)
    writer.close()
    assert (await outcomes(client, "moved"), await outcomes(client, "empty")) == (1, 1)
    assert f"moved no KV from {fleet['prefill'].url} to {fleet['decode'].url}" in caplog.text


async def test_a_short_or_well_cached_prompt_may_skip_the_split(rig):
    fleet = await open_fleet(rig, "vllm-grpc", pd_split_min_tokens=100)
    long = random_text(400, "long")

    for prompt in "short", long, long + " and a little more":
        reply = await fleet.client.post(COMPLETIONS, {"prompt": prompt, "max_tokens": 2})
        assert reply.data["choices"][0]["text"] == fleet["decode"].expected(prompt, 2)

    assert [call.prompt for call in fleet["prefill"].calls] == [long]
    assert (await outcomes(fleet.client, "moved"), await outcomes(fleet.client, "skipped")) == (1, 2)


async def test_a_decode_worker_that_cannot_prefill_is_never_asked_to(rig):
    fleet = await open_fleet(rig, "sglang-grpc", pd_split_min_tokens=100)

    assert (await fleet.client.chat()).status == 200
    assert fleet.fabric.moved == 1
