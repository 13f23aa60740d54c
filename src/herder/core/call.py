"""Who is asking. A call is always an argument, never ambient state."""

import math
import time
from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct, field

from herder.core.events import Usage
from herder.core.spans import UNTRACED, Span

TIMER_SLACK = 0.005
"""How early the event loop may fire a timer."""


class Source(Protocol):
    def pause(self) -> None: ...

    def resume(self) -> None: ...


class Flow(Struct, eq=False):
    """Passes a slow client's backpressure on to the upstream streams that feed it."""

    _sources: list[Source] = field(default_factory=list)
    paused: bool = False

    def attach(self, source: Source) -> None:
        self._sources.append(source)
        if self.paused:
            source.pause()

    def detach(self, source: Source) -> None:
        self._sources.remove(source)

    def pause(self) -> None:
        self.paused = True
        for source in self._sources:
            source.pause()

    def resume(self) -> None:
        self.paused = False
        for source in tuple(self._sources):
            source.resume()


class Call(Struct):
    id: str
    """The request id that the client sees. The client may have chosen it, so it need not be unique."""
    endpoint: str = ""
    """The dialect's name, for metrics."""
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """The client's headers, looked up by lower-case name."""
    forwarded: Mapping[str, str] = field(default_factory=dict)
    """The headers that go on to workers."""
    tenant: str = ""
    """Whose stored history it sees."""
    account: str = ""
    """Whom limits and usage count against, such as `auth:acme` or `ip:10.0.0.7`."""
    span: Span = UNTRACED
    storage_context: Mapping[str, str] = field(default_factory=dict)
    """Values from the client's headers that are saved with what this call stores."""
    flow: Flow = field(default_factory=Flow)
    usage: Usage = field(default_factory=Usage)
    """Of the call's generations that have ended, however they ended."""
    worker_id: str | None = None
    """The worker of the latest attempt."""
    ran_tools: bool = False
    """If so, sending the request again could repeat what they did."""

    @property
    def logged(self) -> dict[str, str]:
        """The `extra` of a log record about it."""
        return {"request_id": self.id}

    @property
    def overdue(self) -> bool:
        return time.monotonic() >= self.deadline - TIMER_SLACK
