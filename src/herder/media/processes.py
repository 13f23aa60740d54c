"""Runs decoders in other processes, since a thread that is stuck in one cannot be stopped."""

import asyncio
import contextlib
import importlib
import os
import pickle
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar, cast

from herder.media.errors import BadMedia

T = TypeVar("T")

START_SECS = 120.0
IDLE_SECS = 120.0
"""A process that has had no work for this long ends, and gives its memory back."""


class Overrun(Exception):
    """The work took too long, and its process was killed."""


class _Child:
    """`call` and `reap` block. `kill` ends a call that is under way."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = False
        self._turn = threading.Lock()
        self.retirement: asyncio.TimerHandle | None = None

    @property
    def gone(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def call(self, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        with self._turn:
            process = self._process = self._process or _spawn()
            if self._killed:
                process.kill()
            requests, replies = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
            try:
                pickle.dump(work, requests, pickle.HIGHEST_PROTOCOL)
                requests.flush()
                return cast(tuple[Any, Exception | None], pickle.load(replies))
            except (EOFError, OSError, pickle.UnpicklingError):
                raise ChildProcessError("a decoding process ended") from None

    def kill(self) -> None:
        self._killed = True
        if self._process:
            self._process.kill()

    def reap(self) -> None:
        with self._turn, contextlib.suppress(OSError), self._process or contextlib.nullcontext():
            self.kill()


class DecoderProcesses:
    def __init__(self, count: int) -> None:
        self._slots = asyncio.Semaphore(count)
        self._threads = ThreadPoolExecutor(2 * count, "herder-decoder")
        self._children: set[_Child] = set()
        self._idle: list[_Child] = []

    async def run(self, work: Callable[[], T], seconds: float) -> T:
        """`work` and its result are pickled. Its time starts once a process is ready for it."""
        async with self._slots:
            child = await self._ready_child()
            try:
                result, error = await self._call(child, work, seconds)
            except TimeoutError:
                raise Overrun from None
            except ChildProcessError:
                raise BadMedia("the decoder crashed on it") from None
            self._idle.append(child)
            child.retirement = asyncio.get_running_loop().call_later(IDLE_SECS, self._end, child)
        if error:
            raise error
        return result

    async def close(self) -> None:
        for child in list(self._children):
            self._end(child)
        await asyncio.to_thread(self._threads.shutdown)

    async def _ready_child(self) -> _Child:
        while self._idle:
            child = self._idle.pop()
            if child.retirement:
                child.retirement.cancel()
            if not child.gone:
                return child
            self._end(child)
        self._children.add(child := _Child())
        await self._call(child, _load_decoders, START_SECS)
        return child

    async def _call(self, child: _Child, work: Callable[[], T], seconds: float) -> tuple[T, Exception | None]:
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.get_running_loop().run_in_executor(self._threads, child.call, work)
        except BaseException:
            self._end(child)
            raise

    def _end(self, child: _Child) -> None:
        if child in self._children:
            self._children.remove(child)
            if child in self._idle:
                self._idle.remove(child)
            if child.retirement:
                child.retirement.cancel()
            child.kill()
            self._threads.submit(child.reap)


def _spawn() -> subprocess.Popen[bytes]:
    path = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # None of the gateway's keys.
        env={name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
        | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,
    )


def _load_decoders() -> None:
    for module in ("decoding.clips", "decoding.sounds", "preprocess"):
        importlib.import_module(f"herder.media.{module}")


def serve() -> None:
    """The other process's whole life."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.nice(5)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_outcome(pickle.load(sys.stdin.buffer)), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


def _outcome(work: Callable[[], T]) -> tuple[T | None, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _end_with_parent() -> None:
    hangup = select.poll()
    hangup.register(0, select.POLLHUP)
    hangup.poll()
    os._exit(0)
