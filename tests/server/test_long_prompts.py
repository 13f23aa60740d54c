"""Prompts far beyond the context are refused early, and still counted whole where that is the answer."""

import re

import pytest

from tests.server.split.fleets import open_fleet

TEXT = "word " * 220_000
TURNS = [{"role": "user", "content": TEXT}]


@pytest.fixture
async def client(rig):
    workers = [await rig.worker(context_length=length) for length in (64, 128)]
    return await rig.gateway(*workers, history_backend="memory")


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/chat/completions", {"messages": TURNS}, "messages"),
        ("/v1/completions", {"prompt": TEXT, "stream": True}, "prompt"),
        ("/v1/embeddings", {"input": TEXT}, "input"),
    ],
    ids=["chat", "completions", "embeddings"],
)
async def test_the_refusal_gives_a_lower_bound(client, path, body, param):
    reply = await client.post(path, body)

    error = reply.data["error"]
    assert (reply.status, error["code"], error["param"]) == (400, "context_length_exceeded", param)
    assert re.search(r"length is 128 tokens, but the prompt has at least \d+ tokens$", error["message"])


async def test_split_workers_refuse_early_too(rig):
    fleet = await open_fleet(rig, "vllm-grpc", options={"context_length": 64})

    reply = await fleet.client.chat(messages=TURNS)

    assert "is 64 tokens, but the prompt has at least" in reply.data["error"]["message"]


async def test_ids_are_refused_with_their_number(client):
    reply = await client.post("/v1/completions", {"prompt": [300] * 300_000})

    assert reply.data["error"]["message"].endswith("is 128 tokens, but the prompt has 300000")


async def test_counting_stays_exact(client):
    refused = await client.post("/v1/messages", {"messages": TURNS, "max_tokens": 1})
    counted = await client.post("/v1/messages/count_tokens", {"messages": TURNS})

    message = refused.data["error"]["message"]
    least = int(re.fullmatch(r"prompt is too long: at least (\d+) tokens > 128 maximum", message)[1])
    assert 128 < least < 220_000 <= counted.data["input_tokens"]


async def test_truncation_still_drops_the_long_message(client):
    turns = [*TURNS, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Hello"}]

    reply = await client.post("/v1/responses", {"input": turns, "truncation": "auto"})

    assert reply.status == 200
