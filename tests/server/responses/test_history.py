"""Stored responses and conversations, and whose they are."""

import asyncio
import contextlib
import sqlite3

import pytest

from herder.server.responses.background import BackgroundRun
from herder.store.memory import MemoryBackend
from tests.api.responses.schema import Schema
from tests.server.responses.agent import RESPONSES, WEATHER, create, post, start
from tests.server.tool_model import call_text
from tests.store.samples import LASTING

CONVERSATIONS = "/v1/conversations"


@pytest.fixture(params=["memory", *(pytest.param(name, marks=pytest.mark.slow) for name in LASTING)])
def backend(request):
    return request.param


def texts(page):
    return [item["content"][0]["text"] for item in page["data"]]


async def new_conversation(client, headers=None, **fields):
    return (await client.post(CONVERSATIONS, fields, headers=headers)).data["id"]


@pytest.mark.parametrize("kind", ["response", "conversation"])
async def test_items_are_paged(rig, storage, kind):
    _, client = await start(rig, **storage)
    items = [str(number) for number in range(25)]
    if kind == "response":
        path = f"{RESPONSES}/{(await create(client, input=items))['id']}/input_items"
    else:
        path = f"{CONVERSATIONS}/{await new_conversation(client, items=items)}/items"

    newest = (await client.get(path)).data
    rest = (await client.get(f"{path}?after={newest['last_id']}")).data
    oldest = (await client.get(f"{path}?order=ASC&limit=2&after={rest['last_id']}")).data

    assert (texts(newest), texts(rest), texts(oldest)) == (items[:4:-1], items[4::-1], ["1", "2"])
    assert [page["has_more"] for page in (newest, rest, oldest)] == [True, False, True]
    statuses = [
        (await client.get(f"{path}?{query}")).status for query in ("limit=0", "order=up", "after=none")
    ]
    assert statuses == [400, 400, 404]


@pytest.mark.slow
async def test_listed_items_follow_the_schema(rig, shared_data):
    _, client = await start(rig)
    items = [
        {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}, "a"]},
        {"type": "reasoning", "content": "b"},
        {"role": "assistant", "content": "c"},
        {"type": "function_call", "call_id": "1", "name": "f"},
        {"type": "function_call_output", "call_id": "1", "output": 3},
    ]

    page = (await client.get(f"{CONVERSATIONS}/{await new_conversation(client, items=items)}/items")).data

    assert len(page["data"]) == len(items)
    for item in page["data"]:
        Schema(shared_data).check("ItemField", item)


async def test_a_conversation_gains_only_the_turns_that_ended_well(rig, storage):
    worker, client = await start(rig, **storage)
    id = await new_conversation(client, items=[{"id": "mine", "role": "user", "content": "first"}])
    worker.fail(400)
    worker.say("answer", times=None)

    assert (await post(client, conversation=id, input="lost")).status == 400
    response = await create(
        client, conversation={"id": id}, input=[{"id": "mine", "role": "user", "content": "again"}]
    )

    page = (await client.get(f"{CONVERSATIONS}/{id}/items?order=asc")).data
    assert (texts(page), response["conversation"]) == (["first", "again", "answer"], {"id": id})
    assert "user\nfirst<|im_end|>\n<|im_start|>user\nagain<" in worker.calls[-1].prompt


async def test_a_response_of_a_conversation_is_continued_with_what_came_before_it(rig, storage):
    worker, client = await start(rig, **storage)
    id = await new_conversation(client, items=["I am Ada."])
    worker.say("Hello.", times=None)
    inside = await create(client, conversation=id, input="Hi.")
    await create(client, conversation=id, input="Later.")

    branch = await create(client, previous_response_id=inside["id"], input="Who am I?")
    await create(client, previous_response_id=branch["id"], input="Sure?")

    first, _, second, third = (call.prompt for call in worker.calls)
    assert (second.startswith(first + "Hello."), third.startswith(second + "Hello.")) == (True, True)
    assert "Later." not in third
    for item in (await client.get(f"{CONVERSATIONS}/{id}/items?order=asc")).data["data"][1:3]:
        await client.send("DELETE", f"{CONVERSATIONS}/{id}/items/{item['id']}")
    without_turn = await post(client, previous_response_id=branch["id"])
    await client.send("DELETE", f"{CONVERSATIONS}/{id}")
    for reply in (without_turn, await post(client, previous_response_id=branch["id"])):
        assert (reply.status, id in reply.data["error"]["message"]) == (400, True)


@pytest.mark.parametrize("history", ["conversation", "previous_response_id"])
@pytest.mark.parametrize("by_reference", [False, True])
async def test_an_item_that_the_history_holds_is_not_added_again(rig, history, by_reference):
    worker, client = await start(rig)
    id = await new_conversation(client)
    worker.say("<think>Hm.</think>Looking." + call_text("weather", city="Oslo"))
    first = await create(client, conversation=id, tools=[WEATHER])
    again = [{"id": item["id"]} if by_reference else item for item in first["output"]]
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Cold."}

    earlier = {history: id if history == "conversation" else first["id"]}
    second = await create(client, input=[*again, result], tools=[WEATHER], **earlier)

    assert [worker.calls[-1].prompt.count(each) for each in ("Hm.", "Looking.", "Oslo", "Cold.")] == [1] * 4
    own = (await client.get(f"{RESPONSES}/{second['id']}/input_items")).data["data"]
    assert [item["type"] for item in own] == ["function_call_output"]


