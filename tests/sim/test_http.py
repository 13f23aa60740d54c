import asyncio
import json
import ssl

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from herder.sim.answer import embedding_of, logprob_of
from herder.sim.worker import SimWorker

MESSAGES = [{"role": "user", "content": "A question that is long enough to fill a block."}]
CHAT = {"model": "sim", "messages": MESSAGES}
PATH = "/v1/chat/completions"


@pytest.fixture
async def worker():
    async with SimWorker("http", loras=["tuned"]) as worker:
        yield worker


@pytest.fixture
async def sdk(worker):
    async with openai.AsyncOpenAI(base_url=f"{worker.url}/v1", api_key="any", max_retries=0) as client:
        yield client


@pytest.fixture
async def http(worker):
    async with aiohttp.ClientSession(worker.url) as session:
        yield session


def events_of(body):
    return [line[6:] for line in body.decode().split("\n\n") if line]


async def test_chat_streamed_and_whole(worker, sdk):
    stream = await sdk.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
    *chunks, last = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == worker.expected(MESSAGES)
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert (last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == (17, 0)

    whole = await sdk.chat.completions.create(
        **CHAT, n=2, seed=3, max_tokens=4, logprobs=True, top_logprobs=2
    )
    assert [each.message.content for each in whole.choices] == [
        worker.expected(MESSAGES, 4, seed=s) for s in (3, 4)
    ]
    assert whole.usage.prompt_tokens_details.cached_tokens == (whole.usage.prompt_tokens - 1) // 16 * 16
    first = whole.choices[0].logprobs.content[0]
    assert (first.logprob, len(first.top_logprobs)) == (logprob_of(worker.calls[1].sent[0]), 2)
    assert worker.calls[1].request["seed"] == 3
    assert worker.calls[1].headers["authorization"] == "Bearer any"
    assert worker.calls[1].prompt.endswith("block.<|im_end|>\n<|im_start|>assistant\n")


async def test_scripted_deltas_add_up_to_a_message(worker, sdk):
    call = {"index": 0, "id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a"'}}
    rest = {"index": 0, "function": {"arguments": ":1}"}}
    deltas = [{"reasoning": "h"}, {"reasoning": "m"}, {"tool_calls": [call]}, {"tool_calls": [rest]}]
    worker.say(deltas, "tool_calls", times=2)
    async with sdk.chat.completions.stream(**CHAT) as stream:
        streamed = await stream.get_final_completion()
    for reply in (streamed, await sdk.chat.completions.create(**CHAT)):
        (choice,) = reply.choices
        assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "hm")
        assert choice.message.tool_calls[0].function.arguments == '{"a":1}'


async def test_completions_take_batches_and_echo(worker, http):
    body = {"prompt": ["a", "b c"], "max_tokens": 2, "echo": True, "logprobs": 1}
    choices = (await (await http.post("/v1/completions", json=body)).json())["choices"]
    assert [each["text"] for each in choices] == [text + worker.expected(text, 2) for text in body["prompt"]]
    assert choices[0]["logprobs"]["text_offset"] == [0, 1, 6]
    assert choices[0]["logprobs"]["token_logprobs"][0] is None


async def test_generate_streams_the_text_so_far(worker, http):
    body = {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 2}}
    *events, done = events_of(await (await http.post("/generate", json=body | {"stream": True})).read())
    assert [json.loads(event)["text"] for event in events] == [worker.expected([1, 2], n) for n in (1, 2)]
    whole = await (await http.post("/generate", json=body)).json()
    assert (whole["meta_info"]["finish_reason"], done) == ({"type": "length", "length": 2}, "[DONE]")


