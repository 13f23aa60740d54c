"""Each adapter hides its engine's quirks, and refuses what the engine would pass over."""

import pytest

from herder.sim.answer import logprob_of
from herder.sim.vocabulary import random_text
from tests.server.rig import events_of, eventually, streamed_text
from tests.server.split.fleets import ENGINES, open_fleet

TOKEN_ENGINES = [name for name in ENGINES if "http" not in name and "mooncake" not in name]
COMPLETIONS = "/v1/completions"
SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "array"}}}


@pytest.mark.parametrize("name", TOKEN_ENGINES)
async def test_tokens_logprobs_and_stops(rig, name):
    fleet = await open_fleet(rig, name, "single")
    client, worker = fleet.client, fleet["regular"]
    words = worker.expected("one", 6).split()
    ids = list(worker.tokenizer.encode(" " + " ".join(words)))

    async def complete(**fields):
        reply = await client.post(COMPLETIONS, {"prompt": "one", "max_tokens": 6} | fields)
        (choice,) = reply.data["choices"]
        return choice["text"].split(), choice["finish_reason"], reply.data["usage"]["completion_tokens"]

    assert await complete() == (words, "length", 6)
    assert await complete(stop_token_ids=[ids[2]]) == (words[:2], "stop", 3)
    assert await complete(stop=[f" {words[3]} {words[4]}"]) == (words[:3], "stop", 5)
    worker.say([ids[:3], ids[3:5]])  # Several tokens in a step, then the end of the sequence.
    assert await complete(max_tokens=20) == (words[:5], "stop", 6)
    scored = (await client.post(COMPLETIONS, {"prompt": "one", "max_tokens": 6, "logprobs": 0})).data
    assert scored["choices"][0]["logprobs"]["token_logprobs"] == list(map(logprob_of, ids))
    await fleet.settled()


@pytest.mark.parametrize("name", TOKEN_ENGINES)
async def test_an_answer_that_the_engine_drops_goes_on_elsewhere(rig, name):
    fleet = await open_fleet(rig, name, "single", each=2, policy="round_robin")
    for worker in fleet.workers:
        worker.end_after(3)

    reply = await fleet.client.post(COMPLETIONS, {"prompt": "one", "max_tokens": 9, "stream": True})

    assert streamed_text(events_of(reply.raw)) == fleet.workers[0].expected("one", 9)
    await fleet.settled()


@pytest.mark.parametrize("name", TOKEN_ENGINES)
async def test_a_client_that_leaves_stops_the_engine(rig, name):
    fleet = await open_fleet(rig, name, "single")
    fleet["regular"].hold(after=2)
    _, writer = await fleet.client.open_raw(COMPLETIONS, {"prompt": "one", "stream": True})
    call = await fleet["regular"].called(sent=2)

    writer.close()

    await fleet.settled()
    assert call.aborted


@pytest.mark.parametrize(
    ("name", "flags", "fields", "named"),
    [
        ("sglang-grpc", {}, {"seed": 1, "temperature": 1}, "seed"),
        ("sglang-grpc", {"skip_tokenizer_init": True}, {"response_format": SCHEMA}, "json_schema"),
        ("tokenspeed-grpc", {}, {"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
        ("tokenspeed-grpc", {"enable_output_logprobs": False}, {"logprobs": True}, "logprobs"),
        ("tokenspeed-grpc", {"grammar_backend": "none"}, {"response_format": SCHEMA}, "json_schema"),
        ("tokenspeed-zmq", {}, {"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
        ("trtllm-grpc", {}, {"logit_bias": {"5": 1}}, "logit_bias"),
        ("mlx-grpc", {}, {"response_format": SCHEMA}, "json_schema"),
        ("mlx-grpc", {}, {"min_tokens": 2}, "min_tokens"),
    ],
)
async def test_what_an_engine_would_drop_is_refused(rig, name, flags, fields, named):
    fleet = await open_fleet(rig, name, "single", options={"server_args": flags})

    reply = await fleet.client.chat(**fields)

    assert (reply.status, named in reply.data["error"]["message"], fleet["regular"].calls) == (400, True, [])


@pytest.mark.parametrize(
    ("name", "schema_of"),
    [
        ("sglang-grpc", lambda request: request.sampling_params.json_schema),
        ("tokenspeed-grpc", lambda request: request.sampling_params.json_schema),
        ("trtllm-grpc", lambda request: request.guided_decoding.guide),
        ("vllm-zmq", lambda request: request.sampling_params.structured_outputs["json"]),
        ("tokenspeed-zmq", lambda request: request.sampling.json_schema),
    ],
)
async def test_a_schema_reaches_the_engine(rig, name, schema_of):
    fleet = await open_fleet(rig, name, "single")

    await fleet.client.chat(response_format=SCHEMA)

    assert schema_of(fleet["regular"].calls[0].request) == '{"type":"array"}'


async def test_sglang_is_told_what_its_wire_defaults_would_get_wrong(rig):
    fleet = await open_fleet(rig, "sglang-grpc", "single")

    await fleet.client.chat(logprobs=True)

    request = fleet["regular"].calls[0].request
    assert (request.sampling_params.temperature, request.logprob_start_len) == (1, -1)


async def test_tokenspeed_s_cumulative_chunks_become_deltas(rig):
    options = {"server_args": {"skip_tokenizer_init": True}}
    fleet = await open_fleet(rig, "tokenspeed-grpc", "single", options=options)

    reply = await fleet.client.post(COMPLETIONS, {"prompt": "one", "max_tokens": 5})

    assert reply.data["choices"][0]["text"] == fleet["regular"].expected("one", 5)


@pytest.mark.parametrize("name", ["sglang-grpc", "vllm-zmq"])
async def test_a_wrong_runtime_type_is_reported_and_not_believed(rig, name):
    worker, client = await rig.worker(**ENGINES[name]), await rig.gateway()

    await client.post("/workers", {"url": worker.url, "runtime_type": "tokenspeed", "model_id": "sim"})

    async def problem():
        return (await client.workers())[0].get("last_error")

    assert f"it answers as {worker.spec.runtime}" in await eventually(problem)


@pytest.mark.parametrize(
    "name", ["vllm-grpc", "tokenspeed-grpc", "sglang-http", "vllm-zmq", "tokenspeed-zmq"]
)
async def test_each_rank_is_a_worker(rig, name):
    worker = await rig.worker(**ENGINES[name], ranks=3)
    model = {"model_path": "sim", "tokenizer_path": str(worker.tokenizer.folder)}
    client = await rig.gateway(worker, wait=False, dp_aware=True, zmq_engine_count=3, **model)
    await client.until_statuses(*["ready"] * 3)
    prompts = [random_text(300, number) for number in range(6)]

    for prompt in prompts * 2:
        await client.post(COMPLETIONS, {"prompt": prompt, "max_tokens": 1})

    assert [each["url"] for each in await client.workers()] == [f"{worker.url}@{rank}" for rank in range(3)]
    ranks = [call.rank for call in worker.calls]
    assert (set(ranks), ranks[:6]) == ({0, 1, 2}, ranks[6:])


async def test_an_engine_s_secrets_stay_out_of_its_server_info(rig):
    flags = {"api_key": "hush", "dist_init_addr": "10.1.2.3:5", "chunked_prefill_size": 512}
    fleet = await open_fleet(rig, "sglang-grpc", "single", options={"server_args": flags})

    reply = await fleet.client.get("/get_server_info")

    assert reply.data["server_args"]["chunked_prefill_size"] == 512
    assert not any(secret in reply.raw for secret in ("hush", "10.1.2.3", "127.0.0.1"))