async def test_a_user_may_say_the_same_again_under_one_id(rig):
    worker, client = await start(rig)
    said = [{"id": "msg_1", "role": "user", "content": "Go on."}]

    await create(client, input=said, previous_response_id=(await create(client, input=said))["id"])

    assert worker.calls[-1].prompt.count("Go on.") == 2


async def test_what_is_not_stored_or_was_deleted_cannot_be_continued(rig, storage):
    _, client = await start(rig, **storage)
    unstored, deleted = (await create(client, store=False))["id"], (await create(client))["id"]
    child = (await create(client, previous_response_id=deleted))["id"]
    await client.send("DELETE", f"{RESPONSES}/{deleted}")

    for id in (unstored, deleted, child):
        error = (await post(client, previous_response_id=id)).data["error"]
        assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")
    assert [(await client.get(f"{RESPONSES}/{id}")).status for id in (unstored, deleted, child)] == [
        404,
        404,
        200,
    ]


@pytest.mark.slow
async def test_odd_ids_are_simply_unknown(rig, storage):
    _, client = await start(rig, **storage)
    items = f"{CONVERSATIONS}/{await new_conversation(client)}/items"

    for id in ("%00", "%ff", "%ed%a0%80", "%27%20OR%201", "x" * 5000):
        for path in (f"{RESPONSES}/", f"{CONVERSATIONS}/", f"{items}/", f"{items}?after="):
            assert (await client.get(path + id)).status == 404
    assert (await post(client, previous_response_id="a\0b")).status == 404


async def test_a_response_that_is_joining_its_conversation_is_past_cancelling(rig, monkeypatch):
    _, client = await start(rig)
    id, append = await new_conversation(client), MemoryBackend.append_items
    appended, stopped, stop = asyncio.Event(), asyncio.Event(), BackgroundRun.stop

    async def slow(*arguments):
        await append(*arguments)
        appended.set()
        await stopped.wait()

    def watched(run):
        stop(run)
        stopped.set()

    monkeypatch.setattr(MemoryBackend, "append_items", slow)
    monkeypatch.setattr(BackgroundRun, "stop", watched)
    response = await create(client, conversation=id, background=True)
    await appended.wait()

    assert (await client.post(f"{RESPONSES}/{response['id']}/cancel")).data["status"] == "completed"


async def test_a_gateway_with_no_store_says_so(rig):
    _, client = await start(rig, history_backend="none")

    response = await create(client)

    assert response["store"] is False
    for reply in (
        await post(client, background=True),
        await post(client, previous_response_id=response["id"]),
    ):
        assert "--history-backend none" in reply.data["error"]["message"]


async def test_another_tenants_ids_do_not_exist(rig, storage):
    worker, client = await start(rig, api_key="admin", tenant_api_key=("a:key-a", "b:key-b"), **storage)
    owner, stranger = {"x-api-key": "key-a"}, {"x-api-key": "key-b"}
    done = await create(client, owner)
    conversation = await new_conversation(
        client, owner, items=[{"id": "item", "role": "user", "content": "a"}]
    )
    worker.hold()
    running = await create(client, owner, background=True)
    reference = [{"type": "item_reference", "id": done["output"][0]["id"]}]
    talk = f"{CONVERSATIONS}/{conversation}"
    attempts = [
        *(
            (method, f"{RESPONSES}/{response['id']}{tail}", None)
            for response in (done, running)
            for method, tail in (
                ("GET", ""),
                ("GET", "?stream=true"),
                ("GET", "/input_items"),
                ("POST", "/cancel"),
                ("DELETE", ""),
            )
        ),
        *(
            ("POST", RESPONSES + tail, body)
            for tail in ("", "/input_tokens")
            for body in (
                {"previous_response_id": done["id"]},
                {"conversation": conversation},
                {"input": reference},
            )
        ),
        *((method, talk + tail, None) for method in ("GET", "DELETE") for tail in ("", "/items/item")),
        ("GET", f"{talk}/items", None),
        ("POST", f"{talk}/items", {"items": ["b"]}),
        ("POST", talk, {"metadata": {}}),
        ("POST", CONVERSATIONS, {"items": reference}),
    ]

    for attempt in attempts:
        assert (await client.send(*attempt, headers=stranger)).status == 404, attempt

    assert (await client.get(f"{RESPONSES}/{done['id']}", headers=owner)).data == done
    assert (await client.get(f"{RESPONSES}/{running['id']}", headers=owner)).data["status"] == "in_progress"
    assert texts((await client.get(f"{talk}/items", headers=owner)).data) == ["a"]


@pytest.mark.slow
@pytest.mark.timeout(900)  # Each turn reads all before it, which takes minutes on a busy machine.
async def test_a_long_chain_takes_space_linear_in_its_length(rig, tmp_path):
    path = tmp_path / "history.sqlite3"
    worker, client = await start(rig, history_backend="sqlite", history_path=str(path))
    worker.say("ok", times=None)
    previous, pages = None, []

    for turn in range(1, 1001):
        previous = (await create(client, previous_response_id=previous, input="a"))["id"]
        if turn % 500 == 0:
            with contextlib.closing(sqlite3.connect(path)) as database:
                pages += database.execute("pragma page_count").fetchone()

    assert worker.calls[-1].prompt.count("assistant\nok") == 999
    assert pages[1] <= 2.1 * pages[0]
