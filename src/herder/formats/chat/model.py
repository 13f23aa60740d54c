"""One chat template with its parsers: everything about a conversation that needs no tokenizer."""

import copy
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from msgspec import Struct

from herder.core.errors import InvalidRequest, Unsupported
from herder.core.request import Constraint, Message, Request, Templating, Tool
from herder.formats.chat import history, system_messages
from herder.formats.chat.call_ids import reshape_ids
from herder.formats.chat.constraints import Form, callable_tools, check_prefill, constraint_for
from herder.formats.chat.detection import (
    as_the_template_writes,
    detect_thought_format,
    detect_tool_format,
    unread_text,
)
from herder.formats.chat.options import ChatOptions
from herder.formats.chat.probes import observe, text_of
from herder.formats.chat.roles import check_shown, safe_roles
from herder.formats.parsing.catalog import BARE_ARGUMENTS, BARE_LIST, BARE_OBJECT, thought_format, tool_format
from herder.formats.parsing.marked import MarkedGrammar
from herder.formats.parsing.parser import Grammar
from herder.formats.parsing.syntax import CallSyntax, IdShape, ToolFormat
from herder.formats.templating.template import ChatTemplate


class ChatPrompt(Struct, frozen=True):
    text: str
    constraint: Constraint | None
    repaired_calls: int
    messages: list[Message]
    """As the template got them."""


def is_constrained(constraint: Constraint | None) -> bool:
    """Whether the engine dictates the reply from its first token on."""
    return constraint is not None and constraint.kind != "structural_tag"


def _filled_in(tool: Tool) -> Tool:
    parameters = tool.parameters or {"type": "object"}
    filled = {
        "description": tool.definition.get("description") or "",
        "parameters": parameters | {"properties": parameters.get("properties") or {}},
    }
    return Tool(tool.definition | filled)


