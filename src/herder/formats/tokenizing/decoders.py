"""Reading the decoder of a `tokenizer.json` as a table of bytes, where it is one."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tokenizers

from herder.formats.detokenizer import OpaqueVocabulary, TableVocabulary, Vocabulary

_SENTENCEPIECE = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell printable bytes as themselves, and the others as U+0100 onwards.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)} | dict.fromkeys(
    _UNPRINTABLE, 0xFFFD
)


def read_vocabulary(
    reference: tokenizers.Tokenizer, decoder: dict[str, Any] | None, probes: Iterable[Sequence[int]]
) -> Vocabulary:
    added = reference.get_added_tokens_decoder()
    special_ids = frozenset(token for token, fields in added.items() if fields.special)
    size = max(reference.get_vocab().values()) + 1

    def decode(ids: Sequence[int]) -> str:
        return str(reference.decode(list(ids), skip_special_tokens=False))

    if (rule := _table_rule(decoder or {})) is not None:
        to_bytes, strips_space = rule
        pieces = (to_bytes(reference.id_to_token(token) or "") for token in range(size))
        table = TableVocabulary(pieces, special_ids, strips_space)
        whole = [token for token in range(0, size, 16) if table.texts[token] is not None]
        if all(table.decode(ids, frozenset()) == decode(ids) for ids in (*probes, whole)):
            return table
    return OpaqueVocabulary(decode, size, special_ids)


def _table_rule(decoder: dict[str, Any]) -> tuple[Callable[[str], bytes], bool] | None:
    steps = decoder.get("decoders", [decoder])
    if [step.get("type") for step in steps] == ["ByteLevel"]:
        return _byte_level_piece, False
    if steps in (_SENTENCEPIECE, [*_SENTENCEPIECE, _STRIP_SPACE]):
        return _sentencepiece_piece, steps != _SENTENCEPIECE
    return None


def _byte_level_piece(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # An added token, spelled as ordinary text.
        return token.encode()


def _sentencepiece_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
