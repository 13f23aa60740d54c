"""Ends a sequence at a stop string. The ids keep the stop text, which the caller trims."""

from collections.abc import Collection
from functools import partial

from tokenizers import Tokenizer

from herder.core.errors import InvalidRequest
from herder.core.prompt import TokenIds
from herder.formats.detokenizer import OpaqueVocabulary, Vocabulary
from herder.formats.stops import StopMatcher

MAX_STOPS = 1024
MAX_STOP_CHARS = 4096


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    special = frozenset(id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special)
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    return OpaqueVocabulary(decode, max(tokenizer.get_vocab().values()) + 1, special)


def check_stops(stops: Collection[str]) -> None:
    if len(stops) > MAX_STOPS:
        raise InvalidRequest(f"stop has {len(stops)} strings, and at most {MAX_STOPS} are allowed")
    if not all(0 < len(stop) <= MAX_STOP_CHARS for stop in stops):
        raise InvalidRequest(f"Each stop string must have from 1 to {MAX_STOP_CHARS} characters")


class StopScanner:
    def __init__(
        self, stops: Collection[str], vocabulary: Vocabulary, prompt: TokenIds, skip_special_tokens: bool
    ) -> None:
        skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._detokenizer = vocabulary.detokenizer(skipped, after=prompt)
        self._matcher = StopMatcher(stops)

    def match(self, token: int, armed: bool) -> str | None:
        self._matcher.feed(self._detokenizer.step(token), armed)
        return self._matcher.matched
