"""The entries of a flag of keys, and of the file that goes with it."""

import re
from collections.abc import Iterator

from herder.settings.config_file import read_text


def key_entries(flag: str, given: tuple[str, ...], path: str | None) -> Iterator[tuple[str, str, str]]:
    """Each with its source and its place there. The file is read once the flag's have been taken."""
    for number, entry in enumerate(given, 1):
        yield flag, f"entry {number}", entry
    for number, line in enumerate(read_text(path).splitlines() if path else (), 1):
        if entry := re.sub(r"(^|\s)#.*", "", line).strip():
            yield str(path), f"line {number}", entry
