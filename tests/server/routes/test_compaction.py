from functools import partial

import openai
import pytest

from tests.server.responses.agent import WEATHER, start
from tests.server.tool_model import call_text

# The SDK types the user's messages in a compaction's output as the assistant's.
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")

HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Find the depot."},
    {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c1", "output": "a very long listing"},
    {"role": "assistant", "content": "It is on pier nine."},
]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_another_gateway_continues_from_the_output_with_nothing_stored(rig, protocol):
    worker = await rig.worker(protocol)
    one, other = await rig.gateway(worker), await rig.gateway(worker, history_backend="none")
    worker.say("Depot: pier 9.")

    compacted = await one.openai.responses.compact(model="sim", input=HISTORY)
    again = [*compacted.output, {"role": "user", "content": "Go there."}]
    await other.openai.responses.create(model="sim", input=again, store=False)

    before, after = (call.prompt for call in worker.calls)
    assert [item.type for item in compacted.output] == ["message", "message", "compaction"]
    assert compacted.usage.input_tokens == len(worker.calls[0].prompt_ids)
    assert ("long listing" in before, "long listing" in after, "pier nine" in after) == (True, False, False)
    said = ["Be brief.", "Find the depot.", "Depot: pier 9.", "Go there."]
    assert sorted(said, key=after.index) == said
    assert after.count("user\n") == 1


async def test_a_stored_history_is_compacted_and_long_messages_are_left_to_the_summary(rig):
    worker = await rig.worker()
    responses = (await rig.gateway(worker)).openai.responses
    first = await responses.create(model="sim", input="word " * 4000, max_output_tokens=1)
    worker.say("Many words.")
    compacted = await responses.compact(model="sim", input="And now?", previous_response_id=first.id)
    second = await responses.create(model="sim", input=compacted.output, max_output_tokens=1)
    worker.say("Shorter.")

    twice = await responses.compact(model="sim", previous_response_id=second.id)

    assert [item.content[0].text for item in twice.output[:-1]] == ["And now?"]
    assert ["word word" in call.prompt for call in worker.calls] == [True, True, False, False]
    assert "Many words." in worker.calls[-1].prompt


async def test_no_half_summary_and_no_foreign_item_is_taken(rig):
    worker = await rig.worker()
    responses = (await rig.gateway(worker)).openai.responses

    worker.say("The depot is", "length")
    with pytest.raises(openai.InternalServerError, match="did not finish its summary"):
        await responses.compact(model="sim", input=HISTORY)
    worker.say(" ")
    with pytest.raises(openai.InternalServerError, match="wrote no summary"):
        await responses.compact(model="sim", input=HISTORY)
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].encrypted_content.*another service"):
        await responses.create(model="sim", input=[{"type": "compaction", "encrypted_content": "gAAAA"}])
    with pytest.raises(openai.BadRequestError, match="'stream'"):
        await responses.compact(model="sim", input=HISTORY, extra_body={"stream": True})


@pytest.mark.parametrize("preamble", ["", "Let me look."])
async def test_a_tool_call_is_no_summary(rig, preamble):
    worker, client = await start(rig)
    compact = partial(client.openai.responses.compact, model="sim", input=HISTORY, tools=[WEATHER])
    call = preamble + call_text("weather", city="Oslo")
    for reply in (call, "Depot: pier 9.", "Fine.", call, call):
        worker.say(reply)

    compacted = await compact()
    await client.openai.responses.create(model="sim", input=compacted.output)

    first, second, after = worker.calls
    assert second.prompt.startswith(first.prompt)
    assert compacted.usage.input_tokens == len(first.prompt_ids) + len(second.prompt_ids)
    assert ("Depot: pier 9." in after.prompt, "Oslo" in after.prompt) == (True, False)
    with pytest.raises(openai.InternalServerError, match="called a tool"):
        await compact()
