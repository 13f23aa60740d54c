import asyncio
import json

import pytest

from herder.sim.answer import embedding_of
from tests.server.rig import HELLO, events_of, streamed_text


async def test_the_sdk_chats_streaming_and_not(rig, protocol):
    worker = await rig.worker(protocol)
    chat = (await rig.gateway(worker)).openai.chat.completions

    whole = await chat.create(model="sim", messages=HELLO, max_tokens=7)
    stream = await chat.create(
        model="sim", messages=HELLO, max_tokens=7, stream=True, stream_options={"include_usage": True}
    )
    chunks = [chunk async for chunk in stream]

    expected = worker.expected(HELLO, 7)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == expected
    for usage in whole.usage, chunks[-1].usage:
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(worker.calls[0].prompt_ids), 7)


async def test_a_batch_with_n_numbers_its_choices_and_counts_each_prompt_once(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker)

    reply = await client.openai.completions.create(
        model="sim", prompt=["a b", "c d e"], n=2, seed=5, max_tokens=4
    )

    expected = [
        worker.expected(prompt, 4, seed=5 + sample) for prompt in ("a b", "c d e") for sample in (0, 1)
    ]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert reply.usage.prompt_tokens == sum(len(call.prompt_ids) for call in worker.calls) // 2
    assert reply.usage.completion_tokens == 16


async def test_a_stop_string_ends_the_choice_and_aborts_the_worker(rig):  # Field case 11
    worker = await rig.worker()
    client = await rig.gateway(worker)
    worker.say(["a;b|c", "more", "more"])
    worker.hold(after=1)

    choice = (await client.chat(stop=["|", ";"])).data["choices"][0]

    assert (choice["message"]["content"], choice["finish_reason"], choice["matched_stop"]) == (
        "a",
        "stop",
        ";",
    )
    await worker.idle()
    assert worker.calls[0].aborted


async def test_characters_split_across_tokens_stay_whole(rig):  # Field case 12
    worker = await rig.worker()
    client = await rig.gateway(worker)
    worker.say("값🧪鱻")

    assert streamed_text(events_of((await client.chat(stream=True)).raw)) == "값🧪鱻"
    assert len(worker.calls[0].sent) > 4


async def test_sampling_takes_the_callers_values_then_the_workers(rig):
    worker = await rig.worker(sampling_defaults={"temperature": 0.5, "top_p": 0.75, "top_k": 20})
    client = await rig.gateway(worker)

    await client.chat(
        top_p=1e-60, seed=2**62, logit_bias={"5": -3}, min_tokens=2, max_tokens=9, presence_penalty=1
    )

    sent = worker.calls[0].request.sampling_params
    assert (sent.temperature, sent.top_k, sent.min_tokens, sent.max_tokens) == (0.5, 20, 2, 9)
    assert 0 < sent.top_p < 1e-6, "the wire's 0 would mean 1"
    assert (dict(sent.logit_bias), sent.presence_penalty, sent.HasField("seed")) == ({5: -3}, 1, True)


async def test_response_format_becomes_the_engines_constraint(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker)
    schema = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}}

    await client.chat(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})
    await client.chat(response_format={"type": "json_object"})

    assert list(json.loads(worker.calls[0].request.sampling_params.json_schema)["properties"]) == ["z", "a"]
    assert worker.calls[1].request.sampling_params.json_object


async def test_logprobs_and_echo(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker)

    chat = await client.openai.chat.completions.create(
        model="sim", messages=HELLO, max_tokens=3, logprobs=True, top_logprobs=2
    )
    echo = await client.openai.completions.create(
        model="sim", prompt="a b c", max_tokens=0, echo=True, logprobs=1
    )

    entries = chat.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == chat.choices[0].message.content
    assert [len(entry.top_logprobs) for entry in entries] == [2, 2, 2]
    choice = echo.choices[0]
    assert (choice.text, choice.finish_reason, echo.usage.completion_tokens) == ("a b c", "length", 0)
    assert [value is None for value in choice.logprobs.token_logprobs[:2]] == [True, False]
    assert len(choice.logprobs.tokens) == echo.usage.prompt_tokens


async def test_usage_reports_cached_tokens(rig):  # Field case 22
    worker = await rig.worker()
    client = await rig.gateway(worker)
    worker.say("ok", cached_tokens=896)

    usage = (await client.openai.completions.create(model="sim", prompt=[300] * 1000)).usage

    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (1000, 896)


