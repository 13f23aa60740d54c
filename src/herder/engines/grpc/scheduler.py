"""What SGLang and TokenSpeed, whose services are close kin, have in common."""

from abc import abstractmethod
from typing import Any, ClassVar

from google.protobuf.json_format import MessageToDict

from herder.core.call import Call
from herder.core.capabilities import Capabilities, EngineInfo
from herder.core.errors import WorkerError
from herder.core.handoff import Rendezvous
from herder.core.job import Job, JobEnd, TokenSink
from herder.engines.base import Target
from herder.engines.grpc.delivery import TensorDelivery
from herder.engines.grpc.described import DescribedEngine
from herder.engines.grpc.packed_ids import add_ids
from herder.engines.grpc.service import sampling_defaults
from herder.engines.grpc.stream import ChunkStream
from herder.engines.handoffs import DEFAULT_BOOTSTRAP_PORT
from herder.engines.labels import labels
from herder.engines.sampling import basic, distribution, least_tokens, token_limit
from herder.engines.server_args import ServerArgs
from herder.engines.stop_watch import StopWatch
from herder.net.grpc import GrpcChannel
from herder.wire.paths import Recipient
from herder.wire.sender import TensorSender

MAX_MESSAGE_BYTES = 256 * 2**20


class SchedulerEngine(DescribedEngine):
    runtime: ClassVar[str]

    def __init__(self, channel: GrpcChannel, target: Target, tensors: TensorSender) -> None:
        super().__init__(channel, target, tensors)
        self._media = TensorDelivery(tensors)
        self._media.max_message_bytes = MAX_MESSAGE_BYTES
        self._media.recipient = Recipient(runtime=self.runtime)

    @abstractmethod
    def _capabilities(self, model: Any, args: ServerArgs) -> Capabilities: ...

    @abstractmethod
    def _capacity(self, args: ServerArgs) -> tuple[int, int]:
        """Its ranks, and the most requests that each runs at once, which is 0 if it does not say."""

    async def generate(self, job: Job, sink: TokenSink, call: Call) -> JobEnd | None:
        if job.leg is None and (role := self._info.kv.role) != "regular":
            # Its scheduler would wait for a partner, or fail for everyone.
            await self._confirm_model()
            raise WorkerError(f"The worker was started for the {role} role, and cannot serve a request alone")
        return await super().generate(job, sink, call)

    def _read_info(self, model: Any, server: Any) -> EngineInfo:
        args = ServerArgs(MessageToDict(server.server_args))
        ranks, max_running = self._capacity(args)
        return EngineInfo(
            models=(model.served_model_name or model.model_path,),
            capabilities=self._capabilities(model, args),
            runtime=self.runtime,
            tokenizer=model.tokenizer_path or model.model_path,
            context_length=model.max_context_length or None,
            vocab_size=model.vocab_size or None,
            block_size=args.count("page_size") or args.count("prefix_granularity") or None,
            ranks=ranks,
            max_running=max_running or None,
            kv=args.kv,
            sampling_defaults=sampling_defaults(model.default_sampling_params_json),
            labels=labels(
                model_path=model.model_path,
                served_model_name=model.served_model_name,
                tokenizer_path=model.tokenizer_path,
                model_type=model.model_type,
                max_context_length=model.max_context_length,
                weight_version=model.weight_version,
                dp_size=args.count("dp_size"),
                tp_size=args.count("tp_size"),
                grammar_backend=args.text("grammar_backend"),
                sampling_backend=args.text("sampling_backend"),
                disaggregation_mode=args.role if args.role != "regular" else None,
                pairing_protocol=args.text("pairing_protocol"),
            ),
        )

    def _generate_request(self, job: Job) -> Any:
        sampling = job.sampling
        request = self.messages.GenerateRequest(
            request_id=job.id,
            stream=True,
            return_logprob=sampling.logprobs is not None or sampling.prompt_logprobs is not None,
            logprob_start_len=-1 if sampling.prompt_logprobs is None else 0,
            top_logprobs_num=max(sampling.logprobs or 0, sampling.prompt_logprobs or 0),
            sampling_params={
                **distribution(sampling, top_k_off=-1),
                "n": 1,
                "max_new_tokens": token_limit(sampling),
                "min_new_tokens": least_tokens(sampling),
                "ignore_eos": sampling.ignore_eos,
                "stop_token_ids": sampling.stop_token_ids,
                "logit_bias": {str(token): bias for token, bias in (sampling.logit_bias or {}).items()},
                "no_stop_trim": True,
                "skip_special_tokens": True,
                "spaces_between_special_tokens": True,
            },
        )
        add_ids(request.tokenized, "input_ids", job.ids)
        if job.constraint:
            constraint = basic(job.constraint)
            name = "ebnf_grammar" if constraint.kind == "grammar" else constraint.kind
            setattr(request.sampling_params, name, constraint.value)
        return request


class SchedulerStream(ChunkStream):
    def __init__(self, job: Job, sink: TokenSink) -> None:
        self._watch = StopWatch(job, sink)
        super().__init__(job, self._watch)

    def _halt(self) -> None:
        self.end = self._watch.end
        self.stopped = self.end is None

    def _ending(self, complete: Any) -> JobEnd:
        return self._watch.end or super()._ending(complete)


def meeting(where: Rendezvous) -> dict[str, Any]:
    port = where.port or DEFAULT_BOOTSTRAP_PORT
    return {"bootstrap_host": where.host, "bootstrap_port": port, "bootstrap_room": where.room}
