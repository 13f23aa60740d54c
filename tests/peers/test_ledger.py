"""The ledger in Python and the one in Redis, and limits kept with them."""

import asyncio
import contextlib
import random
import time
from importlib.resources import files

import msgspec
import pytest

from herder.core.metrics import Metrics
from herder.peers.door import new_door
from herder.peers.hub import hub_at
from herder.peers.ledger import PLACE_SECS, SLOT_RETRY_SECS, Ask, Batch, Ledger, Outcome, Slot, Tokens
from herder.peers.peers import Kinship, Peers
from herder.peers.stopping import stop
from tests.server.rig import eventually


@pytest.mark.parametrize("seed", range(4))
def test_redis_decides_as_python_does(redis_server, seed):
    redis_server.empty_database()
    source = files("herder.peers").joinpath("ledger.lua").read_text()
    chance, ledger, now, verdicts = random.Random(seed), Ledger(), time.time(), set()
    needs = [Slot("a", 2), Slot("b", 4, amount=2), Tokens("c", 0.013, 3), Tokens("d", 0.07, 5, 7)]
    with redis_server.client() as redis:
        script = redis.register_script(source.replace("clock[1] + clock[2] / 1e6", "tonumber(ARGV[5])"))
        for _ in range(300):
            now += chance.choice([0.001, 0.3, 0.3, 9.7])
            batch = Batch(
                chance.choice("xyz"),
                {name: 1 for name in "ab" if chance.random() < 0.5},
                chance.random() < 0.8,
                [Tokens("d", 0.07, 5, chance.choice([-2, 1]))] * (chance.random() < 0.2),
                [
                    Ask(chance.sample(needs, chance.randint(1, 2)), chance.random() < 0.6)
                    for _ in range(chance.randrange(3))
                ],
            )
            answer = script(["test"], [msgspec.json.encode(batch), 10**6, PLACE_SECS, SLOT_RETRY_SECS, now])
            theirs, ours = msgspec.json.decode(answer, type=Outcome), ledger.settle(batch, now)

            assert theirs.awaited == ours.awaited
            assert [each and each.name for each in theirs.refusals] == [
                each and each.name for each in ours.refusals
            ]
            waits = [[each.retry_after for each in one.refusals if each] for one in (theirs, ours)]
            assert waits[0] == pytest.approx(waits[1], abs=1e-3)
            verdicts.update(each and each.name for each in ours.refusals)
    assert verdicts == {None, "a", "b", "c", "d"}


@contextlib.asynccontextmanager
async def new_hub():
    with new_door() as door:
        async with hub_at(door):
            yield door


@pytest.fixture(params=["hub", "redis"])
async def peers(request):
    async with contextlib.AsyncExitStack() as stack:
        hub = url = None
        if request.param == "hub":
            hub = await stack.enter_async_context(new_hub())
        else:
            url = request.getfixturevalue("redis_server").empty_database()["redis_url"]
        peers = [Peers(url, Kinship(hub), Metrics()) for _ in range(3)]
        for one in peers:
            await one.start()
            stack.push_async_callback(one.close)
        await eventually(lambda: all(len(one.bus.peers) == 2 for one in peers))
        yield peers


@pytest.mark.parametrize("amount", [1, 2**33])
async def test_a_limit_holds_among_peers_and_nothing_leaks_when_takers_are_cancelled(peers, amount):
    slot, chance, inside, most = Slot("places", 5 * amount - 1, amount=amount), random.Random(0), 0, 0

    async def visit(limits):
        nonlocal inside, most
        if not await limits.take(slot):
            inside += 1
            most = max(most, inside)
            try:
                await asyncio.sleep(chance.random() / 100)
            finally:
                inside -= 1
                limits.release(slot)

    for _ in range(30):
        tasks = [asyncio.create_task(visit(chance.choice(peers).limits)) for _ in range(16)]
        for task in chance.sample(tasks, 5):
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait(tasks)

    assert most == 4
    for _ in range(4):
        await asyncio.wait_for(peers[0].limits.acquire(lambda: {"place": [slot]}), 10)
    assert await peers[1].limits.take(slot)


async def test_a_dead_process_is_cleared_from_redis_by_another_of_its_gateway(redis_server, monkeypatch):
    monkeypatch.setattr("herder.peers.redis_link.SILENCE_SECS", 3600)
    url, slot = redis_server.empty_database()["redis_url"], Slot("places", 1)
    async with contextlib.AsyncExitStack() as stack:
        kinships = *[Kinship(await stack.enter_async_context(new_hub()))] * 2, Kinship()
        doomed, survivor, replica = peers = [Peers(url, kinship, Metrics()) for kinship in kinships]
        for one in peers:
            await one.start()
            stack.push_async_callback(one.close)
        await eventually(lambda: all(len(one.bus.peers) == 2 for one in peers))
        assert not await doomed.limits.take(slot)
        assert await survivor.limits.take(slot)

        await stop(doomed._tasks)
        doomed.hub.transport.abort()

        await eventually(lambda: list(replica.bus.peers) == [survivor.bus.name], 10)
        assert not await survivor.limits.take(slot)
