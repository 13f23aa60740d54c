"""What SGLang's and TokenSpeed's services have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from google.protobuf.struct_pb2 import Struct

from herder.core.media import Span
from herder.sim.answer import Answer, Limits, Step
from herder.sim.backend import Backend
from herder.sim.grpc.exchange import Exchange, note_match, plain_reason
from herder.sim.grpc.service import SimService
from herder.sim.script import Room, SimCall, refusal
from herder.wire.batches import ReceivedItem


class SchedulerExchange(Exchange):
    response: ClassVar[Any]

    def __init__(self, backend: Backend, call: SimCall, context: Any) -> None:
        super().__init__(backend, call, context)
        self.sampling = call.request.sampling_params
        self.n = self.sampling.n or 1
        self._whole: dict[int, Answer] = {}

    def limits(self) -> Limits:
        sampling = self.sampling
        return Limits(
            max_tokens=sampling.max_new_tokens if sampling.HasField("max_new_tokens") else None,
            min_tokens=sampling.min_new_tokens,
            stop=tuple(sampling.stop),
            stop_ids=tuple(sampling.stop_token_ids),
            ignore_eos=sampling.ignore_eos,
            n=self.n,
        )

    async def send(self, choice: int, position: int, step: Step, finished: Answer | None) -> None:
        self.produced[choice] += len(step.ids)
        if self.request.stream:
            ids = self.shown(choice, step.ids, finished)
            if self.sends_chunk(ids, position):
                response = self.response(request_id=self.request.request_id)
                response.chunk.token_ids.extend(ids)
                self._describe(response.chunk, choice, ids, first=position == 0)
                await self.write(response)
            if finished is not None:
                # The last delta comes again, but the count is of the whole choice.
                await self.write(self._complete(choice, ids, finished, first=position == 0))
        elif finished is not None:
            self._whole[choice] = finished
            if len(self._whole) == self.n:
                for response in [self._whole_choice(index) for index in range(self.n)]:
                    await self.write(response)

    def _whole_choice(self, choice: int) -> Any:
        finished = self._whole[choice]
        return self._complete(choice, self.shown(choice, finished.ids, finished), finished, first=True)

    def _complete(self, choice: int, ids: Sequence[int], finished: Answer, first: bool) -> Any:
        response = self.response(request_id=self.request.request_id)
        complete = response.complete
        complete.output_ids.extend(ids)
        complete.finish_reason = self.reason(finished)
        note_match(complete, finished.matched_stop or self.stop_token(finished))
        self._describe(complete, choice, ids, first)
        return response

    def _describe(self, message: Any, choice: int, ids: Sequence[int], first: bool) -> None:
        message.index = self.index(choice)
        self.count(message, self.produced[choice])
        if self.request.return_logprob:
            self.score(message, ids, first)

    @abstractmethod
    def score(self, message: Any, ids: Sequence[int], first: bool) -> None: ...

    def shown(self, choice: int, ids: Sequence[int], finished: Answer | None) -> Sequence[int]:
        return ids

    def sends_chunk(self, ids: Sequence[int], position: int) -> bool:
        return True

    def index(self, choice: int) -> int:
        return choice

    def reason(self, finished: Answer) -> str:
        return plain_reason(finished)


def room_of(info: Any) -> Room:
    return Room(info.bootstrap_host, info.bootstrap_port, info.bootstrap_room)


def ranges_of(placeholders: Any) -> tuple[Span, ...]:
    ranges = tuple(Span(each.offset, each.length) for each in placeholders)
    if not ranges or not all(each.length for each in ranges):
        raise refusal("A multimodal item needs placeholders, and none may be empty")
    return ranges


def check_placed(item: ReceivedItem, prompt: Sequence[int]) -> None:
    """A real engine would put the embeddings in the wrong place."""
    for each in item.ranges:
        run = prompt[each.offset : each.offset + each.length]
        if len(run) != each.length or (
            item.placeholder_token is not None and {item.placeholder_token} != {*run}
        ):
            raise refusal(f"The range at {each.offset} is not a run of placeholder tokens in the prompt")


def extent(ranges: Sequence[Span]) -> Span:
    return Span(ranges[0].offset, ranges[-1].offset + ranges[-1].length - ranges[0].offset)


class SchedulerService(SimService):
    def server_args(self) -> dict[str, Any]:
        spec = self.spec
        args = {
            "served_model_name": spec.model,
            "host": spec.host,
            "port": self.port,
            "skip_tokenizer_init": False,
            "grammar_backend": "xgrammar",
            "constrained_decoding_start": "first_token",
            "kv_cache_dtype": "auto",
            "disaggregation_mode": "null" if spec.role == "regular" else spec.role,
            "disaggregation_bootstrap_port": spec.bootstrap_port,
            "disaggregation_transfer_backend": "mooncake",
        }
        return args | ({"pairing_protocol": spec.pairing_protocol} if spec.pairing_protocol else {})

    def scheduler_info(self) -> dict[str, Any]:
        return {"max_total_num_tokens": self.capacity, "max_req_input_len": self.spec.context_length}

    @property
    def capacity(self) -> int:
        return self.spec.engine.cache_blocks * self.spec.engine.block_size

    def server_info(self) -> dict[str, Any]:
        args, scheduler = Struct(), Struct()
        args.update(self.server_args() | dict(self.spec.server_args))
        scheduler.update(self.scheduler_info())
        return super().server_info() | {
            "server_args": args,
            "scheduler_info": scheduler,
            "start_time": {"seconds": int(self.started)},
            "max_total_num_tokens": self.capacity,
        }

    async def aggregated_loads(self, version: str, request: Any) -> Any:
        response = await self.loads(version, request.dp_rank if request.HasField("dp_rank") else None)
        loads, total = response.loads, response.aggregate
        total.total_running_reqs = sum(load.num_running_reqs for load in loads)
        total.total_waiting_reqs = sum(load.num_waiting_reqs for load in loads)
        total.total_reqs = total.total_running_reqs + total.total_waiting_reqs
        total.avg_token_usage = sum(load.token_usage for load in loads) / max(len(loads), 1)
        return response
