"""HTTP workers that are simpler, or fail more oddly, than the usual engines."""

import asyncio
import codecs
import json

import pytest

from tests.server.rig import HELLO, events_of, streamed_text

DONE = b"data: [DONE]\n\n"


def chunk(text, **more):
    return (
        b"data: %b\n\n" % json.dumps({"choices": [{"index": 0, "delta": {"content": text}, **more}]}).encode()
    )


@pytest.fixture
async def served(rig):
    worker = await rig.worker("http")
    return worker, await rig.gateway(worker, retry_initial_backoff_ms=0)


@pytest.mark.parametrize(
    ("chunks", "content_type"),
    [
        ([chunk("a", finish_reason=None), chunk("b", finish_reason="stop")], "text/event-stream"),
        ([chunk("a"), chunk("b"), DONE], "text/event-stream"),
        ([chunk("a"), chunk("b", finish_reason="stop"), DONE.strip()], "text/plain"),
    ],
)
async def test_either_sign_of_an_end_is_enough(served, chunks, content_type):
    worker, client = served
    worker.say_raw(*chunks, content_type=content_type)

    events = events_of((await client.chat(stream=True)).raw)

    assert (streamed_text(events), events[2:]) == ("ab", ["[DONE]"])


@pytest.mark.parametrize(
    "last", [chunk("", finish_reason="abort"), b'data: {"error": {"message": "dead"}}\n\n']
)
async def test_a_failure_in_mid_stream_ends_in_one_error_and_counts_against_the_worker(served, last):
    worker, client = served
    worker.say_raw(chunk("a", finish_reason=None), last, DONE)
    hold = worker.hold(after=1)

    async with client.session.post(
        f"{client.url}/v1/chat/completions", json={"messages": HELLO, "stream": True}
    ) as reply:
        hold.release()
        events = events_of(await reply.text())

    assert ["error" in event for event in events] == [False] * (len(events) - 1) + [True]
    assert await client.metric("smg_worker_cb_outcomes_total", outcome="failure") == 1


async def test_a_whole_reply_that_the_worker_aborted_is_tried_again(served):
    worker, client = served
    worker.say_raw(b'{"choices": [{"finish_reason": "abort"}]}', content_type="application/json")

    assert (await client.chat(max_tokens=2)).data["choices"][0]["finish_reason"] == "length"


async def test_a_byte_order_mark_is_not_passed_on(served):
    worker, client = served
    body = json.dumps({"model": "sim", "messages": HELLO}).encode()

    await client.post("/v1/chat/completions", codecs.BOM_UTF8 + body)

    assert worker.calls[0].body == body


async def test_a_worker_that_has_dropped_the_model_is_passed_over(rig):
    first, second = await rig.worker("http"), await rig.worker("http")
    client = await rig.gateway(first, second, policy="passthrough")
    first.fail(404, "The model `sim` does not exist.")

    assert ((await client.chat()).status, len(second.calls)) == (200, 1)


@pytest.fixture
async def bare(rig):
    """A server that closes the connection after each reply, and has only the routes in `replies`."""
    replies = {"/health": b"200 OK\r\n\r\n", "/get_model_info": b'200 OK\r\n\r\n{"model_path": "sim"}'}

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0] or 0))
        writer.write(b"HTTP/1.0 " + replies.get(head.split()[1].decode(), b"404 No\r\n\r\n"))
        writer.close()

    server = await rig.stack.enter_async_context(await asyncio.start_server(serve, "127.0.0.1", 0))
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    return replies, await rig.gateway(url, retry_initial_backoff_ms=0, health_check_interval_secs=0.02)


@pytest.mark.parametrize(
    ("body", "status"), [(b'{"choices": []}', 200), (b'{"choices": [{"a": {}', 502), (b"", 502)]
)
async def test_a_reply_that_only_a_close_ends_must_be_whole(bare, body, status):
    replies, client = bare
    replies["/v1/chat/completions"] = b"200 OK\r\n\r\n" + body

    assert (await client.chat()).status == status


