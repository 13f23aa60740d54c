"""Runs things side by side until one of them ends."""

import asyncio
from collections.abc import Coroutine


class _Ended(Exception):
    pass


async def first_to_end(*rivals: Coroutine[object, object, None]) -> None:
    """Raises what the first raised. The others are cancelled once only, so that they can clean up."""

    def end(task: asyncio.Task[None]) -> None:
        if not ended.done():
            ended.set_result(None)

    ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    try:
        async with asyncio.TaskGroup() as group:
            for rival in rivals:
                group.create_task(rival).add_done_callback(end)
            await ended
            raise _Ended
    except ExceptionGroup as errors:
        if error := next((each for each in errors.exceptions if not isinstance(each, _Ended)), None):
            raise error from error.__cause__
