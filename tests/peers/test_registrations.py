"""The operator's changes to workers, as replicas and later starts see them."""

import asyncio

import pytest
import redis.asyncio

from herder.core.metrics import Metrics
from herder.fleet.registrations import Registration
from herder.fleet.spec import WorkerSpec
from herder.peers.ledger import Slot
from herder.peers.peers import Kinship, Peers
from tests.peers.test_replicas import together
from tests.server.rig import eventually, open_rig


@pytest.fixture
def shared(redis_server):
    return {"state_url": redis_server.empty_database()["redis_url"], "dp_aware": True}


@pytest.fixture
async def pair(rig, shared):
    pair = [await rig.gateway(**shared) for _ in range(2)]
    await together(pair)
    return pair


async def until_all_show(clients, *expected, fields=("url", "status", "priority")):
    async def shown(client):
        return sorted(tuple(each[field] for field in fields) for each in await client.workers())

    async def reached():
        return [await shown(client) for client in clients] == [list(expected)] * len(clients)

    await eventually(reached, 10)


async def path_of(client, url):
    return next(f"/workers/{each['id']}" for each in await client.workers() if each["url"] == url)


async def test_adding_a_worker_again_brings_its_deleted_rank_back_everywhere(rig, shared, pair):
    url = (await rig.worker(ranks=2)).url
    await pair[0].post("/workers", {"url": url})
    await until_all_show(pair, (f"{url}@0", "ready", 50), (f"{url}@1", "ready", 50))
    await pair[1].send("PATCH", await path_of(pair[1], f"{url}@1"), {"priority": 3})
    await pair[1].send("DELETE", await path_of(pair[1], f"{url}@0"))
    await until_all_show([*pair, await rig.gateway(**shared)], (f"{url}@1", "ready", 3))

    await pair[0].post("/workers", {"url": url, "priority": 9})

    everyone = [*pair, await rig.gateway(**shared)]
    await until_all_show(everyone, (f"{url}@0", "ready", 9), (f"{url}@1", "ready", 9))
    for rank in range(2):
        await pair[0].send("DELETE", await path_of(pair[0], f"{url}@{rank}"))
    await until_all_show([*everyone, await rig.gateway(**shared)])


async def test_a_change_to_a_whole_worker_reaches_the_ranks_that_others_made_of_it(rig, shared):
    url = (await rig.worker(ranks=2)).url
    whole, split = await rig.gateway(**shared | {"dp_aware": False}), await rig.gateway(**shared)
    await together([whole, split])
    path = (await whole.post("/workers", {"url": url})).headers["location"]
    await until_all_show([split], (f"{url}@0", "ready", 50), (f"{url}@1", "ready", 50))

    await whole.send("PATCH", path, {"priority": 7})
    await whole.post(f"{path}/drain")

    both = [split, await rig.gateway(**shared)]
    await until_all_show(both, (f"{url}@0", "draining", 7), (f"{url}@1", "draining", 7))
    await whole.send("DELETE", path)
    await until_all_show(both)


@pytest.mark.parametrize("method", ["DELETE", "PATCH"])
async def test_touching_a_leaving_worker_spares_its_successor_at_that_address(rig, pair, method):
    worker = await rig.worker()
    path = (await pair[0].post("/workers", {"url": worker.url})).headers["location"]
    await until_all_show(pair, (worker.url, "ready", 50))
    await pair[0].send("PATCH", path, {"health": {"drain_settle_secs": 600}})
    await pair[0].send("DELETE", path)
    await pair[0].post("/workers", {"url": worker.url, "priority": 9})
    leaving = next(each["id"] for each in await pair[0].workers() if each["priority"] == 50)

    await pair[0].send(method, f"/workers/{leaving}", {})

    await until_all_show(pair, (worker.url, "draining", 50), (worker.url, "ready", 9))


async def test_a_later_start_keeps_the_operator_s_changes_and_follows_its_own_flags(rig, shared):
    worker, other = await rig.worker(), await rig.worker()
    async with open_rig() as first:
        client = await first.gateway(worker, **shared)
        path = await path_of(client, worker.url)
        await client.send("PATCH", path, {"priority": 7})

    flags = {"pd_disaggregation": True, "prefill": (worker.url,), "decode": (other.url,)}
    later = await rig.gateway(**shared | flags)

    await until_all_show([later], (7, "prefill"), (50, "decode"), fields=("priority", "worker_type"))


async def test_an_added_worker_inherits_nothing_from_one_that_a_flag_once_listed(rig, shared):
    worker = await rig.worker()
    async with open_rig() as first:
        client = await first.gateway(worker, **shared)
        path = await path_of(client, worker.url)
        await client.send("PATCH", path, {"priority": 7})
        await client.post(f"{path}/drain")
    later = await rig.gateway(**shared)

    await later.post("/workers", {"url": worker.url, "priority": 9})

    await until_all_show([later], (worker.url, "ready", 9))


async def started_peers(rig, state_url):
    peers = Peers(state_url, Kinship(), Metrics())
    table = peers.table("workers", Registration, lambda *_: None)
    rig.stack.push_async_callback(peers.close)
    await peers.start()
    return peers, table


async def test_a_shared_worker_that_cannot_be_added_here_holds_up_nothing(rig, shared, caplog):
    worker = await rig.worker()
    async with open_rig() as first:
        _, table = await started_peers(first, shared["state_url"])
        for url in ("gopher://127.0.0.1:1", worker.url):
            table.put(url, Registration(WorkerSpec(url=url)))

    client = await asyncio.wait_for(rig.gateway(**shared), 10)

    await until_all_show([client], (worker.url, "ready", 50))
    assert "A shared entry of workers is left out here" in caplog.text


async def test_limits_are_still_decided_after_an_answer_that_cannot_be_read(rig, shared, monkeypatch):
    async def garbled(*_):
        return b"?"

    peers, _ = await started_peers(rig, shared["state_url"])
    monkeypatch.setattr(redis.asyncio.Redis, "evalsha", garbled)

    async with asyncio.timeout(10):
        refusals = [await peers.limits.take(Slot("places", 1)) for _ in range(2)]

    assert [refusal is None for refusal in refusals] == [True, False]
