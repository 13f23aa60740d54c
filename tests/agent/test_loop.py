"""The tool loop, as a client of the Responses API sees it."""

import asyncio
import json

import openai
import pytest

from tests.agent.rig import FIND, REFUND, TRACK, WAIT, error_of, items, kinds, open_scene, open_shop
from tests.agent.shop import TOOLS
from tests.server.responses.agent import WEATHER, text_of
from tests.server.rig import eventually
from tests.server.tool_model import call_text

pytestmark = pytest.mark.slow

USER = {"role": "user", "content": "hello"}


async def test_calls_chain_in_one_request(scene, stream):  # Field case 17
    scene.say("<think>\nLook.\n</think>\n\n" + FIND, TRACK, "In Brest.")
    response = await scene.create(stream=stream)

    assert kinds(response) == ["mcp_list_tools", "reasoning", "mcp_call", "mcp_call", "message"]
    assert [tool["name"] for tool in response["output"][0]["tools"]] == TOOLS
    assert [(each["name"], json.loads(each["arguments"]), each["output"]) for each in items(response)] == [
        ("find_order", {"customer": "Ada"}, "order 7 of Ada"),
        ("get_tracking", {"order": 7}, "order 7 is in Brest"),
    ]
    assert (response["status"], text_of(response)) == ("completed", "In Brest.")
    first, second, third = scene.prompts
    assert "Finds a customer's last order." in first
    assert second.startswith(first + "<think>\nLook.")
    assert third.startswith(second + TRACK + "<|im_end|>\n<|im_start|>tool\norder 7 is in Brest")
    assert response["usage"]["input_tokens"] == sum(len(call.prompt_ids) for call in scene.worker.calls)
    assert response["usage"]["output_tokens"] == sum(len(call.sent) for call in scene.worker.calls)
    labels = {"model": "sim", "tool_name": "find_order"}
    assert await scene.client.metric("smg_mcp_tool_calls_total", **labels, result="success") == 1
    assert await scene.client.metric("smg_mcp_tool_duration_seconds_count", **labels) == 1
    if stream:
        own = [event["type"] for event in scene.events if event.get("output_index") == 2]
        steps = [
            "mcp_call.in_progress",
            "mcp_call_arguments.delta",
            "mcp_call_arguments.done",
            "mcp_call.completed",
        ]
        assert own[1:-1] == [f"response.{step}" for step in steps]


@pytest.mark.parametrize("stored", [True, False])
async def test_later_turns_extend_the_prompt(scene, stored):
    scene.say("First." + FIND + TRACK, REFUND, "Done.", "Welcome.")
    first = await scene.create()
    thanks = {"role": "user", "content": "thanks"}
    if stored:
        second = await scene.create(previous_response_id=first["id"], input=[thanks])
    else:
        second = await scene.create(input=[USER, *first["output"], thanks], store=False)
    assert kinds(second) == ["message"]
    assert scene.prompts[3].startswith(scene.prompts[2] + "Done.<|im_end|>\n<|im_start|>user\nthanks")
    assert len(scene.shop.calls) == 3


async def test_a_turn_that_is_cut_off_runs_nothing(scene, stream):  # Field case 3
    scene.worker.say(FIND + REFUND[:-14], "length")
    response = await scene.create(stream=stream)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in items(response)] == ["incomplete"] * 2
    scene.say("Sorry.")
    await scene.create(previous_response_id=response["id"])
    assert scene.shop.calls == []
    assert '"name": "refund", "arguments"' not in scene.prompts[-1]


async def test_the_output_limit_spans_all_turns(scene):
    spent = len(scene.worker.tokenizer.encode(FIND)) + 1
    scene.say(FIND, "a very long answer that goes on")
    response = await scene.create(max_output_tokens=spent + 3)
    assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", spent + 3)
    scene.say(FIND)
    response = await scene.create(max_output_tokens=spent)
    assert (response["status"], len(scene.worker.calls)) == ("incomplete", 3)


@pytest.mark.parametrize(
    ("settings", "fields", "replies", "ran"),
    [
        ({}, {"max_tool_calls": 1}, [FIND, TRACK], 1),
        ({}, {"max_tool_calls": 1}, [FIND + TRACK], 1),
        ({}, {"max_tool_calls": 0}, [FIND], 0),
        ({"mcp_max_turns": 3}, {}, [FIND] * 3, 2),
    ],
)
async def test_a_call_past_a_limit_never_runs(rig, settings, fields, replies, ran):
    scene = await open_scene(rig, **settings)
    for stream in (False, True):
        scene.shop.calls.clear()
        scene.say(*replies)
        response = await scene.create(stream=stream, **fields)
        assert (response["status"], response["incomplete_details"]) == (
            "incomplete",
            {"reason": "max_tool_calls"},
        )
        assert len(items(response)) == len(scene.shop.calls) == ran
    scene.say(FIND, "Found.")
    assert (await scene.create(max_tool_calls=1))["status"] == "completed"


async def test_failures_are_results_that_the_model_sees(rig):
    scene = await open_scene(rig, mcp_max_result_chars=500)
    calls = [call_text("fail"), call_text("teleport"), call_text("refund", order="x"), FIND]
    scene.say("".join(calls) + call_text("long", size=600), "Sorry.", "Yes.")
    tools = [scene.tool(allowed_tools=["fail", "refund", "long"])]
    response = await scene.create(stream=True, tools=tools)
    *failed, long = items(response)
    expected = ["out of stock", "no tool named 'teleport'", "valid integer", "no tool named 'find_order'"]
    for item, words in zip(failed, expected, strict=True):
        assert words in error_of(item)
        assert f"Error: {error_of(item)}" in scene.prompts[1]
    assert long["output"] == "x" * 500 + "\n[100 more characters were cut]"
    assert (response["status"], scene.shop.calls) == ("completed", [])
    await scene.create(input=[USER, *response["output"], USER], tools=tools)
    assert scene.prompts[2].startswith(scene.prompts[1])


