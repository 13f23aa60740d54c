"""A gateway in front of a worker whose template calls tools and thinks."""

from tests.api.responses.legality import check_stream, parse_stream
from tests.server.tool_model import TEMPLATE

RESPONSES = "/v1/responses"
WEATHER = {
    "type": "function",
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def text_of(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for message in messages for part in message["content"])


async def start(rig, context_length=32768, protocol="grpc", **settings):
    worker = await rig.worker(protocol, chat_template=TEMPLATE, context_length=context_length)
    return worker, await rig.gateway(worker, **{"history_backend": "memory"} | settings)


async def post(client, headers=None, **fields):
    return await client.post(RESPONSES, {"model": "sim", "input": "hello", **fields}, headers=headers)


async def create(client, headers=None, **fields):
    """The response object, of a stream that is checked on the way or of a plain reply."""
    reply = await post(client, headers, **fields)
    assert reply.status == 200, reply.raw
    return check_stream(parse_stream(reply.raw)) if fields.get("stream") else reply.data


async def next_event(reply):
    return parse_stream(await reply.content.readuntil(b"\n\n"))[0]


async def read_until(reply, kind):
    events = [await next_event(reply)]
    while events[-1]["type"] != kind:
        events.append(await next_event(reply))
    return events
