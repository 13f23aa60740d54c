"""`trtllm.TrtllmService`, as its .proto file describes it."""

from collections.abc import Sequence
from typing import Any

import grpc
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from smg_grpc_proto.generated.trtllm_service_pb2_grpc import (
    TrtllmServiceServicer,
    add_TrtllmServiceServicer_to_server,
)

from herder.core.media import Span, Tensor
from herder.core.prompt import TokenIds, pack_ids
from herder.sim.answer import Answer, Limits, Step, logprob_of, top_logprobs
from herder.sim.backend import checked_logprobs
from herder.sim.grpc.exchange import Exchange, note_match, plain_reason
from herder.sim.grpc.service import SimService
from herder.sim.script import Reply, refusal
from herder.wire.batches import ReceivedItem
from herder.wire.receiver import TensorReceiver

VERSION = "1.3.0"


class TrtllmExchange(Exchange):
    def prompt(self) -> TokenIds:
        return pack_ids(self.request.tokenized.input_token_ids)

    async def media(self, receiver: TensorReceiver) -> Sequence[ReceivedItem]:
        """Each item's `encoder_input` is its file, which the engine would preprocess."""
        files = self.request.multimodal_input.image_data
        if files and "image" not in self.backend.spec.media.modalities:
            raise refusal("This model takes no images")
        return [
            ReceivedItem(
                modality="image",
                hash="",
                encoder_input=Tensor("uint8", (len(file),), file),
                side_tensors={},
                placeholder_token=None,
                span=Span(0, 0),
                ranges=(),
            )
            for file in files
        ]

    def limits(self) -> Limits:
        request, sampling = self.request, self.request.sampling_config
        checked_logprobs(request.output_config.logprobs)
        checked_logprobs(request.output_config.prompt_logprobs)
        if sampling.top_k < 0:
            raise refusal(f"top_k must be 0 (disabled) or more, got {sampling.top_k}.")
        if request.HasField("guided_decoding") and not request.guided_decoding.guide_type:
            raise refusal("guided_decoding needs a guide_type")
        return Limits(
            max_tokens=request.max_tokens,
            min_tokens=sampling.min_tokens,
            stop_ids=tuple(request.stop_token_ids),
            ignore_eos=request.ignore_eos,
            seed=sampling.seed,
            n=sampling.num_return_sequences or 1,
        )

    def answers(self, reply: Reply) -> list[Answer]:
        return [self._cut_at_stop_word(each) for each in super().answers(reply)]

    def _cut_at_stop_word(self, whole: Answer) -> Answer:
        """The engine matches a stop string's ids, and so misses any other tokenization of it."""
        words = {word: list(self.call.tokenizer.encode(word)) for word in self.request.stop if word}
        seen: list[int] = []
        for position, step in enumerate(whole.steps if words else ()):
            for taken, id in enumerate(step.ids, 1):
                seen.append(id)
                for word, ids in words.items():
                    if seen[-len(ids) :] == ids and len(seen) > self.request.sampling_config.min_tokens:
                        return Answer([*whole.steps[:position], Step(step.ids[:taken], "")], "stop", word)
        return whole

    async def send(self, choice: int, position: int, step: Step, finished: Answer | None) -> None:
        self.produced[choice] += len(step.ids)
        cut = 0 if finished is None else self._stop_length(finished)
        if self.request.streaming and (ids := step.ids[: max(len(step.ids) - cut, 0)]):
            response = pb.GenerateResponse(request_id=self.request.request_id, chunk={"token_ids": ids})
            self._describe(response.chunk, choice, ids)
            await self.write(response)
        if finished is not None:
            ids = finished.ids[: -cut or None]
            reason = plain_reason(finished) if finished.matched_stop is None else "stop_word"
            complete = pb.GenerateComplete(output_token_ids=ids, finish_reason=reason)
            note_match(complete, finished.matched_stop)
            self._describe(complete, choice, ids)
            if (output := self.request.output_config).HasField("prompt_logprobs"):
                # The message cannot say "none", so the first token, which has no score, is left out.
                self._score(complete.prompt_logprobs, self.call.prompts[0][1:], output.prompt_logprobs)
            await self.write(pb.GenerateResponse(request_id=self.request.request_id, complete=complete))

    def _stop_length(self, finished: Answer) -> int:
        if self.request.include_stop_token_in_output:
            return 0
        if isinstance(finished.matched_stop, str):
            return len(self.call.tokenizer.encode(finished.matched_stop))
        return int(self.stop_token(finished) is not None)

    def _describe(self, message: Any, choice: int, ids: Sequence[int]) -> None:
        message.sequence_index = choice
        self.count(message, self.produced[choice])
        if (output := self.request.output_config).HasField("logprobs"):
            self._score(message.logprobs, ids, output.logprobs)

    def _score(self, scores: Any, ids: Sequence[int], top: int) -> None:
        for id in ids:
            score = scores.add(token_id=id, logprob=logprob_of(id))
            for other, value in top_logprobs(id, top, self.call.tokenizer.vocab_size):
                score.top_logprobs.add(token_id=other, logprob=value)


class TrtllmService(SimService, TrtllmServiceServicer):
    pb = pb
    exchange = TrtllmExchange
    max_message_bytes = -1
    max_ping_strikes = 0

    def mount(self, server: grpc.aio.Server) -> None:
        """It alone has no `grpc.health.v1`."""
        add_TrtllmServiceServicer_to_server(self, server)  # type: ignore[no-untyped-call]

    async def Embed(self, request: Any, context: Any) -> Any:
        return await self.embed(pack_ids(request.tokenized.input_token_ids), request, context)

    async def Abort(self, request: Any, context: Any) -> Any:
        found = await self.abort(request.request_id.__eq__)
        return pb.AbortResponse(success=found, message="Aborted" if found else "Request not found")

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        return pb.HealthCheckResponse(status="OK" if await self.healthy() else "Engine is not alive")

    def model_info(self) -> dict[str, Any]:
        spec = self.spec
        return {
            "model_id": spec.model,
            "max_input_len": spec.context_length,
            "max_seq_len": spec.context_length,
            "max_batch_size": spec.engine.max_running,
            "vocab_size": self.backend.tokenizer.vocab_size,
        }

    def server_info(self) -> dict[str, Any]:
        sizes = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size", "world_size")
        return {"version": VERSION, "backend": "pytorch"} | dict.fromkeys(sizes, 1)

    def load(self, rank: int) -> None:
        return None
