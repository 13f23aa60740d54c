"""A model that calls tools, and what an agent needs to talk to it."""

import json

import anthropic
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.api.responses.legality import parse_stream
from tests.server.tool_model import call_text

PATH = "/v1/messages"
HELLO = {"model": "sim", "max_tokens": 200, "messages": [{"role": "user", "content": "hello"}]}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read", "description": "Reads a file", "input_schema": SCHEMA}

_EVENT = TypeAdapter(RawMessageStreamEvent)


def sdk(rig, client, key="key", **options):
    made = anthropic.AsyncAnthropic(base_url=client.url, api_key=key, max_retries=0, timeout=60, **options)
    rig.stack.push_async_callback(made.close)
    return made


async def create(client, stream, **fields):
    if not stream:
        return await client.messages.create(**HELLO | fields)
    async with client.messages.stream(**HELLO | fields) as events:
        return await events.get_final_message()


def say_calls(worker, thought, text, *paths):
    """Has the worker think, speak and call `read`, in the way of its protocol."""
    if worker.protocol == "grpc":
        calls = "".join(call_text("read", path=path) for path in paths)
        worker.say(f"<think>{thought}</think>{text}{calls}")
        return
    deltas = [{"reasoning_content": thought}, {"content": text}]
    for index, each in enumerate(json.dumps({"path": path}) for path in paths):
        start = {"index": index, "id": f"call_{len(worker.calls)}_{index}", "function": {"name": "read"}}
        deltas.append({"tool_calls": [start]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": c}}]} for c in each]
    worker.say(deltas, "tool_calls")


def assemble(text):
    """The message that a stream adds up to. Fails unless the stream is legal."""
    events = [event for event in parse_stream(text) if event["type"] != "ping"]
    for event in events:
        _EVENT.validate_python(event)
    start, *middle, stop, last = events
    assert (start["type"], stop["type"], last["type"]) == ("message_start", "message_delta", "message_stop")
    blocks, block, arguments = [], None, ""
    for event in middle:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block, arguments = event["content_block"], ""
        elif event["type"] == "content_block_stop":
            if arguments:
                block["input"] = json.loads(arguments) if arguments.endswith("}") else {}
            blocks.append(block)
            block = None
        elif event["delta"]["type"] == "input_json_delta":
            assert block["type"] == "tool_use"
            arguments += event["delta"]["partial_json"]
        else:
            key = event["delta"]["type"].removesuffix("_delta")
            block[key] += event["delta"][key]
    assert block is None
    message = start["message"] | stop["delta"] | {"content": blocks, "usage": stop["usage"]}
    Message.model_validate(message)
    return message
