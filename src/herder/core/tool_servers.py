"""Tools that the gateway runs itself: what dialects and the tool loop share."""

import secrets
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct, field

HostedKind = Literal["web_search", "code_interpreter", "file_search", "image_generation"]

ERROR_PREFIX = "Error: "
"""Chat templates have no other way to say that a tool failed."""
_POSITION_DIGITS = 4


class ToolSpec(Struct, frozen=True, kw_only=True):
    """A tool as its server lists it."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    annotations: dict[str, Any] | None = None

    def hint(self, name: str, default: bool) -> bool:
        return bool((self.annotations or {}).get(name, default))


class ToolFilter(Struct, frozen=True, kw_only=True):
    """Takes the tools that meet all its conditions."""

    names: frozenset[str] | None = None
    without: frozenset[str] = frozenset()
    read_only: bool | None = None

    def takes(self, tool: ToolSpec) -> bool:
        named = (self.names is None or tool.name in self.names) and tool.name not in self.without
        return named and self.read_only in (None, tool.hint("readOnlyHint", False))


ALL_TOOLS = ToolFilter()
NO_TOOLS = ToolFilter(names=frozenset())


class ToolServer(Struct, kw_only=True):
    """An MCP server that a request names. Its URL and headers may hold secrets."""

    label: str
    param: str
    """Where the request names it, for errors."""
    url: str | None = None
    """None stands for the operator's server of this label."""
    headers: dict[str, str] = field(default_factory=dict)
    description: str | None = None
    allowed: ToolFilter = ALL_TOOLS
    always_ask: ToolFilter = NO_TOOLS
    never_ask: ToolFilter = ALL_TOOLS
    """A call needs approval unless this takes its tool and `always_ask` does not."""

    def __repr__(self) -> str:
        return f"ToolServer({self.label!r})"


class HostedTool(Struct, kw_only=True):
    """A provider's built-in tool, for which an MCP tool may stand. Its kind is its label."""

    kind: HostedKind
    type: str
    """As the request spells it."""
    param: str
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of every call. The request is refused if the tool does not take them."""
    hints: dict[str, Any] = field(default_factory=dict)
    """Arguments of every call, where the tool takes them."""
    max_uses: int | None = None


class ToolUse(Struct, frozen=True, kw_only=True):
    """One call by the model to a tool that the gateway runs."""

    id: str
    label: str
    name: str
    arguments: str
    kind: HostedKind | None = None
    """The hosted tool as whose call it is shown."""
    approved: bool = False


class ToolResult(Struct, frozen=True):
    text: str
    failure: Literal["error", "bad_call", "limit"] | None = None
    images: tuple[tuple[str, str], ...] = ()
    """The media type and base64 data of each."""

    @property
    def for_model(self) -> str:
        return ERROR_PREFIX + self.text if self.failure else self.text


class ServedTools(Struct, kw_only=True):
    servers: list[ToolServer] = field(default_factory=list)
    hosted: list[HostedTool] = field(default_factory=list)
    chosen: list[tuple[str | None, str | None]] = field(default_factory=list)
    """What joins `ToolChoice.names`: a label and a tool's name, either of which may be None for any."""
    choice_lasts: bool = False
    """Whether the chosen names bind later turns too."""
    approved: list[ToolUse] = field(default_factory=list)
    """Calls to run before the first turn. The messages hold each, with a result to be replaced."""
    max_calls: int | None = None

    def __bool__(self) -> bool:
        return bool(self.servers or self.hosted or self.approved)


class ToolEvents(Protocol):
    """What a tool loop adds to `Events`. These come between parts, and a turn's calls after its parts."""

    def listed(self, label: str, tools: Sequence[ToolSpec]) -> None: ...

    def started(self, use: ToolUse) -> None: ...

    def ended(self, use: ToolUse, result: ToolResult) -> None:
        """In the order in which the calls started."""

    def asked(self, use: ToolUse) -> None:
        """The call awaits approval in a later request."""

    def cut_off(self, use: ToolUse) -> None:
        """The call's turn was cut off, so it does not run."""

    def halted(self) -> None:
        """The model wanted more calls than it may make. `finish` follows."""


def new_turn() -> str:
    return secrets.token_hex(14)


def use_id(turn: str, position: int) -> str:
    """History tells parallel calls from successive ones by their ids alone."""
    return f"{turn}{position:0{_POSITION_DIGITS}x}"


def turn_of(id: str) -> str:
    return id[:-_POSITION_DIGITS] or id


def bearer(token: str | None) -> dict[str, str]:
    """The header for a token, which people paste with or without its scheme."""
    token = (token or "").strip()
    if token[:7].lower() == "bearer ":
        token = token[7:].strip()
    return {"authorization": f"Bearer {token}"} if token else {}
