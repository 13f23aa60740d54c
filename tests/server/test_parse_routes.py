import pytest

TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "parameters": {"properties": {"n": {"type": "string"}}}},
    }
]
CALL = "<tool_call>\n<function=tide>\n<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>"


async def test_the_parse_routes_answer_in_smgs_shapes(rig):
    client = await rig.gateway()
    query = {"text": f"Wait.\n{CALL}", "tool_call_parser": "qwen_coder", "tools": TOOLS}
    assert (await client.post("/parse/function_call", query)).data == {
        "remaining_text": "Wait.",
        "tool_calls": [{"function": {"name": "tide", "arguments": '{"n":"12"}'}}],
        "success": True,
    }
    cut = (await client.post("/parse/function_call", query | {"text": CALL[:-40]})).data
    assert (cut["remaining_text"], cut["tool_calls"]) == (CALL[:-40], [])

    reply = await client.post(
        "/parse/reasoning", {"text": "hm</think>Noon.", "reasoning_parser": "deepseek_r1"}
    )
    assert reply.data == {"normal_text": "Noon.", "reasoning_text": "hm", "success": True}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("reasoning", {"text": "", "reasoning_parser": "nope"}, "no reasoning parser named 'nope'"),
        ("reasoning", {"text": 1, "reasoning_parser": "base"}, "$.text"),
        ("function_call", {"text": ""}, "tool_call_parser"),
        ("function_call", {"text": "", "tool_call_parser": "qwen", "tools": [{"function": 1}]}, "a name"),
        ("function_call", b"{", "not valid JSON"),
    ],
)
async def test_a_bad_query_names_its_cause(rig, path, body, cause):
    reply = await (await rig.gateway()).post(f"/parse/{path}", body)
    assert reply.status == 400
    assert cause in reply.data["error"]["message"]
