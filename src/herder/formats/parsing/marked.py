"""The grammar of replies that are plain text with marked thoughts and calls in it."""

import json
import re
from collections.abc import Iterable

from herder.formats.parsing.cursor import Cursor, Step
from herder.formats.parsing.parser import Prose
from herder.formats.parsing.parts import Parts, Toolbox
from herder.formats.parsing.patterns import END, Found, Patterns, fill
from herder.formats.parsing.syntax import CallSyntax, ThoughtFormat, ToolFormat
from herder.formats.parsing.values import Schema

_REREADS = 16
"""How many long false starts are read again for markers. Without a limit, time could grow as a square."""
_LONG = 256


class MarkedGrammar:
    """Shared by all replies of one kind. `hidden` are special tokens, which never reach the client."""

    def __init__(
        self,
        tools: ToolFormat | None = None,
        thought: ThoughtFormat | None = None,
        hidden: Iterable[str] = (),
    ) -> None:
        self.syntaxes = tools.syntaxes if tools else ()
        self.thought = thought
        self.lead = tools.lead if tools else ""
        self.answer = Patterns(thought.answer) if thought and thought.answer else None
        tokens = sorted(hidden, key=len, reverse=True)
        noise = (*(tools.noise if tools else ()), *(thought.noise if thought else ()), *tokens)
        self.hidden = re.compile(
            "|".join(re.escape(fill(each)) for each in noise if "{here}" not in each) or "(?!)"
        )
        thought_markers = (thought.open, thought.close) if thought else ()
        self.prose = Prose((*(syntax.start for syntax in self.syntaxes), *thought_markers, *noise))

    def read(self, cursor: Cursor, parts: Parts, toolbox: Toolbox) -> Step[None]:
        return _Reply(self, cursor, parts, toolbox).read()


class _Reply:
    def __init__(self, grammar: MarkedGrammar, cursor: Cursor, parts: Parts, toolbox: Toolbox) -> None:
        self.grammar = grammar
        self.cursor = cursor
        self.parts = parts
        self.toolbox = toolbox
        self.over_limit = False
        self.calls_in_thought: list[tuple[str, object]] = []
        self._has_thought = False
        self._rereads = 0

    def read(self) -> Step[None]:
        grammar, cursor = self.grammar, self.cursor
        if grammar.lead and not self.parts.thinking:
            yield from self._resume(grammar.lead)
        markers, calls = grammar.prose.markers, len(grammar.syntaxes)
        while not self.over_limit and (found := (yield from cursor.scan(markers, self.parts.write))):
            if found.alternative < calls:
                yield from self._calls(grammar.syntaxes[found.alternative], found)
                continue
            cursor.at += len(found.text)
            if grammar.thought and found.alternative < calls + 2:
                yield from self._thought(grammar.thought, found.text, opens=found.alternative == calls)

    def _resume(self, lead: str) -> Step[None]:
        """Puts back the start of a marker that the prompt wrote, if the reply completes it."""
        if (yield from self.cursor.sees(lead)):
            return
        self.cursor.text = lead + self.cursor.text
        if not (yield from self.cursor.look(self.grammar.prose.markers)):
            self.cursor.at += len(lead)

    def _thought(self, thought: ThoughtFormat, marker: str, opens: bool) -> Step[None]:
        parts = self.parts
        if not parts.written or (parts.thinking and not opens):
            switches = True
        elif parts.thinking or not opens:
            switches = False
        else:
            may_open = not thought.only_first and (thought.repeats or not self._has_thought)
            switches = may_open and not parts.quoting.in_code()
        if not switches:
            self._as_text(marker)
            return
        parts.switch(opens)
        self._has_thought = True
        if not opens and self.grammar.answer:
            yield from self.cursor.match(self.grammar.answer)

    def _calls(self, syntax: CallSyntax, head: Found) -> Step[None]:
        cursor = self.cursor
        if (self.parts.thinking and not syntax.certain) or self.parts.quoting.in_code():
            self._pass_over(head)
            return
        while True:
            call = _Call(self, syntax, head)
            cursor.mark()
            cursor.at += len(head.text)
            whole = yield from syntax.body.read(cursor, call, syntax)
            if call.streaming:
                self.parts.close_call(whole)
            sequel = None
            if whole:
                closed = yield from cursor.match(syntax.tails)
                sequel = yield from cursor.look(syntax.sequels)
                if self.parts.thinking and (syntax.tail or syntax.close) and not (closed or sequel):
                    whole = (yield from cursor.peek()) == END
            read = cursor.unmark()
            if self.parts.thinking and self.grammar.thought and self.grammar.thought.close in read:
                # An unfinished draft ran on into the answer.
                whole = False
            if call.held is not None and whole:
                call.release()
            elif not call.streaming and not self.over_limit:
                self._take_back(read, head)
            if not whole or not sequel or self.over_limit:
                return
            if sequel.alternative > 0:
                cursor.at += len(sequel.text)
                return
            head = sequel

    def _take_back(self, read: str, head: Found) -> None:
        """Returns text that only looked like a call."""
        self._rereads += len(read) > _LONG
        if len(read) > _LONG and self._rereads > _REREADS:
            self._as_text(read)
        else:
            self.cursor.unread(read)
            self._pass_over(head)

    def _pass_over(self, head: Found) -> None:
        text = head.text or self.cursor.text[self.cursor.at]
        self.cursor.at += len(text)
        self._as_text(text)

    def _as_text(self, text: str) -> None:
        if visible := self.grammar.hidden.sub("", text):
            self.parts.write(visible)


class _Call:
    """A `Candidate`. One inside a thought is held until it is whole, and may name only a declared tool.

    Those after it are held too, because models often repeat in the answer a call that they drafted.
    """

    def __init__(self, reply: _Reply, syntax: CallSyntax, head: Found) -> None:
        self._reply = reply
        self.name = head.slots.get("name") or next(iter(reply.toolbox.allowed or ()), "")
        self.certain = syntax.certain and not reply.parts.thinking
        self.streaming = False
        self.held: list[str] | None = None
        self.write = reply.parts.write_arguments

    def open(self, name: str) -> bool:
        reply = self._reply
        self.name = name
        if not reply.toolbox.permits(name, self.certain):
            return False
        if reply.parts.thinking or reply.calls_in_thought:
            self.held = []
            self.write = self.held.append
        elif self._start():
            self.streaming = True
            reply.cursor.unmark()
        return not reply.over_limit

    def schema(self) -> Schema:
        return Schema(self._reply.toolbox.schemas.get(self.name))

    def release(self) -> None:
        reply = self._reply
        arguments = "".join(self.held or ())
        call = (self.name, _canonical(arguments))
        if not reply.parts.thinking and call in reply.calls_in_thought:
            reply.calls_in_thought.remove(call)
        elif self._start():
            reply.parts.write_arguments(arguments)
            reply.parts.close_call(complete=True)
            if reply.parts.thinking:
                reply.calls_in_thought.append(call)

    def _start(self) -> bool:
        reply = self._reply
        reply.over_limit = reply.parts.calls > 0 and not reply.toolbox.parallel
        if not reply.over_limit:
            reply.parts.open_call(reply.toolbox.new_id(self.name), self.name)
        return not reply.over_limit


def _canonical(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments
