"""The messages of one `Generate` call."""

from collections.abc import Sequence
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.sim.answer import Answer, Limits, Step, logprob_of, top_logprobs
from herder.sim.backend import MAX_CHOICES, checked_logprobs
from herder.sim.script import SimCall


def limits_of(sampling: pb.SamplingParams) -> Limits:
    checked_logprobs(sampling.logprobs)
    checked_logprobs(sampling.prompt_logprobs)
    return Limits(
        max_tokens=sampling.max_tokens if sampling.HasField("max_tokens") else None,
        min_tokens=sampling.min_tokens,
        stop=tuple(sampling.stop),
        stop_ids=tuple(sampling.stop_token_ids),
        ignore_eos=sampling.ignore_eos,
        seed=sampling.seed,
        n=sampling.n or 1,
    )


class Responses:
    def __init__(self, call: SimCall, context: Any) -> None:
        self._call = call
        self._write = context.write
        self._stream = call.request.stream
        sampling = call.request.sampling_params
        self._logprobs = sampling.logprobs if sampling.HasField("logprobs") else None
        self._prompt_logprobs = sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else None
        self._unfinished = set(range(min(sampling.n or 1, MAX_CHOICES)))

    async def send(self, choice: int, position: int, step: Step, finished: Answer | None) -> None:
        if self._stream:
            response = pb.GenerateResponse()
            response.chunk.token_ids.extend(step.ids)
            self._describe(response.chunk, choice, step.ids, with_prompt=position == 0)
            await self._write(response)
        if finished is not None:
            # When streaming, vLLM repeats the last delta here, and counts only that.
            ids = step.ids if self._stream else finished.ids
            response = pb.GenerateResponse()
            response.complete.output_ids.extend(ids)
            response.complete.finish_reason = finished.finish_reason
            if isinstance(finished.matched_stop, int):
                response.complete.matched_token_id = finished.matched_stop
            elif finished.matched_stop is not None:
                response.complete.matched_stop_str = finished.matched_stop
            self._describe(response.complete, choice, ids, with_prompt=position == 0 or not self._stream)
            self._unfinished.discard(choice)
            await self._write(response)

    async def send_aborted(self) -> None:
        for choice in sorted(self._unfinished):
            await self.send(choice, -1, Step((), ""), Answer([], "abort"))

    def _describe(
        self,
        message: pb.GenerateStreamChunk | pb.GenerateComplete,
        choice: int,
        ids: Sequence[int],
        with_prompt: bool,
    ) -> None:
        prompt = self._call.prompts[0]
        message.index = choice
        message.prompt_tokens = len(prompt)
        message.completion_tokens = len(ids)
        message.cached_tokens = self._call.cached_tokens
        if self._logprobs is not None and ids:
            output = message.output_logprobs
            output.token_ids.extend(ids)
            output.token_logprobs.extend(map(logprob_of, ids))
            if self._logprobs:
                output.top_logprobs.extend(self._top(id, self._logprobs) for id in ids)
        if self._prompt_logprobs is not None and with_prompt:
            scored = message.input_logprobs
            scored.token_ids.extend(prompt)
            scored.token_logprobs.add()
            scored.token_logprobs.extend(pb.InputTokenLogProb(value=logprob_of(id)) for id in prompt[1:])
            if self._prompt_logprobs:
                scored.top_logprobs.add()
                scored.top_logprobs.extend(self._top(id, self._prompt_logprobs) for id in prompt[1:])

    def _top(self, id: int, k: int) -> pb.TopLogProbs:
        ids, values = zip(*top_logprobs(id, k, self._call.tokenizer.vocab_size), strict=True)
        return pb.TopLogProbs(token_ids=ids, values=values)
