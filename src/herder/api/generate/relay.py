"""What the relay lane reads from `/generate` replies."""

from collections.abc import Iterable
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


def _total(metas: Iterable[_Meta]) -> Usage:
    total = Usage()
    for meta in metas:
        counts = (meta.prompt_tokens, meta.completion_tokens, meta.cached_tokens, meta.reasoning_tokens)
        total.add(Usage(*map(token_count, counts)))
    return total


def read_usage(body: bytes) -> Usage:
    reply = decode_reply(body, _REPLY)
    results = reply if isinstance(reply, list) else [reply]
    return _total(result.meta_info for result in results if result and result.meta_info)


class GenerateWatch(DoneWatch):
    """Reads every event, since each reports its choice's usage anew."""

    def __init__(self, choices: int, n: int) -> None:
        super().__init__(choices)
        self._n = n
        self._latest: dict[int, _Meta] = {}
        self._results = 0

    def usage(self) -> Usage:
        usage = _total(self._latest.values())
        prompts = _total({index // self._n: meta for index, meta in self._latest.items()}.values())
        usage.prompt_tokens, usage.cached_tokens = prompts.prompt_tokens, prompts.cached_tokens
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
