"""A custom tool's free text, taken out of the JSON arguments that the model wraps it in."""

import json
import re

from herder.api.responses.tools import CUSTOM_ARGUMENT

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
_LONGEST_OPENING = 256
_PIECE = re.compile(
    r"""(?P<plain>[^"\\]+)
      | (?P<escape>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}
                  |\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
                  |\\["\\/bfnrt])
      | (?P<end>")""",
    re.VERBOSE,
)
_LONGEST_ESCAPE = 12
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


class CustomInput:
    """Streams the text if the arguments start as they should. Otherwise it comes whole, from `flush`."""

    def __init__(self) -> None:
        self._opening = ""
        self._unopened: list[str] = []
        self._held: str | None = None
        self._ended = False

    def feed(self, arguments: str) -> str:
        if self._held is not None:
            return self._decode(self._held + arguments, last=False)
        self._unopened.append(arguments)
        self._opening += arguments[: _LONGEST_OPENING - len(self._opening)]
        opened = _OPENING.match(self._opening)
        return self._decode("".join(self._unopened)[opened.end() :], last=False) if opened else ""

    def flush(self) -> str:
        if self._held is not None:
            return self._decode(self._held, last=True)
        arguments = "".join(self._unopened)
        try:
            value = json.loads(arguments)
        except (ValueError, RecursionError):
            return arguments
        if isinstance(value, dict) and len(value) < 2:
            value = next(iter(value.values()), "")
        elif isinstance(value, dict):
            value = value.get(CUSTOM_ARGUMENT)
        return value.encode(errors="replace").decode() if isinstance(value, str) else arguments

    def _decode(self, text: str, last: bool) -> str:
        decoded, at = [], 0
        while at < len(text) and not self._ended:
            if piece := _PIECE.match(text, at):
                at = piece.end()
                self._ended = bool(piece["end"])
                decoded.append(json.loads(f'"{piece[0]}"') if piece["escape"] else piece["plain"] or "")
            elif not last and len(text) - at < _LONGEST_ESCAPE:
                break
            elif lone := _SURROGATE.match(text, at):
                decoded.append("\N{REPLACEMENT CHARACTER}")
                at = lone.end()
            else:
                decoded.append("\\")
                at += 1
        self._held = "" if self._ended else text[at:]
        return "".join(decoded)
