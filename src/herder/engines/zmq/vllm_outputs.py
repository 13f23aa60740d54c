"""`EngineCoreOutputs`: one message for each step of an engine, with the new tokens of all its jobs."""

import time
from typing import Any

import msgspec
from msgspec import Raw, Struct
from numpy.typing import NDArray

from herder.core.capabilities import Load
from herder.core.errors import Fault, WorkerError
from herder.core.handoff import Receipt
from herder.core.job import JobEnd, Logprob
from herder.engines.failures import check_finish
from herder.engines.zmq.link import Link
from herder.engines.zmq.peer import Stream
from herder.wire.zmq_arrays import unpack

REASONS = {0: "stop", 1: "length", 2: "abort", 3: "error", 4: "stop"}
UNREAD = Raw()


class _PrefillStats(Struct, gc=False):
    num_cached_tokens: int = 0


class _Output(Struct, array_like=True, gc=False):
    request_id: str
    ids: list[int]
    logprobs: Any = None
    prompt_logprobs: Any = None
    pooling_output: Raw = UNREAD
    finish_reason: int | None = None
    stop_reason: int | str | None = None
    events: Raw = UNREAD
    kv_transfer_params: dict[str, Any] | None = None
    ec_transfer_params: Raw = UNREAD
    trace_headers: Raw = UNREAD
    prefill_stats: _PrefillStats | None = None


class _Stats(Struct, gc=False):
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    kv_cache_usage: float = 0.0


class _Utility(Struct, array_like=True, gc=False):
    call_id: int
    failure: str | None = None
    result: tuple[Any, Any] | None = None
    """The value comes second, after a description of its type."""


class _Outputs(Struct, array_like=True, gc=False):
    engine_index: int = 0
    outputs: tuple[_Output, ...] = ()
    stats: _Stats | None = None
    timestamp: Raw = UNREAD
    utility: _Utility | None = None


_DECODER = msgspec.msgpack.Decoder(_Outputs)


def read(link: Link, frames: list[bytes]) -> None:
    step = _DECODER.decode(frames[0])
    streams = link.streams
    for output in step.outputs:
        if (stream := streams.get(output.request_id)) and not stream.done.done():
            try:
                if stream.started and output.finish_reason is None and output.logprobs is None:
                    if output.ids and not stream.wants(output.ids, None):
                        stream.finish(None)
                else:
                    _deliver(stream, output, frames)
            except Exception as error:
                stream.fail(error)
    if peer := link.peers.get(step.engine_index):
        peer.heard = time.monotonic()
        if stats := step.stats:
            peer.load = Load(
                dp_rank=peer.index,
                num_running_reqs=stats.num_running_reqs,
                num_waiting_reqs=stats.num_waiting_reqs,
                num_total_reqs=stats.num_running_reqs + stats.num_waiting_reqs,
                token_usage=stats.kv_cache_usage,
            )
    if step.utility and (call := link.calls.get(step.utility.call_id)) and not call[1].done():
        if step.utility.failure is None:
            call[1].set_result(step.utility.result and step.utility.result[1])
        else:
            call[1].set_exception(WorkerError(step.utility.failure))


def _deliver(stream: Stream, output: _Output, frames: list[bytes]) -> None:
    job, reason = stream.job, None
    if output.finish_reason is not None:
        stream.ended, reason = True, REASONS.get(output.finish_reason, "unknown")
        if reason == "error" and job.constraint and not stream.started:
            message = f"The worker cannot follow this {job.constraint.kind} constraint; its log says why"
            raise WorkerError(message, Fault.CLIENT, status=400, code="invalid_request")
        check_finish(reason)
    if output.prompt_logprobs is not None:
        stream.prompt_logprobs += _logprobs(output.prompt_logprobs, frames, job.sampling.prompt_logprobs or 0)
    if not stream.started and (output.ids or reason):
        stream.start(output.prefill_stats.num_cached_tokens if output.prefill_stats else 0)
    logprobs = None
    if output.ids and job.sampling.logprobs is not None:
        logprobs = _logprobs(output.logprobs, frames, job.sampling.logprobs)[: len(output.ids)]
        if len(logprobs) != len(output.ids):
            raise WorkerError("The worker did not give a logprob for each token")
    if output.ids and not stream.wants(output.ids, logprobs):
        stream.finish(None)
    elif reason:
        token = output.stop_reason if isinstance(output.stop_reason, int) else None
        stream.finish(
            JobEnd("length" if reason == "length" else "stop", token, Receipt(output.kv_transfer_params))
        )


def _logprobs(packed: Any, frames: list[bytes], alternatives: int) -> list[Logprob]:
    """Each row leads with the chosen token. It is as wide as the step's greediest job asked for."""
    try:
        ids = _rows(unpack(packed[0], frames), "iu", alternatives + 1)
        values = _rows(unpack(packed[1], frames), "f", alternatives + 1)
        return [
            Logprob(row[0], scores[0], tuple(zip(row[1:], scores[1:], strict=True)))
            for row, scores in zip(ids, values, strict=True)
        ]
    except (ValueError, TypeError, LookupError):
        raise WorkerError("The worker sent malformed logprobs") from None


def _rows(table: NDArray[Any], kinds: str, width: int) -> Any:
    # Rows of no width take no bytes, so a message could claim any number of them.
    if table.ndim != 2 or table.size < len(table) or table.dtype.kind not in kinds:
        raise ValueError("not a table of the expected numbers")
    return table[:, :width].tolist()
