"""The official SDK as the client."""

import openai
import pydantic
import pytest

from tests.server.responses.agent import WEATHER, start
from tests.server.tool_model import call_text

pytestmark = pytest.mark.slow


class Forecast(pydantic.BaseModel):
    city: str


@pytest.mark.parametrize("state", ["previous_response_id", "conversation", "replay"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_conversation(rig, state, stream):
    worker, client = await start(rig)
    sdk = client.openai
    worker.say(
        "<think>\nboth\n</think>\n\n" + call_text("weather", city="Oslo") + call_text("weather", city="Rome")
    )
    worker.say("Checking.\n" + call_text("weather", city="Lima"))
    worker.say("Go to Rome.")
    kept = {"conversation": (await sdk.conversations.create()).id} if state == "conversation" else {}
    items = [{"role": "user", "content": "Where is it warm?"}]

    for _ in range(3):
        fields = {"model": "sim", "input": items, "tools": [WEATHER], "store": state != "replay", **kept}
        if stream:
            async with sdk.responses.stream(**fields) as events:
                response = await events.get_final_response()
        else:
            response = await sdk.responses.create(**fields)
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": f"{call.arguments} is mild"}
            for call in response.output
            if call.type == "function_call"
        ]
        items = [*items, *response.output, *results] if state == "replay" else results
        if state == "previous_response_id":
            kept = {state: response.id}

    prompts = [call.prompt for call in worker.calls]
    assert (response.output_text, prompts[2].count("is mild"), "both" in prompts[2]) == (
        "Go to Rome.",
        3,
        True,
    )
    assert prompts[2].startswith(prompts[1])
    assert prompts[1].startswith(prompts[0])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_conversation_over_a_worker_that_speaks_chat(rig, stream):
    worker = await rig.worker("http")
    responses = (await rig.gateway(worker, history_backend="memory")).openai.responses
    function = {"name": "repo__weather", "arguments": '{"city":"Oslo"}'}
    worker.say(
        [{"tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": function}]}], "tool_calls"
    )
    worker.say("Cold.")
    tools = [{"type": "namespace", "name": "repo", "description": "d", "tools": [WEATHER]}]

    async def ask(**fields):
        if not stream:
            return await responses.create(model="sim", tools=tools, **fields)
        async with responses.stream(model="sim", tools=tools, **fields) as events:
            return await events.get_final_response()

    first = await ask(input="Weather?")
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "-3"}
    second = await ask(input=[result], previous_response_id=first.id)

    _, said, answered = worker.calls[1].request["messages"]
    assert (call.namespace, call.name, second.output_text) == ("repo", "weather", "Cold.")
    assert (said["tool_calls"][0]["function"], answered["tool_call_id"]) == (function, call.call_id)


async def test_parsing_an_answer_and_a_strict_call(rig):
    worker, client = await start(rig)
    worker.say('{"city": "Oslo"}')
    worker.say(call_text("Forecast", city="Rome"))

    answer = await client.openai.responses.parse(model="sim", input="a", text_format=Forecast)
    called = await client.openai.responses.parse(
        model="sim", input="a", tools=[openai.pydantic_function_tool(Forecast)]
    )

    assert (answer.output_parsed, called.output[0].parsed_arguments) == (
        Forecast(city="Oslo"),
        Forecast(city="Rome"),
    )
    assert '"city"' in worker.calls[0].request.sampling_params.json_schema


async def test_retrieving_resuming_cancelling_and_deleting(rig):
    worker, client = await start(rig)
    responses = client.openai.responses
    worker.say("one two three")
    done = await responses.create(model="sim", input="a", background=True)

    async with responses.stream(response_id=done.id, starting_after=4) as events:
        numbers = [event.sequence_number async for event in events]
        assert (await events.get_final_response()).output_text == "one two three"
    worker.hold()
    running = await responses.create(
        model="sim", input=[{"role": "user", "content": "b"}] * 3, background=True
    )

    assert numbers[0] == 5
    assert (
        (await responses.cancel(running.id)).status
        == (await responses.retrieve(running.id)).status
        == "cancelled"
    )
    assert len([item async for item in responses.input_items.list(running.id, limit=2)]) == 3
    counted = await responses.input_tokens.count(model="sim", input="a")
    assert counted.input_tokens == len(worker.calls[0].prompt_ids)
    await responses.delete(done.id)
    with pytest.raises(openai.NotFoundError):
        await responses.retrieve(done.id)


async def test_conversations(rig):
    _, client = await start(rig)
    conversations = client.openai.conversations
    made = await conversations.create(metadata={"topic": "a"}, items=[{"role": "user", "content": "one"}])

    updated = await conversations.update(made.id, metadata={"topic": "b"})
    added = await conversations.items.create(
        made.id, items=[{"role": "user", "content": t} for t in ("two", "three")]
    )
    second = await conversations.items.retrieve(added.first_id, conversation_id=made.id)
    assert await conversations.items.delete(second.id, conversation_id=made.id) == updated
    left = [item.content[0].text async for item in conversations.items.list(made.id, limit=1)]

    assert (made.metadata, (await conversations.retrieve(made.id)).metadata) == (
        {"topic": "a"},
        {"topic": "b"},
    )
    assert (second.content[0].text, left) == ("two", ["three", "one"])
    assert (await conversations.delete(made.id)).deleted
    with pytest.raises(openai.NotFoundError):
        await conversations.retrieve(made.id)
