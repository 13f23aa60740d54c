"""Which workers get a split request, and when."""

import asyncio
from collections import Counter

import pytest

from herder.sim.fabric import Fabric
from herder.sim.vocabulary import random_text
from tests.media.samples import png
from tests.ports import free_port
from tests.server.rig import eventually
from tests.server.split.apis import APIS
from tests.server.split.fleets import open_fleet, register
from tests.server.test_placement import request_for


@pytest.mark.slow
@pytest.mark.parametrize("names", ["vllm-grpc", "sglang-http"])
async def test_conversations_spread_over_prefill_and_each_stays_put(rig, names):  # Field case 28
    fleet = await open_fleet(rig, names, each=4)
    prefills = fleet.roles["prefill"]

    for api in "/v1/chat/completions", "/v1/completions", "/generate":
        conversations = [[random_text(200, api), random_text(600, f"{api}{number}")] for number in range(8)]
        homes = [set() for _ in conversations]
        for turn in range(5):
            for turns, home in zip(conversations, homes, strict=True):
                for worker in prefills:
                    worker.reset()
                await fleet.client.post(api, request_for(api, turns))
                home.update(worker.url for worker in prefills if worker.calls)
                turns += [random_text(20, turn), random_text(30, turns[1][:40] + str(turn))]

        assert [len(home) for home in homes] == [1] * 8, api
        shares = Counter(home.pop() for home in homes)
        assert (len(shares), max(shares.values()) <= 3) == (4, True), api


@pytest.mark.parametrize("names", ["vllm-grpc", "vllm-http", "sglang-grpc", "sglang-http"])
async def test_a_split_request_is_explained_with_both_legs(rig, names):
    fleet = await open_fleet(rig, names, decode_policy="round_robin")
    ids = {worker["worker_type"]: worker["id"] for worker in await fleet.client.workers()}

    await fleet.client.chat()
    await fleet.settled()

    (explained,) = (await fleet.client.get("/routing/requests")).data["requests"]
    decode = explained["decode"]
    assert (explained["worker_id"], explained["policy"]) == (ids["prefill"], "cache_aware")
    assert (decode["worker_id"], decode["policy"], decode["state"]) == (ids["decode"], "round_robin", "done")
    assert [candidate["worker_id"] for candidate in decode["candidates"]] == [ids["decode"]]
    assert 0 < decode["first_output_secs"] <= decode["duration_secs"]


async def test_each_role_has_its_own_policy(rig):
    fleet = await open_fleet(rig, "vllm-grpc", each=2, decode_policy="round_robin")

    for _ in range(6):
        await APIS["chat"].ask(fleet.client, random_text(300, "same"), False)

    assert sorted(len(worker.calls) for worker in fleet.roles["prefill"]) == [0, 6]
    assert [len(worker.calls) for worker in fleet.roles["decode"]] == [3, 3]
    selections = {"worker_type": "decode", "policy": "round_robin"}
    assert await fleet.client.metric("smg_worker_selection_total", **selections) == 6


async def test_only_workers_that_can_hand_over_to_each_other_are_paired(rig):
    kinds = [
        {"pairing_protocol": "a"},
        {"pairing_protocol": "b"},
        {"pairing_protocol": "a", "kv_connector": "MooncakeConnector"},
        {"runtime": "sglang"},
    ]
    fabrics = [Fabric() for _ in kinds]
    client = await rig.gateway(policy="round_robin")
    for kind, fabric in zip(kinds, fabrics, strict=True):
        for role in "prefill", "decode":
            await register(client, await rig.worker(role=role, fabric=fabric, **kind), role)
    await client.until_statuses(*["ready"] * 8)

    statuses = [(await client.chat(max_tokens=2)).status for _ in range(12)]

    assert (statuses, [fabric.moved for fabric in fabrics]) == ([200] * 12, [3] * 4)


async def test_the_flags_list_workers_by_role_and_a_pair_makes_the_gateway_ready(rig):
    options = {"runtime": "sglang", "fabric": Fabric(), "bootstrap_port": 9001}
    prefill = await rig.worker(role="prefill", **options)
    decode = await rig.worker(role="decode", port=free_port(), **options)
    await decode.stop()
    client = await rig.gateway(pd_disaggregation=True, prefill=(f"{prefill.url} 9001",), decode=(decode.url,))
    await client.until_statuses("ready", "pending")
    assert ((await client.get("/readiness")).status, (await client.chat()).status) == (503, 503)

    await decode.start()

    async def ready():
        return (await client.get("/readiness")).status == 200

    await eventually(ready)
    assert ((await client.chat()).status, decode.calls[0].room.port) == (200, 9001)


async def test_prefill_waits_until_decode_has_room(rig):
    fleet = await open_fleet(rig, "vllm-grpc", options={"max_running": 2})
    hold = fleet["decode"].hold(after=1)

    asking = [asyncio.create_task(fleet.client.chat(max_tokens=4)) for _ in range(5)]
    await fleet["decode"].called(2, sent=1)
    await fleet.client.until_metric("smg_http_requests_total", 5, path="/v1/chat/completions")
    assert len(fleet["prefill"].calls) == 2
    hold.release()

    assert [reply.status for reply in await asyncio.gather(*asking)] == [200] * 5
    await fleet.settled()


async def test_a_request_that_finds_no_room_in_time_is_shed(rig):
    fleet = await open_fleet(rig, "vllm-grpc", options={"max_running": 1}, pd_admission_wait_secs=0.05)
    hold = fleet["decode"].hold()
    first = asyncio.create_task(fleet.client.chat())
    await fleet["decode"].called()

    shed = await fleet.client.chat()
    hold.release()

    assert (shed.status, shed.headers["retry-after"], (await first).status) == (503, "1", 200)
    assert "No decode worker had room" in shed.raw


async def test_the_queue_for_prefill_is_bounded(rig):
    limits = {"prefill_max_inflight_requests_per_worker": 1, "prefill_queue_size": 1}
    fleet = await open_fleet(rig, "vllm-grpc", **limits)
    hold = fleet["prefill"].hold()

    asking = [asyncio.create_task(fleet.client.chat()) for _ in range(3)]
    await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
    hold.release()

    assert sorted(reply.status for reply in await asyncio.gather(*asking)) == [200, 200, 429]
    await fleet.settled()


async def test_an_item_always_goes_to_the_same_encoder_and_text_to_none(rig, seeing):
    fleet = await open_fleet(rig, "tokenspeed-grpc", "epd", each=2, options=seeing)
    images = [png((number * 10, 0, 0)) for number in range(24)]

    for text, image in [("text", None), *((text, image) for text in "ab" for image in images)]:
        await APIS["chat"].ask(fleet.client, text, False, image)

    seen = [Counter(call.media[0].hash for call in worker.calls) for worker in fleet.roles["encode"]]
    assert all(seen)
    assert [count for each in seen for count in each.values()] == [2] * len(images)
    assert not any(item.encoder_input.data for call in fleet.calls("prefill") for item in call.media)
