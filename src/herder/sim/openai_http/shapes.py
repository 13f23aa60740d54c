"""How each generation route reads its request and words its reply."""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from herder.core.prompt import TokenIds, pack_ids
from herder.sim.answer import Answer, Limits, Step, logprob_of, top_logprobs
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


def _limits(fields: Json, max_tokens: int | None, min_tokens: int | None, seed: int | None) -> Limits:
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


class _OpenAiShape(Shape):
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
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()}

    def _top(self, id: int, k: int) -> list[tuple[str, float]]:
        tokenizer = self.call.tokenizer
        return [
            (tokenizer.decode([each]), value) for each, value in top_logprobs(id, k, tokenizer.vocab_size)
        ]


class Chat(_OpenAiShape):
    id_prefix, stream_object, whole_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def __init__(self, call: SimCall, model: str) -> None:
        super().__init__(call, model)
        body = self.body
        variables = dict(body.get("chat_template_kwargs") or {})
        variables |= {name: body[name] for name in ("tools", "add_generation_prompt") if name in body}
        self.prompts = [call.tokenizer.encode_chat([*map(_parse_arguments, body["messages"])], **variables)]
        max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
        self.limits = _limits(body, max_tokens, body.get("min_tokens"), body.get("seed"))
        self._alternatives = int(body.get("top_logprobs") or 0) if body.get("logprobs") else None

    def events(self, choice: int, position: int, step: Step, finished: Answer | None) -> list[Json]:
        events = []
        if position == 0:
            opening = {"index": choice, "delta": {"role": "assistant", "content": ""}, "logprobs": None}
            events.append(self._event(opening, None))
        delta = step.delta or {"content": step.text}
        content = {"index": choice, "delta": delta, "logprobs": self._logprobs(step.ids), "token_ids": None}
        events.append(self._event(content, finished))
        return events

    def whole(self, answers: Sequence[Answer]) -> Json:
        contents = [{"message": _message(each), "logprobs": self._logprobs(each.ids)} for each in answers]
        return self._whole(answers, contents)

    def _logprobs(self, ids: Sequence[int]) -> Json | None:
        if self._alternatives is None:
            return None
        content = []
        for id in ids:
            top = [
                {"token": text, "logprob": value, "bytes": list(text.encode())}
                for text, value in self._top(id, max(self._alternatives, 1))
            ]
            content.append(top[0] | {"top_logprobs": top[: self._alternatives]})
        return {"content": content}


def _parse_arguments(message: Json) -> Json:
    """Templates expect the arguments of earlier tool calls as objects."""
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"] or "{}")}}
        for call in message.get("tool_calls") or ()
    ]
    return message | {"tool_calls": calls} if calls else message


def _message(answer: Answer) -> Json:
    message: Json = {"role": "assistant", "content": answer.text, "refusal": None, "tool_calls": []}
    calls: dict[int, Json] = {}
    for delta in (step.delta for step in answer.steps if step.delta):
        for name, value in delta.items():
            if name not in ("role", "content") and isinstance(value, str):
                message[name] = (message.get(name) or "") + value
        for part in delta.get("tool_calls") or ():
            _merge_tool_call(calls, part)
    if calls:
        message |= {"tool_calls": list(calls.values()), "content": answer.text or None}
    return message


def _merge_tool_call(calls: dict[int, Json], part: Mapping[str, Any]) -> None:
    empty = {"id": part.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
    function = calls.setdefault(part.get("index", 0), empty)["function"]
    for name in function:
        function[name] += part.get("function", {}).get(name) or ""


class Completion(_OpenAiShape):
    id_prefix, stream_object, whole_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, call: SimCall, model: str) -> None:
        super().__init__(call, model)
        body = self.body
        self.prompts = prompts_of(body["prompt"], call.tokenizer)
        self.limits = _limits(body, body.get("max_tokens", 16), body.get("min_tokens"), body.get("seed"))
        self._alternatives = None if body.get("logprobs") is None else int(body["logprobs"])
        self._offsets: dict[int, int] = {}

    def events(self, choice: int, position: int, step: Step, finished: Answer | None) -> list[Json]:
        content = self._content(choice, step.ids, step.text, first=position == 0)
        return [self._event({"index": choice, **content}, finished)]

    def whole(self, answers: Sequence[Answer]) -> Json:
        contents = [self._content(index, each.ids, each.text, True) for index, each in enumerate(answers)]
        return self._whole(answers, contents)

    def _content(self, choice: int, ids: Sequence[int], text: str, first: bool) -> Json:
        decode = self.call.tokenizer.decode
        echo = first and self.body.get("echo")
        if echo:
            prompt = self.prompts[choice // self.limits.n]
            ids, text = [*prompt, *ids], decode(prompt) + text
        if self._alternatives is None:
            return {"text": text, "logprobs": None}
        tokens, offsets = [decode([id]) for id in ids], []
        for token in tokens:
            offsets.append(self._offsets.get(choice, 0))
            self._offsets[choice] = offsets[-1] + len(token)
        values: list[Any] = [logprob_of(id) for id in ids]
        top: list[Any] = [dict(self._top(id, max(self._alternatives, 1))) for id in ids]
        if echo:
            values[0] = top[0] = None
        logprobs = {"text_offset": offsets, "token_logprobs": values, "tokens": tokens, "top_logprobs": top}
        return {"text": text, "logprobs": logprobs}


class Generate(Shape):
    """SGLang's native route. Each streamed event holds the whole text so far."""

    def __init__(self, call: SimCall, model: str) -> None:
        super().__init__(call, model)
        prompt = self.body.get("input_ids") or self.body["text"]
        self.prompts = prompts_of(prompt, call.tokenizer)
        fields = dict(self.body.get("sampling_params") or {})
        self.limits = _limits(
            fields,
            fields.get("max_new_tokens", 128),
            fields.get("min_new_tokens"),
            fields.get("sampling_seed"),
        )
        self._batch = self.limits.n > 1 or not (isinstance(prompt, str) or isinstance(prompt[0], int))
        self._so_far: dict[int, Answer] = {}

    def events(self, choice: int, position: int, step: Step, finished: Answer | None) -> list[Json]:
        so_far = self._so_far.setdefault(choice, Answer([], ""))
        so_far.steps.append(step)
        result = self._result(choice, finished or so_far)
        return [result | {"index": choice} if self._batch else result]

    def whole(self, answers: Sequence[Answer]) -> Any:
        results = [self._result(choice, each) for choice, each in enumerate(answers)]
        return results if self._batch else results[0]

    def _result(self, choice: int, answer: Answer) -> Json:
        ids = answer.ids
        reason: Json | None = None
        if answer.finish_reason == "length":
            reason = {"type": "length", "length": len(ids)}
        elif answer.finish_reason:
            reason = {"type": answer.finish_reason, "matched": answer.matched_stop or self.call.tokenizer.eos}
        meta = {
            "id": self.id,
            "finish_reason": reason,
            "prompt_tokens": len(self.prompts[choice // self.limits.n]),
            "completion_tokens": len(ids),
            "cached_tokens": self.call.cached_tokens // len(self.prompts),
        }
        if self.body.get("return_logprob"):
            meta["output_token_logprobs"] = [[logprob_of(id), id, None] for id in ids]
        return {"text": answer.text, "output_ids": ids, "meta_info": meta}
