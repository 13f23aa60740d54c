"""`/v1/chat/completions`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from herder.sim.answer import Answer, Step
from herder.sim.backend import checked_logprobs
from herder.sim.openai_http.shapes import Json, OpenAiShape, limits_of
from herder.sim.script import SimCall


class Chat(OpenAiShape):
    id_prefix, stream_object, whole_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def __init__(self, call: SimCall, model: str) -> None:
        super().__init__(call, model)
        body = self.body
        variables = dict(body.get("chat_template_kwargs") or {})
        variables |= {name: body[name] for name in ("tools", "add_generation_prompt") if name in body}
        self.prompts = [call.tokenizer.encode_chat([*map(_parse_arguments, body["messages"])], **variables)]
        max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
        self.limits = limits_of(body, max_tokens, body.get("min_tokens"), body.get("seed"))
        self._alternatives = (
            checked_logprobs(int(body.get("top_logprobs") or 0)) if body.get("logprobs") else None
        )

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
