"""Learning a template's style by rendering probes, which holds however the template is written."""

from collections.abc import Callable
from dataclasses import replace

from herder.core.errors import InvalidRequest
from herder.core.request import Message, Part, Text, Tool, ToolCall
from herder.formats.templating.messages import MessageStyle

Render = Callable[[list[Message], list[Tool], MessageStyle], str]

_FIRST, _SECOND = "probe-one", "probe-two"
_TOOL = Tool(
    {
        "name": "probe",
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    }
)
# Mistral's templates insist on ids of nine characters.
_CALL = ToolCall("probe0001", "probe", '{"key": "probe-argument"}')


def detect_style(source: str, render: Render) -> MessageStyle:
    def shown(role: str, parts: list[Part], style: MessageStyle) -> str:
        """Tries with a tool declared and without, since some templates need one and some fail on any."""
        for tools in ([_TOOL], []):
            try:
                return render(_conversation(role, parts), tools, style)
            except InvalidRequest:
                continue
        return ""

    def shows_texts(role: str, style: MessageStyle, *texts: str) -> bool:
        prompt = shown(role, [Text(text) for text in texts], style)
        # A template that expects a string prints a list as Python or JSON.
        return all(
            text in prompt and f"'{text}'" not in prompt and f'"{text}"}}' not in prompt for text in texts
        )

    def shows_call(style: MessageStyle) -> bool:
        prompt = shown("tool", [Text(_FIRST)], style)
        return "probe-argument" in prompt and "{'key': " not in prompt

    def with_content(style: MessageStyle, role: str) -> MessageStyle:
        as_parts = replace(style, needs_parts=style.needs_parts | {role})
        if not shows_texts(role, as_parts, _FIRST, _SECOND):
            return style
        style = style if _FIRST in shown(role, [Text(_FIRST)], style) else as_parts
        return replace(style, takes_parts=style.takes_parts | {role})

    # Most templates print any role, but a model knows only those that its template names.
    style = MessageStyle(knows_developer="'developer'" in source or '"developer"' in source)
    for role in ("user", "system", "assistant"):
        style = with_content(style, role)
    if style.knows_developer:
        style = with_content(style, "developer")
        style = replace(style, knows_developer=_FIRST in shown("developer", [Text(_FIRST)], style))
    variants = [
        replace(style, arguments_as_text=as_text, calls_need_content=need_content)
        for as_text in (False, True)
        for need_content in (False, True)
    ]
    usable = next(filter(shows_call, variants), None)
    # A template that prints no calls should still get through a conversation that holds some.
    usable = usable or next((each for each in variants if shown("tool", [Text(_FIRST)], each)), style)
    return with_content(usable, "tool")


def _conversation(role: str, parts: list[Part]) -> list[Message]:
    question = Message("user", [Text("Hello.")])
    if role == "user":
        return [Message(role, parts)]
    if role == "assistant":
        return [question, Message(role, parts), question]
    if role == "tool":
        return [question, Message("assistant", [_CALL]), Message(role, parts, _CALL.name, _CALL.id)]
    return [Message(role, parts), question]
