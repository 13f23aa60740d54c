"""Runs the parts of one request at once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

SEQUENCES_AT_ONCE = 256


async def fan_out(
    work: Callable[[T], Awaitable[R]], items: Sequence[T], at_once: int = SEQUENCES_AT_ONCE
) -> list[R]:
    """The first failure cancels the rest."""
    if len(items) == 1:
        return [await work(items[0])]
    results: dict[int, R] = {}
    queue = enumerate(items)

    async def work_through() -> None:
        for number, item in queue:
            results[number] = await work(item)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(len(items), at_once)):
                tasks.create_task(work_through())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return [results[number] for number in range(len(items))]
