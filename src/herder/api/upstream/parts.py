"""Puts one choice's deltas, which an upstream may interleave, into parts that come one at a time."""

import secrets

from herder.core.arguments import arguments_of
from herder.core.errors import WorkerError
from herder.core.events import Events, Finish, PartKind, PartStart


class OpenPart:
    """A part and its text so far. Only calls, and parts that wait for their turn, keep any."""

    __slots__ = ("closed", "naming", "pieces", "start")

    def __init__(self, start: PartStart, naming: bool = False) -> None:
        self.start = start
        self.pieces: list[str] = []
        self.closed = False
        self.naming = naming
        """More of a call's name may come, so it is not shown yet."""

    @property
    def is_call(self) -> bool:
        return self.start.kind is PartKind.TOOL_CALL

    def extend_name(self, piece: str) -> None:
        if not self.naming:
            raise WorkerError("The worker changed the name of a call that it had begun")
        self.start = PartStart(PartKind.TOOL_CALL, self.start.call_id, self.start.name + piece)


def new_call(call_id: str | None, name: str, naming: bool = False) -> OpenPart:
    return OpenPart(PartStart(PartKind.TOOL_CALL, call_id or f"call_{secrets.token_hex(12)}", name), naming)


class Parts:
    """A call streams as it comes. Whatever starts before its arguments are whole waits for the finish."""

    __slots__ = ("_called", "_choice", "_ended", "_events", "_open", "_waiting", "finish")

    def __init__(self, choice: int, events: Events) -> None:
        self._choice = choice
        self._events = events
        self._open: OpenPart | None = None
        self._waiting: list[OpenPart] = []
        self._called = False
        self._ended = False
        self.finish: Finish | None = None
        """Held until `end`, since some upstreams go on after a finish reason."""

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
        if call.naming:
            self._settle_name(call)
        call.pieces.append(text)
        if call is self._open:
            self._events.delta(self._choice, text)

    def close(self, cut: bool = False) -> None:
        """Closes the open part, if any. A call is complete only if its arguments are."""
        if (part := self._open) is None:
            return
        if part.naming:
            self._settle_name(part)
        self._open = None
        part.closed, complete = True, not cut
        if part.is_call and part.pieces:
            complete = arguments_of("".join(part.pieces)) is not None
        elif part.is_call and complete:
            self._events.delta(self._choice, "{}")
        self._events.close(self._choice, complete)

    def resume(self) -> None:
        """For output after a finish reason, which then needs another."""
        self.finish = None
        if self._ended:
            raise WorkerError("The worker went on after the end of its answer")

    def end(self) -> None:
        if (finish := self.finish) is None or self._ended:
            return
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
        self._ended = True
        self._events.finish(self._choice, finish)

    def _start(self, part: OpenPart) -> None:
        self._open = part
        self._called |= part.is_call
        if not part.naming:
            self._events.open(self._choice, part.start)

    def _settle_name(self, call: OpenPart) -> None:
        call.naming = False
        if call is self._open:
            self._events.open(self._choice, call.start)