async def test_a_slow_tool_times_out_and_is_cancelled(rig):
    scene = await open_scene(rig, mcp_tool_timeout_secs=0.2)
    scene.say(WAIT, "Too slow.")
    assert "within 0.2 s" in error_of(items(await scene.create())[0])
    await eventually(lambda: scene.shop.cancelled == len(scene.shop.calls))


async def test_parallel_calls_share_a_bound_and_hold_no_lease(rig):
    scene = await open_scene(rig, mcp_max_parallel_calls=3)
    scene.say(WAIT * 5, "Done.")
    answer = asyncio.create_task(scene.create(stream=True))
    await eventually(lambda: scene.shop.waiting == 3)
    assert await scene.client.loads() == [0]
    scene.shop.release.set()
    assert [item["output"] for item in items(await answer)] == ["done"] * 5
    assert scene.shop.most_waiting == 3


async def test_a_retried_turn_repeats_no_call(scene):
    scene.say(WAIT)
    answer = asyncio.create_task(scene.create())
    await eventually(lambda: scene.shop.waiting)
    scene.worker.fail(503)
    scene.worker.say("Done.", times=None)
    scene.shop.release.set()
    assert text_of(await answer) == "Done."
    assert (len(scene.worker.calls), scene.shop.calls) == (3, [("wait",)])


async def test_the_sdk_does_not_retry_a_request_whose_tools_ran(rig):
    scene = await open_scene(rig, disable_retries=True)
    scene.worker.say(WAIT, times=None)
    sdk = scene.client.openai.with_options(max_retries=2)
    answer = asyncio.create_task(sdk.responses.create(model="sim", input="hello", tools=[scene.tool()]))
    await eventually(lambda: scene.shop.waiting)
    scene.worker.fail(503)
    scene.shop.release.set()
    with pytest.raises(openai.InternalServerError):
        await answer
    assert scene.shop.calls == [("wait",)]


async def test_a_turn_with_the_clients_own_call_ends_the_response(scene, stream):
    scene.say(FIND + call_text("weather", city="Brest"), "Wet.")
    tools = [WEATHER, scene.tool()]
    first = await scene.create(tools=tools, stream=stream)
    assert (first["status"], kinds(first)[1:]) == ("completed", ["function_call", "mcp_call"])
    result = {"type": "function_call_output", "call_id": first["output"][1]["call_id"], "output": "rain"}
    await scene.create(tools=tools, previous_response_id=first["id"], input=[result])
    turn = call_text("weather", city="Brest") + FIND + "<|im_end|>\n"
    assert turn + "<|im_start|>tool\nrain<|im_end|>\n<|im_start|>tool\norder 7 of Ada" in scene.prompts[1]


@pytest.mark.parametrize(
    "choice", ["required", {"type": "mcp", "server_label": "shop", "name": "find_order"}]
)
async def test_a_required_call_binds_the_first_turn_only(scene, choice):
    scene.say(FIND, TRACK, "Done.")
    response = await scene.create(tool_choice=choice)
    assert (len(scene.shop.calls), text_of(response)) == (2, "Done.")
    constraints = [call.request.sampling_params.WhichOneof("constraint") for call in scene.worker.calls]
    assert list(map(bool, constraints)) == [True, False, False]


async def test_a_set_of_allowed_tools_binds_every_turn(scene):
    scene.say(FIND, REFUND, "Done.")
    allowed = [{"type": "mcp", "server_label": "shop", "name": "find_order"}]
    await scene.create(tool_choice={"type": "allowed_tools", "mode": "required", "tools": allowed})
    assert scene.shop.calls == [("find_order", "Ada")]


async def test_tools_of_one_name_are_told_apart(rig, scene):
    other = await open_shop(rig)
    tools = [
        WEATHER | {"name": "refund"},
        scene.tool(),
        scene.tool(server_label="my store", server_url=other.url),
    ]
    scene.say(call_text("my_store__refund", order=1), call_text("shop__refund", order=2), REFUND, "Done.")
    first = await scene.create(tools=tools)
    assert [(item["server_label"], item["name"]) for item in items(first)] == [
        ("my store", "refund"),
        ("shop", "refund"),
    ]
    assert (other.calls, scene.shop.calls, kinds(first)[-1]) == (
        [("refund", 1)],
        [("refund", 2)],
        "function_call",
    )
    await scene.create(tools=tools, previous_response_id=first["id"])
    assert scene.prompts[3].startswith(scene.prompts[2])


async def test_counted_tokens_include_the_servers_tools(scene):
    body = {"model": "sim", "input": "hello", "tools": [scene.tool(allowed_tools={"read_only": True})]}
    counted = await scene.client.post("/v1/responses/input_tokens", body)
    response = await scene.create(**body, max_output_tokens=1)
    assert [tool["name"] for tool in response["output"][0]["tools"]] == TOOLS[:2]
    assert counted.data["input_tokens"] == response["usage"]["input_tokens"]


async def test_a_failure_before_any_output_is_an_http_status(scene):
    reply = await scene.post(stream=True, input="x" * 40_000)
    assert (reply.status, reply.data["error"]["code"]) == (400, "context_length_exceeded")
