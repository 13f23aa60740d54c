"""What the server and the relay lane need from a dialect."""

from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from herder.core.call import Call
from herder.core.errors import HerderError
from herder.core.events import Output, Sink, Usage
from herder.core.request import Request


class Exchange(Protocol):
    """One parsed body: the request, and the caller's wishes for the shape of the reply."""

    request: Request


class GenerationExchange(Exchange, Protocol):
    def sink(self, call: Call, output: Output) -> Sink:
        """Writes nothing until its first event. `request.model` is set by now."""


class StreamWatch(Protocol):
    """A cheap look at a stream that is relayed as bytes."""

    finished: bool
    """The worker ended the stream properly, or with an error event of its own."""
    failed: bool
    """The worker sent an error event, or gave up on a choice."""

    def scan(self, events: bytes) -> bytes:
        """Takes whole events and returns those to forward: all, less an end marker that came too early."""

    def missing_end(self) -> bytes:
        """The end marker, if it is all that the stream still lacks."""

    def usage(self) -> Usage:
        """The usage so far: as reported, or else with one completion token for each event."""

    def heartbeat(self) -> bytes: ...

    def error_event(self, error: HerderError) -> bytes:
        """The dialect's own failure, as the next event of this stream."""


ExchangeT = TypeVar("ExchangeT", bound=Exchange, covariant=True)


class Relayable(ABC):
    """An API, as far as the relay lane needs to know it."""

    name: str
    """As in `Capabilities.dialects` and in metric labels."""
    path: str
    id_prefix: str
    """Of the request ids that the gateway makes up."""
    depends_on_model = False
    """An engine has the route only for some models, and cannot be asked for which."""

    @abstractmethod
    def error_body(self, error: HerderError) -> bytes: ...

    @abstractmethod
    def watch(self, request: Request) -> StreamWatch: ...

    @abstractmethod
    def read_usage(self, body: bytes, n: int = 1) -> Usage:
        """The usage in a relayed reply that was not streamed; zeros if it has none.

        `n` is the number of choices that were asked for each prompt.
        """


class Dialect(Relayable, Generic[ExchangeT]):
    @abstractmethod
    def parse(self, body: bytes) -> ExchangeT:
        """Raises `InvalidRequest` for what no worker would take; notes the rest in `Request.relay_only`."""
