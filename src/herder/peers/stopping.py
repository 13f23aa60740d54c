"""Ends tasks that talk to Redis."""

import asyncio
from collections.abc import Collection

INSIST_SECS = 0.1


async def stop(tasks: Collection[asyncio.Task[None]]) -> None:
    """Python 3.11's `wait_for`, which the Redis client uses, drops a cancellation that meets its result."""
    ended = asyncio.gather(*tasks, return_exceptions=True)
    while not ended.done():
        for task in tasks:
            task.cancel()
        await asyncio.wait([ended], timeout=INSIST_SECS)
