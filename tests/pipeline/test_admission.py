import asyncio
import contextlib
import random

import pytest

from herder.core.call import Call
from herder.core.errors import HerderError
from herder.core.metrics import Metrics
from herder.peers.limits import Limits
from herder.pipeline.admission import Admission
from herder.settings.gateway import GatewaySettings


def admission(**settings):
    return Admission(GatewaySettings(**settings), Metrics(), Limits())


@contextlib.asynccontextmanager
async def place_in(places):
    lane = await places.enter(Call(id=""))
    try:
        yield lane
    finally:
        places.leave(lane, "")


@pytest.mark.parametrize("seed", range(20))
async def test_places_go_in_order_and_none_is_lost_to_a_cancellation(seed):
    chance, places, order, tasks = random.Random(seed), admission(max_concurrent_requests=3), [], []

    async def request(number):
        async with place_in(places) as lane:
            if len(tasks) > number + 1:  # It had to wait.
                order.append(number)
            assert lane.serving <= 3
            for _ in range(chance.randrange(12)):
                await asyncio.sleep(0)

    for number in range(80):
        tasks.append(asyncio.create_task(request(number)))
        await asyncio.sleep(0)
        if chance.random() < 0.4:
            chance.choice(tasks[-8:]).cancel()
    await asyncio.wait(tasks)

    assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []
    assert order == sorted(order)
    lanes = [await asyncio.wait_for(places.enter(Call(id="")), 10) for _ in range(3)]
    assert lanes[0].serving == 3
    assert order


async def test_the_rate_limit_allows_a_burst_and_then_refuses_or_queues():
    strict = admission(max_concurrent_requests=2, rate_limit_tokens_per_second=0.001, queue_size=0)
    patient = admission(max_concurrent_requests=1, rate_limit_tokens_per_second=100)

    for places in strict, strict, patient, patient, patient:
        async with place_in(places):
            pass

    with pytest.raises(HerderError) as failure:
        await strict.enter(Call(id=""))
    assert failure.value.status == 429
