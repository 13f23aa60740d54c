"""A SQLite connection on a thread of its own. What queues up while it works shares the next commit."""

import asyncio
import contextlib
import queue
import sqlite3
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from herder.core.errors import HerderError
from herder.store.sql.database import Work

T = TypeVar("T")

MOST_WAITING = 65_536
LARGEST_GROUP = 256


class _Session:
    """Its methods never suspend, so the thread runs shared asynchronous code without an event loop."""

    def __init__(self, connection: sqlite3.Connection, worded: Callable[[str], str]) -> None:
        self.connection = connection
        self._worded = worded

    async def run(self, statement: str, *arguments: object) -> Sequence[Any]:
        return self.connection.execute(self._worded(statement), arguments).fetchall()

    async def run_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        self.connection.executemany(self._worded(statement), rows)


@dataclass(slots=True)
class _Job:
    work: Work[Any]
    future: asyncio.Future[Any]
    result: object = None
    error: Exception | None = None

    def run(self, session: _Session) -> None:
        self.error = None
        try:
            self.work(session).send(None)
        except StopIteration as returned:
            self.result = returned.value
        except Exception as error:
            self.error = error
        else:
            self.error = RuntimeError("database work awaited something other than its session")


class SqliteThread:
    """Connects when first used, and again for as long as that fails."""

    def __init__(
        self, connect: Callable[[], sqlite3.Connection], worded: Callable[[str], str], *, writes: bool
    ) -> None:
        self._worded = worded
        self._connect = connect
        self._writes = writes
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._session: _Session | None = None
        self._stopped: asyncio.Event | None = None
        self._closing = False

    async def run(self, work: Work[T]) -> T:
        if self._closing or self._jobs.qsize() >= MOST_WAITING:
            raise sqlite3.OperationalError("it is closed" if self._closing else "too many calls are waiting")
        loop = asyncio.get_running_loop()
        if self._stopped is None:
            self._stopped = asyncio.Event()
            # A daemon, so that a disk that hangs cannot keep the process from ending.
            threading.Thread(
                target=self._serve, args=(loop, self._stopped), name="sqlite", daemon=True
            ).start()
        future: asyncio.Future[T] = loop.create_future()
        self._jobs.put(_Job(work, future))
        return await future

    async def close(self) -> None:
        self._closing = True
        if self._stopped is not None:
            self._jobs.put(None)
            await self._stopped.wait()

    def _serve(self, loop: asyncio.AbstractEventLoop, stopped: asyncio.Event) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            while self._serve_group(loop):
                pass
            if self._session is not None:
                self._session.connection.close()
            loop.call_soon_threadsafe(stopped.set)

    def _serve_group(self, loop: asyncio.AbstractEventLoop) -> bool:
        taken = [self._jobs.get()]
        while self._writes and len(taken) < LARGEST_GROUP and not self._jobs.empty():
            taken.append(self._jobs.get())
        if jobs := [job for job in taken if job is not None and not job.future.cancelled()]:
            try:
                self._session = self._session or _Session(self._connect(), self._worded)
                if self._writes:
                    _commit(self._session, jobs)
                else:
                    jobs[0].run(self._session)
            except Exception as error:
                for job in jobs:
                    job.error = error
            loop.call_soon_threadsafe(_answer, jobs)
        return taken[-1] is not None


def _commit(session: _Session, jobs: list[_Job]) -> None:
    """A job that fails half done is left out, and the others run again: that is cheaper than savepoints."""
    connection = session.connection
    while jobs:
        connection.execute("BEGIN IMMEDIATE")
        try:
            for job in jobs:
                changes = connection.total_changes
                job.run(session)
                refused_cleanly = isinstance(job.error, HerderError) and connection.total_changes == changes
                if job.error and not refused_cleanly:
                    jobs = [other for other in jobs if other is not job]
                    break
            else:
                connection.commit()
                return
        finally:
            connection.rollback()


def _answer(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future.done():
            continue
        if job.error is None:
            job.future.set_result(job.result)
        else:
            job.future.set_exception(job.error)
