"""`/v1/tokenize` and `/v1/detokenize`, for one input or a batch."""

from collections.abc import Sequence
from typing import Protocol

import msgspec
from msgspec import Struct

from herder.api.fields import Fields, check_length, invalid, wrong_type
from herder.api.limits import MAX_INPUTS
from herder.api.prompts import as_token_ids, is_batch


class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]: ...

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str: ...


class TokenizeExchange(Struct):
    model: str | None
    texts: list[str]
    batch: bool
    add_special_tokens: bool

    def reply(self, tokenizer: Tokenizer) -> bytes:
        tokens = [list(tokenizer.encode(text, self.add_special_tokens)) for text in self.texts]
        return _reply(
            self.batch, tokens=tokens, count=[*map(len, tokens)], char_count=[*map(len, self.texts)]
        )


class DetokenizeExchange(Struct):
    model: str | None
    sequences: list[list[int]]
    batch: bool
    skip_special_tokens: bool

    def reply(self, tokenizer: Tokenizer) -> bytes:
        highest = max(max(ids, default=0) for ids in self.sequences)
        if highest >= tokenizer.vocab_size:
            raise invalid(
                "tokens", f"id {highest} is outside the vocabulary of {tokenizer.vocab_size} tokens"
            )
        texts = [tokenizer.decode(ids, self.skip_special_tokens) for ids in self.sequences]
        return _reply(self.batch, text=texts)


def parse_tokenize(body: bytes) -> TokenizeExchange:
    fields = Fields.of_body(body)
    prompt = fields.take("prompt")
    if prompt is None:
        raise fields.missing("prompt")
    batch = type(prompt) is list
    texts = prompt if batch else [prompt]
    if texts:
        check_length("prompt", texts, MAX_INPUTS)
    for text in texts:
        if type(text) is not str:
            raise wrong_type("prompt", "a string or an array of strings", text)
    return TokenizeExchange(fields.model(), texts, batch, fields.flag("add_special_tokens"))


def parse_detokenize(body: bytes) -> DetokenizeExchange:
    fields = Fields.of_body(body)
    tokens = fields.required("tokens", list)
    batch = is_batch(tokens)
    if batch:
        check_length("tokens", tokens, MAX_INPUTS)
        sequences = [as_token_ids(f"tokens[{index}]", ids) for index, ids in enumerate(tokens)]
    else:
        sequences = [as_token_ids("tokens", tokens)]
    return DetokenizeExchange(fields.model(), sequences, batch, fields.flag("skip_special_tokens", True))


def _reply(batch: bool, **columns: Sequence[object]) -> bytes:
    return msgspec.json.encode(columns if batch else {key: column[0] for key, column in columns.items()})
