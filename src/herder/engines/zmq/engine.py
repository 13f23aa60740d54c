"""An `ipc://` worker, or one of its ranks."""

import asyncio
import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from herder.core.call import Call
from herder.core.capabilities import EngineInfo, Load
from herder.core.errors import Fault, WorkerError
from herder.core.job import Job, JobEnd, TokenSink
from herder.engines.base import Target
from herder.engines.labels import labels
from herder.engines.urls import ConnectionMode
from herder.engines.zmq.checks import check
from herder.engines.zmq.dialect import Findings, ZmqDialect
from herder.engines.zmq.link import Link, gone
from herder.engines.zmq.peer import Peer, Ready, Stream
from herder.engines.zmq.tokenspeed import TokenSpeedDialect
from herder.engines.zmq.vllm import VllmDialect

LONGEST_SILENCE_SECS = 300
"""An engine that hangs stays connected."""


class ZmqEngine:
    connection_mode: ConnectionMode = "zmq"
    api_key: str | None = None

    def __init__(self, link: Link, target: Target, model: str) -> None:
        self._link = link
        self._target = target
        self._rank = target.url.rank
        self._model = model
        self._examined: dict[Peer, Findings] = {}

    async def describe(self) -> EngineInfo:
        peer, given = self._peers()[0], self._target.labels
        findings, ready = await self._findings(peer), peer.ready
        return EngineInfo(
            models=(self._model,),
            capabilities=replace(findings.capabilities, takes_tokens=True, pins_ranks=True),
            runtime=_dialect(ready).runtime,
            tokenizer=given.get("tokenizer_path") or given.get("model_path") or self._model,
            context_length=ready.max_model_len,
            vocab_size=findings.vocab_size,
            block_size=ready.block_size or ready.prefix_granularity,
            ranks=self._link.count,
            max_running=max(ready.max_num_seqs or 0, 0) or None,
            labels=labels(
                version=ready.vllm_version,
                model_dtype=ready.dtype,
                max_context_length=ready.max_model_len,
                tp_size=ready.tensor_parallel_size,
            ),
        )

    async def check_health(self) -> None:
        for peer in self._peers():
            if peer.running and time.monotonic() - peer.heard > LONGEST_SILENCE_SECS:
                raise WorkerError(f"The engine has sent nothing for {LONGEST_SILENCE_SECS} s", status=504)

    async def until_change(self) -> None:
        await self._link.until_change()

    async def loads(self) -> Sequence[Load]:
        """An idle engine sends nothing, so its last figures are stale."""
        return [
            replace(
                peer.load if peer.running else Load(dp_rank=peer.index),
                max_running_requests=max(peer.ready.max_num_seqs or 0, 0),
                max_total_num_tokens=peer.ready.kv_cache_size_tokens or 0,
            )
            for peer in self._peers()
        ]

    async def flush_cache(self) -> None:
        if not all([await _dialect(peer.ready).flush(self._link, peer) for peer in self._peers()]):
            raise WorkerError("The worker is too busy to flush its cache", Fault.BUSY)

    async def model_info(self) -> bytes:
        ready = self._peers()[0].ready
        return msgspec.json.encode(
            {"served_model_name": self._model, "max_context_length": ready.max_model_len}
        )

    async def server_info(self) -> bytes:
        return msgspec.json.encode(self._peers()[0].ready)

    async def generate(self, job: Job, sink: TokenSink, call: Call) -> JobEnd | None:
        peer = min(self._peers(), key=lambda each: len(each.running))
        dialect, findings = _dialect(peer.ready), await self._findings(peer)
        check(job, peer.ready.max_model_len, findings.vocab_size)
        arguments = job, peer.ready, findings.capabilities
        frames = (
            await asyncio.to_thread(dialect.request, *arguments) if job.media else dialect.request(*arguments)
        )
        stream = Stream(job, dialect.watched(job, sink), call.flow, peer)
        self._link.open(stream, frames)
        del frames
        try:
            return await stream.done
        finally:
            self._link.release(stream)

    def abort(self, job_id: str, call: Call) -> None:
        for peer in self._link.living(self._rank):
            self._link.abort(peer, job_id)

    def disconnect(self) -> None:
        """The sockets stay, since the engine would not shake hands again."""
        self._link.fail_all("it has stopped answering", self._rank)

    def _peers(self) -> list[Peer]:
        if peers := self._link.living(self._rank):
            return peers
        raise gone("no engine is connected", dispatched=False)

    async def _findings(self, peer: Peer) -> Findings:
        """Of each engine anew, since it may have been restarted with other flags."""
        if peer not in self._examined:
            dialect, stated = _dialect(peer.ready), (self._target.runtime or "").strip().lower()
            if stated not in ("", "unknown", dialect.runtime):
                raise WorkerError(
                    f"The worker's runtime_type is {stated!r}, but it answers as {dialect.runtime}"
                )
            self._link.read_outputs = dialect.read_outputs
            findings = await dialect.examine(self._link, peer, self._target.labels)
            known = self._link.peers.values()
            self._examined = {each: old for each, old in self._examined.items() if each in known}
            self._examined[peer] = findings
        return self._examined[peer]


def _dialect(ready: Ready) -> ZmqDialect:
    return TokenSpeedDialect() if ready.vllm_version.startswith("tokenspeed") else VllmDialect()