async def test_unknown_fields_reach_an_http_worker_unchanged(rig):  # Field case 14
    worker = await rig.worker("http")
    client = await rig.gateway(worker, model_alias=("nick=sim",))
    rest = (
        b'"messages":[{"role":"user","content":"a","x":1}],"return_token_ids":true,"future_knob":{"a":1.50}}'
    )

    await client.post("/v1/chat/completions", b'{"model":"sim", ' + rest)
    await client.post("/v1/chat/completions", b'{"model":"nick",' + rest)

    assert worker.calls[0].body == b'{"model":"sim", ' + rest
    assert worker.calls[1].body == b'{"model":"sim",' + rest


async def test_the_token_lane_counts_unknown_fields_and_refuses_what_it_cannot_honour(rig):  # Field case 14
    worker = await rig.worker()
    client = await rig.gateway(worker)

    honoured = await client.chat(return_token_ids=True, future_knob={"a": 1}, max_tokens=3)
    refused = await client.chat(bad_words=["x"])

    assert honoured.data["choices"][0]["token_ids"] == worker.calls[0].sent
    assert await client.metric("herder_unknown_fields_total") == 1
    assert (refused.status, refused.data["error"]["param"], len(worker.calls)) == (400, "bad_words", 1)


async def test_a_mixed_fleet_shares_the_load_and_sends_each_request_where_it_can_be_served(rig):
    grpc, http = await rig.worker("grpc"), await rig.worker("http")
    client = await rig.gateway(grpc, http)

    plain = [await client.chat(max_tokens=2) for _ in range(4)]
    assert (len(grpc.calls), len(http.calls)) == (2, 2)
    special = [await client.chat(max_tokens=2, bad_words=["x"]) for _ in range(4)]
    assert (len(grpc.calls), len(http.calls)) == (2, 6)
    await http.stop()
    without_http = [await client.chat(max_tokens=2) for _ in range(4)]

    assert {reply.status for reply in plain + special + without_http} == {200}
    assert (await client.chat(bad_words=["x"])).status == 503


async def test_generate(rig, protocol):
    worker = await rig.worker(protocol, runtime="sglang")
    client = await rig.gateway(worker)

    reply = await client.post("/generate", {"text": "a b", "sampling_params": {"max_new_tokens": 3}})

    result = reply.data[0] if isinstance(reply.data, list) else reply.data
    assert (result["text"], result["meta_info"]["completion_tokens"]) == (worker.expected("a b", 3), 3)


async def test_generate_is_translated_where_no_worker_has_it(rig):
    worker = await rig.worker("http", runtime="vllm")
    client = await rig.gateway(worker)

    served = await client.post("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 3}})
    reply = await client.post("/generate", {"text": "a", "return_logprob": True})

    assert (served.data["text"], served.data["output_ids"]) == (worker.expected("a", 3), worker.calls[0].sent)
    assert (reply.status, "/generate" in reply.data["error"]["message"]) == (400, True)


async def test_embeddings(rig, protocol):
    worker = await rig.worker(protocol, embedding_model=True)
    client = await rig.gateway(worker)

    reply = await client.openai.embeddings.create(model="sim", input=["a b", "c"])

    inputs = [worker.tokenizer.encode(text) for text in ("a b", "c")]
    assert [item.embedding for item in reply.data] == [embedding_of(ids) for ids in inputs]
    assert reply.usage.prompt_tokens == sum(map(len, inputs))


async def test_tokenize_and_detokenize(rig, protocol):
    worker = await rig.worker(protocol)
    settings = {"tokenizer_path": str(worker.tokenizer.folder)} if protocol == "http" else {}
    client = await rig.gateway(worker, **settings)

    tokens = (await client.post("/v1/tokenize", {"model": "sim", "prompt": "héllo there"})).data["tokens"]
    text = (await client.post("/v1/detokenize", {"model": "sim", "tokens": tokens})).data["text"]

    assert (tokens, text) == (list(worker.tokenizer.encode("héllo there")), "héllo there")


async def test_each_model_goes_to_its_own_workers_in_turn(rig):
    workers = [await rig.worker(model=model) for model in ("a", "a", "b")]
    client = await rig.gateway(*workers, policy="round_robin")

    for model in "abababab":
        await client.chat(model=model, max_tokens=1)

    assert [len(worker.calls) for worker in workers] == [2, 2, 4]
    assert [model.id async for model in client.openai.models.list()] == ["a", "b"]
    assert (await client.openai.models.retrieve("b")).id == "b"
    assert (await client.chat(model=None)).status == 400


async def test_an_adapter_goes_to_the_workers_that_list_it(rig):
    plain, adapted = await rig.worker("http"), await rig.worker("http", loras=["sql"])
    client = await rig.gateway(plain, adapted)

    for _ in range(4):
        await client.chat(model="sql", max_tokens=1)

    assert [call.request["model"] for call in adapted.calls] == ["sql"] * 4
    assert (await client.chat(model=None, max_tokens=1)).data["model"] == "sim"


@pytest.mark.parametrize("stream", [False, True])
async def test_replies_name_the_request_and_the_worker(rig, protocol, stream):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker)
    headers = {"X-Correlation-Id": "mine", "traceparent": "00-ab", "cookie": "secret"}

    named = await client.chat(headers, stream=stream)
    unnamed = await client.chat({"x-request-id": "two words"}, stream=stream)

    assert named.headers["x-request-id"] == worker.calls[0].headers["x-request-id"] == "mine"
    assert named.headers["x-smg-routed-worker-id"] == (await client.workers())[0]["id"]
    assert unnamed.headers["x-request-id"].startswith("chatcmpl-")
    assert (worker.calls[0].headers["traceparent"], "cookie" in worker.calls[0].headers) == ("00-ab", False)


