"""Turning token ids into text, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

# How much of a prompt decides how the text after it begins.
_CONTEXT_TOKENS = 8
# A run of invalid bytes never becomes a character, so the wait for one has to end.
_MAX_HELD_TOKENS = 64


class Detokenizer(Protocol):
    """The results of `step`, then of `flush`, concatenate to the text of all the ids."""

    def step(self, token: int) -> str:
        """The text that this token completes. An id outside the vocabulary has none."""

    def flush(self) -> str:
        """Replacement characters for a character that was left unfinished."""


class Vocabulary(Protocol):
    size: int
    special_ids: frozenset[int]

    def piece(self, token: int) -> bytes:
        """What the token adds in the middle of a text."""

    def decode(self, ids: Sequence[int], skipped: frozenset[int]) -> str: ...

    def detokenizer(self, skipped: frozenset[int], after: Sequence[int] = ()) -> Detokenizer:
        """Continues the text of `after`, leaving out `skipped`, which are some of the special ids."""


class TableVocabulary:
    """A vocabulary whose text is its tokens' bytes, joined: byte-level BPE, SentencePiece and tiktoken."""

    def __init__(self, pieces: Iterable[bytes], special_ids: frozenset[int], strips_space: bool) -> None:
        self.special_ids = special_ids
        self.strips_space = strips_space
        """Whether a text loses its first space, which the encoder added."""
        self.texts: list[str | None] = []
        """None for the tokens that need a second look: special ones, and parts of characters."""
        self._others: dict[int, bytes] = {}
        for token, piece in enumerate(pieces):
            text = None if token in special_ids else _whole_characters(piece)
            self.texts.append(text)
            if text is None:
                self._others[token] = piece
        self.size = len(self.texts)

    def piece(self, token: int) -> bytes:
        if not 0 <= token < self.size:
            return b""
        text = self.texts[token]
        return self._others[token] if text is None else text.encode()

    def decode(self, ids: Sequence[int], skipped: frozenset[int]) -> str:
        detokenizer = self.detokenizer(skipped)
        return "".join([detokenizer.step(token) for token in ids]) + detokenizer.flush()

    def detokenizer(self, skipped: frozenset[int], after: Sequence[int] = ()) -> Detokenizer:
        return _TableDetokenizer(self, skipped, after)


def _whole_characters(piece: bytes) -> str | None:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return None


class _TableDetokenizer:
    __slots__ = ("_partial", "_skipped", "_strip_space", "_texts", "_vocabulary")

    def __init__(self, vocabulary: TableVocabulary, skipped: frozenset[int], after: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._texts = vocabulary.texts
        self._skipped = skipped
        self._partial = b""
        self._strip_space = vocabulary.strips_space and len(after) <= _CONTEXT_TOKENS
        for token in after[-_CONTEXT_TOKENS:]:
            self.step(token)

    def step(self, token: int) -> str:
        try:
            text = self._texts[token]
        except IndexError:
            return ""
        if text is None or self._partial:
            if token in self._skipped:
                return ""
            data = self._partial + self._vocabulary.piece(token)
            text, used = utf_8_decode(data, "replace", False)
            self._partial = data[used:]
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


class OpaqueVocabulary:
    """A vocabulary known only through its decoder, in which a token's text may depend on its neighbours."""

    def __init__(self, decode: Callable[[list[int]], str], size: int, special_ids: frozenset[int]) -> None:
        self.size = size
        self.special_ids = special_ids
        self._decode = decode

    def piece(self, token: int) -> bytes:
        # Decoders treat a text's first token differently, so read it as the second.
        first = self.decode([token], frozenset())
        return self.decode([token, token], frozenset()).removeprefix(first).encode()

    def decode(self, ids: Sequence[int], skipped: frozenset[int]) -> str:
        return self._decode([token for token in ids if token < self.size and token not in skipped])

    def detokenizer(self, skipped: frozenset[int], after: Sequence[int] = ()) -> Detokenizer:
        return _WindowDetokenizer(self, skipped, after)


class _WindowDetokenizer:
    """Decodes new tokens behind the last ones shown, and takes the difference."""

    def __init__(self, vocabulary: OpaqueVocabulary, skipped: frozenset[int], after: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._skipped = skipped
        self._shown = list(after[-_CONTEXT_TOKENS:])
        self._held: list[int] = []

    def step(self, token: int) -> str:
        if token in self._skipped or token >= self._vocabulary.size:
            return ""
        self._held.append(token)
        text = self._held_text()
        if (not text or text.endswith("\ufffd")) and len(self._held) < _MAX_HELD_TOKENS:
            return ""
        self._shown, self._held = self._held, []
        return text

    def flush(self) -> str:
        text = self._held_text()
        self._held = []
        return text

    def _held_text(self) -> str:
        shown = self._vocabulary.decode(self._shown, self._skipped)
        return self._vocabulary.decode(self._shown + self._held, self._skipped)[len(shown) :]
