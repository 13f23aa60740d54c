"""The same loop over Harmony, and over a worker that speaks only Chat."""

import json

import pytest

from tests.agent.rig import items, open_scene
from tests.agent.test_messages import ask, kinds, shop_of
from tests.formats.chat.rig import HARMONY, write_agent_model
from tests.server.responses.agent import text_of

pytestmark = pytest.mark.slow

CALLS = [("find_order", {"customer": "Ada"}), ("get_tracking", {"order": 7})]
ANALYSIS = "<|channel|>analysis<|message|>Check.<|end|><|start|>assistant<|channel|>"


async def chain_twice(scene, stream, script):
    script()
    response = await scene.create(stream=stream)
    assert [item["output"] for item in items(response)] == ["order 7 of Ada", "order 7 is in Brest"]
    assert text_of(response) == "In Brest."
    script()
    message = await ask(scene, stream, **shop_of(scene))
    step = ["mcp_tool_use", "mcp_tool_result"]
    assert [kind for kind in kinds(message) if kind != "thinking"] == [*step, *step, "text"]
    assert len(scene.shop.calls) == 4


@pytest.mark.parametrize("published", [False, True])
async def test_harmony(rig, tmp_path, request, stream, published):
    source = HARMONY + "{# <|constrain|><|return|> #}"
    if published:
        source = (request.getfixturevalue("shared_data") / "templates/openai-gpt-oss-120b.jinja").read_text()
    scene = await open_scene(rig, worker=await rig.worker(tokenizer=write_agent_model(tmp_path, source)))
    replies = [
        f"{ANALYSIS}commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(given)}<|call|>"
        for name, given in CALLS
    ]
    await chain_twice(
        scene, stream, lambda: scene.say(*replies, ANALYSIS + "final<|message|>In Brest.<|return|>")
    )
    assert scene.prompts[2].startswith(scene.prompts[1])
    assert scene.prompts[2].count("analysis<|message|>Check.") == 2
    assert ("<|start|>functions.get_tracking to=assistant" in scene.prompts[2]) == published


async def test_the_translate_lane(rig, stream):
    scene = await open_scene(rig, worker=await rig.worker("http"))

    def script():
        for name, arguments in CALLS:
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"index": 0, "id": "call_0", "type": "function", "function": function}
            scene.worker.say([{"tool_calls": [call]}], "tool_calls")
        scene.say("In Brest.")

    await chain_twice(scene, stream, script)
    for call in scene.worker.calls[2::3]:
        assert (call.path, call.request["tools"][0]["function"]["name"]) == (
            "/v1/chat/completions",
            "find_order",
        )
        *_, said, result = call.request["messages"]
        assert (result["tool_call_id"], result["content"]) == (
            said["tool_calls"][0]["id"],
            "order 7 is in Brest",
        )
