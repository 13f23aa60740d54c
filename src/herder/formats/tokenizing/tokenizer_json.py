"""Tokenizers that come as a `tokenizer.json`."""

import functools
from collections.abc import Iterator
from typing import Any

import fastokens
import msgspec
import tokenizers
import xxhash

from herder.core.errors import SetupError
from herder.core.prompt import TokenIds, pack_ids
from herder.formats.config import ModelConfig
from herder.formats.files import ModelFiles, first_line
from herder.formats.tokenizing.decoders import read_vocabulary
from herder.formats.tokenizing.encoders import Candidate, fast_candidates, first_exact
from herder.formats.tokenizing.probes import probe_texts
from herder.formats.tokenizing.segments import SegmentCache
from herder.formats.tokenizing.tokenizer import ModelTokenizer

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class _Outline(msgspec.Struct):
    decoder: dict[str, Any] | None = None


def load_tokenizer_json(files: ModelFiles, config: ModelConfig, cache_bytes: int) -> ModelTokenizer:
    reference = _configured(files, config)
    source = reference.to_str().encode()
    added = reference.get_added_tokens_decoder()
    rules = list(added.values())
    unusual = [
        rule.content for rule in rules if rule.lstrip or rule.rstrip or rule.single_word or rule.normalized
    ]
    expected = {
        text: _encode(reference, text) for text in probe_texts([rule.content for rule in rules], unusual)
    }
    vocabulary = read_vocabulary(
        reference, msgspec.json.decode(source, type=_Outline).decoder, expected.values()
    )
    leading, trailing = _frame(reference)

    # The reference is as large as the fast encoder, so it is dropped, and loaded again only if needed.
    del reference
    reload = functools.cache(lambda: tokenizers.Tokenizer.from_buffer(source))

    def encode(text: str) -> TokenIds:
        return _encode(reload(), text)

    def candidates() -> Iterator[Candidate]:
        yield from fast_candidates(
            lambda: fastokens.Tokenizer.from_json_str(source.decode()), encode, cache_bytes
        )
        # Whether a `single_word` token matches depends on text that a cut would remove.
        if cache_bytes and not any(rule.single_word for rule in rules):
            literal = [rule for rule in rules if not rule.normalized]
            cuts = [rule.content for rule in literal if not rule.lstrip and not rule.content[0].isspace()]
            yield (
                "tokenizers, cached",
                SegmentCache(encode, [rule.content for rule in literal], cuts, cache_bytes),
            )

    name, encoder = first_exact(candidates(), expected) or ("tokenizers", encode)
    if name == "tokenizers":
        reload()
    return ModelTokenizer(
        vocabulary=vocabulary,
        encoder=encoder,
        encoder_name=name,
        added_tokens={rule.content: token for token, rule in added.items()},
        digest=xxhash.xxh3_128_hexdigest(source),
        leading=leading,
        trailing=trailing,
    )


def _configured(files: ModelFiles, config: ModelConfig) -> tokenizers.Tokenizer:
    """The file's tokenizer, with the changes that `transformers` makes to it."""
    text = files.text("tokenizer.json")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise SetupError(f"tokenizer.json of {files.origin} cannot be read: {first_line(error)}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()

    in_file = tokenizer.get_added_tokens_decoder()
    authoritative = "added_tokens_decoder" in config.tokenizer
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(**{name: fields[name] for name in _TOKEN_FIELDS if name in fields})
            for token, fields in config.added_tokens().items()
            if authoritative or token not in in_file
        ]
    )
    known = {rule.content for rule in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in config.special_tokens() if token not in known])
    return tokenizer


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> TokenIds:
    # `encode` holds the GIL, and the batch calls do not.
    return pack_ids(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _frame(tokenizer: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after a text."""
    framed = tokenizer.encode("a b", add_special_tokens=True)
    inner = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
    return (framed.ids[: inner[0]], framed.ids[inner[-1] + 1 :]) if inner else (framed.ids, [])
