"""Finds the route of a request."""

import re
from collections.abc import Awaitable, Iterable
from urllib.parse import unquote

from herder.server.connection import Handler
from herder.server.incoming import Incoming

PARAMETER = re.compile(r"\{(\w+)(?::([^}]*))?\}")
"""`{name}` stands for one segment, and `{name:pattern}` for whatever the pattern matches."""


class Paths:
    def __init__(self, routes: Iterable[tuple[str, str, Handler]], otherwise: Handler) -> None:
        """Each route is a method, a path and a handler. A fixed path goes before one with parameters."""
        self._fixed: dict[tuple[str, str], Handler] = {}
        self._patterns: list[tuple[str, re.Pattern[str], Handler]] = []
        self._otherwise = otherwise
        for method, path, handler in routes:
            self._patterns.append((method, _pattern(path), handler))
            if "{" not in path:
                self._fixed[method, path] = handler

    def dispatch(self, request: Incoming) -> Awaitable[None]:
        return (self._fixed.get((request.method, request.target)) or self._search(request))(request)

    def methods(self, path: str) -> list[str]:
        return sorted({method for method, pattern, _ in self._patterns if pattern.fullmatch(path)})

    def _search(self, request: Incoming) -> Handler:
        if handler := self._fixed.get((request.method, request.path)):
            return handler
        path = request.escaped_path  # An escaped slash does not end a segment.
        for method, pattern, handler in self._patterns:
            if method == request.method and (match := pattern.fullmatch(path)):
                request.match_info = {name: unquote(value) for name, value in match.groupdict().items()}
                return handler
        return self._otherwise


def _pattern(path: str) -> re.Pattern[str]:
    source, end = "", 0
    for found in PARAMETER.finditer(path):
        source += f"{re.escape(path[end : found.start()])}(?P<{found[1]}>{found[2] or '[^/]+'})"
        end = found.end()
    return re.compile(source + re.escape(path[end:]))
