"""The tool loop, which knows no dialect and no topology."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from herder.agent.approvals import Ledger
from herder.agent.episode import Episode, Generate
from herder.agent.runner import Runner
from herder.agent.servers import Servers
from herder.agent.toolbox import Toolbox
from herder.core.call import Call
from herder.core.events import Events, Usage
from herder.core.metrics import Metrics
from herder.core.request import Request
from herder.core.tool_servers import HostedTool, ToolEvents
from herder.settings.mcp import McpSettings


class ToolLoop:
    def __init__(self, settings: McpSettings, generate: Generate, ledger: Ledger, metrics: Metrics) -> None:
        self._settings = settings
        self._generate = generate
        self._ledger = ledger
        self._servers = Servers(settings)
        self._runner = Runner(settings, metrics)

    async def start(self) -> None:
        await self._servers.start()

    async def close(self) -> None:
        await self._servers.close()

    def hosts(self, tool: HostedTool) -> bool:
        return tool.kind in self._servers.config.hosted

    async def generate(
        self,
        request: Request,
        call: Call,
        events: Events,
        tool_events: ToolEvents,
        fit: Callable[[Request], Awaitable[Request]] | None = None,
    ) -> Usage:
        """`events` sees one choice that begins and finishes once. `fit` may shorten each turn's history."""

        async def take_turn(request: Request, call: Call, events: Events) -> Usage:
            return await self._generate(await fit(request) if fit else request, call, events)

        if not request.served:
            return await take_turn(request, call, events)
        with ExitStack() as scope:
            episode = Episode(
                settings=self._settings,
                runner=self._runner,
                ledger=self._ledger,
                toolbox=await Toolbox.open(request, request.served, self._servers, call.tenant, scope),
                served=request.served,
                call=call,
                events=events,
                tool_events=tool_events,
            )
            return await episode.run(take_turn)

    async def first_turn(self, request: Request, call: Call) -> Request:
        """What the model would be asked first, with the servers' tools as functions."""
        if not request.served:
            return request
        with ExitStack() as scope:
            return (
                await Toolbox.open(request, request.served, self._servers, call.tenant, scope)
            ).first_turn()
