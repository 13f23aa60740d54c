"""The grammar of Harmony (gpt-oss) replies: messages whose headers name a channel and perhaps a recipient."""

import re

from herder.formats.parsing.cursor import Cursor, Step
from herder.formats.parsing.literals import JSON
from herder.formats.parsing.parser import Prose
from herder.formats.parsing.parts import Parts, Toolbox
from herder.formats.parsing.patterns import END, Patterns

MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
MARKERS = (*MESSAGE_ENDS, "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")

_HEADER_STARTS = Patterns("{here}<|start|>", "{here}<|channel|>", "{here}to=")
_HEADER_ENDS = Patterns("<|message|>", *MESSAGE_ENDS)
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_HEADER_WORDS = re.compile(r"(?:<\|\w+\|>\s*[a-z]*|\s*to=[^\s<]*(?: json)?)*\s*")
_MARKER = re.compile("|".join(map(re.escape, MARKERS)))


class HarmonyGrammar:
    """`analysis` is reasoning, a message to `functions.NAME` is a call, and any other is text."""

    def __init__(self) -> None:
        self.prose = Prose(("{here}<|start|>", "{here}<|channel|>", *MARKERS))

    def read(self, cursor: Cursor, parts: Parts, toolbox: Toolbox) -> Step[None]:
        while (yield from cursor.peek()) != END:
            if (yield from cursor.match(_HEADER_STARTS)):
                pieces: list[str] = []
                end = yield from cursor.scan(_HEADER_ENDS, pieces.append)
                header = "".join(pieces)
                cursor.at += len(end.text) if end else 0
                if not end or end.alternative > 0:
                    _unfinished_header(header, parts)
                    continue
                recipient, channel = _RECIPIENT.search(header), _CHANNEL.search(header)
                name = recipient[1].removeprefix("functions.") if recipient else ""
                certain = recipient is not None and recipient[1].startswith("functions.")
                is_call = toolbox.permits(name, certain)
                if is_call and parts.calls and not toolbox.parallel:
                    return
                # A message to a tool not on offer, such as the built-in browser, counts as thinking.
                parts.switch(
                    not is_call and (bool(name) or (channel is not None and channel[1] == "analysis"))
                )
                if is_call:
                    parts.open_call(toolbox.new_id(name), name)
                    yield from cursor.take()
                    is_object = (yield from cursor.peek()) == "{"
                    parts.close_call(is_object and (yield from JSON.read(cursor, parts.write_arguments)))
            if found := (yield from cursor.scan(self.prose.markers, parts.write)):
                cursor.at += len(found.text)


def _unfinished_header(header: str, parts: Parts) -> None:
    """Keeps what the model wrote after a header that never reached its message."""
    words = _HEADER_WORDS.match(header)
    if rest := _MARKER.sub("", header[words.end() if words else 0 :]):
        parts.switch(thinking=False)
        parts.write(rest)
