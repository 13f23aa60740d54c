"""`mlx.grpc.engine.MlxEngine`: one choice, and no stop strings, constraints, media or loads."""

from collections.abc import Sequence
from typing import Any

import grpc
from smg_grpc_proto.generated import mlx_engine_pb2 as pb
from smg_grpc_proto.generated.mlx_engine_pb2_grpc import MlxEngineServicer, add_MlxEngineServicer_to_server

from herder.sim.answer import Answer, Limits, Step
from herder.sim.backend import checked_logprobs
from herder.sim.grpc.exchange import Exchange, plain_reason
from herder.sim.grpc.service import SimService


class MlxExchange(Exchange):
    def limits(self) -> Limits:
        sampling = self.request.sampling_params
        checked_logprobs(max(sampling.logprobs, 0))
        return Limits(
            max_tokens=sampling.max_tokens if sampling.HasField("max_tokens") else None,
            stop_ids=tuple(sampling.stop_token_ids),
            ignore_eos=sampling.ignore_eos,
            seed=sampling.seed,
        )

    async def send(self, choice: int, position: int, step: Step, finished: Answer | None) -> None:
        stream = self.request.stream
        for id in step.ids:
            self.produced[0] += 1
            if stream:
                response = pb.GenerateResponse(chunk={"token_ids": [id]})
                self._describe(response.chunk, [id])
                await self.write(response)
        if finished is not None:
            ids = [] if stream else finished.ids
            complete = pb.GenerateComplete(
                output_ids=ids,
                finish_reason=plain_reason(finished),
                matched_stop_token_id=self.stop_token(finished),
            )
            self._describe(complete, ids)
            await self.write(pb.GenerateResponse(complete=complete))

    def _describe(self, message: Any, ids: Sequence[int]) -> None:
        self.count(message, self.produced[0])
        message.cached_tokens = 0
        # With `logprobs=0` not even the sampled token is scored.
        if (top := self.request.sampling_params.logprobs) > 0:
            self.score_output(message.output_logprobs, ids, top)


class MlxService(SimService, MlxEngineServicer):
    pb = pb
    exchange = MlxExchange

    def mount(self, server: grpc.aio.Server) -> None:
        super().mount(server)
        add_MlxEngineServicer_to_server(self, server)  # type: ignore[no-untyped-call]

    async def Abort(self, request: Any, context: Any) -> Any:
        await self.abort(lambda id: id in request.request_ids)
        return pb.AbortResponse()

    def model_info(self) -> dict[str, Any]:
        """The model's path is its name too."""
        return super().model_info() | {"model_path": self.spec.model}

    def server_info(self) -> dict[str, Any]:
        return super().server_info() | {"server_type": "mlx-grpc"}
