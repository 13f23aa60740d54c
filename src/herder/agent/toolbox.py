"""The tools of one request's servers, under the names by which the model knows them."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec.structs import replace

from herder.agent.config import ToolConfig
from herder.agent.failures import ServerFailure
from herder.agent.servers import Link, Servers
from herder.core.errors import HerderError, InvalidRequest, Unsupported
from herder.core.request import Message, Request, Tool, ToolCall, ToolChoice
from herder.core.tool_servers import HostedKind, HostedTool, ServedTools, ToolServer, ToolSpec
from herder.net.guard import Blocked

MAX_SERVERS = 32
MAX_NAME_LENGTH = 64
"""What providers take as a function's name."""


@dataclass(eq=False, kw_only=True)
class Offer:
    label: str
    link: Link
    remote_name: str
    spec: ToolSpec
    """As the client sees it."""
    config: ToolConfig
    kind: HostedKind | None
    objection: str | None
    shown: str = ""
    """The model's name for it."""
    context: str | None = None
    needs_approval: bool = False
    fixed: dict[str, Any] = field(default_factory=dict)
    uses_left: int | None = None
    hosted: bool = False

    def function(self) -> Tool:
        description = "\n\n".join(filter(None, (self.context, self.spec.description)))
        return Tool({"name": self.shown, "description": description, "parameters": self.spec.parameters})


class Toolbox:
    def __init__(self, request: Request, served: ServedTools, offers: Sequence[Offer]) -> None:
        self._request = request
        self._served = served
        self._client_names = {tool.name for tool in request.tools}
        self._offers = offers
        self._by_name = _named(offers, self._client_names)

    @classmethod
    async def open(
        cls, request: Request, served: ServedTools, servers: Servers, tenant: str, scope: ExitStack
    ) -> Self:
        _check_labels(served)
        hosts = [(tool, *servers.hosting(tool)) for tool in served.hosted]
        links = [(server, servers.link(server, tenant, scope)) for server in served.servers]
        try:
            async with asyncio.TaskGroup() as tasks:
                listings = [tasks.create_task(_server_offers(*each)) for each in links]
                listings += [tasks.create_task(_hosted_offers(*each)) for each in hosts]
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return cls(request, served, [offer for listing in listings for offer in listing.result()])

    def listings(self) -> Iterator[tuple[str, list[ToolSpec]]]:
        for server in self._served.servers:
            offers = [offer for offer in self._offers if offer.label == server.label]
            if not any(offer.link.config.internal for offer in offers):
                yield server.label, [offer.spec for offer in offers if not offer.objection]

    def first_turn(self) -> Request:
        """The request with functions in place of servers."""
        request = self._request
        tools = request.tools + [offer.function() for offer in self._offers if not offer.objection]
        if request.tool_choice.mode == "required" and not tools:
            raise InvalidRequest("A tool call is required, but no tool is on offer", param="tool_choice")
        return replace(
            request, served=None, tools=tools, tool_choice=self._choice(), messages=self._history()
        )

    def is_clients(self, name: str) -> bool:
        """Models sometimes leave out a namespace, the client's or a server's."""
        if name in self._client_names or name in self._by_name:
            return name in self._client_names
        return any(each.endswith(f"__{name}") for each in self._client_names)

    def called(self, name: str) -> Offer | None:
        if name in self._by_name:
            return self._by_name[name]
        meant = [each for each in self._offers if name in (each.spec.name, each.hosted and each.label)]
        return meant[0] if len(meant) == 1 else None

    def find(self, label: str, name: str) -> Offer | None:
        offers = (offer for offer in self._offers if label in (offer.label, offer.kind))
        return next((each for each in offers if each.spec.name == name or name == each.kind == label), None)

    def _choice(self) -> ToolChoice:
        choice = self._request.tool_choice
        names = list(choice.names or ())
        for label, name in self._served.chosen:
            offers = (offer for offer in self._offers if label in (None, offer.label) and not offer.objection)
            if not (chosen := [offer.shown for offer in offers if name in (None, offer.spec.name)]):
                wanted = f"tool {name[:MAX_NAME_LENGTH]!r}" if name else "tools"
                server = f"The MCP server {label!r} offers no" if label else "The request has no"
                raise InvalidRequest(f"{server} {wanted}", param="tool_choice")
            names += chosen
        return replace(choice, names=tuple(dict.fromkeys(names))) if self._served.chosen else choice

    def _history(self) -> list[Message]:
        """Earlier calls get the names that their tools have now."""
        messages, names = [], {}
        for message in self._request.messages:
            parts = list(message.parts)
            for index, part in enumerate(parts):
                if (
                    isinstance(part, ToolCall)
                    and part.server
                    and (offer := self.find(part.server, part.name))
                ):
                    parts[index], names[part.id] = replace(part, name=offer.shown), offer.shown
            messages.append(
                replace(message, parts=parts, name=names.get(message.tool_call_id or "", message.name))
            )
        return messages


