"""What the relay lane reads from `/generate` replies."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from herder.api.json_body import decode_reply, token_count
from herder.api.watch import DoneWatch
from herder.core.events import Usage


class _Meta(Struct):
    finish_reason: Any = None
    prompt_tokens: Any = None
    completion_tokens: Any = None
    cached_tokens: Any = None
    reasoning_tokens: Any = None


class _Result(Struct):
    meta_info: _Meta | None = None
    index: int | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(_Result)
_REPLY: msgspec.json.Decoder[_Result | list[_Result]] = msgspec.json.Decoder(_Result | list[_Result])


def _total(metas: Mapping[int, _Meta], n: int) -> Usage:
    """`metas` go by choice. Each of a prompt's `n` choices reports that prompt, which counts once."""
    total = Usage()
    for meta in metas.values():
        total.completion_tokens += token_count(meta.completion_tokens)
        total.reasoning_tokens += token_count(meta.reasoning_tokens)
    for meta in {index // n: meta for index, meta in metas.items()}.values():
        total.prompt_tokens += token_count(meta.prompt_tokens)
        total.cached_tokens += token_count(meta.cached_tokens)
    return total


def read_usage(body: bytes, n: int) -> Usage:
    reply = decode_reply(body, _REPLY)
    results = reply if isinstance(reply, list) else [reply]
    return _total({index: each.meta_info for index, each in enumerate(results) if each and each.meta_info}, n)


class GenerateWatch(DoneWatch):
    """Reads every event, since each reports its choice's usage anew."""

    def __init__(self, choices: int, n: int) -> None:
        super().__init__(choices)
        self._n = n
        self._latest: dict[int, _Meta] = {}
        self._results = 0

    def usage(self) -> Usage:
        usage = _total(self._latest, self._n)
        usage.completion_tokens = usage.completion_tokens or self._results
        return usage

    def _read(self, event: bytes, data: bytes) -> None:
        result = decode_reply(data, _EVENT)
        if result is None:
            return
        if result.error:
            self._fail()
            return
        self._results += 1
        index = result.index or 0
        if result.meta_info is None or not 0 <= index < self._choices:
            return
        self._latest[index] = result.meta_info
        if reason := result.meta_info.finish_reason:
            self._end_choice(index, reason.get("type") if isinstance(reason, dict) else reason)
