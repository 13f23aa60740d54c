"""A gateway between a scripted worker and an MCP server, and checks on what it answers."""

import json
from dataclasses import dataclass

import anthropic
import pydantic
from openai.types.responses import ResponseOutputItem, ResponseStreamEvent

from herder.sim.worker import SimWorker
from tests.agent.shop import Shop
from tests.api.responses.legality import parse_stream
from tests.server.responses.agent import post
from tests.server.rig import Client
from tests.server.tool_model import TEMPLATE, call_text

FIND = call_text("find_order", customer="Ada")
TRACK = call_text("get_tracking", order=7)
REFUND = call_text("refund", order=7)
WAIT = call_text("wait")

_ITEM = pydantic.TypeAdapter(ResponseOutputItem)
_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def kinds(response):
    return [item["type"] for item in response["output"]]


def items(response, kind="mcp_call"):
    return [item for item in response["output"] if item["type"] == kind]


def error_of(item):
    assert (item["status"], item["output"]) == ("failed", None)
    return item["error"]["content"][0]["text"]


def final_of(events):
    """Items may be open side by side, but each has its events between its own `added` and `done`."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    added, done = [], {}
    for event in events[1:-1]:
        _EVENT.validate_python(event)
        if event["type"] == "response.output_item.added":
            assert event["output_index"] == len(added)
            added.append(event["item"]["id"])
        elif (index := event.get("output_index")) is not None:
            assert index not in done
            assert added[index] == (event.get("item_id") or event["item"]["id"])
            if event["type"] == "response.output_item.done":
                done[index] = event["item"]
    final = events[-1]["response"]
    assert events[-1]["type"] == f"response.{final['status']}"
    assert final["output"] == [done[index] for index in range(len(added))]
    return final


@dataclass
class Scene:
    worker: SimWorker
    shop: Shop
    client: Client
    anthropic: anthropic.AsyncAnthropic

    def say(self, *replies):
        for reply in replies:
            self.worker.say(reply)

    @property
    def prompts(self):
        return [call.prompt for call in self.worker.calls]

    def tool(self, **fields):
        tool = {
            "type": "mcp",
            "server_label": "shop",
            "server_url": self.shop.url,
            "require_approval": "never",
        }
        return tool | fields

    def post(self, headers=None, **fields):
        return post(self.client, headers, **{"tools": [self.tool()]} | fields)

    async def create(self, headers=None, **fields):
        reply = await self.post(headers, **fields)
        assert reply.status == 200, reply.raw
        self.events = parse_stream(reply.raw) if fields.get("stream") else []
        response = final_of(self.events) if self.events else reply.data
        for item in response["output"]:
            _ITEM.validate_python(item)
        return response


async def open_shop(rig, protocol="streamable"):
    shop = await Shop(protocol).start()
    rig.stack.push_async_callback(shop.stop)
    return shop


def write_config(folder, *servers, **sections):
    path = folder / "mcp.yaml"
    path.write_text(json.dumps({"servers": servers, **sections}))
    return str(path)


async def open_scene(rig, shop=None, worker=None, **settings):
    shop = shop or await open_shop(rig)
    worker = worker or await rig.worker(chat_template=TEMPLATE)
    allowed = () if "mcp_config_path" in settings else ("127.0.0.1",)
    client = await rig.gateway(
        worker, **{"history_backend": "memory", "mcp_allowed_hosts": allowed} | settings
    )
    sdk = anthropic.AsyncAnthropic(base_url=client.url, api_key="key", max_retries=0)
    rig.stack.push_async_callback(sdk.close)
    return Scene(worker, shop, client, sdk)


async def configured_scene(rig, folder, server=None, sections=None, **settings):
    shop = await open_shop(rig)
    entry = {"name": "shop", "protocol": "streamable", "url": shop.url} | (server or {})
    return await open_scene(
        rig, shop, mcp_config_path=write_config(folder, entry, **sections or {}), **settings
    )
