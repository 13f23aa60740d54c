"""Makes others' text safe to show: no control character reaches a terminal or a log as such."""

import re

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def escaped(text: str, keep: str = "") -> str:
    """Control characters other than those in `keep` are written as in a Python string."""
    return _CONTROLS.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return escaped(" ".join(line.strip() for line in text.split("\n") if line.strip()))
