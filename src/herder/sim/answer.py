"""What a simulated model says: a script, or by default a function of the tokens so far."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from msgspec import Struct

from herder.core.prompt import TokenIds, pack_ids
from herder.sim.script import Piece, Reply
from herder.sim.tokenizer import SimTokenizer, load_tokenizer

NATURAL_LENGTH = 16
"""The words in a default answer to a request that sets no limit."""
EMBEDDING_SIZE = 8


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()
    ignore_eos: bool = False
    seed: int = 0
    n: int = 1


class Step(Struct, gc=False):
    """One message of a stream."""

    ids: Sequence[int]
    text: str
    delta: Mapping[str, Any] | None = None


class Answer(Struct):
    steps: list[Step]
    finish_reason: str
    matched_stop: int | str | None = None

    @property
    def ids(self) -> list[int]:
        return [id for step in self.steps for id in step.ids]

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)


def expected_text(
    prompt: str | Sequence[int] | Sequence[Mapping[str, Any]],
    max_tokens: int | None = None,
    *,
    seed: int = 0,
    tokenizer: SimTokenizer | None = None,
) -> str:
    """The default answer to a text, token ids or chat messages. Choice `i` is the answer for `seed + i`."""
    tokenizer = tokenizer or load_tokenizer()
    items: Any = prompt
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt, add_special_tokens=True)
    else:
        ids = pack_ids(items) if isinstance(prompt[0], int) else tokenizer.encode_chat(items)
    room = max_tokens or NATURAL_LENGTH + 1
    return answer(tokenizer, ids, Limits(max_tokens=max_tokens, seed=seed), room + 1).text


def answer(
    tokenizer: SimTokenizer, prompt: TokenIds, limits: Limits, room: int, reply: Reply | None = None
) -> Answer:
    """One choice, where `room` is the rest of the context."""
    limit = min(limits.max_tokens or room, room)
    if reply is not None and reply.content is not None:
        steps = _scripted_steps(tokenizer, reply.content)
    else:
        # A limit at the end of the context is how a gateway says "no limit", on a resumed request too.
        steps = _default_steps(tokenizer, prompt, limits, ends=limit == room and not limits.ignore_eos)
    result = _take(steps, limit, limits, tokenizer, reply.finish_reason if reply else None)
    return _cut_at_stop_string(result, limits) if limits.stop else result


def _default_steps(tokenizer: SimTokenizer, prompt: TokenIds, limits: Limits, ends: bool) -> Iterator[Step]:
    words = tokenizer.words

    def pick(state: int) -> int:
        return ((state ^ (limits.seed * 0x85EBCA6B)) * 0x9E3779B97F4A7C15 >> 40) % len(words)

    def advance(state: int, id: int) -> int:
        return zlib.crc32(pack_ids((id,)), state)

    # Words of its own at the end of the prompt count towards the length, so a resumed answer ends alike.
    state, said = zlib.crc32(prompt[:-NATURAL_LENGTH]), 0
    for id in prompt[-NATURAL_LENGTH:]:
        said = said + 1 if id == words[pick(state)][0] else 0
        state = advance(state, id)
    for position in count():
        if ends and said + position >= NATURAL_LENGTH and position >= limits.min_tokens:
            return
        id, text = words[pick(state)]
        yield Step((id,), text)
        state = advance(state, id)


def _scripted_steps(tokenizer: SimTokenizer, content: str | Sequence[Piece]) -> Iterator[Step]:
    def ids_of(piece: Piece) -> Sequence[int]:
        if isinstance(piece, Mapping):
            return (tokenizer.words[0][0],)
        if isinstance(piece, str):
            return tokenizer.encode(piece)
        return (piece,) if isinstance(piece, int) else piece

    pieces: Sequence[Piece] = tokenizer.encode(content) if isinstance(content, str) else content
    groups = [ids_of(piece) for piece in pieces]
    for piece, ids, text in zip(pieces, groups, tokenizer.decode_each(groups), strict=True):
        if isinstance(piece, Mapping):
            yield Step(ids, piece.get("content") or "", piece)
        else:
            yield Step(ids, piece if isinstance(piece, str) else text)


def _take(
    source: Iterable[Step], limit: int, limits: Limits, tokenizer: SimTokenizer, finish_reason: str | None
) -> Answer:
    steps: list[Step] = []
    taken = 0
    for step in source:
        for position, id in enumerate(step.ids, 1):
            is_eos = id == tokenizer.eos and not limits.ignore_eos
            if (is_eos or id in limits.stop_ids) and taken + position > limits.min_tokens:
                steps.append(Step(step.ids[:position], tokenizer.decode(step.ids[: position - 1])))
                return Answer(steps, "stop", None if is_eos else id)
            if taken + position == limit:
                ids = step.ids[:position]
                steps.append(step if position == len(step.ids) else Step(ids, tokenizer.decode(ids)))
                return Answer(steps, "length")
        steps.append(step)
        taken += len(step.ids)
    if finish_reason in (None, "stop", "tool_calls") and tokenizer.eos is not None:
        steps.append(Step((tokenizer.eos,), ""))
    return Answer(steps or [Step((), "")], finish_reason or "stop")


def _cut_at_stop_string(whole: Answer, limits: Limits) -> Answer:
    """As an engine does it: the ids keep the stop string, and the text does not."""
    text, taken = "", 0
    for last, step in enumerate(whole.steps):
        checked = len(text)
        text += step.text
        taken += len(step.ids)
        found = [(text.find(stop, max(checked - len(stop) + 1, 0)), stop) for stop in limits.stop]
        if taken > limits.min_tokens and (matches := [match for match in found if match[0] >= 0]):
            left, stop = min(matches)
            steps = []
            for kept in whole.steps[: last + 1]:
                steps.append(Step(kept.ids, kept.text[: max(left, 0)], kept.delta))
                left -= len(kept.text)
            return Answer(steps, "stop", stop)
    return whole


def logprob_of(id: int) -> float:
    """Exact in float32, so it survives every wire format."""
    return -(id % 64 + 1) / 64


def top_logprobs(id: int, k: int, vocab_size: int) -> list[tuple[int, float]]:
    """The token itself first, as vLLM has it."""
    return [((id + rank) % vocab_size, logprob_of(id) - rank) for rank in range(k)]


def embedding_of(ids: Sequence[int]) -> list[float]:
    digest = zlib.crc32(pack_ids(ids))
    return [((digest >> 4 * axis & 15) - 7.5) / 8 for axis in range(EMBEDDING_SIZE)]
