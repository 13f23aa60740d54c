"""Harmony (gpt-oss): the model's own template writes the prompt, and channels divide the reply."""

from collections.abc import Collection

from msgspec.structs import replace

from herder.core.request import Message, Reasoning, Request, Templating, Text, Tool
from herder.formats.chat.constraints import Form
from herder.formats.chat.history import calls_of
from herder.formats.chat.model import ChatModel
from herder.formats.chat.options import ChatOptions
from herder.formats.parsing.catalog import BARE_ARGUMENTS, BARE_LIST, BARE_OBJECT
from herder.formats.parsing.harmony import MARKERS, HarmonyGrammar
from herder.formats.parsing.json_bodies import Arguments
from herder.formats.parsing.marked import MarkedGrammar
from herder.formats.parsing.parser import Grammar
from herder.formats.parsing.syntax import CallSyntax, ToolFormat
from herder.formats.templating.template import ChatTemplate

_TURN = "<|start|>assistant"
_FINAL = "<|channel|>final<|message|>"
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_CALL = CallSyntax(
    head="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>", body=Arguments()
)


def chat_model(template: ChatTemplate, options: ChatOptions, tokens: Collection[str] = ()) -> ChatModel:
    is_harmony = all(marker in template.source for marker in ("<|start|>", "<|channel|>", "<|message|>"))
    return (HarmonyModel if is_harmony else ChatModel)(template, options, tokens)


class HarmonyModel(ChatModel):
    """The parser flags do not apply: no other parser could read these replies."""

    end_tokens = ("<|call|>", "<|return|>")

    def _choose_parsers(self, tokens: Collection[str]) -> None:
        self.tool_parser = self.reasoning_parser = "harmony"
        self.tools, self.thought = ToolFormat((_CALL,)), None

    def markers(self) -> str:
        return "".join(MARKERS)

    def grammar(self, form: Form, answering: bool, hidden: Collection[str]) -> Grammar:
        forced = {Form.ARGUMENTS: (BARE_ARGUMENTS,), Form.CALLS: (BARE_LIST, BARE_OBJECT)}.get(form)
        return MarkedGrammar(ToolFormat(forced), None, MARKERS) if forced else HarmonyGrammar()

    def _fit(self, messages: list[Message], model: str | None) -> list[Message]:
        return [_preamble_as_thought(message) for message in super()._fit(messages, model)]

    def _render(self, messages: list[Message], tools: list[Tool], options: Templating) -> str:
        effort = options.reasoning_effort
        prompt = super()._render(
            messages, tools, replace(options, reasoning_effort=_EFFORTS.get(effort or "", effort))
        )
        # A call needs the commentary channel, so with tools the model keeps its choice of channels.
        return prompt + _FINAL if effort == "none" and not tools and prompt.endswith(_TURN) else prompt

    def _before_constrained_reply(self, request: Request, prompt: str) -> str:
        return _FINAL if prompt.endswith(_TURN) else ""


def _preamble_as_thought(message: Message) -> Message:
    """The template has one place for what the model said before a call, and raises if it is given two."""
    if not (calls := calls_of(message)):
        return message
    said = [part.text for part in message.parts if isinstance(part, Reasoning | Text) and part.text]
    return replace(message, parts=[*([Reasoning("\n\n".join(said))] if said else []), *calls])
