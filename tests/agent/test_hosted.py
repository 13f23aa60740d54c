"""Hosted tool types, for which the operator's file names MCP tools."""

import pytest

from tests.agent.rig import configured_scene, kinds
from tests.server.tool_model import call_text

pytestmark = pytest.mark.slow

USER = {"role": "user", "content": "hello"}
FOUND = "tides: see https://example.org/tides."
SEARCH = call_text("search", query="tides")


def hosting(kind, tool="search", **fields):
    return {"builtin_type": kind, "builtin_tool_name": tool, **fields}


@pytest.mark.parametrize(
    ("kind", "tool", "text", "expected"),
    [
        (
            "web_search_preview",
            {"type": "web_search"},
            SEARCH,
            {"results": [{"type": "text_result", "snippet": FOUND}]},
        ),
        ("web_search", {"type": "web_search_preview_2025_03_11"}, SEARCH, {"type": "web_search_call"}),
        ("file_search", {"type": "file_search", "vector_store_ids": ["v"]}, SEARCH, {"queries": ["tides"]}),
        (
            "code_interpreter",
            {"type": "code_interpreter", "container": {"type": "auto"}},
            SEARCH,
            {"code": "tides", "outputs": [{"type": "logs", "logs": FOUND}]},
        ),
        (
            "image_generation",
            {"type": "image_generation"},
            call_text("draw", prompt="a cat"),
            {"result": "cG5n"},
        ),
    ],
)
async def test_each_kind_has_its_item_and_is_replayed(rig, tmp_path, kind, tool, text, expected):
    scene = await configured_scene(rig, tmp_path, hosting(kind, "search" if text == SEARCH else "draw"))
    scene.say(text, "Done.", "Yes.")
    response = await scene.create(tools=[tool], tool_choice={"type": tool["type"]}, stream=True)
    item, _ = response["output"]
    assert item == item | expected | {"status": "completed"}
    assert f"response.{item['type']}.completed" in [event["type"] for event in scene.events]
    assert "find_order" not in scene.prompts[0]
    await scene.create(tools=[tool], input=[USER, *response["output"], USER])
    assert scene.prompts[2].startswith(scene.prompts[1] + "Done.")


async def test_aliases_arguments_and_options(rig, tmp_path):
    mapping = {"renames": {"q": "query"}, "overrides": {"limit": 3}}
    tools = {"search": {"alias": "look_up", "response_format": "web_search_call", "arg_mapping": mapping}}
    scene = await configured_scene(rig, tmp_path, hosting("web_search_preview", tools=tools))
    scene.say(call_text("look_up", q="tides", limit=9, allowed_domains=["other.org"]), "Done.")
    response = await scene.create(
        tools=[{"type": "web_search", "filters": {"allowed_domains": ["example.org"]}}]
    )
    assert scene.shop.calls == [("search", "tides", 3, ["example.org"])]
    assert response["output"][0]["action"]["sources"] == [{"type": "url", "url": "https://example.org/tides"}]
    assert [word in scene.prompts[0] for word in ('"q"', '"limit"', '"allowed_domains"')] == [
        True,
        False,
        False,
    ]

    scene.say(call_text("look_up", q="tides"), "Done.")
    assert kinds(await scene.create()) == ["mcp_list_tools", "web_search_call", "message"]

    for tool, words in [
        ({"type": "web_search", "blocked_domains": ["a.org"]}, "does not take 'blocked_domains'"),
        ({"type": "file_search"}, "type 'file_search'"),
    ]:
        reply = await scene.post(tools=[tool])
        assert (reply.status, words in reply.raw) == (400, True)


async def test_an_item_from_elsewhere_is_replayed_as_far_as_it_goes(scene):
    item = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "tides"}}
    await scene.create(tools=[], input=[USER, item, USER], max_output_tokens=1)
    assert call_text("web_search", query="tides") in scene.prompts[0]
