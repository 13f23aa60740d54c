"""The tokens that mark media in a prompt, and how a caller's text is kept from turning into them."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace

from herder.core.media import Modality
from herder.core.prompt import TokenIds
from herder.core.request import MediaRef, Message, Part, Request, Text, Tool, ToolCall
from herder.formats.room import Room
from herder.formats.templating.messages import Anchored, parse_arguments
from herder.formats.tokenizing.segments import token_pattern
from herder.formats.tokenizing.tokenizer import ModelTokenizer

T = TypeVar("T")


class Mark(NamedTuple):
    anchor: str
    """What stands for an item in the rendered prompt."""
    inline: str
    """The anchor with its frame, for a template that takes only strings."""
    token: str
    """One special token, which holds the item's place while the prompt is tokenized."""


class Markup:
    """A reserved token that the caller typed gets a cut inside it, where the prompt is tokenized in two."""

    def __init__(self, marks: Mapping[Modality, Mark], reserved: Iterable[str]) -> None:
        self.marks = marks
        self.anchors = token_pattern(mark.anchor for mark in marks.values())
        tokens = {*reserved, *(mark.token for mark in marks.values())}
        tokens |= {mark.anchor for mark in marks.values() if not any(each in mark.anchor for each in tokens)}
        self.reserved = frozenset(tokens)
        self._pattern = token_pattern(tokens)
        self._longest = max(map(len, tokens), default=1)
        # Digits pass through every filter of a template unchanged.
        self._cut = f"{secrets.randbelow(10**30):030d}"

    def cut(self, text: str) -> str:
        return self._pattern.sub(lambda found: found[0][0] + self._cut + found[0][1:], text)

    def uncut(self, text: str) -> str:
        return text.replace(self._cut, "")

    def encode(
        self, tokenizer: ModelTokenizer, text: str, add_special_tokens: bool, room: Room | None = None
    ) -> TokenIds:
        if room:
            room.check_text(text, lambda start: self.encode(tokenizer, start, False))
        first, *others = text.split(self._cut)
        ids = tokenizer.encode(first, add_special_tokens)
        if others:
            end = len(ids) - len(tokenizer.trailing) * add_special_tokens
            ids, trailing = ids[:end], ids[end:]
            # Some tokenizers put a space before a text, so each piece gets a start that is then dropped.
            start = tokenizer.encode("\n")
            for piece in others:
                led = tokenizer.encode("\n" + piece)
                ids += led[len(start) :] if led[: len(start)] == start else tokenizer.encode(piece)
            ids += trailing
        return ids

    def prepared(self, request: Request) -> Request:
        """With a cut in all that a template can print, and with anchors for its media."""
        return replace(
            request,
            messages=[self._message(message) for message in request.messages],
            tools=[Tool(self._within(tool.definition)) for tool in request.tools],
            templating=replace(
                request.templating,
                variables=self._within(request.templating.variables),
                reasoning_effort=self._within(request.templating.reasoning_effort),
            ),
        )

    def _message(self, message: Message) -> Message:
        parts = list(self._kept_apart(map(self._part, message.parts)))
        name, call_id = self._within(message.name), self._within(message.tool_call_id)
        return replace(message, role=self.cut(message.role), parts=parts, name=name, tool_call_id=call_id)

    def _kept_apart(self, parts: Iterable[Part]) -> Iterator[Part]:
        """A template may trim neighbouring texts and join them, which could spell a token."""
        before = ""
        for part in parts:
            if isinstance(part, Text):
                text = part.text.strip()
                if before and self._pattern.search(before + text[: self._longest]):
                    start = part.text.index(text)
                    part = replace(part, text=part.text[:start] + self._cut + part.text[start:])
                    before = ""
                before = (before + text[-self._longest :])[-self._longest :]
            elif isinstance(part, MediaRef):
                before = ""
            yield part

    def _part(self, part: Part) -> Part:
        if isinstance(part, MediaRef):
            return Anchored(part.modality, "", inline=self.marks[part.modality].inline)
        if not isinstance(part, ToolCall):
            return replace(part, text=self.cut(part.text))
        arguments = self.cut(part.arguments)
        # JSON can spell a token with escapes, which the template would undo.
        if "\\" in arguments and (cut := self._within(parsed := parse_arguments(arguments))) != parsed:
            arguments = msgspec.json.encode(cut).decode()
        return replace(part, id=self.cut(part.id), name=self.cut(part.name), arguments=arguments)

    def _within(self, value: T) -> T:
        changed: Any = value
        if isinstance(value, str):
            changed = self.cut(value)
        elif isinstance(value, list):
            changed = [self._within(each) for each in value]
        elif isinstance(value, dict):
            changed = {self._within(key): self._within(each) for key, each in value.items()}
        return cast(T, changed)
