"""Waiting for whichever comes first."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

T = TypeVar("T")


async def first_of(*awaited: Awaitable[T]) -> T:
    """The others are cancelled, and have ended when this returns."""
    async with cancelled_on_exit() as tasks:
        tasks += map(asyncio.ensure_future, awaited)
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        result: T = next(task for task in tasks if task.done()).result()
        return result


async def within(seconds: float, awaited: Awaitable[object]) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await awaited
    except TimeoutError:
        return False
    return True


@contextlib.asynccontextmanager
async def cancelled_on_exit() -> AsyncIterator[list[asyncio.Future[Any]]]:
    tasks: list[asyncio.Future[Any]] = []
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
