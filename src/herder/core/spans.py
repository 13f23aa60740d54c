"""Tracing, as the stages of a request see it."""

from types import TracebackType
from typing import Self


class Span:
    """This one records nothing. `server.tracing` has the one that does."""

    __slots__ = ()

    def child(self, name: str, **attributes: str | int) -> "Span":
        return self

    def event(self, name: str) -> None:
        pass

    def end(self, error: BaseException | None = None) -> None:
        """Only the first call counts."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.end(error)


UNTRACED = Span()
