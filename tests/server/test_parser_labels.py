"""A worker's description names its model's parsers."""

import pytest

from herder.server import worker_routes
from tests.server.tool_model import TEMPLATE, call_text

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


async def add(rig, client, model="sim", **fields):
    worker = await rig.worker(model=model, chat_template=TEMPLATE)
    worker.location = (await client.post("/workers", {"url": worker.url, **fields})).headers["location"]
    await client.until_statuses(*["ready"] * len(await client.workers()))
    return worker


async def parsed(client, *workers, model="sim"):
    """Whether a call is read as one, and whether a thought is."""
    for worker in workers:
        worker.say("<think>hm</think>" + call_text("f"))
    message = (await client.chat(model=model, tools=TOOLS)).data["choices"][0]["message"]
    return bool(message.get("tool_calls")), bool(message.get("reasoning_content"))


async def test_a_label_wins_over_the_flag_for_its_model_alone(rig):
    client = await rig.gateway(tool_call_parser="passthrough", reasoning_parser="passthrough")
    plain = await add(rig, client, "plain")
    calling = await add(rig, client, "calling", labels={"tool_parser": " Qwen", "reasoning_parser": ""})
    thinking = await add(rig, client, "thinking", labels={"reasoning_parser": "auto"})

    assert await parsed(client, plain, model="plain") == (False, False)
    assert await parsed(client, calling, model="calling") == (True, False)
    assert await parsed(client, thinking, model="thinking") == (False, True)


async def test_an_entry_of_models_wins_over_the_label(rig):
    client = await rig.gateway()
    labels = {"tool_parser": "passthrough", "reasoning_parser": "passthrough"}
    worker = await add(rig, client, labels=labels, models=[{"id": "sim", "tool_parser": "qwen"}])

    assert await parsed(client, worker) == (True, False)
    assert (await client.get(worker.location)).data["models"][0]["tool_parser"] == "qwen"


async def test_a_changed_label_takes_effect(rig):
    client = await rig.gateway()
    worker = await add(rig, client)

    for name, calls in (("passthrough", False), ("", True)):
        await client.send("PATCH", worker.location, {"labels": {"tool_parser": name}})
        assert await parsed(client, worker) == (calls, True)


async def test_workers_that_differ_get_the_first_name_and_one_warning(rig, caplog):
    client = await rig.gateway(policy="round_robin")
    workers = [await add(rig, client, labels={"tool_parser": name}) for name in ("qwen", "passthrough", "")]

    assert [await parsed(client, *workers) for _ in workers] == [(False, True)] * 3
    assert all(worker.calls for worker in workers)
    assert caplog.text.count("differ in their tool_parser") == 1


@pytest.mark.parametrize(
    "fields", [{"labels": {"tool_parser": "nope"}}, {"models": [{"id": "sim", "reasoning_parser": "nope"}]}]
)
async def test_an_unknown_name_is_refused(rig, fields):
    client, worker = await rig.gateway(), await rig.worker()

    reply = await client.post("/workers", {"url": worker.url, **fields})

    assert (reply.status, await client.workers()) == (400, [])
    assert "parser named 'nope'. Choose from: " in reply.data["error"]


async def test_a_name_that_only_another_replica_knows_is_ignored(rig, monkeypatch, caplog):
    monkeypatch.setattr(worker_routes, "unknown_parser", lambda spec: None)
    client = await rig.gateway()
    worker = await add(rig, client, labels={"tool_parser": "nope"})

    assert await parsed(client, worker) == (True, True)
    assert "tool_parser for the model 'sim' is ignored" in caplog.text
