"""Routing, seen from outside."""

import asyncio
import threading
from collections import Counter

import pytest

from herder.formats.template_format import TemplateFormat
from herder.sim.vocabulary import random_text
from tests.server.rig import HELLO, events_of, eventually, streamed_text


def request_for(api, turns):
    if api == "/v1/chat/completions":
        roles = ["system", *["user", "assistant"] * len(turns)]
        return {
            "messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)],
            "max_tokens": 2,
        }
    if api == "/generate":
        return {"text": "".join(turns), "sampling_params": {"max_new_tokens": 2}}
    return {"prompt": "".join(turns), "max_tokens": 2}


@pytest.mark.parametrize(("protocol", "kv_events"), [("grpc", True), ("grpc", False), ("http", False)])
async def test_conversations_spread_out_and_each_stays_put(rig, protocol, kv_events):  # Field case 28
    workers = [await rig.worker(protocol, kv_events=kv_events, runtime="sglang") for _ in range(4)]
    client = await rig.gateway(*workers)

    for api in "/v1/chat/completions", "/v1/completions", "/generate":
        conversations = [[random_text(200, api), random_text(600, f"{api}{number}")] for number in range(8)]
        homes = [set() for _ in conversations]
        for turn in range(5):
            for turns, home in zip(conversations, homes, strict=True):
                home.add((await client.post(api, request_for(api, turns))).headers["x-smg-routed-worker-id"])
                turns += [random_text(20, turn), random_text(30, turns[1][:40] + str(turn))]

        assert [len(home) for home in homes] == [1] * 8, api
        shares = Counter(home.pop() for home in homes)
        assert (len(shares), max(shares.values()) <= 3) == (4, True), api


@pytest.mark.parametrize("fault", ["restart_engine", "skip_kv_events"])
async def test_a_restarted_engine_is_not_credited_with_its_old_blocks(rig, fault):  # Field case 29
    workers = [await rig.worker(kv_events=True) for _ in range(2)]
    client = await rig.gateway(*workers)
    await eventually(lambda: all(worker.kv_subscribers for worker in workers))

    async def expected_hit(text, name):
        await client.post(
            "/v1/completions", {"prompt": text, "max_tokens": 1}, headers={"x-request-id": name}
        )
        return (await client.get(f"/routing/requests/{name}")).data["expected_cached_tokens"]

    old = random_text(320, "old")
    for number in range(6):
        await expected_hit(old + random_text(32, number), "warm")
    assert await expected_hit(old + " x", "before") == 320

    for worker in workers:
        getattr(worker, fault)()
    seen = [len(worker.calls) for worker in workers]
    for number in range(100):
        await expected_hit(random_text(64, f"new {number}"), "new")
        if all(len(worker.calls) > count + 1 for worker, count in zip(workers, seen, strict=True)):
            break

    assert await expected_hit(old + " y", "after") == 0


async def test_a_miss_is_explained_without_the_prompt(rig):
    client = await rig.gateway(await rig.worker(kv_events=True), await rig.worker(kv_events=True))
    turns = [random_text(100, number) for number in range(6)]

    await client.post("/v1/chat/completions", request_for("/v1/chat/completions", turns))
    turns[2] = random_text(100, "edited")
    edited = await client.post("/v1/chat/completions", request_for("/v1/chat/completions", turns))

    explained = await client.get(f"/routing/requests/{edited.headers['x-request-id']}")
    assert explained.data["worker_id"] == edited.headers["x-smg-routed-worker-id"]
    assert (
        explained.data["cached_tokens"] == edited.data["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    )
    assert (explained.data["reason"], explained.data["changed_at"]["index"]) == ("changed", 2)
    assert explained.data["decode"] is None
    assert turns[0][:20] not in explained.raw
    assert len((await client.get("/routing/requests?limit=1")).data["requests"]) == 1
    assert await client.metric("herder_cache_misses_total", reason="changed") == 1
    assert (await client.get("/routing/requests/none")).status == 404


async def test_long_prompts_are_tokenized_while_everything_else_goes_on(rig, monkeypatch):  # Field case 27
    worker = await rig.worker(context_length=300_000)
    client = await rig.gateway(worker)
    render, started, finish = TemplateFormat.render, threading.Event(), threading.Event()

    def endless_render(self, request, *rest):
        if request.prompts:
            started.set()
            assert finish.wait(60)
        return render(self, request, *rest)

    monkeypatch.setattr(TemplateFormat, "render", endless_render)
    body = {"prompt": random_text(200_000), "max_tokens": 1}
    long_ones = asyncio.gather(*(client.post("/v1/completions", body) for _ in range(8)))
    await eventually(started.is_set)

    health, steady = await client.get("/health"), await client.chat(stream=True, max_tokens=20)
    finish.set()

    assert (health.status, streamed_text(events_of(steady.raw))) == (200, worker.expected(HELLO, 20))
    assert [reply.data["usage"]["prompt_tokens"] for reply in await long_ones] == [200_000] * 8