async def test_an_http_1_0_client_gets_a_stream_without_chunks(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker)
    body = json.dumps({"messages": HELLO, "stream": True, "max_tokens": 3}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", int(client.url.rpartition(":")[2]))

    writer.write(b"POST /v1/chat/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
    head, _, events = (await reader.read()).decode().partition("\r\n\r\n")
    writer.close()

    assert "chunked" not in head
    assert events.startswith("data: ")
    assert streamed_text(events_of(events)) == worker.expected(HELLO, 3)


async def test_metrics_count_requests_and_tokens(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker)

    await client.chat(max_tokens=5)
    await client.chat(max_tokens=3, stream=True, stream_options={"include_usage": True})

    assert await client.metric("smg_router_requests_total", connection_mode=protocol, endpoint="chat") == 2
    assert await client.metric("smg_router_tokens_total", token_type="output", model="sim") == 8
    assert await client.metric("smg_router_request_duration_seconds_bucket", le="+Inf") == 2
    assert (
        await client.metric("smg_http_responses_total", path="/v1/chat/completions", status_code="200") == 2
    )
    assert await client.metric("smg_worker_health", worker=worker.url) == 1


async def test_a_malformed_call_in_the_history_is_repaired_and_counted(rig):  # Field case 6
    template = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}{{ c.function.arguments }}{% endfor %}"
    )
    worker = await rig.worker(chat_template=template + "{{ m.content or '' }}{% endfor %}")
    client = await rig.gateway(worker)
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "sr'}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "bad"},
    ]

    reply = await client.chat(messages=[*HELLO, *history, {"role": "user", "content": "try again"}])

    assert (reply.status, worker.calls[0].prompt) == (200, "hello{}badtry again")
    assert await client.metric("herder_repaired_tool_calls_total") == 1


@pytest.mark.parametrize(
    ("fields", "streams"),
    [
        ({}, False),
        ({"max_tokens": 17}, True),
        ({"stop": "never"}, True),
        ({"logprobs": True}, True),
        ({"messages": [{"role": "user", "content": "word " * 300}]}, True),
    ],
)
async def test_a_brief_answer_is_asked_for_in_one_message(rig, fields, streams):
    worker = await rig.worker("grpc")
    client, fields = await rig.gateway(worker), {"max_tokens": 16} | fields

    whole, streamed = await client.chat(**fields), await client.chat(stream=True, **fields)

    assert [call.request.stream for call in worker.calls] == [streams, True]
    assert whole.data["choices"][0]["message"]["content"] == streamed_text(events_of(streamed.raw))
    assert whole.data["usage"]["completion_tokens"] == fields["max_tokens"]