class ChatModel:
    end_tokens: tuple[str, ...] = ()
    """Tokens that end a turn, whatever the model's configuration says."""

    def __init__(self, template: ChatTemplate, options: ChatOptions, tokens: Collection[str] = ()) -> None:
        """`tokens` are the tokenizer's added tokens."""
        self.template = template
        self.habits = observe(template)
        self._safe_roles = safe_roles(self.habits)
        self._take(options, tokens)

    def with_options(self, options: ChatOptions, tokens: Collection[str]) -> "ChatModel":
        """The template is not probed again."""
        other = copy.copy(self)
        other._take(options, tokens)
        return other

    def _take(self, options: ChatOptions, tokens: Collection[str]) -> None:
        self.options = options
        self._choose_parsers(tokens)
        self.id_shape: IdShape = "short" if self.habits.needs_short_ids else self.tools.ids

    def _choose_parsers(self, tokens: Collection[str]) -> None:
        habits, source = self.habits, self.template.source
        self.tool_parser = self.options.tool_parser or detect_tool_format(habits, source, tokens)
        self.reasoning_parser = self.options.reasoning_parser or detect_thought_format(habits, source, tokens)
        # A model that is shown tools and no syntax tends to answer in plain JSON.
        self.tools = as_the_template_writes(tool_format(self.tool_parser or "json") or ToolFormat(()), habits)
        self.thought = thought_format(self.reasoning_parser or "passthrough")

    def round_trips(self) -> bool:
        text, grammar = self.habits.call_text, self.grammar(Form.NATIVE, answering=False, hidden=())
        return text is not None and grammar is not None and unread_text(grammar, text) is not None

    def render(self, request: Request) -> ChatPrompt:
        if (
            request.tools
            and callable_tools(request)
            and self.habits.tool_prompt
            and not self.habits.shows_tools
        ):
            raise Unsupported(
                "This model's chat template does not show tools to the model. Send none, "
                "or start the gateway with a --chat-template that does.",
                param="tools",
            )
        constraint = constraint_for(request, self._watched_syntax())
        roles = {message.role for message in request.messages}
        messages = history.pair_results(request.messages) if "tool" in roles else request.messages
        messages = self._fit(messages, request.model)
        text = self._render(messages, request.tools, request.templating)
        if not roles <= self._safe_roles:
            render = partial(self._render, tools=request.tools, options=request.templating)
            check_shown(messages, self._safe_roles, render)
        if constraint and is_constrained(constraint):
            check_prefill(request, constraint)
            text += self._before_constrained_reply(request, text)
        malformed = history.count_malformed(request.messages) if "assistant" in roles else 0
        return ChatPrompt(text, constraint, malformed, messages)

    def starts_thinking(self, request: Request, prompt: str) -> bool:
        if self.thought is None:
            return False
        if not request.templating.continue_final_message:
            return self.thought.is_open_after(prompt)
        said = text_of(request.messages[-1])
        is_open = said.rfind(self.thought.open) > said.rfind(self.thought.close)
        return is_open and not prompt.rstrip().endswith(self.thought.close)

    def is_past_thought(self, request: Request, prompt: str) -> bool:
        """Whether thinking is switched off, or over."""
        return self.thought is not None and (
            request.templating.reasoning_effort == "none" or self.thought.is_closed_after(prompt)
        )

    def markers(self) -> str:
        """Text that holds every marker that the parsers look for."""
        thought = self.thought
        examples = (syntax.spell([("a", {"b": "c"})]) for syntax in self.tools.syntaxes)
        thoughts = (thought.open, thought.close, thought.answer, *thought.noise) if thought else ()
        return "\n".join([*examples, *self.tools.noise, *thoughts])

    def grammar(self, form: Form, answering: bool, hidden: Collection[str]) -> Grammar | None:
        """None if there is nothing to parse. A model that is `answering` opens no thought in its text."""
        # The model's own syntax is read under a constraint too, in case the engine applies that late.
        syntaxes = {
            Form.TEXT: (),
            Form.NATIVE: self.tools.syntaxes,
            Form.ARGUMENTS: (BARE_ARGUMENTS, *self.tools.syntaxes),
            Form.CALLS: (BARE_LIST, BARE_OBJECT, *self.tools.syntaxes),
        }[form]
        if not (syntaxes or self.thought or self.tools.lead or self.tools.noise):
            return None
        thought = self.thought and replace(self.thought, only_first=answering)
        return MarkedGrammar(replace(self.tools, syntaxes=syntaxes), thought, hidden)

    def folds_late_system(self, model: str | None) -> bool:
        return self.habits.late_system != "keeps" or self.options.folds(model)

    def _watched_syntax(self) -> CallSyntax | None:
        syntax = self.tools.syntax
        # An engine cannot see a marker that the prompt wrote.
        return (
            None
            if syntax is None or (self.tools.lead and syntax.start.startswith(self.tools.lead))
            else syntax
        )

    def _fit(self, messages: list[Message], model: str | None) -> list[Message]:
        habits = self.habits
        if not habits.second_system:
            messages = system_messages.merge_opening(messages)
        if not habits.first_system:
            messages = system_messages.fold(messages, 0)
        elif self.folds_late_system(model):
            messages = system_messages.fold(messages, system_messages.opening_count(messages))
        if habits.refuses_silence:
            messages = history.without_silent_turns(messages)
        if habits.system_needs_question and messages[-1].role != "user":
            messages = system_messages.into_last_question(messages)
        if habits.alternates:
            messages = system_messages.alternate(messages)
        if habits.one_call_a_turn:
            messages = history.one_call_a_turn(messages)
        elif habits.shows_tools and not habits.call_text and (syntax := self.tools.syntax):
            messages = [history.calls_as_text(message, syntax) for message in messages]
        return messages if self.id_shape == "any" else reshape_ids(messages, self.id_shape)

    def _render(self, messages: list[Message], tools: list[Tool], options: Templating) -> str:
        try:
            return self.template.render(messages, tools, options)
        except InvalidRequest:
            # The APIs let a tool go without these fields, and many templates do not.
            whole = list(map(_filled_in, tools))
            if whole == tools:
                raise
            return self.template.render(messages, whole, options)

    def _before_constrained_reply(self, request: Request, prompt: str) -> str:
        """Closes an open thought, which a model under a constraint could never do itself."""
        if self.thought is None or not self.starts_thinking(request, prompt):
            return ""
        return (
            f"\n{self.thought.close}\n\n" if prompt.endswith(self.thought.open + "\n") else self.thought.close
        )