async def test_a_long_retry_after_goes_to_the_client(bare):
    replies, client = bare
    replies["/v1/chat/completions"] = b'429 Slow\r\nRetry-After: 30\r\n\r\n{"error": "Slow down"}'

    reply = await client.chat()

    assert (reply.status, reply.headers["retry-after"], reply.data["error"]["message"]) == (
        429,
        "30",
        "Slow down",
    )
    assert await client.metric("smg_worker_requests_total") == 1


async def test_a_failing_info_route_changes_nothing(bare):
    replies, client = bare
    replies["/get_model_info"] = b"503 Busy\r\n\r\n"

    checks = await client.metric("smg_worker_health_checks_total")
    while await client.metric("smg_worker_health_checks_total") < checks + 5:  # noqa: ASYNC110
        await asyncio.sleep(0.02)

    assert [(worker["model_id"], worker["status"]) for worker in await client.workers()] == [("sim", "ready")]


async def test_the_generation_probe_fails_unless_some_api_answers(bare):
    replies, client = bare
    assert (await client.get("/health_generate")).status == 503

    replies["/v1/embeddings"] = b"200 OK\r\n\r\n{}"

    assert (await client.get("/health_generate")).status == 200


async def test_a_generate_prompt_counts_once_however_many_choices_it_has(rig):
    worker = await rig.worker("http", runtime="sglang")
    client = await rig.gateway(worker)

    sampling = {"n": 3, "max_new_tokens": 2, "ignore_eos": True}
    reply = await client.post("/generate", {"input_ids": [[300] * 5, [301] * 7], "sampling_params": sampling})

    assert [result["meta_info"]["prompt_tokens"] for result in reply.data] == [5, 5, 5, 7, 7, 7]
    await client.until_metric("smg_router_tokens_total", 12, token_type="output")
    assert await client.metric("smg_router_tokens_total", token_type="input") == 5 + 7


@pytest.mark.parametrize(
    "body", [b"", b" \n", b"<html>Please sign in</html>", b'{"error": {"message": "x"}}']
)
async def test_a_200_that_is_no_answer_is_tried_again(served, body):
    worker, client = served
    worker.say_raw(body, content_type="application/json")

    reply = await client.chat(max_tokens=2)

    assert (len(worker.calls), reply.data["choices"][0]["finish_reason"]) == (2, "length")


@pytest.mark.parametrize("body", [b'\n\n{"choices": []}', b'{"error": null, "choices": []}'])
async def test_an_answer_may_open_oddly(served, body):
    worker, client = served
    worker.say_raw(body, content_type="application/json")

    assert (await client.chat()).raw == body.decode()


async def test_embeddings_may_be_bytes(bare):
    replies, client = bare
    head = b"200 OK\r\nContent-Type: application/octet-stream\r\nContent-Length: 4\r\n\r\n"
    replies["/v1/embeddings"] = head + b"\0\0\0?"

    reply = await client.post("/v1/embeddings", {"input": "a", "encoding_format": "bytes_only"})

    assert (reply.status, reply.raw) == (200, "\0\0\0?")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
async def test_an_error_under_a_200_keeps_its_cause(served, path, stream):
    worker, client = served
    error = {"message": "Insufficient credits", "code": 402}
    worker.say_raw(json.dumps({"error": error}).encode(), content_type="application/json")

    reply = await client.post(path, {"model": "sim", "messages": HELLO, "max_tokens": 2, "stream": stream})

    assert (reply.status, reply.data["error"]["message"]) == (402, "Insufficient credits")


@pytest.mark.parametrize("body", [b"", b"Redirecting to http://inside/"])
async def test_a_redirect_is_reported_with_its_own_status(bare, body):
    replies, client = bare
    replies["/v1/chat/completions"] = b"307 Moved\r\nLocation: /x\r\n\r\n" + body

    reply = await client.chat()

    assert (reply.status, reply.data["error"]["message"]) == (502, "The worker answered with status 307")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_translated_stream_is_read_to_its_end_which_needs_no_marker(served, stream):
    worker, client = served
    worker.say_raw(chunk("a", finish_reason="stop"), chunk("b", finish_reason="stop"))

    reply = await client.post("/v1/responses", {"model": "sim", "input": "x", "stream": stream})

    response = events_of(reply.raw)[-1]["response"] if stream else reply.data
    assert (response["status"], response["output"][0]["content"][0]["text"]) == ("completed", "ab")
