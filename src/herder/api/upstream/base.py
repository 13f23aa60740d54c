"""What the translate lane needs from a dialect that an upstream speaks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from herder.api.sse import split_events
from herder.core.capabilities import Capabilities
from herder.core.errors import Unsupported
from herder.core.events import Events, Usage
from herder.core.request import Request

Json = dict[str, Any]


class ErrorEvent(Exception):
    """The upstream put an error of its own into the stream."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class StreamReader(ABC):
    """Emits nothing before the upstream's first real output, so that earlier failures can be retried."""

    begun = False
    """Whether any event was emitted."""

    def feed(self, events: bytes) -> None:
        """Takes whole events. Raises `ErrorEvent`, or a `WorkerError` for what it cannot read."""
        for event in events.split(b"\n\n"):
            head, _, data = event.partition(b"data: ")
            if data and b"\n" not in data and (not head or head == b"event: content_block_delta\n"):
                self._read(data)
            elif event:
                for _, name, data in split_events(event):
                    if name == b"error":
                        raise ErrorEvent(data)
                    if data:
                        self._read(data)

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether every choice got a finish reason, and no output since."""

    @abstractmethod
    def end(self) -> None:
        """Finishes the choices that got a finish reason. The stream's end marker does so too."""

    @abstractmethod
    def usage(self) -> Usage:
        """As reported, or else with one completion token for each event."""

    @abstractmethod
    def _read(self, data: bytes) -> None: ...


class Upstream(Struct, frozen=True):
    dialect: str
    path: str
    body: Callable[[Request, Capabilities], Json]
    """Of a streamed request, less the model. Raises `Unsupported` for what the dialect cannot say."""
    reader: Callable[[Request, Events], StreamReader]


def given(fields: Mapping[str, object]) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def refuse(request: Request, *names: str) -> None:
    """Raises if there are any names."""
    if names:
        message = f"The workers of the model {request.model!r} cannot honour {', '.join(names)}"
        raise Unsupported(message, param=names[0])
