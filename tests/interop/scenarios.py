"""What must hold with vLLM behind the gateway. Run against the real engine, and against its recordings."""

import json

import openai
import pytest

from tests.server.rig import eventually

MODEL = "SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
"""What `transformers` generates greedily; `tests/interop/test_vllm.py` checks that."""
PROMPT_TOKENS = 37
GREEDY = {"model": MODEL, "messages": QUESTION, "temperature": 0}


async def chat(client):
    reply = await client.openai.chat.completions.create(**GREEDY, max_tokens=7)

    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (ANSWER, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (PROMPT_TOKENS, 7)


async def streamed_chat(client):
    stream = await client.openai.chat.completions.create(
        **GREEDY, max_tokens=7, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]

    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert (chunks[-1].choices[0].finish_reason, last.usage.completion_tokens) == ("length", 7)


async def end_of_sequence(client):
    reply = await client.openai.chat.completions.create(**GREEDY, logit_bias={"2": 100})

    choice = reply.choices[0]
    assert (choice.message.content or "", choice.finish_reason, reply.usage.completion_tokens) == (
        "",
        "stop",
        1,
    )


async def stop_string(client):
    reply = await client.openai.chat.completions.create(**GREEDY, max_tokens=30, stop=["ance is"])

    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("The capital of Fr", "stop")


async def several_choices(client):
    reply = await client.openai.chat.completions.create(
        **GREEDY | {"temperature": 2}, n=3, seed=7, max_tokens=6
    )

    assert len({choice.message.content for choice in reply.choices}) == 3
    assert reply.usage.prompt_tokens == PROMPT_TOKENS


async def logprobs(client):
    reply = await client.openai.chat.completions.create(**GREEDY, max_tokens=7, logprobs=True, top_logprobs=3)

    entries = reply.choices[0].logprobs.content
    assert "".join(entry.token for entry in entries) == ANSWER
    for entry in entries:
        values = [each.logprob for each in entry.top_logprobs]
        assert (len(values), values[0], values) == (3, entry.logprob, sorted(values, reverse=True))


async def echoed_batch(client):
    prompts = ["One, two, three,", "Red, green and"]
    reply = await client.openai.completions.create(
        model=MODEL, prompt=prompts, temperature=0, max_tokens=1, echo=True, logprobs=1
    )

    assert [choice.text for choice in reply.choices] == ["One, two, three, four", "Red, green and blue"]
    for choice in reply.choices:
        first, *rest = choice.logprobs.token_logprobs
        assert (first, max(rest) < 0, "".join(choice.logprobs.tokens)) == (None, True, choice.text)


async def json_schema(client):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}

    reply = await client.openai.chat.completions.create(
        **GREEDY, max_tokens=40, response_format=response_format
    )

    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


async def cached_tokens(client):
    request = {"model": MODEL, "prompt": "A sheep, a goat. " * 20, "temperature": 0, "max_tokens": 1}

    await client.openai.completions.create(**request)
    reply = await client.openai.completions.create(**request)

    assert 64 <= reply.usage.prompt_tokens_details.cached_tokens < reply.usage.prompt_tokens


async def too_long(client):
    with pytest.raises(openai.BadRequestError, match="2048") as failure:
        await client.openai.completions.create(model=MODEL, prompt=[300] * 2100)

    assert failure.value.code == "context_length_exceeded"


async def refused_by_the_engine(client):
    reply = await client.chat(model=MODEL, structured_outputs={"regex": "(unclosed"})

    assert reply.status == 400, reply.raw
    assert (await client.workers())[0]["circuit_breaker"] == "closed"


async def description(client):
    async def reports_load():
        return (await client.get("/get_loads")).data["dp_rank_count"] == 1

    (worker,) = await client.workers()

    assert (worker["model_id"], worker["runtime_type"], worker["is_healthy"]) == (MODEL, "vllm", True)
    await eventually(reports_load)


SCENARIOS = [
    *(chat, streamed_chat, end_of_sequence, stop_string, several_choices, logprobs, echoed_batch),
    *(json_schema, cached_tokens, too_long, refused_by_the_engine, description),
]
