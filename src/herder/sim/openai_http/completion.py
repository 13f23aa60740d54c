"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Any

from herder.sim.answer import Answer, Step, logprob_of, top_logprobs
from herder.sim.backend import checked_logprobs
from herder.sim.openai_http.shapes import Json, OpenAiShape, limits_of, prompts_of
from herder.sim.script import SimCall


class Completion(OpenAiShape):
    id_prefix, stream_object, whole_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, call: SimCall, model: str) -> None:
        super().__init__(call, model)
        body = self.body
        self.prompts = prompts_of(body["prompt"], call.tokenizer)
        self.limits = limits_of(body, body.get("max_tokens", 16), body.get("min_tokens"), body.get("seed"))
        self._alternatives = None if body.get("logprobs") is None else checked_logprobs(int(body["logprobs"]))
        self._offsets: dict[int, int] = {}

    def events(self, choice: int, position: int, step: Step, finished: Answer | None) -> list[Json]:
        content = self._content(choice, step.ids, step.text, first=position == 0)
        return [self._event({"index": choice, **content}, finished)]

    def whole(self, answers: Sequence[Answer]) -> Json:
        contents = [self._content(index, each.ids, each.text, True) for index, each in enumerate(answers)]
        return self._whole(answers, contents)

    def _content(self, choice: int, ids: Sequence[int], text: str, first: bool) -> Json:
        content = self._scored_text(choice, ids, text, first)
        if self.body.get("return_token_ids"):
            content["token_ids"] = list(ids)
            content["prompt_token_ids"] = list(self.prompts[choice // self.limits.n]) if first else None
        if (top := self.body.get("prompt_logprobs")) is not None and not self.call.received:
            tables = [
                top_logprobs(id, max(top, 1), self.call.tokenizer.vocab_size)
                for id in self.prompts[choice // self.limits.n][1:]
            ]
            rows = [{str(id): {"logprob": value} for id, value in table} for table in tables]
            content["prompt_logprobs"] = [None, *rows]
        return content

    def _scored_text(self, choice: int, ids: Sequence[int], text: str, first: bool) -> Json:
        decode = self.call.tokenizer.decode
        echo = first and self.body.get("echo")
        if echo:
            prompt = self.prompts[choice // self.limits.n]
            ids, text = [*prompt, *ids], decode(prompt) + text
        if self._alternatives is None:
            return {"text": text, "logprobs": None}
        tokens, offsets = [self._name(id) for id in ids], []
        for token in tokens:
            offsets.append(self._offsets.get(choice, 0))
            self._offsets[choice] = offsets[-1] + len(token)
        values: list[Any] = [logprob_of(id) for id in ids]
        top: list[Any] = [dict(self._top(id, max(self._alternatives, 1))) for id in ids]
        if echo:
            # A worker that was handed the KV cache never saw the prompt's logits.
            unscored = len(prompt) if self.call.received else 1
            values[:unscored] = top[:unscored] = [None] * unscored
        logprobs = {"text_offset": offsets, "token_logprobs": values, "tokens": tokens, "top_logprobs": top}
        return {"text": text, "logprobs": logprobs}
