"""A prompt, reduced to what placement compares."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Self

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from herder.core.media import MediaItem, MediaLink
from herder.core.prompt import TokenIds, pack_ids
from herder.core.request import Message, Reasoning, Request, Text, Tool, ToolCall
from herder.routing.keys import Keys, block_keys

MAX_TEXT_BYTES = 16 * 2**20
"""Well past any context window; more would only cost memory."""


class Outline(msgspec.Struct, gc=False):
    """A hash of each tool, then of each message."""

    hashes: "array[int]"
    tools: int
    last_reply: int | None
    """Where in `hashes` the assistant's last message is."""


class Fingerprint:
    """Where there are no token ids, every four bytes of the request's text stand for one."""

    __slots__ = (
        "_keys",
        "first_item",
        "grain",
        "ids",
        "is_text",
        "keys",
        "length",
        "outline",
        "reportable",
        "salt",
    )

    def __init__(
        self,
        model: str,
        request: Request,
        ids: "TokenIds | None",
        grain: int,
        media: Sequence[MediaItem] = (),
        links: Sequence[MediaLink] = (),
    ) -> None:
        parts = [*map(_tool_bytes, request.tools), *map(_message_bytes, request.messages)]
        self.outline = _outline(request, parts)
        self.is_text = ids is None
        self.ids = _words([*parts, *map(_prompt_bytes, request.prompts)]) if ids is None else ids
        self.length = len(self.ids)
        self.salt = _model_hash(model)
        """Keeps models apart: an adapter cannot use its base model's blocks."""
        self.grain = grain
        self.reportable = not (self.is_text or links)
        """Whether a worker's cache events hold these ids. It expands a link's anchor into others."""
        self.first_item: int | None = None
        """Where the first media item starts."""
        if media or links:
            hashes = {item.span.offset: item.hash for item in media} | {
                link.offset: link.hash for link in links
            }
            self.first_item = min(hashes)
            self.keys = block_keys(_marked(self.ids, hashes), grain)
            self._keys = {}
        else:
            self.keys = block_keys(self.ids, grain)
            self._keys = {grain: self.keys}

    @classmethod
    def of_keys(cls, model: str, keys: Keys, grain: int, length: int) -> Self:
        """Of a peer's prompt, whose ids are not known here."""
        prompt = cls.__new__(cls)
        prompt.salt, prompt.keys, prompt.grain, prompt.length = _model_hash(model), keys, grain, length
        prompt.ids, prompt._keys = pack_ids(), {grain: keys}
        return prompt

    def keys_at(self, block_size: int) -> Keys:
        """As cache events give them, which know nothing of media."""
        keys = self._keys.get(block_size)
        if keys is None:
            keys = self._keys[block_size] = block_keys(self.ids, block_size)
        return keys


def text_hash(text: str) -> int:
    return xxh3_64_intdigest(_utf8(text))


_model_hash = lru_cache(maxsize=256)(text_hash)


def _marked(ids: TokenIds, hashes: dict[int, str]) -> TokenIds:
    """Each item's hash stands in for its first token, so that every key from there on depends on it."""
    marked = ids[:]
    for offset, item_hash in hashes.items():
        marked[offset] = text_hash(item_hash) % 2**32
    return marked


def _outline(request: Request, parts: list[bytes]) -> Outline:
    hashes, tools = array("Q", map(xxh3_64_intdigest, parts)), len(request.tools)
    for place in range(len(request.messages) - 1, -1, -1):
        if request.messages[place].role == "assistant":
            return Outline(hashes, tools, tools + place)
    return Outline(hashes, tools, None)


def _words(parts: list[bytes]) -> TokenIds:
    text = b"".join(parts)[:MAX_TEXT_BYTES]
    words = pack_ids()
    words.frombytes(memoryview(text)[: len(text) & ~3])
    return words


def _tool_bytes(tool: Tool) -> bytes:
    try:
        return msgspec.json.encode(tool.definition)
    except UnicodeEncodeError:
        return ascii(tool.definition).encode()


def _message_bytes(message: Message) -> bytes:
    if (plain := message.plain_text()) is not None:
        return f"{message.role}\0\0{plain}".encode("utf-8", "surrogatepass")
    pieces = [message.role, message.name or ""]
    for part in message.parts:
        if isinstance(part, (Text, Reasoning)):
            pieces.append(part.text)
        elif isinstance(part, ToolCall):
            pieces += part.name, part.arguments
        else:
            # A data URL's length says nothing of the tokens that it becomes.
            pieces.append(xxh3_64_digest(_utf8(part.url)).hex())
    return _utf8("\0".join(pieces))


def _prompt_bytes(prompt: str | list[int]) -> bytes:
    if not isinstance(prompt, str):
        with suppress(OverflowError):
            return pack_ids(prompt).tobytes()
    return _utf8(str(prompt))


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
