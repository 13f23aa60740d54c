"""`vllm.grpc.engine.VllmEngine`."""

import json
from collections.abc import Sequence
from typing import Any

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineServicer, add_VllmEngineServicer_to_server

from herder.core.prompt import TokenIds, pack_ids
from herder.sim.answer import Answer, Limits, Step
from herder.sim.backend import MAX_CHOICES, Backend, checked_logprobs
from herder.sim.grpc import vllm_media
from herder.sim.grpc.exchange import Exchange, note_match
from herder.sim.grpc.service import SimService
from herder.sim.script import SimCall, refusal
from herder.wire.batches import ReceivedItem
from herder.wire.herder_service import WorkerCapabilities, capabilities_handler
from herder.wire.receiver import TensorReceiver

KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


class VllmExchange(Exchange):
    def __init__(self, backend: Backend, call: SimCall, context: Any) -> None:
        super().__init__(backend, call, context)
        self._stream = call.request.stream
        sampling = call.request.sampling_params
        self._logprobs = sampling.logprobs if sampling.HasField("logprobs") else None
        self._prompt_logprobs = sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else None
        self._unfinished = set(range(min(sampling.n or 1, MAX_CHOICES)))

    def prompt(self) -> TokenIds:
        if self.request.HasField("text"):
            return self.call.tokenizer.encode(self.request.text, add_special_tokens=True)
        return pack_ids(self.request.tokenized.input_ids)

    def place(self) -> None:
        if self.request.HasField("data_parallel_rank"):
            self.call.rank = self.request.data_parallel_rank
        self.call.params = _transfer_params(self.request)

    async def media(self, receiver: TensorReceiver) -> Sequence[ReceivedItem]:
        return await vllm_media.receive(receiver, self.backend.spec.media, self.call)

    def limits(self) -> Limits:
        sampling = self.request.sampling_params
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

    async def send(self, choice: int, position: int, step: Step, finished: Answer | None) -> None:
        if self._stream:
            response = pb.GenerateResponse()
            response.chunk.token_ids.extend(step.ids)
            self._describe(response.chunk, choice, step.ids, with_prompt=position == 0)
            await self.write(response)
        if finished is not None:
            # When streaming, vLLM repeats the last delta here, and counts only that.
            ids = step.ids if self._stream else finished.ids
            response = pb.GenerateResponse()
            complete = response.complete
            complete.output_ids.extend(ids)
            complete.finish_reason = finished.finish_reason
            note_match(complete, finished.matched_stop)
            self._describe(complete, choice, ids, with_prompt=position == 0 or not self._stream)
            if (receipt := self.call.receipt) and not self.call.aborted:
                complete.kv_transfer_params_json = json.dumps(receipt)
                complete.kv_transfer_params.remote_host = receipt["remote_host"]
                complete.kv_transfer_params.remote_port = receipt["remote_port"]
            self._unfinished.discard(choice)
            await self.write(response)

    async def aborted(self) -> None:
        for choice in sorted(self._unfinished):
            await self.send(choice, -1, Step((), ""), Answer([], "abort"))

    def _describe(self, message: Any, choice: int, ids: Sequence[int], with_prompt: bool) -> None:
        message.index = choice
        self.count(message, len(ids))
        if self._logprobs is not None:
            self.score_output(message.output_logprobs, ids, self._logprobs)
        if self._prompt_logprobs is not None and with_prompt:
            self.score_prompt(message.input_logprobs, self._prompt_logprobs)


def _transfer_params(request: pb.GenerateRequest) -> dict[str, Any] | None:
    if request.HasField("kv_transfer_params_json"):
        try:
            params = json.loads(request.kv_transfer_params_json)
        except ValueError as error:
            raise refusal(f"Invalid kv_transfer_params_json: {error}") from None
        if not isinstance(params, dict):
            raise refusal("kv_transfer_params_json must be a JSON object")
        return params
    if not request.HasField("kv_transfer_params"):
        return None
    typed = request.kv_transfer_params
    if not typed.remote_host or not 0 < typed.remote_port < 2**16:
        raise refusal("Invalid kv_transfer_params: it needs a remote_host and a remote_port")
    return {"remote_host": typed.remote_host, "remote_port": typed.remote_port}


class VllmService(SimService, VllmEngineServicer):
    pb = pb
    exchange = VllmExchange
    max_message_bytes = -1
    max_ping_strikes = 0
    shares_ids = True

    def mount(self, server: grpc.aio.Server) -> None:
        super().mount(server)
        add_VllmEngineServicer_to_server(self, server)  # type: ignore[no-untyped-call]
        if self.spec.transport.wants_rdma:
            server.add_generic_rpc_handlers([capabilities_handler(self._capabilities)])

    async def _capabilities(self) -> WorkerCapabilities:
        return WorkerCapabilities.of_vllm(not self.spec.embedding_model, self.receiver.supports_rdma_pull)

    async def Embed(self, request: Any, context: Any) -> Any:
        return await self.embed(pack_ids(request.tokenized.input_ids), request, context)

    async def Abort(self, request: Any, context: Any) -> Any:
        await self.abort(lambda id: id in request.request_ids)
        return pb.AbortResponse()

    def server_info(self) -> dict[str, Any]:
        spec = self.spec
        info: dict[str, Any] = {
            "data_parallel_size": spec.ranks,
            "block_size": spec.engine.block_size,
            "max_num_seqs": spec.engine.max_running,
            "pairing_protocol": spec.pairing_protocol,
        }
        if spec.connector:
            info["kv_connector"] = spec.connector
            info["kv_role"] = KV_ROLES.get(spec.role, "kv_both")
            info["kv_engine_id"] = self.backend.station.engine_id
        if spec.media.modalities:
            info |= vllm_media.server_info(spec.media) | {"shm_namespace_id": self.shm_namespace_id}
        return info

    async def GetLoads(self, request: Any, context: Any) -> Any:
        return await self.loads(self.spec.version)

    async def FlushCache(self, request: Any, context: Any) -> common_pb2.FlushCacheResponse:
        response = await self.flushed(request.timeout_s)
        if request.timeout_s and not response.success:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, response.message)
        return response
