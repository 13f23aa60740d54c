"""Which tool a name in the operator's file means."""

import pytest

from tests.agent.rig import configured_scene, error_of, items
from tests.server.rig import eventually
from tests.server.tool_model import call_text

pytestmark = pytest.mark.slow


async def test_a_rule_may_name_an_alias(rig, tmp_path, caplog):
    server = {"tools": {"refund": {"alias": "repay"}}, "required": True}
    scene = await configured_scene(rig, tmp_path, server, {"policy": {"tools": {"shop:repay": "deny"}}})
    scene.say(call_text("repay", order=7), "Sorry.")

    assert "is denied" in error_of(items(await scene.create())[0])
    assert scene.shop.calls == []
    assert "has no effect" not in caplog.text


async def test_a_servers_own_name_comes_before_an_alias(rig, tmp_path):
    aliases = {"find_order": {"alias": "refund"}, "get_tracking": {"alias": "track"}}
    rules = {"shop:refund": "deny", "shop:get_tracking": "deny", "shop:track": "allow"}
    scene = await configured_scene(rig, tmp_path, {"tools": aliases}, {"policy": {"tools": rules}})
    scene.say(call_text("refund", customer="Ada"), "Done.")

    response = await scene.create()

    assert [tool["name"] for tool in response["output"][0]["tools"]][:2] == ["refund", "fail"]
    assert items(response)[0]["output"] == "order 7 of Ada"


@pytest.mark.parametrize("required", [False, True])
async def test_a_name_that_matches_no_tool_is_warned_of_once(rig, tmp_path, caplog, required):
    tools = {"refund": {"alias": "repay"}, "repay": {"alias": "back"}}
    rules = {"shop:Refund": "deny", "shop:back": "deny", "shop:wait": "deny"}
    scene = await configured_scene(
        rig, tmp_path, {"tools": tools, "required": required}, {"policy": {"tools": rules}}
    )
    await eventually(lambda: "has no effect" in caplog.text)
    scene.say("Done.")
    await scene.create()

    assert [line for line in caplog.messages if "has no effect" in line] == [
        f"{entry} has no effect: the MCP server 'shop' lists no such tool"
        for entry in ("tools.repay", "the policy rule 'shop:Refund'", "the policy rule 'shop:back'")
    ]
