import asyncio

import pytest

from herder.core.racing import first_to_end


class Slow:
    """Runs for ever, and cleans up only once it is let."""

    def __init__(self):
        self.cleaning, self.let, self.cleaned = asyncio.Event(), asyncio.Event(), False

    async def run(self):
        try:
            await asyncio.Future()
        finally:
            self.cleaning.set()
            await self.let.wait()
            self.cleaned = True


async def fail(message):
    raise ValueError(message)


async def fail_when_cancelled():
    try:
        await asyncio.Future()
    finally:
        raise ValueError("in cleanup")


async def test_the_others_have_cleaned_up_when_it_returns():
    slow = Slow()
    slow.let.set()
    await first_to_end(slow.run(), asyncio.sleep(0))
    assert slow.cleaned


async def test_the_first_failure_is_the_one_raised():
    with pytest.raises(ValueError, match="first"):
        await first_to_end(fail_when_cancelled(), fail("first"))


async def test_a_failed_cleanup_is_not_lost():
    with pytest.raises(ValueError, match="in cleanup"):
        await first_to_end(fail_when_cancelled(), asyncio.sleep(0))


async def test_a_cancel_during_the_cleanup_waits_for_it_and_is_not_lost():
    slow = Slow()
    race = asyncio.create_task(first_to_end(slow.run(), asyncio.sleep(0)))
    await slow.cleaning.wait()
    race.cancel()
    await asyncio.sleep(0.01)
    slow.let.set()
    await asyncio.wait([race])
    assert race.cancelled()
    assert slow.cleaned