def _check_labels(served: ServedTools) -> None:
    labelled = [(server.label, server.param) for server in served.servers]
    labelled += [(tool.kind, tool.param) for tool in served.hosted]
    if len(labelled) > MAX_SERVERS:
        raise InvalidRequest(f"A request may name at most {MAX_SERVERS} MCP servers", param="tools")
    seen = set()
    for label, param in labelled:
        if label in seen:
            raise InvalidRequest(f"The request names {label!r} twice", param=param)
        seen.add(label)


def _named(offers: Sequence[Offer], client_names: set[str]) -> dict[str, Offer]:
    """A tool keeps its own name unless another has it too. The client's tools always keep theirs."""
    counts = Counter([*client_names, *(offer.spec.name for offer in offers if not offer.objection)])
    named: dict[str, Offer] = {}
    for offer in sorted(offers, key=lambda each: bool(each.objection)):
        name = offer.spec.name if counts[offer.spec.name] < 2 else f"{offer.label}__{offer.spec.name}"
        name = stem = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[-MAX_NAME_LENGTH:] or "tool"
        number = 1
        while name in named or name in client_names:
            number += 1
            name = f"{stem[: MAX_NAME_LENGTH - 6]}_{number}"
        offer.shown, named[name] = name, offer
    return named


async def _list(link: Link, label: str, param: str) -> list[ToolSpec]:
    try:
        return await link.connection.tools()
    except Blocked as blocked:
        message = f"The MCP server {label!r} cannot be used: {blocked} (--mcp-allowed-hosts)"
        raise InvalidRequest(message, code="mcp_server_not_allowed", param=param) from None
    except ServerFailure as failure:
        raise _unusable(label, param, str(failure)) from None


def _unusable(label: str, param: str, problem: str) -> HerderError:
    message = f"The tools of the MCP server {label!r} cannot be listed: {problem:.500}"
    return HerderError(message, status=424, code="mcp_server_unavailable", param=param)


def _offer(label: str, link: Link, tool: ToolSpec, listing: Sequence[ToolSpec]) -> Offer:
    config = link.config.tools.get(tool.name) or ToolConfig()
    return Offer(
        label=label,
        link=link,
        remote_name=tool.name,
        spec=replace(tool, name=config.alias or tool.name, parameters=config.parameters(tool.parameters)),
        config=config,
        kind=config.kind,
        objection=link.config.policy.objection(tool, link.config.rule_names(tool, listing)),
    )


async def _server_offers(server: ToolServer, link: Link) -> list[Offer]:
    listing = await _list(link, server.label, server.param)
    offers = [_offer(server.label, link, tool, listing) for tool in listing]
    for offer in offers:
        offer.context = server.description
        offer.needs_approval = server.always_ask.takes(offer.spec) or not server.never_ask.takes(offer.spec)
    return [offer for offer in offers if server.allowed.takes(offer.spec)]


async def _hosted_offers(tool: HostedTool, link: Link, name: str) -> list[Offer]:
    listing = await _list(link, tool.kind, tool.param)
    listed = next((each for each in listing if each.name == name), None)
    if listed is None:
        raise _unusable(tool.kind, tool.param, f"it has no tool {name!r}")
    offer = _offer(tool.kind, link, listed, listing)
    if offer.objection:
        raise Unsupported(f"Tools of type {tool.type!r} are denied: {offer.objection}", param=tool.param)
    taken = offer.spec.parameters.get("properties") or ()
    for option in tool.options:
        if option not in taken:
            raise Unsupported(f"The gateway's {tool.type!r} tool does not take {option!r}", param=tool.param)
    offer.fixed = {key: value for key, value in (tool.hints | tool.options).items() if key in taken}
    offer.spec = replace(
        offer.spec, parameters=ToolConfig(overrides=offer.fixed).parameters(offer.spec.parameters)
    )
    offer.kind, offer.hosted, offer.uses_left = tool.kind, True, tool.max_uses
    return [offer]
