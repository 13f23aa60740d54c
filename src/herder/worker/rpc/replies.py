"""Writes `GenerateResponse` messages as vLLM does, quirks included, so that gateways need no special case.

On a stream, `completion_tokens` counts one chunk alone, and `complete` repeats the last chunk.
"""

from collections.abc import Iterator
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.job import Logprob
from herder.worker.generation import Delta, Generation


class Replies:
    def __init__(self, generation: Generation, stream: bool) -> None:
        self._generation = generation
        self._stream = stream
        self._begun: set[int] = set()

    def of(self, delta: Delta) -> Iterator[pb.GenerateResponse]:
        generation = self._generation
        sequence = generation.first if generation.search else generation.sequences[delta.choice]
        fields: dict[str, Any] = {
            "index": delta.choice,
            "prompt_tokens": sequence.prompt_length,
            "completion_tokens": len(delta.tokens),
            # The other choices reuse the first one's work, which is no cache hit for the caller.
            "cached_tokens": generation.first.cached_tokens,
            "output_logprobs": _output_logprobs(delta.logprobs),
        }
        if delta.choice not in self._begun and delta.tokens and sequence.prompt_logprobs:
            fields["input_logprobs"] = _input_logprobs(sequence.prompt_logprobs)
        self._begun.add(delta.choice)
        if self._stream:
            yield pb.GenerateResponse(chunk=pb.GenerateStreamChunk(token_ids=delta.tokens, **fields))
        if finish := delta.finish:
            fields["matched_stop_str" if isinstance(finish.matched, str) else "matched_token_id"] = (
                finish.matched
            )
            complete = pb.GenerateComplete(output_ids=delta.tokens, finish_reason=finish.reason, **fields)
            if generation.receipt:
                complete.kv_transfer_params_json = generation.receipt
            yield pb.GenerateResponse(complete=complete)


def _output_logprobs(logprobs: list[Logprob]) -> pb.OutputLogProbs | None:
    if not logprobs:
        return None
    return pb.OutputLogProbs(
        token_ids=[each.id for each in logprobs],
        token_logprobs=[each.logprob or 0.0 for each in logprobs],
        top_logprobs=_top_logprobs(logprobs),
    )


def _input_logprobs(logprobs: list[Logprob]) -> pb.InputLogProbs:
    return pb.InputLogProbs(
        token_ids=[each.id for each in logprobs],
        token_logprobs=[pb.InputTokenLogProb(value=each.logprob) for each in logprobs],
        top_logprobs=_top_logprobs(logprobs),
    )


def _top_logprobs(logprobs: list[Logprob]) -> list[pb.TopLogProbs]:
    """Each list leads with the position's own token, which pushes out the last alternative if need be."""
    if not logprobs[-1].alternatives:
        return []
    messages = []
    for each in logprobs:
        table = {each.id: each.logprob or 0.0} | dict(each.alternatives)
        count = len(each.alternatives)
        messages.append(pb.TopLogProbs(token_ids=list(table)[:count], values=list(table.values())[:count]))
    return messages
