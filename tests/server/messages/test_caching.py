"""Prompts and placement stay stable from turn to turn."""

import asyncio

import pytest

from herder.sim.vocabulary import random_text
from tests.server.messages.agent import HELLO, PATH
from tests.server.tool_model import TEMPLATE

pytestmark = pytest.mark.slow


async def test_the_billing_header_changes_neither_tokens_nor_worker(rig, protocol):  # Field case 18
    workers = [await rig.worker(protocol) for _ in range(4)]
    client = await rig.gateway(*workers)

    for letter in "abcd":
        texts = [f"x-anthropic-billing-header: cch={letter * 5};", random_text(600)]
        await client.post(PATH, HELLO | {"system": [{"type": "text", "text": text} for text in texts]})

    (calls,) = [worker.calls for worker in workers if worker.calls]
    (prompt,) = {call.prompt for call in calls}
    assert (len(calls), "billing" in prompt) == (4, False)


async def test_late_system_messages_reach_the_model_in_place(rig, protocol):  # Field case 19
    worker = await rig.worker(protocol, chat_template=TEMPLATE)
    client = await rig.gateway(worker)
    messages, last = [], ""

    for left in (900, 800, 700):
        messages += [{"role": "user", "content": "go"}, {"role": "system", "content": f"{left} tokens left"}]
        reply = await client.post(PATH, HELLO | {"system": "Be brief.", "messages": messages})
        messages.append({"role": "assistant", "content": reply.data["content"]})

        prompt = worker.calls[-1].prompt
        assert prompt.startswith(last)
        assert f"{left} tokens left" in prompt[len(last) :]
        last = prompt


async def test_a_cache_marker_changes_no_token(rig, protocol):  # Field case 20
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker)
    marked = [{"type": "text", "text": "hello", "cache_control": {"type": "ephemeral"}}]

    for content in ("hello", marked):
        await client.post(
            PATH, HELLO | {"system": content, "messages": [{"role": "user", "content": content}]}
        )

    assert worker.calls[0].prompt_ids == worker.calls[1].prompt_ids


async def test_conversations_spread_out_and_stay_put(rig, protocol):  # Field case 28
    client = await rig.gateway(*[await rig.worker(protocol) for _ in range(4)])

    async def converse(number):
        messages, served_by = [{"role": "user", "content": random_text(1500, number)}], set()
        for turn in range(5):
            body = HELLO | {"system": random_text(300, "shared"), "messages": messages, "max_tokens": 4}
            reply = await client.post(PATH, body)
            served_by.add(reply.headers["x-smg-routed-worker-id"])
            messages.append({"role": "assistant", "content": reply.data["content"]})
            messages.append({"role": "user", "content": random_text(20, f"{number}.{turn}")})
        return served_by

    homes = await asyncio.gather(*map(converse, range(8)))

    assert [len(home) for home in homes] == [1] * 8
    assert len(set.union(*homes)) == 4
