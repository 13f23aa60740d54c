"""What the parsers make of awkward replies reaches the clients of every API, streamed or not."""

import json

import pytest

from tests.api.responses.legality import written
from tests.formats.chat.rig import template
from tests.server.messages.agent import assemble
from tests.server.responses.agent import create
from tests.server.rig import HELLO, events_of

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"old": {"type": "string"}}}
TAGGED_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
NESTED = "<job><parameter>7</parameter></job>"


def edit(value, close="</parameter>\n"):
    return f"<tool_call>\n<function=edit>\n<parameter=old>\n{value}\n{close}</function>\n</tool_call>"


EXAMPLE = f"The format is:\n```\n{edit('a')}\n```\nDone."
CASES = [  # The reply and its finish reason; then the thought, the text and the argument of each call.
    ("</think>" + edit("\t\tpass\n"), "stop", ("", "", ["\t\tpass\n"])),  # Field case 1
    ("</think>" + edit("TODO", close=""), "stop", ("", "", ["TODO"])),  # Field case 2
    ("</think>" + EXAMPLE + edit("b"), "stop", ("", EXAMPLE, ["b"])),  # Field case 4
    ("</think>" + edit(NESTED), "stop", ("", "", [NESTED])),  # Field case 5
    ("need it\n" + edit("a"), "stop", ("need it", "", ["a"])),  # Field case 8
    ("First I should", "length", ("First I should", "", [])),  # Field case 9
    ("hm</think>Yes", "stop", ("hm", "Yes", [])),  # Field case 10
]
STOP = ["NEVER_APPEARS_HERE"]


async def chat(client, stream):
    tools = [{"type": "function", "function": {"name": "edit", "parameters": SCHEMA}}]
    reply = await client.chat(tools=tools, stream=stream, stop=STOP)
    chunks = events_of(reply.raw)[:-1] if stream else [reply.data]
    pieces = [each["choices"][0]["delta" if stream else "message"] for each in chunks]
    calls = {}
    for call in (call for piece in pieces for call in piece.get("tool_calls") or ()):
        index = call.get("index", len(calls))
        calls[index] = calls.get(index, "") + call["function"].get("arguments", "")
    thought, text = (
        "".join(each.get(key) or "" for each in pieces) for key in ("reasoning_content", "content")
    )
    return thought, text, [json.loads(each)["old"] for each in calls.values()]


async def responses(client, stream):
    tools = [{"type": "function", "name": "edit", "parameters": SCHEMA}]
    output = (await create(client, tools=tools, stream=stream, stop=STOP))["output"]
    thoughts, texts, calls = (
        [written(item) for item in output if item["type"] == kind]
        for kind in ("reasoning", "message", "function_call")
    )
    return "".join(thoughts), "".join(texts), [json.loads(each)["old"] for each in calls]


async def messages(client, stream):
    body = {"messages": HELLO, "max_tokens": 999, "tools": [{"name": "edit", "input_schema": SCHEMA}]}
    reply = await client.post("/v1/messages", body | {"stream": stream, "stop_sequences": STOP})
    blocks = (assemble(reply.raw) if stream else reply.data)["content"]
    thought, text = ("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text"))
    return thought, text, [block["input"]["old"] for block in blocks if "input" in block]


@pytest.mark.parametrize("ask", [chat, responses, messages])
async def test_awkward_replies(rig, ask):
    worker = await rig.worker(chat_template=template(TAGGED_CALL, opening="<think>\n"))
    client = await rig.gateway(worker, history_backend="memory")

    for reply, reason, expected in CASES:
        for stream in (False, True):
            worker.say(reply, reason)
            assert await ask(client, stream) == expected
