"""Refuses a prompt that is far beyond the context, without tokenizing all of it."""

from collections.abc import Callable, Sized
from typing import NamedTuple

from herder.core.errors import HerderError, InvalidRequest

CHARS_PER_TOKEN = 8
"""About twice that of prose, so that the first look usually settles it."""
LEAST_CHARS = 2**16
CUT_TOKENS = 256
"""Allowed for the word that a cut divides, which may take fewer tokens when it is whole."""


def over_context(limit: int, length: str, param: str) -> HerderError:
    message = f"This model's maximum context length is {limit} tokens, but the prompt has {length}"
    return InvalidRequest(message, code="context_length_exceeded", param=param)


class Room(NamedTuple):
    tokens: int
    """No worker takes a longer prompt."""
    param: str

    def check_text(self, text: str, encode: Callable[[str], Sized]) -> None:
        """Counts ever longer starts of the text, up to its half. One that passes may still be too long."""
        size = max(self.tokens * CHARS_PER_TOKEN, LEAST_CHARS)
        while 2 * size <= len(text):
            # An added token beyond the cut may swallow any amount of space before it.
            least = len(encode(text[:size].rstrip())) - CUT_TOKENS
            if least > self.tokens:
                raise over_context(self.tokens, f"at least {least} tokens", self.param)
            size *= 2

    def check_ids(self, ids: Sized) -> None:
        if len(ids) > self.tokens:
            raise over_context(self.tokens, str(len(ids)), self.param)
