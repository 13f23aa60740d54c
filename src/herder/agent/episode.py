"""One request's way through the tool loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from herder.agent.approvals import Ledger, ticket_for
from herder.agent.runner import Runner
from herder.agent.toolbox import Offer, Toolbox
from herder.agent.turn import Turn
from herder.core.arguments import arguments_of
from herder.core.call import Call
from herder.core.events import Events, Finish, PromptEcho, Usage
from herder.core.request import Message, Request, Text, ToolCall
from herder.core.tool_servers import ServedTools, ToolEvents, ToolResult, ToolUse, new_turn, use_id
from herder.settings.mcp import McpSettings

Generate = Callable[[Request, Call, Events], Awaitable[Usage]]

MAX_CALLS = 1024
"""In one request, whatever it asks for."""
_STALE_APPROVAL = (
    "The call was not run again, since its approval was used before. Unless that approval has expired or is "
    "for another call, this call was already started once and may have taken effect. Find out whether it did "
    "before you repeat it."
)


@dataclass
class _Step:
    use: ToolUse
    offer: Offer | None
    result: ToolResult | None = None

    @property
    def shown_name(self) -> str:
        return self.offer.shown if self.offer else self.use.name

    @property
    def hidden(self) -> bool:
        return self.offer is not None and self.offer.link.config.internal and not self.use.approved

    @property
    def needs_approval(self) -> bool:
        return self.result is None and self.offer is not None and self.offer.needs_approval

    @property
    def ticket(self) -> str:
        return ticket_for(self.use, self.offer.link.config.name if self.offer else "")

    def message(self) -> Message:
        text = self.result.for_model if self.result else ""
        return Message("tool", [Text(text)], self.shown_name, self.use.id)


@dataclass(kw_only=True)
class Episode:
    settings: McpSettings
    runner: Runner
    ledger: Ledger
    toolbox: Toolbox
    served: ServedTools
    call: Call
    events: Events
    tool_events: ToolEvents

    def __post_init__(self) -> None:
        self._request = self.toolbox.first_turn()
        self._usage = Usage()
        self._calls_left = (
            MAX_CALLS if self.served.max_calls is None else min(self.served.max_calls, MAX_CALLS)
        )
        self._slots = asyncio.Semaphore(self.settings.mcp_max_parallel_calls)
        self._begun = False

    async def run(self, generate: Generate) -> Usage:
        finish = await self._loop(generate)
        self._begin(PromptEcho())
        self.events.finish(0, replace(finish, completion_tokens=self._usage.completion_tokens))
        return self._usage

    async def _loop(self, generate: Generate) -> Finish:
        if self.served.approved and not await self._resume():
            return self._halt()
        turns_left = self.settings.mcp_max_turns
        while True:
            turn = Turn(self.events, self.toolbox.is_clients, self._begin)
            usage = await generate(self._request, self.call, turn)
            self._usage.add(usage)
            turns_left -= 1
            token = new_turn()
            steps = [
                self._step(use_id(token, index), each) for index, each in enumerate(turn.calls[:MAX_CALLS])
            ]
            if turn.cut_off:
                for step in steps:
                    if not step.hidden:
                        self.tool_events.cut_off(step.use)
                return turn.ending if turn.ending.reason == "content_filter" else Finish("length")
            if not steps:
                return turn.ending
            allowed = self._within_limit(steps) if turns_left or turn.awaits_client else []
            waiting = [step for step in allowed if step.needs_approval]
            await self._run_all([step for step in allowed if not step.needs_approval])
            for step in waiting:
                await self.ledger.issue(self.call, step.ticket)
                self.tool_events.asked(step.use)
            if len(allowed) < len(turn.calls):
                return self._halt()
            if waiting or turn.awaits_client:
                return Finish("tool_calls")
            calls = [ToolCall(step.use.id, step.shown_name, step.use.arguments) for step in steps]
            said = Message("assistant", [*turn.said, *calls])
            self._advance([*self._after(said), *(step.message() for step in steps)], usage.completion_tokens)
            if (left := self._request.sampling.max_tokens) is not None and left <= 0:
                return Finish("length")

    async def _resume(self) -> bool:
        """Runs the calls that the client has approved. False if the limit held some back."""
        steps = [_Step(use, self.toolbox.find(use.label, use.name)) for use in self.served.approved]
        allowed = self._within_limit(steps)
        for step in allowed:
            step.result = self._objection(step)
            if step.result is None and not await self.ledger.redeem(self.call, step.ticket):
                step.result = ToolResult(_STALE_APPROVAL, "error")
        self._begin(PromptEcho())
        await self._run_all(allowed)
        results = {step.use.id: step.message() for step in allowed}
        self._advance([results.get(each.tool_call_id or "", each) for each in self._request.messages], 0)
        return len(allowed) == len(steps)

    def _begin(self, prompt: PromptEcho) -> None:
        """Held back until there is something to show, so that an early failure is still an HTTP status."""
        if not self._begun:
            self._begun = True
            self.events.begin(0, prompt)
            for label, tools in self.toolbox.listings():
                self.tool_events.listed(label, tools)

    def _halt(self) -> Finish:
        self.tool_events.halted()
        return Finish("stop")

    def _step(self, id: str, made: ToolCall) -> _Step:
        offer = self.toolbox.called(made.name)
        if offer is None:
            label = self.served.servers[0].label if self.served.servers else ""
            step = _Step(ToolUse(id=id, label=label, name=made.name, arguments=made.arguments), None)
        else:
            kind = None if offer.needs_approval else offer.kind
            use = ToolUse(id=id, label=offer.label, name=offer.spec.name, arguments=made.arguments, kind=kind)
            step = _Step(use, offer)
        choice = self._request.tool_choice
        step.result = self._objection(step)
        if choice.mode == "none" or (offer and choice.names is not None and offer.shown not in choice.names):
            step.result = ToolResult(f"The tool {made.name!r} may not be called now.", "bad_call")
        return step

    def _objection(self, step: _Step) -> ToolResult | None:
        offer = step.offer
        if offer is None:
            return ToolResult(f"There is no tool named {step.use.name!r}.", "bad_call")
        if offer.objection:
            return ToolResult(f"The tool {offer.shown!r} is denied: {offer.objection}", "error")
        if arguments_of(step.use.arguments) is None:
            return ToolResult("The arguments are not a JSON object.", "bad_call")
        if offer.uses_left is not None:
            if not offer.uses_left:
                return ToolResult(f"The tool {offer.shown!r} may not be used again in this turn.", "limit")
            offer.uses_left -= 1
        return None

    def _within_limit(self, steps: list[_Step]) -> list[_Step]:
        allowed = steps[: self._calls_left]
        self._calls_left -= len(allowed)
        return allowed

    async def _run_all(self, steps: Sequence[_Step]) -> None:
        for step in steps:
            if not step.hidden:
                self.tool_events.started(step.use)
        async with asyncio.TaskGroup() as tasks:
            for step, running in [(step, tasks.create_task(self._run(step))) for step in steps]:
                step.result = await running
                if not step.hidden:
                    self.tool_events.ended(step.use, step.result)

    async def _run(self, step: _Step) -> ToolResult:
        if step.result or not step.offer:
            return step.result or ToolResult("")
        async with self._slots:
            self.call.ran_tools = True
            arguments = arguments_of(step.use.arguments) or {}
            return await self.runner.run(step.offer, arguments, self._request.model or "")

    def _after(self, said: Message) -> list[Message]:
        *earlier, last = messages = self._request.messages
        if self._request.templating.continue_final_message:
            return [*earlier, replace(last, parts=last.parts + said.parts)]
        return [*messages, said]

    def _advance(self, messages: list[Message], spent: int) -> None:
        """A required call has been made by now, and the model must be free to answer."""
        request = self._request
        choice, sampling = request.tool_choice, request.sampling
        if choice.mode == "required":
            choice = replace(choice, mode="auto", names=choice.names if self.served.choice_lasts else None)
        self._request = replace(
            request,
            messages=messages,
            tool_choice=choice,
            sampling=replace(
                sampling,
                max_tokens=None if sampling.max_tokens is None else sampling.max_tokens - spent,
                min_tokens=max(sampling.min_tokens - spent, 0),
            ),
            templating=replace(request.templating, add_generation_prompt=True, continue_final_message=False),
        )
