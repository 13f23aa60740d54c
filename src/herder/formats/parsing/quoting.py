"""Tells whether a reply is inside Markdown code, where a marker is only an example."""

import re

_FENCE = re.compile(r"^[ \t]*(?:[-*+>] +|\d+[.)] +)?(`{3,}(?=[^`\n]*$)|~{3,})([^\n]*)", re.MULTILINE)
_OPENING_BACKTICK = re.compile(r"[\s(]`\Z")
_LINE_KEPT = 256


class Quoting:
    """Markers are rare, so text is only noted as it passes and is examined when one comes."""

    __slots__ = ("_fence", "_line", "_pieces", "note")

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self.note = self._pieces.append
        self._line = ""
        self._fence = ""

    def reset(self) -> None:
        self._pieces.clear()
        self._line = self._fence = ""

    def in_code(self) -> bool:
        lines, _, line = (self._line + "".join(self._pieces)).rpartition("\n")
        self._pieces.clear()
        self._fence = _fence_after(lines, self._fence)
        self._line = line if len(line) <= 2 * _LINE_KEPT else line[:_LINE_KEPT] + line[-_LINE_KEPT:]
        return bool(_fence_after(self._line, self._fence) or _OPENING_BACKTICK.search(" " + line[-2:]))


def _fence_after(text: str, fence: str) -> str:
    for run, rest in _FENCE.findall(text):
        if not fence:
            fence = run
        elif run.startswith(fence) and not rest.strip():
            fence = ""
    return fence
