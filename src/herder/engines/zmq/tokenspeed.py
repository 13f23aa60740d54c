"""TokenSpeed's scheduler."""

import time
from collections.abc import Mapping
from typing import cast

import msgspec
from msgspec import Struct

from herder.core.capabilities import Capabilities, Load
from herder.core.errors import Fault, WorkerError
from herder.core.job import Job, JobEnd, TokenSink
from herder.engines.failures import check_finish
from herder.engines.logprobs import logprobs_of
from herder.engines.sampling import CONSTRAINTS, basic, distribution, token_limit
from herder.engines.server_args import ServerArgs, tokenspeed_lacks
from herder.engines.stop_watch import StopWatch
from herder.engines.zmq.dialect import Findings, ZmqDialect
from herder.engines.zmq.link import Link
from herder.engines.zmq.peer import Peer, Ready, Stream
from herder.wire.tensors import Buffer

USUAL_FLAGS = {"grammar_backend": "xgrammar", "enable_output_logprobs": True}
"""It tells none of its flags. `herder serve` and `smg serve` both give it these."""
GREEDY_BELOW = 1e-6
ALL_TOKENS = 2**30


class _Batch(Struct, array_like=True, gc=False):
    name: str
    request_ids: list[str]
    ids: list[list[int]]
    reasons: list[str]
    prompt_tokens: msgspec.Raw
    completion_tokens: msgspec.Raw
    cached_tokens: list[int]
    logprobs: list[list[float]] | None = None
    logprob_ids: msgspec.Raw = msgspec.Raw()
    engine_index: int = 0
    running: int = 0
    waiting: int = 0
    active_pages: int = 0
    total_pages: int = 0


_DECODER = msgspec.msgpack.Decoder(_Batch)


class TokenSpeedDialect(ZmqDialect):
    runtime = "tokenspeed"

    async def examine(self, link: Link, peer: Peer, labels: Mapping[str, str]) -> Findings:
        args = ServerArgs({**USUAL_FLAGS, **labels})
        constraints = frozenset() if args.text("grammar_backend") == "none" else CONSTRAINTS
        return Findings(Capabilities(constraints=constraints, lacks=tokenspeed_lacks(args), flushes=False))

    def watched(self, job: Job, sink: TokenSink) -> TokenSink:
        return StopWatch(job, sink)

    def request(self, job: Job, ready: Ready, can: Capabilities) -> list[Buffer]:
        scores = job.sampling.logprobs is not None
        head = ["TokenizedGenerateReqInput", job.id, None, None, job.ids.tolist(), _sampling(job, ready)]
        return [msgspec.msgpack.encode([*head, scores, -1, 0, None, True])]

    def read_outputs(self, link: Link, frames: list[bytes]) -> None:
        batch = _DECODER.decode(frames[0])
        outputs = zip(batch.request_ids, batch.ids, batch.reasons, batch.cached_tokens, strict=True)
        for place, (request_id, ids, reason, cached) in enumerate(outputs):
            if (stream := link.streams.get(request_id)) and not stream.done.done():
                try:
                    values = batch.logprobs[place] if batch.logprobs and place < len(batch.logprobs) else []
                    _deliver(stream, ids, values, reason, cached)
                except Exception as error:
                    stream.fail(error)
        if peer := link.peers.get(batch.engine_index):
            peer.heard = time.monotonic()
            peer.load = Load(
                dp_rank=peer.index,
                num_running_reqs=batch.running,
                num_waiting_reqs=batch.waiting,
                num_total_reqs=batch.running + batch.waiting,
                token_usage=batch.active_pages / max(batch.total_pages, 1),
            )


def _deliver(stream: Stream, ids: list[int], values: list[float], reason: str, cached_tokens: int) -> None:
    watch = cast(StopWatch, stream.sink)
    if reason:
        stream.ended = True
        if reason == "abort" and not stream.started:
            raise WorkerError("The worker refused the request; its log says why", Fault.BUSY)
        check_finish(reason)
    if not stream.started and (ids or reason):
        stream.start(cached_tokens)
    logprobs = None if stream.job.sampling.logprobs is None else logprobs_of(ids, values, (), 0)
    wanted = not ids or stream.wants(ids, logprobs)
    if watch.end or not wanted:
        stream.finish(watch.end)
    elif reason:
        stream.finish(JobEnd("length" if reason == "length" else "stop"))


def _sampling(job: Job, ready: Ready) -> list[object]:
    """It is sent as already normalized, which is what lets the engine go without a tokenizer."""
    sampling, room = job.sampling, ready.max_model_len - len(job.ids)
    values = distribution(sampling, top_k_off=ALL_TOKENS)
    if values["temperature"] < GREEDY_BELOW:
        values |= {"temperature": 1.0, "top_k": 1}
    constraint = basic(job.constraint) if job.constraint else None
    kinds = ("json_schema", "regex", "grammar", "structural_tag")
    return [
        min(token_limit(sampling) or room, room),
        None,  # stop
        sampling.stop_token_ids or None,
        *(values[name] for name in ("temperature", "top_p", "top_k", "min_p")),
        *(values[f"{name}_penalty"] for name in ("frequency", "presence", "repetition")),
        0,  # min_new_tokens
        *(constraint.value if constraint and constraint.kind == kind else None for kind in kinds),
        sampling.ignore_eos,
        *(True, True, True),  # skip_special_tokens, spaces_between_special_tokens, no_stop_trim
        *(None, None, None),  # thinking_budget, custom_params, stream_interval
        {str(token): bias for token, bias in sampling.logit_bias.items()} if sampling.logit_bias else None,
        None if sampling.seed is None else sampling.seed % 2**63,
        *(None, 1, [], 0, True),  # logprobs, n, stop_strs, stop_str_max_len, is_normalized
    ]
