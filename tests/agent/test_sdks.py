"""Whole conversations through the official SDKs."""

import asyncio

import anthropic
import openai
import pytest

from tests.agent.rig import FIND, REFUND, TRACK, open_scene, write_config
from tests.agent.test_messages import ask
from tests.agent.test_servers import PROGRAM
from tests.cli.commands import FREE_PORTS, Running
from tests.server.responses.agent import WEATHER
from tests.server.tool_model import call_text

pytestmark = pytest.mark.slow

RAIN = call_text("weather", city="Brest")
QUESTION = "What is the capital of France?"


@pytest.fixture
def agents():
    import agents

    agents.set_tracing_disabled(True)
    return agents


async def run_agent(agents, agent, input, stream):
    if not stream:
        return await agents.Runner.run(agent, input)
    result = agents.Runner.run_streamed(agent, input)
    async for _ in result.stream_events():
        pass
    return result


async def respond(sdk, stream, **fields):
    if not stream:
        return await sdk.responses.create(**fields)
    async with sdk.responses.stream(**fields) as events:
        return await events.get_final_response()


async def converse_with_openai(scene, stream, tool):
    fields = {"model": "sim", "tools": [WEATHER, tool]}
    history = [{"role": "user", "content": "Where is Ada's order?"}]
    scene.say(FIND, TRACK, RAIN, "Wet.")
    first = await respond(scene.client.openai, stream, input=history, **fields)
    assert [item.output for item in first.output[1:3]] == ["order 7 of Ada", "order 7 is in Brest"]
    history += [
        *first.output,
        {"type": "function_call_output", "call_id": first.output[3].call_id, "output": "rain"},
    ]
    assert (await respond(scene.client.openai, stream, input=history, **fields)).output_text == "Wet."
    assert scene.prompts[-1].startswith(scene.prompts[-2] + RAIN)


async def test_openai(scene, stream):
    await converse_with_openai(scene, stream, scene.tool())


async def test_both_apis_over_stdio(rig, tmp_path):
    scene = await open_scene(
        rig, mcp_config_path=write_config(tmp_path, PROGRAM), mcp_connect_timeout_secs=120
    )
    for stream in (False, True):
        await converse_with_openai(scene, stream, scene.tool(server_url=None))
        scene.say(FIND, "Found.")
        message = await ask(scene, stream, mcp_servers=[{"type": "url", "name": "shop"}])
        assert message.content[1].content[0].text == "order 7 of Ada"


async def test_agents_with_gateway_tools_approvals_and_their_own(agents, scene, stream):
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        return f"rain in {city}"

    def approve(request):
        asked.append(request.data.name)
        return {"approve": True}

    shop = scene.tool(require_approval={"never": {"tool_names": ["find_order", "get_tracking"]}})
    tools = [weather, agents.HostedMCPTool(tool_config=shop, on_approval_request=approve)]
    agent = agents.Agent("clerk", model=agents.OpenAIResponsesModel("sim", scene.client.openai), tools=tools)
    scene.say(FIND, TRACK, RAIN, REFUND, "Refunded.", "Welcome.")
    first = await run_agent(agents, agent, "Where is Ada's order?", stream)
    assert (first.final_output, asked) == ("Refunded.", ["refund"])
    second = await run_agent(
        agents, agent, [*first.to_input_list(), {"role": "user", "content": "Thanks"}], stream
    )
    assert second.final_output == "Welcome."
    assert [call[0] for call in scene.shop.calls] == ["find_order", "get_tracking", "refund"]
    assert "rain in Brest" in scene.prompts[3]
    assert all(map(str.startswith, scene.prompts[1:], scene.prompts))


async def test_all_three_talk_to_a_real_model(agents, rig, smollm, tmp_path):
    argv = ("serve", smollm, *FREE_PORTS, "--threads", 1, "--served-model-name", "smol")
    server = Running(tmp_path / "output.txt", *argv, "--history-backend", "memory")
    rig.stack.callback(server.close)
    url = (await asyncio.to_thread(server.expect, r"Serving smol at (\S+)\n"))[1]
    sdk = await rig.stack.enter_async_context(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key"))
    claude = await rig.stack.enter_async_context(anthropic.AsyncAnthropic(base_url=url, api_key="key"))
    settings = agents.ModelSettings(temperature=0, max_tokens=200)
    agent = agents.Agent("guide", model=agents.OpenAIResponsesModel("smol", sdk), model_settings=settings)
    messages = [{"role": "user", "content": QUESTION}]
    greedy = {"model": "smol", "extra_body": {"temperature": 0}}

    answers = [(await claude.messages.create(messages=messages, max_tokens=200, **greedy)).content[0].text]
    async with claude.messages.stream(messages=messages, max_tokens=200, **greedy) as events:
        answers.append(await events.get_final_text())
    for stream in (False, True):
        response = await respond(sdk, stream, input=QUESTION, max_output_tokens=200, **greedy)
        answers += [response.output_text, (await run_agent(agents, agent, QUESTION, stream)).final_output]
    assert ["Paris" in answer for answer in answers] == [True] * 6, answers

    italy = {"input": "And of Italy?", "previous_response_id": response.id, "max_output_tokens": 20}
    assert "Rome" in (await respond(sdk, False, **italy, **greedy)).output_text
