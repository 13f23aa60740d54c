"""A prompt as an engine reads it."""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

from msgspec import Struct, structs

from herder.core.media import MediaItem, MediaLink
from herder.core.request import Constraint

TokenIds: TypeAlias = "array[int]"
"""Ids packed as uint32 (`array("I")`), so that hashing and sending them needs no Python loop."""

ENDING_CHARS = 256


def pack_ids(ids: Sequence[int] = ()) -> TokenIds:
    return array("I", ids)


class Prompt(Struct, frozen=True):
    ids: TokenIds
    text: str | None = None
    """The text that `ids` encode, unless the caller sent ids. A reader needs only its end."""
    constraint: Constraint | None = None
    """What the output must follow: the request's own constraint, or one that forces its tool choice."""
    echo: str | None = None
    """A plain prompt as text, decoded if the caller sent ids."""
    repaired_calls: int = 0
    """The calls in the history whose malformed arguments were rendered as `{}`."""
    media: Sequence[MediaItem] = ()
    """In the order of the prompt."""
    links: Sequence[MediaLink] = ()
    """In place of `media`, where the worker preprocesses."""

    def lightened(self) -> "Prompt":
        """Without the text that no reader needs, which would be held for as long as the answer takes."""
        if self.text is None or len(self.text) <= ENDING_CHARS:
            return self
        return structs.replace(self, text=self.text[max(len(self.text.rstrip()) - ENDING_CHARS, 0) :])
