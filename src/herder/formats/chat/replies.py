"""Sets up the parser for each choice of a chat request."""

from collections.abc import Mapping

from herder.core.events import Events, FinishReason
from herder.core.prompt import Prompt
from herder.core.request import Request, ToolChoice
from herder.formats.chat.call_ids import id_maker
from herder.formats.chat.constraints import Form, form_of
from herder.formats.chat.model import ChatModel, is_constrained
from herder.formats.parsing.parser import Grammar, Parser
from herder.formats.parsing.parts import Toolbox
from herder.formats.parts import PartWriter, PlainText


class Replies:
    def __init__(self, model: ChatModel, special_tokens: Mapping[str, int]) -> None:
        self.model = model
        markers = model.markers()
        self._kept = {text: token for text, token in special_tokens.items() if text in markers}
        self._kept_ids = frozenset(self._kept.values())
        self._grammars: dict[tuple[Form, bool, bool], Grammar | None] = {}

    def writer(self, request: Request, prompt: Prompt, choice: int, events: Events) -> PartWriter:
        model, form, skips = self.model, form_of(request), request.decoding.skip_special_tokens
        text = prompt.text or ""
        key = (form, is_constrained(prompt.constraint) or model.is_past_thought(request, text), skips)
        if key not in self._grammars:
            self._grammars[key] = model.grammar(form, key[1], self._kept if skips else ())
        if (grammar := self._grammars[key]) is None:
            return PlainText(choice, events)
        allowed = ToolChoice("none") if form is Form.TEXT else request.tool_choice
        toolbox = Toolbox(request.tools, allowed, id_maker(model.id_shape, request, choice))
        thinking = model.starts_thinking(request, text)
        return ParsedText(Parser(grammar, toolbox, events, choice, thinking), self._kept_ids)


class ParsedText:
    __slots__ = ("_parser", "_parts", "kept_tokens", "reasoning_tokens")

    def __init__(self, parser: Parser, kept_tokens: frozenset[int]) -> None:
        self.kept_tokens = kept_tokens
        self.reasoning_tokens = 0
        self._parser = parser
        self._parts = parser.parts

    def write(self, pieces: list[str]) -> bool:
        """A token counts as reasoning if it opens, continues or closes a thought."""
        parser, parts = self._parser, self._parts
        if parser.feed_plain("".join(pieces)):
            if parts.thinking:
                self.reasoning_tokens += len(pieces)
            return True
        for piece in pieces:
            was_thinking = parts.thinking
            parser.read(piece)
            self.reasoning_tokens += was_thinking or parts.thinking
        parts.flush()
        return not parser.stopped

    def end(self, reason: FinishReason) -> FinishReason:
        parser = self._parser
        parser.finish(cut_off=reason == "length")
        return "tool_calls" if parser.called_tools and (reason == "stop" or parser.stopped) else reason
