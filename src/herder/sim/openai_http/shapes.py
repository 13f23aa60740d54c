"""What the generation routes share in reading a request and wording its reply."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from herder.core.prompt import TokenIds, pack_ids
from herder.sim.answer import Answer, Limits, Step, top_logprobs
from herder.sim.script import SimCall, refusal
from herder.sim.tokenizer import SimTokenizer

Json = dict[str, Any]


def prompts_of(prompt: Any, tokenizer: SimTokenizer) -> list[TokenIds]:
    """Takes a text, a list of ids, or a list of either."""
    batch = [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt
    return [
        tokenizer.encode(each, add_special_tokens=True) if isinstance(each, str) else pack_ids(each)
        for each in batch
    ]


def limits_of(fields: Json, max_tokens: int | None, min_tokens: int | None, seed: int | None) -> Limits:
    stop = fields.get("stop") or ()
    return Limits(
        max_tokens=None if max_tokens is None else int(max_tokens),
        min_tokens=int(min_tokens or 0),
        stop=[str(each) for each in ([stop] if isinstance(stop, str) else stop)],
        stop_ids=tuple(fields.get("stop_token_ids") or ()),
        ignore_eos=bool(fields.get("ignore_eos")),
        seed=int(seed or 0),
        n=1 if fields.get("n") is None else int(fields["n"]),
    )


class Shape:
    """One request. Reading it raises KeyError, TypeError or ValueError if it is malformed."""

    prompts: list[TokenIds]
    limits: Limits

    def __init__(self, call: SimCall, model: str) -> None:
        self.call = call
        self.body: Json = call.request
        self.model = model
        self.id = uuid.uuid4().hex

    def events(self, choice: int, position: int, step: Step, finished: Answer | None) -> list[Json]:
        raise NotImplementedError

    def closing_events(self) -> list[Json]:
        return []

    def whole(self, answers: Sequence[Answer]) -> Any:
        raise NotImplementedError


class OpenAiShape(Shape):
    id_prefix: str
    stream_object: str
    whole_object: str

    def __init__(self, call: SimCall, model: str) -> None:
        super().__init__(call, model)
        self._created = int(time.time())
        self._stream_options = dict(self.body.get("stream_options") or {})
        if self._stream_options and not self.body.get("stream"):
            raise refusal("Stream options can only be defined when `stream=True`.")

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id_prefix + self.id,
            "object": kind,
            "created": self._created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        prompt, output = sum(map(len, self.prompts)), len(self.call.sent)
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": self.call.cached_tokens},
        }

    def _event(self, choice: Json, finished: Answer | None) -> Json:
        choice["finish_reason"] = finished and finished.finish_reason
        if finished is not None:
            choice["stop_reason"] = finished.matched_stop
        event = self._envelope(self.stream_object, [choice])
        if self._stream_options.get("continuous_usage_stats"):
            event["usage"] = self._usage()
        return event

    def closing_events(self) -> list[Json]:
        if not self._stream_options.get("include_usage"):
            return []
        return [self._envelope(self.stream_object, []) | {"usage": self._usage()}]

    def _whole(self, answers: Sequence[Answer], contents: Sequence[Json]) -> Json:
        choices = [
            {"index": index, **content, "finish_reason": each.finish_reason, "stop_reason": each.matched_stop}
            for index, (each, content) in enumerate(zip(answers, contents, strict=True))
        ]
        receipt = {"kv_transfer_params": self.call.receipt} if self.call.receipt else {}
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()} | receipt

    def _top(self, id: int, k: int) -> list[tuple[str, float]]:
        return [
            (self._name(each), value) for each, value in top_logprobs(id, k, self.call.tokenizer.vocab_size)
        ]

    def _name(self, id: int) -> str:
        as_id = self.body.get("return_tokens_as_token_ids")
        return f"token_id:{id}" if as_id else self.call.tokenizer.decode([id])