async def test_embeddings_and_models(worker, sdk):
    reply = await sdk.embeddings.create(model="tuned", input=["a", "b"])
    assert [each.embedding for each in reply.data] == [embedding_of(worker.tokenizer.encode(t)) for t in "ab"]
    assert [(model.id, model.parent) async for model in sdk.models.list()] == [
        ("sim", None),
        ("tuned", "sim"),
    ]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "truncated"),
        ("[]", 400, "object"),
        ("{}", 400, "messages"),
        (json.dumps(CHAT | {"model": "other"}), 404, "other"),
        (json.dumps(CHAT | {"max_tokens": "many"}), 400, "many"),
        (json.dumps(CHAT | {"max_tokens": 32768}), 400, "maximum context length is 32768"),
        (json.dumps(CHAT | {"stop": [""]}), 400, "empty string"),
        (json.dumps(CHAT | {"logprobs": True, "top_logprobs": 10**9}), 400, "logprobs"),
        (json.dumps(CHAT | {"n": 0}), 400, "n must"),
    ],
)
async def test_bad_requests_name_their_cause(worker, http, body, status, cause):
    response = await http.post(PATH, data=body)
    assert (response.status, worker.running) == (status, 0)
    assert cause in (await response.json())["error"]["message"]


async def test_statuses_and_raw_replies(worker, http):
    worker.fail("UNAVAILABLE", times=2)
    worker.say_raw(b"data: 1", b"\n\n")
    assert [(await http.post(PATH, json=CHAT)).status for _ in range(2)] == [503, 503]
    assert await (await http.post(PATH, json=CHAT)).read() == b"data: 1\n\n"


async def test_streams_that_break(worker, http):
    worker.end_after(2)
    worker.fail(500, "Lost", after=2)
    worker.die_after(2)
    ended, failed = [
        events_of(await (await http.post(PATH, json=CHAT | {"stream": True})).read()) for _ in "12"
    ]
    assert [json.loads(event)["choices"][0]["finish_reason"] for event in ended] == [None] * 3
    assert (json.loads(failed[3])["error"]["message"], failed[4:]) == ("Lost", ["[DONE]"])
    with pytest.raises(aiohttp.ClientPayloadError):
        await (await http.post(PATH, json=CHAT | {"stream": True})).read()
    assert [(call.outcome, len(call.sent)) for call in worker.calls] == [("failed", 2)] * 3


async def test_a_withheld_head_comes_on_release(worker, http):
    worker.hold(head=True)
    pending = asyncio.ensure_future(http.post(PATH, json=CHAT | {"stream": True}))
    await worker.called()
    assert not (await asyncio.wait([pending], timeout=0.05))[0]
    (running, *_) = text_string_to_metric_families(await (await http.get("/metrics")).text())
    assert (running.name, running.samples[0].value) == ("vllm:num_requests_running", 1)
    worker.release()
    assert events_of(await (await pending).read())[-1] == "[DONE]"


async def test_a_client_that_leaves_aborts_the_call(worker, http):
    worker.hold()
    response = await http.post(PATH, json=CHAT | {"stream": True, "max_tokens": 10_000})
    response.close()
    await worker.idle()
    assert (worker.calls[0].aborted, worker.calls[0].sent, worker.engine.running) == (True, [], 0)


async def test_stopping_cuts_streams_and_starting_heals(worker, http):
    worker.hold(after=1)
    response = await http.post(PATH, json=CHAT | {"stream": True})
    worker.healthy = False
    assert (await http.get("/health")).status == 503
    await worker.stop()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
    with pytest.raises(aiohttp.ClientConnectionError):
        await http.get("/health")
    await worker.start()
    assert (await http.get("/health")).status == 200


async def test_tls_a_key_and_sglang_loads(certificate):
    authority, tls = certificate
    trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    async with (
        SimWorker("http", tls=tls, api_key="k", runtime="sglang") as worker,
        aiohttp.ClientSession(worker.url, connector=aiohttp.TCPConnector(ssl=trust)) as http,
    ):
        assert worker.url.startswith("https://")
        assert [(await http.get(path)).status for path in ("/health", "/v1/loads", "/metrics")] == [
            200,
            401,
            404,
        ]
        loads = await (await http.get("/v1/loads", headers={"Authorization": "Bearer k"})).json()
        assert loads["loads"][0]["max_total_num_tokens"] == 4096 * 16
