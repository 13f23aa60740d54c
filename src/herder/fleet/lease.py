"""A claim on a worker for one attempt."""

from collections.abc import Callable
from typing import Protocol, Self

from herder.core.events import Usage
from herder.core.spans import UNTRACED
from herder.fleet.worker import Worker


class LeaseObserver(Protocol):
    def prefilled(self, cached_tokens: int | None) -> None:
        """The first output came. A relayed reply tells its cached tokens only at the end, if at all."""

    def released(self, usage: Usage | None) -> None:
        """Called exactly once. `usage` is None if the worker never started on the request."""


class Lease:
    """Holds one unit of the worker's load until its scope is left, whatever happened."""

    __slots__ = ("_observer", "_outputs", "_released", "on_release", "span", "usage", "worker")

    def __init__(self, worker: Worker, observer: LeaseObserver | None = None) -> None:
        self.worker = worker
        self.usage: Usage | None = None
        """Set by the attempt. `prompt_tokens` is 0 where the worker did not report it."""
        self.on_release: Callable[[], None] | None = None
        self.span = UNTRACED
        self._observer = observer
        self._released = False
        self._outputs = worker.outputs
        worker.load += 1

    @property
    def worker_is_silent(self) -> bool:
        """Whether it has sent no piece of any answer since the lease began."""
        return self.worker.outputs == self._outputs

    def prefilled(self, cached_tokens: int | None) -> None:
        self.span.event("first output")
        if self._observer is not None:
            self._observer.prefilled(cached_tokens)

    def release(self) -> None:
        if self._released:
            return
        self._released = True
        self.worker.load -= 1
        self.span.end()
        if self._observer is not None:
            self._observer.released(self.usage)
        if self.on_release is not None:
            self.on_release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
