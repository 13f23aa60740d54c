"""A model's tokenizer, whichever files and encoder it is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from herder.core.errors import InvalidRequest
from herder.core.prompt import TokenIds, pack_ids
from herder.formats.detokenizer import Vocabulary

Encode: TypeAlias = Callable[[str], TokenIds]
"""Adds no special tokens, returns a new array, and lets other threads run while it works."""

_BATCH_TOKENS = 16384


@dataclass(frozen=True, kw_only=True)
class ModelTokenizer:
    vocabulary: Vocabulary
    encoder: Encode
    encoder_name: str
    added_tokens: dict[str, int]
    """The tokens that are matched as whole strings, special or not."""
    digest: str
    leading: Sequence[int] = ()
    """What `add_special_tokens` puts before a text."""
    trailing: Sequence[int] = ()

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    def encode(self, text: str, add_special_tokens: bool = False) -> TokenIds:
        try:
            ids = self.encoder(text)
        except (UnicodeError, TypeError):
            _refuse_surrogates(text)
            raise
        if add_special_tokens:
            ids[:0] = pack_ids(self.leading)
            ids.extend(self.trailing)
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.vocabulary.decode(self.pack(ids), self.skipped(skip_special_tokens))

    def skipped(self, skip_special_tokens: bool) -> frozenset[int]:
        return self.vocabulary.special_ids if skip_special_tokens else frozenset()

    def pack(self, ids: Sequence[int]) -> TokenIds:
        """A caller's ids, checked in batches so that other threads get their turn."""
        packed = pack_ids()
        for start in range(0, len(ids), _BATCH_TOKENS):
            batch = ids[start : start + _BATCH_TOKENS]
            for token in (min(batch), max(batch)):
                if not 0 <= token < self.vocab_size:
                    raise InvalidRequest(
                        f"Token id {token} is outside the vocabulary (0 to {self.vocab_size - 1})."
                    )
            packed.extend(batch)
        return packed


def _refuse_surrogates(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise InvalidRequest(
            f"The text is not valid Unicode: it holds a lone surrogate, U+{code:04X}."
        ) from None
