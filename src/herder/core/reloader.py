"""Values that are made from files, and made again when those change."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from herder.core.errors import SetupError
from herder.core.paths import user_path

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECS = 1.0
Stamp = list[tuple[int, int, int] | None]


class Reloader:
    """It polls, since a mounted secret changes by a swap of links that file events miss."""

    def __init__(self) -> None:
        self._watches: list[tuple[list[str], Callable[[], Awaitable[None]]]] = []
        self._tasks: list[asyncio.Task[None]] = []

    def watch(self, paths: Sequence[str | None], load: Callable[[], T], use: Callable[[T], None]) -> None:
        """`load` runs in a thread, and raises `SetupError`. With no path, neither is ever called."""

        async def reload() -> None:
            use(await asyncio.to_thread(load))

        if given := [path for path in paths if path]:
            self._watches.append((given, reload))

    async def start(self) -> None:
        for paths, reload in self._watches:
            stamp = await asyncio.to_thread(_stamp, paths)
            await reload()
            self._tasks.append(asyncio.create_task(_follow(paths, reload, stamp)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def _follow(paths: list[str], reload: Callable[[], Awaitable[None]], loaded: Stamp) -> None:
    """A failed load is tried again, since its cause need not lie in the file."""
    seen, reported = loaded, None
    while True:
        await asyncio.sleep(POLL_SECS)
        before, seen = seen, await asyncio.to_thread(_stamp, paths)
        if loaded != seen == before:  # It has stood still, so it is not half written.
            try:
                await reload()
            except Exception as error:
                if reported != seen:
                    unexpected = not isinstance(error, SetupError)
                    log.error("%s; what was read before stays in use", error, exc_info=unexpected)
                reported = seen
            else:
                loaded = seen
                log.info("Reloaded %s", ", ".join(paths))


def _stamp(paths: list[str]) -> Stamp:
    stamp: Stamp = []
    for path in paths:
        try:
            status = user_path(path).stat()
            stamp.append((status.st_ino, status.st_size, status.st_mtime_ns))
        except OSError:
            stamp.append(None)
    return stamp
