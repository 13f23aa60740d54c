"""Tokenizers that come as a `tokenizer.json`."""

from collections.abc import Iterator, Sequence
from typing import Any

import fastokens
import msgspec
import xxhash
from tokenizers import AddedToken, Tokenizer

from herder.core.errors import SetupError
from herder.core.prompt import TokenIds, pack_ids
from herder.formats.config import ModelConfig
from herder.formats.detokenizer import TableVocabulary
from herder.formats.files import ModelFiles, first_line
from herder.formats.tokenizing.adjustments import adjust
from herder.formats.tokenizing.decoders import read_vocabulary
from herder.formats.tokenizing.encoders import Candidate, fast_candidates, first_exact
from herder.formats.tokenizing.probes import probe_texts
from herder.formats.tokenizing.segments import SegmentCache
from herder.formats.tokenizing.tokenizer import ModelTokenizer


class _Outline(msgspec.Struct):
    decoder: dict[str, Any] | None = None


class _Reference:
    """The `tokenizers` library's answer. It is large, so it can be dropped until it is needed again."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.source: bytes = tokenizer.to_str().encode()
        self._tokenizer: Tokenizer | None = tokenizer

    def encode(self, text: str) -> TokenIds:
        if self._tokenizer is None:
            self._tokenizer = Tokenizer.from_buffer(self.source)
        # `encode` holds the GIL, and the batch calls do not.
        return pack_ids(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def drop(self) -> None:
        self._tokenizer = None


def load_tokenizer_json(files: ModelFiles, config: ModelConfig, cache_bytes: int) -> ModelTokenizer:
    tokenizer = _parse(files)
    adjust(tokenizer, config)
    leading, trailing = _frame(tokenizer)
    tokenizer.post_processor = None
    reference = _Reference(tokenizer)

    added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
    rules = list(added.values())
    unusual = [
        each.content for each in rules if each.lstrip or each.rstrip or each.single_word or each.normalized
    ]
    expected = {
        text: reference.encode(text) for text in probe_texts([each.content for each in rules], unusual)
    }
    decoder = msgspec.json.decode(reference.source, type=_Outline).decoder
    vocabulary = read_vocabulary(tokenizer, decoder, expected.values())

    if isinstance(vocabulary, TableVocabulary):
        del tokenizer
        reference.drop()
    chosen = first_exact(_candidates(reference, rules, cache_bytes), expected)
    name, encoder = chosen or ("tokenizers", reference.encode)
    encoder("")  # So that no request has to load the reference again.
    return ModelTokenizer(
        vocabulary=vocabulary,
        encoder=encoder,
        encoder_name=name,
        added_tokens={rule.content: token for token, rule in added.items()},
        digest=xxhash.xxh3_128_hexdigest(reference.source + msgspec.json.encode([leading, trailing])),
        leading=leading,
        trailing=trailing,
    )


def _parse(files: ModelFiles) -> Tokenizer:
    text = files.text("tokenizer.json")
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise SetupError(f"tokenizer.json of {files.origin} cannot be read: {first_line(error)}") from None


def _frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after a text."""
    framed = tokenizer.encode("a b", add_special_tokens=True)
    inner = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is not None]
    return (framed.ids[: inner[0]], framed.ids[inner[-1] + 1 :]) if inner else (framed.ids, [])


def _candidates(reference: _Reference, rules: Sequence[AddedToken], cache_bytes: int) -> Iterator[Candidate]:
    def load_fast() -> fastokens.Tokenizer:
        return fastokens.Tokenizer.from_json_str(reference.source.decode())

    yield from fast_candidates(load_fast, reference.encode, cache_bytes)
    # Whether a `single_word` token matches depends on text that a cut would remove.
    if cache_bytes and not any(rule.single_word for rule in rules):
        literal = [rule for rule in rules if not rule.normalized]
        cuts = [rule.content for rule in literal if not rule.lstrip and not rule.content[0].isspace()]
        cache = SegmentCache(reference.encode, [rule.content for rule in literal], cuts, cache_bytes)
        yield "tokenizers, cached", cache
