import asyncio
import contextlib
import gc
import json
import socket
from dataclasses import replace

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from herder.core.errors import SetupError
from herder.sim.engine import EngineModel
from herder.sim.load.endpoint import Endpoint
from herder.sim.load.live import drive
from herder.sim.load.stats import UNANSWERED, Sample
from herder.sim.load.stream import StreamReader
from herder.sim.load.synthetic import Synthetic

BRIEF = Synthetic(engine=EngineModel(), duration=0.02, rate=200, prompt_tokens=20, output_tokens=3)
WORKLOAD = BRIEF.build(seed=0, workers=1)


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


ROLE = event(choices=[{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}], usage=None)
TOKEN = event(choices=[{"delta": {"content": "a"}}])
FINISH = event(choices=[{"delta": {}, "finish_reason": "length"}])
USAGE = event(
    choices=[],
    usage={"prompt_tokens": 24, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 6}},
)
DONE = b"data: [DONE]\n\n"
WHOLE = ROLE + b": ping\n\n" + TOKEN * 2 + FINISH + USAGE + DONE


@contextlib.asynccontextmanager
async def server(answer, models=("m",)):
    async def list_models(request):
        return web.json_response({"data": [{"id": model} for model in models]})

    app = web.Application()
    app.add_routes([web.get("/v1/models", list_models), web.post("/v1/{route:.*}", answer)])
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def replying(body, status=200, content_type="text/event-stream", seen=None):
    async def answer(request):
        if seen is not None:
            seen.append((request.path, request.headers.get("Authorization"), await request.json()))
        return web.Response(body=body, status=status, content_type=content_type)

    return answer


@given(st.lists(st.integers(0, len(WHOLE))), st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_reads_the_same_however_it_is_cut(cuts, newline):
    stream, sample = WHOLE.replace(b"\n", newline), Sample(0, 0)
    reader = StreamReader(sample)
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        reader.feed(stream[start:end], 1)
    reader.end()
    assert sample == Sample(0, 0, 1, prompt_tokens=24, cached_tokens=6, output_tokens=3)


@pytest.mark.parametrize(
    "choice", [{"text": "a"}, {"delta": {"reasoning_content": "a"}}, {"delta": {"content": "a"}}]
)
def test_the_first_token_is_the_first_output_and_chunks_stand_in_for_usage(choice):
    reader = StreamReader(sample := Sample(0, 0))
    for now, data in enumerate([ROLE, event(choices=[choice]), event(choices=[choice])]):
        reader.feed(data, now)
    assert (sample.first_token, sample.output_tokens, sample.cached_tokens) == (1, 2, None)


@pytest.mark.parametrize(
    ("api", "path"), [("chat", "/v1/chat/completions"), ("completions", "/v1/completions")]
)
async def test_requests_carry_the_model_key_and_lengths(api, path):
    async with server(replying(WHOLE, seen=(seen := []))) as url:
        summary = await drive(WORKLOAD, Endpoint(url, api, api_key="k"))
    assert summary.requests == len(seen) == len(list(WORKLOAD.sessions())) > 0
    assert (summary.failed, summary.hit_rate) == (0, 0.25)
    route, authorization, body = seen[0]
    prompt = body["messages"][0]["content"] if api == "chat" else body["prompt"]
    assert (route, authorization, len(prompt.split())) == (path, "Bearer k", 20)
    assert body.items() >= {"model": "m", "max_tokens": 3, "ignore_eos": True, "stream": True}.items()


async def cut_off(request):
    await (reply := web.StreamResponse()).prepare(request)
    await reply.write(TOKEN)
    request.transport.close()
    return reply


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (replying(TOKEN + DONE), "the stream ended without a finish reason"),
        (replying(TOKEN + event(error={"message": "gone"}) + FINISH), "error in the stream: gone"),
        (replying(event(choices=[{"finish_reason": "abort"}])), "the finish reason is abort"),
        (replying(b"data: {\n\n"), "an event is not a completion chunk"),
        (replying(b"{}", content_type="application/json"), "the reply is not a stream"),
        (replying(b'{"error": {"message": "busy"}}', 503), "HTTP 503: busy"),
        (cut_off, "the connection closed in the middle of the reply"),
    ],
)
async def test_a_broken_answer_is_an_error(answer, error):
    async with server(answer) as url:
        summary = await drive(WORKLOAD, Endpoint(url))
    assert summary.errors == {error: summary.requests}
    assert summary.ttft_ms is None


async def test_answers_after_the_end_are_waited_for_within_a_bound():
    async def slow(request):
        await asyncio.sleep(0.3)
        return await replying(WHOLE)(request)

    async def never(request):
        await asyncio.Event().wait()

    async with server(slow) as url:
        summary = await drive(WORKLOAD, Endpoint(url))
    assert summary.failed == 0
    assert summary.ttft_ms.p50 > 290
    async with server(never) as url:
        summary = await drive(WORKLOAD, Endpoint(url), drain=0.2)
    assert summary.errors == {UNANSWERED: summary.requests}


async def test_a_run_that_is_refused_throughout_stops_early():
    workload = replace(BRIEF, duration=200).build(seed=0, workers=1)
    async with server(replying(b'{"error": {"message": "Unknown parameter: ignore_eos"}}', 400)) as url:
        with pytest.raises(SetupError, match=r"refuses every request: HTTP 400.*--no-ignore-eos"):
            await drive(workload, Endpoint(url))


async def test_many_refusals_at_once_are_one_error(caplog):
    workload = replace(BRIEF, duration=200, rate=None, concurrency=64).build(seed=0, workers=1)
    async with server(replying(b"no such model", 404)) as url:
        with pytest.raises(SetupError, match="refuses every request"):
            await drive(workload, Endpoint(url))
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_the_model_must_be_plain_and_the_server_there():
    async with server(replying(WHOLE), models=("a", "b")) as url:
        with pytest.raises(SetupError, match="serves a, b; choose one with --model"):
            await drive(WORKLOAD, Endpoint(url))
        assert (await drive(WORKLOAD, Endpoint(url, model="b"))).failed == 0
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match=r"cannot reach http://127\.0\.0\.1"):
            await drive(WORKLOAD, Endpoint(f"127.0.0.1:{silent.getsockname()[1]}", model="b"))


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("gpu:8000", "http://gpu:8000/v1"),
        ("HTTP://gpu/v1/", "http://gpu/v1"),
        ("https://user:secret@gpu/team/v1/chat/completions?key=secret", "https://gpu/team/v1"),
        ("https://gpu/v1beta/openai/", "https://gpu/v1beta/openai"),
    ],
)
def test_urls_as_people_paste_them(url, address):
    assert Endpoint(url).address == address


@pytest.mark.parametrize("url", ["grpc://gpu:1", "http://", "gpu:port", "http://[::1"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(SetupError, match="URL"):
        Endpoint(url)
