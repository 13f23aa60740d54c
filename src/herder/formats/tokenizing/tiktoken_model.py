"""Tokenizers that come as a tiktoken rank file, as Kimi's do."""

import base64
import functools
import re
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

import fastokens
import msgspec
import xxhash

from herder.core.errors import SetupError
from herder.core.prompt import TokenIds, pack_ids
from herder.formats.config import ModelConfig
from herder.formats.detokenizer import TableVocabulary
from herder.formats.files import ModelFiles
from herder.formats.tokenizing.encoders import Candidate, fast_candidates, first_exact
from herder.formats.tokenizing.probes import probe_texts
from herder.formats.tokenizing.segments import SegmentCache
from herder.formats.tokenizing.tokenizer import Encode, ModelTokenizer

if TYPE_CHECKING:
    import tiktoken

# A rank file holds neither its pattern nor its special tokens; these are Kimi's.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED_TOKENS = 256
# Kimi's tokenizer cuts long texts, and long runs of spaces or of non-spaces. The cuts change the ids.
_MAX_TEXT = 400_000
_MAX_RUN = 25_000
_RUN = re.compile(r"\s+|\S+")


def load_tiktoken_model(
    files: ModelFiles, name: str, config: ModelConfig, cache_bytes: int
) -> ModelTokenizer:
    family = f"{config.model.get('model_type')} {config.tokenizer.get('auto_map')}"
    if "kimi" not in family.lower() and config.tokenizer.get("tokenizer_class") != "TikTokenTokenizer":
        raise SetupError(
            f"{name} of {files.origin} is not Kimi's, so its splitting pattern is unknown; "
            "name a folder with a tokenizer.json in --tokenizer-path"
        )
    source = b"\n".join(filter(None, map(bytes.strip, files.text(name).encode().splitlines())))
    pieces = _pieces(source, f"{name} of {files.origin}")
    named = config.added_tokens()
    end = max(len(pieces) + _RESERVED_TOKENS, max(named, default=0) + 1)
    added = {
        named[token]["content"] if token in named else f"<|reserved_token_{token}|>": token
        for token in range(len(pieces), end)
    }
    # Tool-call markers are added tokens that are not special, so they stay in the text.
    special_ids = {token for token in added.values() if token not in named or named[token].get("special")}
    special_ids.update(added[text] for text in config.special_tokens() if text in added)
    vocabulary = TableVocabulary([*pieces, *map(str.encode, added)], frozenset(special_ids), False)
    ordinary = len(pieces)
    del pieces

    @functools.cache
    def reference() -> "tiktoken.Encoding":
        import tiktoken

        ranks = {vocabulary.piece(token): token for token in range(ordinary)}
        return tiktoken.Encoding(name, pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens=added)

    def encode(text: str) -> TokenIds:
        text.encode()  # tiktoken would replace a lone surrogate in silence.
        return pack_ids(reference().encode(text, allowed_special="all"))

    def load_fast() -> fastokens.Tokenizer:
        with tempfile.NamedTemporaryFile() as file:
            file.write(source)
            file.flush()
            return fastokens.Tokenizer.from_tiktoken(file.name, _PATTERN, added)

    def candidates() -> Iterator[Candidate]:
        yield from fast_candidates(load_fast, encode, cache_bytes)
        if cache_bytes:
            yield "tiktoken, cached", SegmentCache(encode, added, added, cache_bytes)

    expected = {text: encode(text) for text in probe_texts(list(added))}
    encoder_name, encoder = first_exact(candidates(), expected) or ("tiktoken", encode)
    if encoder_name.startswith("fastokens"):
        reference.cache_clear()
    return ModelTokenizer(
        vocabulary=vocabulary,
        encoder=functools.partial(_encode_in_cuts, encoder),
        encoder_name=encoder_name,
        added_tokens=added,
        digest=xxhash.xxh3_128_hexdigest(source + msgspec.json.encode(added)),
    )


def _pieces(source: bytes, what: str) -> list[bytes]:
    try:
        by_rank = {
            int(rank): base64.b64decode(piece, validate=True)
            for piece, rank in map(bytes.split, source.splitlines())
        }
        pieces = [by_rank[rank] for rank in range(len(by_rank))]
    except (ValueError, KeyError):
        raise SetupError(f"{what} is not a tiktoken file of base64 tokens with consecutive ranks") from None
    if len({piece for piece in pieces if len(piece) == 1}) < 256 or len(set(pieces)) < len(pieces):
        raise SetupError(f"{what} repeats a token, or lacks one for some byte")
    return pieces


def _encode_in_cuts(encode: Encode, text: str) -> TokenIds:
    if len(text) <= _MAX_RUN:
        return encode(text)
    ids = pack_ids()
    for start in range(0, len(text), _MAX_TEXT):
        for piece in _cut_runs(text[start : start + _MAX_TEXT]):
            ids += encode(piece)
    return ids


def _cut_runs(text: str) -> Iterator[str]:
    """Every overlong run covers a multiple of the limit, so only the runs there are measured."""
    start = end = 0
    for point in range(_MAX_RUN, len(text), _MAX_RUN):
        if point < end:
            continue
        ahead = _RUN.match(text, point)
        behind = _RUN.match(text[point - _MAX_RUN : point + 1][::-1])
        assert ahead is not None
        assert behind is not None
        end = ahead.end()
        for cut in range(point + 1 - behind.end() + _MAX_RUN, end, _MAX_RUN):
            yield text[start:cut]
            start = cut
    yield text[start:]
