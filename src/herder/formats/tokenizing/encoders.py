"""Choosing the fastest encoder that gives the reference's ids."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping

import fastokens

from herder.core.prompt import TokenIds, pack_ids
from herder.formats.files import first_line
from herder.formats.tokenizing.tokenizer import Encode

logger = logging.getLogger(__name__)

Candidate = tuple[str, Encode]


def use_calling_thread() -> None:
    """The libraries' thread pools spin and wake for every text, which costs more CPU than it saves time."""
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def fast_candidates(
    load: Callable[[], fastokens.Tokenizer], reference: Encode, cache_bytes: int
) -> Iterator[Candidate]:
    try:
        tokenizer = load()
    except ValueError as error:
        logger.info("fastokens cannot load this tokenizer: %s", first_line(error))
        return

    def encode(text: str) -> TokenIds:
        try:
            packed, _ = tokenizer.encode_batch_flat([text])
        except UnicodeError:
            raise
        except ValueError:  # Its regular expressions have limits that the reference's lack.
            return reference(text)
        ids = pack_ids()
        ids.frombytes(packed)
        return ids

    if cache_bytes:
        tokenizer.enable_segment_cache(cache_bytes)
        yield "fastokens, cached", encode
        tokenizer.enable_segment_cache(0)
    yield "fastokens", encode


def first_exact(candidates: Iterable[Candidate], expected: Mapping[str, TokenIds]) -> Candidate | None:
    for name, encode in candidates:
        # The second pass is answered from the cache.
        if all(encode(text) == ids for _ in range(2) for text, ids in expected.items()):
            return name, encode
        logger.info("not using the encoder '%s': its ids differ from the reference's", name)
    return None
