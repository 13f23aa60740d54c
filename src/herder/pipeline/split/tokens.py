"""A job on several token engines, which look like one to the caller."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import cast

from msgspec.structs import replace

from herder.core.call import Call
from herder.core.events import Usage
from herder.core.handoff import Receipt, Rendezvous
from herder.core.job import Job, JobEnd, Logprob, TokenSink
from herder.core.media import MediaItem
from herder.core.request import Sampling
from herder.engines.base import Encoder, JobEngine
from herder.pipeline.fan_out import fan_out
from herder.pipeline.split.legs import Legs, Transfer

Step = tuple[Sequence[int], Sequence[Logprob] | None]


class SplitGeneration:
    """The prompt's figures are prefill's, and the tokens decode's."""

    def __init__(self, legs: Legs) -> None:
        self._legs = legs
        self._prefill = cast(JobEngine, legs.engine(legs.prefill))
        self._decode = cast(JobEngine, legs.engine(legs.decode))

    async def generate(self, job: Job, sink: TokenSink, call: Call) -> JobEnd | None:
        async with AsyncExitStack() as held:
            if self._legs.encode:
                job = replace(job, embeddings=await self._encode(job.media, held, call))
            transfer = self._legs.transfer()
            run = self._at_once if transfer.handoff.parallel else self._in_turn
            return await run(job, transfer, _Output(job, transfer, sink), call)

    async def _encode(self, items: Sequence[MediaItem], held: AsyncExitStack, call: Call) -> list[Rendezvous]:
        async def encode(number: int) -> Rendezvous:
            with self._legs.on(lease := self._legs.encode[number]):
                encoder = cast(Encoder, self._legs.engine(lease))
                return await held.enter_async_context(encoder.encode(items[number], call))

        return await fan_out(encode, range(len(items)))

    async def _in_turn(self, job: Job, transfer: Transfer, output: "_Output", call: Call) -> JobEnd | None:
        one_token = Sampling(
            temperature=0.0, max_tokens=1, ignore_eos=True, prompt_logprobs=job.sampling.prompt_logprobs
        )
        report = await self._run_prefill(replace(job, sampling=one_token, constraint=None), transfer, call)
        output.release(report)
        try:
            return await self._run_decode(job, transfer, report.receipt, output, call)
        finally:
            if not output.decoding.done():
                self._prefill.abort(job.id, call)

    async def _at_once(self, job: Job, transfer: Transfer, output: "_Output", call: Call) -> JobEnd | None:
        def release(report: _Report | None) -> bool:
            if report is None and output.decoding.done():
                self._legs.prefill_is_late(job.sampling.prompt_logprobs is not None)
            return output.release(report or _Report())

        prefill = self._run_prefill(job, transfer, call)
        decode = self._run_decode(job, transfer, Receipt(), output, call)
        return await transfer.side_by_side(prefill, decode, output.decoding, release)

    async def _run_prefill(self, job: Job, transfer: Transfer, call: Call) -> "_Report":
        report = _Report()
        with self._legs.on(self._legs.prefill):
            end = await self._prefill.generate(replace(job, leg=transfer.handoff.prefill()), report, call)
        report.receipt = end.receipt if end else Receipt()
        transfer.prefilled(report.receipt)
        self._legs.prefilled(Usage(len(job.ids), 0, report.cached_tokens))
        return report

    async def _run_decode(
        self, job: Job, transfer: Transfer, receipt: Receipt, output: "_Output", call: Call
    ) -> JobEnd | None:
        sampling = replace(job.sampling, prompt_logprobs=None)
        job = replace(job, sampling=sampling, leg=transfer.handoff.decode(receipt))
        return await self._decode.generate(job, output, call)


class _Report:
    """Prefill's sink. Its token is dropped, since decode draws its own."""

    def __init__(self) -> None:
        self.cached_tokens = 0
        self.prompt_logprobs: Sequence[Logprob] | None = None
        self.receipt = Receipt()

    def prefilled(self, cached_tokens: int, prompt_logprobs: Sequence[Logprob] | None) -> None:
        self.cached_tokens, self.prompt_logprobs = cached_tokens, prompt_logprobs

    def tokens(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        return True


class _Output:
    """Decode's sink. It holds tokens back until prefill has reported."""

    def __init__(self, job: Job, transfer: Transfer, sink: TokenSink) -> None:
        self._job = job
        self._transfer = transfer
        self._sink = sink
        self._report: _Report | None = None
        self._held: list[Step] = []
        self.decoding: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def prefilled(self, cached_tokens: int, prompt_logprobs: Sequence[Logprob] | None) -> None:
        self.decoding.set_result(None)
        self._transfer.decoding()
        self._transfer.judge(len(self._job.ids), cached_tokens)
        if self._report:
            self.release(self._report)

    def tokens(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        if self._report:
            return self._sink.tokens(ids, logprobs)
        self._held.append((ids, logprobs))
        return True

    def release(self, report: _Report) -> bool:
        self._report = report
        if self.decoding.done():
            self._sink.prefilled(report.cached_tokens, report.prompt_logprobs)
        held, self._held = self._held, []
        return all(self._sink.tokens(*step) for step in held)
