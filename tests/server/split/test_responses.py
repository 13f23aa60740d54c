"""The Responses API keeps all that it does on one worker when its requests are split."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from tests.agent.rig import FIND, TRACK, items, open_shop
from tests.formats.chat.rig import HARMONY, write_agent_model
from tests.media.checkpoints import write_qwen
from tests.media.samples import RED, data_url, png
from tests.server.responses.agent import RESPONSES, create, text_of
from tests.server.split.fleets import ROLES, open_fleet
from tests.server.tool_model import TEMPLATE

pytestmark = pytest.mark.slow

FLEETS = [
    ("vllm-grpc", "pd"),
    ("vllm-zmq", "pd"),
    ("sglang-grpc", "pd"),
    ("sglang-http", "pd"),
    ("vllm-http", "pd"),
    ("tokenspeed-grpc", "epd"),
]
TOKEN_FLEETS = [fleet for fleet in FLEETS if "http" not in fleet[0]]
CONTENT = (
    "{% if message.content is string or not message.content %}{{ message.content or '' }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A worker's options, for a model that calls tools and sees."""
    template = TEMPLATE.replace("{{ message.content or '' }}", CONTENT)
    return {"tokenizer": write_qwen(tmp_path_factory.mktemp("agent"), template), "vision": True}


def question(text, topology):
    image = [{"type": "input_image", "image_url": data_url(png(RED))}] if topology == "epd" else []
    return [{"role": "user", "content": [*image, {"type": "input_text", "text": text}]}]


def script(fleet, *replies):
    """Whichever decode worker is asked next says the next of these."""
    waiting = list(replies)
    for worker in fleet.answering:
        worker.respond(lambda _: waiting.pop(0))


@pytest.mark.parametrize(("names", "topology"), FLEETS)
async def test_a_chain_continues_and_an_unstored_response_is_not_kept(rig, agent, names, topology):
    fleet = await open_fleet(rig, names, topology, options=agent)
    client = fleet.client
    script(fleet, "Noted.", "Ada.", "Gone.")

    first = await create(client, input=question("I am Ada.", topology))
    second = await create(client, input="Who am I?", previous_response_id=first["id"], stream=True)
    unstored = await create(client, input=question("Forget it.", topology), store=False)

    assert [text_of(each) for each in (first, second, unstored)] == ["Noted.", "Ada.", "Gone."]
    prompt = fleet["prefill"].calls[1].prompt
    assert prompt.index("I am Ada.") < prompt.index("Noted.") < prompt.index("Who am I?")
    assert (await client.get(f"{RESPONSES}/{second['id']}")).data == second
    assert (await client.get(f"{RESPONSES}/{unstored['id']}")).status == 404
    assert (fleet.fabric.moved, fleet.fabric.moved_embeddings) == (3, 3 if topology == "epd" else 0)
    await fleet.settled()


@pytest.mark.parametrize(("names", "topology"), FLEETS)
async def test_cancelling_stops_whichever_leg_is_at_work(rig, agent, names, topology):
    for role in ROLES[topology]:
        # A fleet each, since a cancelled request's parallel leg may reach its worker late.
        fleet = await open_fleet(rig, names, topology, options=agent)
        (worker,) = fleet.roles[role]
        worker.hold(after=1 if role == "decode" else 0, times=1)
        response = await create(fleet.client, input=question(role, topology), background=True)
        call = await worker.called(1, sent=1 if role == "decode" else 0)

        cancelled = await fleet.client.post(f"{RESPONSES}/{response['id']}/cancel")

        await fleet.settled(expiring=topology == "epd")
        assert (cancelled.data["status"], call.aborted) == ("cancelled", True), role


@pytest.mark.parametrize(("names", "topology"), FLEETS)
async def test_concurrent_tenants_keep_their_own_storage_context(rig, agent, tmp_path, names, topology):
    path = tmp_path / "history.db"
    settings = {
        "history_backend": "sqlite",
        "history_path": str(path),
        "tenant_api_key": ("red:red-key", "blue:blue-key"),
        "storage_context_headers": ("x-user=user",),
    }
    fleet = await open_fleet(rig, names, topology, options=agent, **settings)
    users = [(("red", "blue")[number % 2], f"user-{number}") for number in range(8)]
    hold = fleet["decode"].hold()

    def headers(tenant, user=""):
        return {"x-api-key": f"{tenant}-key", "x-user": user}

    asking = asyncio.gather(
        *(
            create(fleet.client, headers(*each), input=question(each[1], topology), stream=number < 4)
            for number, each in enumerate(users)
        )
    )
    await fleet["decode"].called(len(users))
    hold.release()
    ids = [response["id"] for response in await asking]

    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT id, tenant, context FROM herder_responses").fetchall()
    stored = {id: (tenant, json.loads(context)["user"]) for id, tenant, context in rows}
    assert stored == dict(zip(ids, users, strict=True))
    replies = [await fleet.client.get(f"{RESPONSES}/{id}", headers=headers("red")) for id in ids]
    assert [reply.status for reply in replies] == [200, 404] * 4


@pytest.mark.parametrize(("names", "topology"), TOKEN_FLEETS)
async def test_harmony(rig, tmp_path, names, topology):
    folder = write_agent_model(tmp_path, HARMONY + "{# <|constrain|><|return|> #}")
    fleet = await open_fleet(rig, names, topology, options={"tokenizer": folder})
    thought = "<|channel|>analysis<|message|>Check.<|end|><|start|>assistant<|channel|>"
    call = 'commentary to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}<|call|>'
    script(fleet, thought + call, thought + "final<|message|>High.<|return|>")
    tools = [{"type": "function", "name": "tide", "parameters": {"type": "object"}, "strict": False}]

    first = await create(fleet.client, tools=tools, stream=True)
    _, called = first["output"]
    result = {"type": "function_call_output", "call_id": called["call_id"], "output": "high"}
    second = await create(fleet.client, tools=tools, input=[result], previous_response_id=first["id"])

    assert (called["name"], json.loads(called["arguments"])) == ("tide", {"port": "Brest"})
    assert ([item["type"] for item in second["output"]], text_of(second)) == (
        ["reasoning", "message"],
        "High.",
    )
    assert fleet.fabric.moved == 2


@pytest.mark.parametrize(("names", "topology"), TOKEN_FLEETS)
async def test_an_mcp_loop_takes_a_fresh_pair_each_turn(rig, agent, names, topology):
    shop = await open_shop(rig)
    settings = {"policy": "round_robin", "mcp_allowed_hosts": ("127.0.0.1",)}
    fleet = await open_fleet(rig, names, topology, each=3, options=agent, **settings)
    script(fleet, FIND, TRACK, "In Brest.")
    tool = {"type": "mcp", "server_label": "shop", "server_url": shop.url, "require_approval": "never"}

    reply = await fleet.client.post(RESPONSES, {"input": question("Where?", topology), "tools": [tool]})

    assert [item["output"] for item in items(reply.data)] == ["order 7 of Ada", "order 7 is in Brest"]
    assert text_of(reply.data) == "In Brest."
    assert [len(worker.calls) for role in ("prefill", "decode") for worker in fleet.roles[role]] == [1] * 6
    assert len({call.id for call in fleet.calls("decode")}) == fleet.fabric.moved == 3
    await fleet.settled()
