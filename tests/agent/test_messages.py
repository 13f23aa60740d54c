"""The tool loop through Anthropic's SDK."""

import anthropic
import pytest
from anthropic.types.beta import BetaMessage

from tests.agent.rig import FIND, REFUND, TRACK, configured_scene, open_scene
from tests.agent.test_hosted import FOUND, SEARCH, hosting
from tests.server.responses.agent import WEATHER
from tests.server.tool_model import call_text

pytestmark = pytest.mark.slow

USER = {"role": "user", "content": "hello"}
OWN_TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}


def shop_of(scene, *tools, **toolset):
    server = {"type": "url", "name": "shop", "url": scene.shop.url, "authorization_token": "token"}
    return {
        "mcp_servers": [server],
        "tools": [{"type": "mcp_toolset", "mcp_server_name": "shop", **toolset}, *tools],
    }


async def ask(scene, stream, *messages, **fields):
    fields = {"model": "sim", "max_tokens": 1000, "messages": [USER, *messages], **fields}
    if stream:
        async with scene.anthropic.beta.messages.stream(**fields) as events:
            message = await events.get_final_message()
    else:
        message = await scene.anthropic.beta.messages.create(**fields)
    return BetaMessage.model_validate(message.model_dump())


def said(message):
    return {"role": "assistant", "content": message.content}


def kinds(message):
    return [block.type for block in message.content]


async def test_a_conversation_with_chained_parallel_and_own_calls(scene, stream):  # Field case 17
    fields = shop_of(scene, OWN_TOOL)
    scene.say(
        "Looking." + FIND + call_text("fail"), TRACK, REFUND + call_text("weather", city="Brest"), "Wet."
    )
    first = await ask(scene, stream, **fields)
    use, result = "mcp_tool_use", "mcp_tool_result"
    assert kinds(first) == ["text", use, use, result, result, use, result, "tool_use", use, result]
    assert (first.content[1].server_name, first.content[1].input) == ("shop", {"customer": "Ada"})
    assert (first.content[3].tool_use_id, first.content[3].content[0].text) == (
        first.content[1].id,
        "order 7 of Ada",
    )
    assert (first.content[4].is_error, first.stop_reason) == (True, "tool_use")
    assert first.usage.output_tokens == sum(len(call.sent) for call in scene.worker.calls)
    assert scene.shop.headers[-1]["authorization"] == "Bearer token"

    rain = {"type": "tool_result", "tool_use_id": first.content[7].id, "content": "rain"}
    second = await ask(scene, stream, said(first), {"role": "user", "content": [rain]}, **fields)
    assert (second.content[0].text, second.stop_reason, len(scene.shop.calls)) == ("Wet.", "end_turn", 3)
    assert scene.prompts[3].startswith(scene.prompts[2])
    assert "tool\nrain<|im_end|>\n<|im_start|>tool\nrefunded" in scene.prompts[3]


async def test_a_cut_off_call_never_runs(scene, stream):  # Field case 3
    scene.worker.say(REFUND[:-14], "length")
    assert (await ask(scene, stream, **shop_of(scene))).stop_reason == "max_tokens"
    assert scene.shop.calls == []


async def test_a_paused_turn_goes_on_when_it_is_sent_back(rig, stream):
    scene = await open_scene(rig, mcp_max_turns=2)
    scene.say(FIND, TRACK, "Done.")
    first = await ask(scene, stream, **shop_of(scene))
    assert (first.stop_reason, len(scene.shop.calls)) == ("pause_turn", 1)
    assert (await ask(scene, stream, said(first), **shop_of(scene))).stop_reason == "end_turn"
    assert scene.prompts[2] == scene.prompts[1]


async def test_toolsets_choose_tools_and_are_counted(scene):
    only = shop_of(scene, default_config={"enabled": False}, configs={"refund": {"enabled": True}})
    scene.say(REFUND, "Done.", "Done.")
    await ask(scene, False, **only, tool_choice={"type": "tool", "name": "refund"})
    await ask(scene, False, **shop_of(scene, configs={"refund": {"enabled": False}}))
    offered = [("refund" in prompt, "find_order" in prompt) for prompt in scene.prompts[::2]]
    assert offered == [(True, False), (False, True)]
    counted = await scene.anthropic.beta.messages.count_tokens(model="sim", messages=[USER], **only)
    assert counted.input_tokens == len(scene.worker.calls[0].prompt_ids)
    with pytest.raises(anthropic.BadRequestError, match="no server named 'shop'"):
        await ask(scene, False, tools=only["tools"])


async def test_web_search_is_a_server_tool(rig, tmp_path, stream):
    scene = await configured_scene(rig, tmp_path, hosting("web_search_preview"))
    tools = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]
    scene.say(SEARCH, SEARCH, "Done.", "Yes.")
    first = await ask(scene, stream, tools=tools)
    assert kinds(first) == ["server_tool_use", "web_search_tool_result"] * 2 + ["text"]
    assert first.content[1].content[0].url == "https://example.org/tides"
    assert (first.content[3].content.error_code, len(scene.shop.calls)) == ("max_uses_exceeded", 1)
    await ask(scene, stream, said(first), USER, tools=tools)
    assert scene.prompts[3].startswith(scene.prompts[1])
    with pytest.raises(anthropic.BadRequestError, match="code_execution_20250825"):
        await ask(scene, stream, tools=[{"type": "code_execution_20250825", "name": "code_execution"}])


async def test_code_execution_is_a_server_tool(rig, tmp_path):
    scene = await configured_scene(rig, tmp_path, hosting("code_interpreter"))
    tools = [{"type": "code_execution_20250825", "name": "code_execution"}]
    scene.say(SEARCH, "Done.", "Yes.")
    first = await ask(scene, False, tools=tools)
    assert (first.content[0].name, first.content[1].content.stdout) == ("code_execution", FOUND)
    await ask(scene, False, said(first), USER, tools=tools)
    assert scene.prompts[2].startswith(scene.prompts[1])
