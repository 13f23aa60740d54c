"""One message of an engine's outputs, to two jobs. One byte chooses the engine; `BREAK` separates frames."""

import asyncio
import logging
from array import array
from functools import cache

import msgspec

from fuzz.fake_peer import run
from herder.core.call import Flow
from herder.core.errors import WorkerError
from herder.core.job import Job
from herder.core.request import Sampling
from herder.engines.zmq import vllm_outputs
from herder.engines.zmq.link import Link
from herder.engines.zmq.peer import Peer, Ready, Stream
from herder.engines.zmq.tokenspeed import TokenSpeedDialect
from herder.wire.zmq_arrays import NUMPY_TYPES, pack

BREAK = b"|frame|"
VLLM, TOKENSPEED = 0, 1
SAMPLINGS = {"a": Sampling(max_tokens=9), "b": Sampling(max_tokens=9, logprobs=1, prompt_logprobs=1)}


def seed(engine, message, *frames):
    return bytes([engine]) + BREAK.join([msgspec.msgpack.encode(message), *frames])


SCORES = [pack("<i4", [1, 2], bytes(8), []), ["float32", [1, 2], 1]]
_STATS = {"num_running_reqs": 2, "num_waiting_reqs": 0, "kv_cache_usage": 0.5}
_LAST = ["a", [7], None, None, None, 0, 7, None, {"remote_port": 1}, None, None, {"num_cached_tokens": 1}]
SEEDS = [
    seed(VLLM, [0, [["a", [5, 6]], _LAST], _STATS, 1.5, [1, None, [None, {"a": [1]}]]]),
    seed(VLLM, [0, [["b", [5], SCORES, SCORES, None, 1]], None, 1.5, [1, "failed"]], bytes(8)),
    seed(TOKENSPEED, ["Batch", ["a"], [[5]], ["stop"], [2], [1], [0], [[-0.5]], [], 0, 1, 0, 3, 8]),
]
_VALUES = (*NUMPY_TYPES, True, None, -1, 2**31, 2**63, float("nan"), [], [0, 0], [2**31, 0], {(): 1})
WORDS = {BREAK, b"\xd6\xff", b"\xc7\x0c\xff", *map(msgspec.msgpack.encode, _VALUES)}


class _Sink:
    def __init__(self):
        self.ids = []

    def prefilled(self, cached_tokens, prompt_logprobs):
        assert cached_tokens >= 0
        _check_scores(prompt_logprobs)

    def tokens(self, ids, logprobs):
        assert logprobs is None or len(logprobs) == len(ids)
        _check_scores(logprobs)
        self.ids += ids
        return True


def _check_scores(logprobs):
    for each in logprobs or ():
        assert type(each.id) is int
        assert isinstance(each.logprob, float | None)


@cache
def _link():
    """Its sockets are never bound."""
    link = Link("unbound", count=1, silence=1)
    link.handshake_address = "no address"
    return link


async def _deliver(engine, frames):
    link, tokenspeed = _link(), TokenSpeedDialect()
    peer = link.peers[0] = Peer(0, Ready(max_model_len=64))
    link.read_outputs = tokenspeed.read_outputs if engine == TOKENSPEED else vllm_outputs.read
    link.calls[1] = peer, asyncio.Future()
    sinks = {name: _Sink() for name in SAMPLINGS}
    for name, sink in sinks.items():
        job = Job(id=name, ids=array("I", [1, 2]), sampling=SAMPLINGS[name])
        link.streams[name] = Stream(job, tokenspeed.watched(job, sink) if engine else sink, Flow(), peer)
    peer.running.update(link.streams.values())
    logging.disable(logging.WARNING)
    try:
        link._deliver(b"", frames)
    finally:
        logging.disable(logging.NOTSET)
    futures = [link.calls[1][1], *(stream.done for stream in peer.running)]
    for error in [future.exception() for future in futures if future.done()]:
        if error and not isinstance(error, WorkerError):
            raise error
    return [id for sink in sinks.values() for id in sink.ids]


def check(data):
    return run(_deliver(sum(data[:1]) % 2, data[1:].split(BREAK)))
