"""What a plugin is written against. All of it is exported from `herder`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

Json = dict[str, Any]


class Refused(Exception):
    """Raised by a plugin to refuse one request, with a message for its client."""

    def __init__(self, message: str, status: int = 403) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, kw_only=True)
class Caller:
    request_id: str
    tenant: str
    """As the file of rate limits names it, such as `auth:acme`."""
    endpoint: str
    """The API, such as `chat`, `responses` or `messages`."""
    headers: Mapping[str, str]
    """By lower-case name. They include the caller's key."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    status: int
    body: Json | None
    """None for a stream, which has been sent by now."""
    input_tokens: int
    output_tokens: int


@dataclass(frozen=True, kw_only=True)
class WorkerState:
    id: str
    model: str
    labels: Mapping[str, str]
    load: int
    """The requests that it holds."""
    uncached_tokens: int
    """How much of this prompt it is expected to compute."""


@dataclass(frozen=True, kw_only=True)
class ToolMarkers:
    """A call is `open`, a JSON object with `name` and `arguments`, and `close`.

    If `open` holds `{name}`, the name stands there, and the object is just the arguments.
    """

    open: str
    close: str = ""


@dataclass(frozen=True, kw_only=True)
class ReasoningMarkers:
    open: str
    close: str


class Plugin:
    """Override what you need. Methods run on the event loop, so they must not block."""

    tool_parsers: Mapping[str, ToolMarkers] = MappingProxyType({})
    reasoning_parsers: Mapping[str, ReasoningMarkers] = MappingProxyType({})
    media_families: Mapping[str, str | Callable[[Any], Any]] = MappingProxyType({})
    """By `model_type`: the known `model_type` whose preprocessing it shares, or a family's constructor."""

    def score(self, caller: Caller, workers: Sequence[WorkerState]) -> Sequence[float]:
        """The policy `plugin`: one score for each worker, of which the lowest wins."""
        raise NotImplementedError

    async def on_request(self, caller: Caller, body: Json) -> Json | None:
        """Sees each client's JSON body before the gateway does. A result replaces it."""

    async def on_response(self, caller: Caller, answer: Answer) -> Json | None:
        """Sees each answer that a client route gave with no error of its own. A result replaces the body."""

    async def on_store(self, caller: Caller, record: Json) -> Json | None:
        """Sees each response, conversation and item before it is stored. A result replaces it."""
