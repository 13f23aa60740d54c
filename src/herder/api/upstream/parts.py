"""Puts one choice's deltas, which an upstream may interleave, into parts that come one at a time."""

import secrets

from herder.core.arguments import arguments_of
from herder.core.errors import WorkerError
from herder.core.events import Events, Finish, PartKind, PartStart


class OpenPart:
    """A part and its text so far. Only calls, and parts that wait for their turn, keep any."""

    __slots__ = ("closed", "pieces", "start")

    def __init__(self, start: PartStart) -> None:
        self.start = start
        self.pieces: list[str] = []
        self.closed = False

    @property
    def is_call(self) -> bool:
        return self.start.kind is PartKind.TOOL_CALL


def new_call(call_id: str | None, name: str) -> OpenPart:
    return OpenPart(PartStart(PartKind.TOOL_CALL, call_id or f"call_{secrets.token_hex(12)}", name))


class Parts:
    """A call streams as it comes. Whatever starts before its arguments are whole waits for the finish."""

    __slots__ = ("_called", "_choice", "_events", "_open", "_waiting", "finished")

    def __init__(self, choice: int, events: Events) -> None:
        self._choice = choice
        self._events = events
        self._open: OpenPart | None = None
        self._waiting: list[OpenPart] = []
        self._called = False
        self.finished = False

    @property
    def in_text(self) -> bool:
        """Whether the latest text or thought went straight out, as more of its kind would."""
        return self._open is not None and not self._open.is_call

    def text(self, start: PartStart, text: str) -> None:
        part = self._waiting[-1] if self._waiting else self._open
        if part is None or part.start is not start:
            if part is not None and part.is_call and text.isspace():
                return
            self.add(part := OpenPart(start))
        if part is self._open:
            self._events.delta(self._choice, text)
        else:
            part.pieces.append(text)

    def add(self, part: OpenPart) -> None:
        last = self._open
        if self._waiting or (last and last.is_call and arguments_of("".join(last.pieces)) is None):
            self._waiting.append(part)
        else:
            self.close()
            self._start(part)

    def arguments(self, call: OpenPart, text: str) -> None:
        if call.closed:
            if not text.isspace():
                raise WorkerError("The worker went on with the arguments of a call that it had completed")
            return
        call.pieces.append(text)
        if call is self._open:
            self._events.delta(self._choice, text)

    def close(self, cut: bool = False) -> None:
        """Closes the open part, if any. A call is complete only if its arguments are."""
        part, self._open = self._open, None
        if part is None:
            return
        part.closed, complete = True, not cut
        if part.is_call and part.pieces:
            complete = arguments_of("".join(part.pieces)) is not None
        elif part.is_call and complete:
            self._events.delta(self._choice, "{}")
        self._events.close(self._choice, complete)

    def finish(self, finish: Finish) -> None:
        cut = finish.reason in ("length", "content_filter")
        for part in self._waiting:
            self.close(cut)
            self._start(part)
            if part.pieces:
                self._events.delta(self._choice, "".join(part.pieces))
        self.close(cut)
        if not cut:
            finish = Finish(
                "tool_calls" if self._called else "stop", finish.matched, finish.completion_tokens
            )
        self.finished = True
        self._events.finish(self._choice, finish)

    def _start(self, part: OpenPart) -> None:
        self._open = part
        self._called |= part.is_call
        self._events.open(self._choice, part.start)
