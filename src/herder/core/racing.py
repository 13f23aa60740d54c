"""Runs things side by side until one of them ends."""

import asyncio
from collections.abc import Coroutine


async def first_to_end(*rivals: Coroutine[object, object, object]) -> None:
    """Raises the earliest error. The others are cancelled once only, and have cleaned up when this ends.

    A `TaskGroup` would lose a cancel that came while they clean up.
    """
    tasks = [asyncio.create_task(rival) for rival in rivals]
    errors: list[BaseException] = []

    def note(task: asyncio.Task[object]) -> None:
        if not task.cancelled() and (error := task.exception()):
            errors.append(error)

    for task in tasks:
        task.add_done_callback(note)
    cancel = None
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError as error:
        cancel = error
    for task in tasks:
        task.cancel()
    while True:
        try:
            await asyncio.wait(tasks)
            break
        except asyncio.CancelledError as error:
            cancel = error
    if failure := cancel or next(iter(errors), None):
        raise failure
