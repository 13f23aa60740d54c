"""`/readiness` speaks for all of a gateway's processes."""

import asyncio
from types import SimpleNamespace

import pytest

from herder.peers.bus import Bus
from herder.server.readiness import Readiness


class Process:
    near = True

    def __init__(self, name):
        self.bus, self.reason, self.frozen = Bus(name), None, False
        catalog = SimpleNamespace(unready_reason=lambda: self.reason)
        self.readiness = Readiness(SimpleNamespace(draining=False), catalog, self.bus)
        self.readiness.listening = True

    def meet(self, other):
        self.other = other
        self.bus.joined(other.bus.name, self)

    def send(self, packet, to):
        if not self.other.frozen:
            asyncio.get_running_loop().call_soon(self.other.bus.received, self.bus.name, packet, self.other)


@pytest.fixture
async def pair():
    one, other = Process("one"), Process("other")
    one.meet(other)
    other.meet(one)
    return one, other


async def test_it_is_ready_only_once_each_process_is(pair):
    one, other = pair
    other.reason = "no workers"
    assert [await each.readiness.objection() for each in pair] == ["no workers"] * 2
    other.reason = None
    assert await one.readiness.objection() is None


async def test_a_process_that_is_starting_or_frozen_does_not_take_the_others_out(pair):
    one, other = pair
    other.reason, other.readiness.listening = "no workers", False
    assert await one.readiness.objection() is None
    other.readiness.listening = other.frozen = True
    assert await one.readiness.objection() is None
