"""One engine process, and the jobs that it runs."""

import asyncio
import time
from collections.abc import Sequence

from msgspec import Struct

from herder.core.call import Flow
from herder.core.capabilities import Load
from herder.core.errors import Fault, WorkerError
from herder.core.job import Job, JobEnd, Logprob, TokenSink
from herder.wire.zmq_addresses import engine_identity

MAX_UNREAD_TOKENS = 16_384
"""All jobs share one socket, so none can be paused. One whose client is this far behind is aborted."""


class Ready(Struct, frozen=True):
    """What an engine says of itself at the end of the handshake."""

    max_model_len: int
    vllm_version: str = ""
    dtype: str = "float32"
    block_size: int | None = None
    prefix_granularity: int | None = None
    max_num_seqs: int | None = None
    kv_cache_size_tokens: int | None = None
    tensor_parallel_size: int | None = None


class Peer:
    def __init__(self, index: int, ready: Ready) -> None:
        self.index = index
        self.identity = engine_identity(index)
        self.ready = ready
        self.reachable = True
        """One that was stopped for a while connects again, with no handshake."""
        self.running: set[Stream] = set()
        self.unaborted: list[str] = []
        """The jobs that were given up while it could not be told."""
        self.load = Load(dp_rank=index)
        self.heard = time.monotonic()


class Stream:
    __slots__ = ("_flow", "_unread", "done", "ended", "job", "peer", "prompt_logprobs", "sink", "started")

    def __init__(self, job: Job, sink: TokenSink, flow: Flow, peer: Peer) -> None:
        self.job = job
        self.sink = sink
        self._flow = flow
        self._unread = 0
        self.peer = peer
        self.started = False
        self.ended = False
        """The engine has no more to do for it."""
        self.prompt_logprobs: list[Logprob] = []
        self.done: asyncio.Future[JobEnd | None] = asyncio.get_running_loop().create_future()

    def start(self, cached_tokens: int) -> None:
        job, logprobs = self.job, None
        if job.sampling.prompt_logprobs is not None:
            logprobs = [Logprob(job.ids[0], None), *self.prompt_logprobs]
            if len(logprobs) != len(job.ids):
                raise WorkerError("The worker did not give a logprob for each token of the prompt")
        self.started = True
        self.sink.prefilled(max(min(cached_tokens, len(job.ids)), 0), logprobs)

    def wants(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        """Passes tokens on, and says whether the sink wants more."""
        if self._flow.paused:
            self._unread += len(ids)
            if self._unread > MAX_UNREAD_TOKENS:
                message = f"The client has left {MAX_UNREAD_TOKENS} tokens unread"
                raise WorkerError(message, Fault.CLIENT, status=408, code="client_too_slow")
        elif self._unread:
            self._unread = 0
        return self.sink.tokens(ids, logprobs)

    def finish(self, end: JobEnd | None) -> None:
        if not self.done.done():
            self.done.set_result(end)

    def fail(self, error: Exception) -> None:
        if not self.done.done():
            self.done.set_exception(error)
