"""SGLang's `/generate`."""

from collections.abc import Sequence
from typing import Any

from herder.sim.answer import Answer, Step, logprob_of
from herder.sim.openai_http.shapes import Json, Shape, limits_of, prompts_of
from herder.sim.script import SimCall


class Generate(Shape):
    """Each streamed event holds the whole text so far."""

    def __init__(self, call: SimCall, model: str) -> None:
        super().__init__(call, model)
        prompt = self.body.get("input_ids") or self.body["text"]
        self.prompts = prompts_of(prompt, call.tokenizer)
        fields = dict(self.body.get("sampling_params") or {})
        self.limits = limits_of(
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
        meta: Json = {
            "id": self.id,
            "finish_reason": reason,
            "prompt_tokens": len(self.prompts[choice // self.limits.n]),
            "completion_tokens": len(ids),
            "cached_tokens": self.call.cached_tokens // len(self.prompts),
        }
        if self.body.get("return_logprob"):
            meta["output_token_logprobs"] = [[logprob_of(id), id, None] for id in ids]
        return {"text": answer.text, "output_ids": ids, "meta_info": meta}
