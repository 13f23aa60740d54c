"""A cache of ids for encoders that have none, so that a chat's next turn encodes only what is new."""

import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator

from herder.core.prompt import TokenIds, pack_ids
from herder.formats.tokenizing.tokenizer import Encode

_ENTRY_BYTES = 100


def token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds the leftmost, longest token. As a trie, a thousand tokens cost as little as ten."""
    return re.compile(_trie(sorted(set(filter(None, tokens)))) or "(?!)")


def _trie(words: list[str]) -> str:
    tails: dict[str, list[str]] = {}
    for word in words:
        if word:
            tails.setdefault(word[0], []).append(word[1:])
    branches = [
        re.escape(head + rest[0]) if len(rest) == 1 else re.escape(head) + _trie(rest)
        for head, rest in tails.items()
    ]
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}"


class SegmentCache:
    """Cuts a text before each of `cut_tokens`, and keeps the ids of the most recently used segments.

    A segment keeps its opening token, so rules for the start of a text, and for the spaces after a
    token, apply as they would in the whole.
    """

    def __init__(
        self, encode: Encode, added_tokens: Iterable[str], cut_tokens: Collection[str], max_bytes: int
    ) -> None:
        self._encode = encode
        self._pattern = token_pattern(added_tokens)
        self._cut_tokens = frozenset(cut_tokens)
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, TokenIds] = OrderedDict()
        self._lock = threading.Lock()
        self.bytes = 0

    def __call__(self, text: str) -> TokenIds:
        ids = pack_ids()
        for segment in self._segments(text):
            with self._lock:
                known = self._entries.get(segment)
                if known is not None:
                    self._entries.move_to_end(segment)
            ids += self._add(segment) if known is None else known
        return ids

    def _segments(self, text: str) -> Iterator[str]:
        start = 0
        for match in self._pattern.finditer(text):
            if match.start() and match[0] in self._cut_tokens:
                yield text[start : match.start()]
                start = match.start()
        yield text[start:]

    def _add(self, segment: str) -> TokenIds:
        ids = self._encode(segment)
        size = _size(segment, ids)
        with self._lock:
            if size <= self._max_bytes and segment not in self._entries:
                self._entries[segment] = ids
                self.bytes += size
                while self.bytes > self._max_bytes:
                    self.bytes -= _size(*self._entries.popitem(last=False))
        return ids


def _size(segment: str, ids: TokenIds) -> int:
    return sys.getsizeof(segment) + sys.getsizeof(ids) + _ENTRY_BYTES
