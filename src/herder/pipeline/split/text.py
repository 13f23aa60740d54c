"""A request's body on a prefill and a decode worker, which look like one HTTP worker to the caller."""

import asyncio
from collections.abc import Mapping
from typing import cast

import msgspec

from herder.api.split.base import UNHEARD, Json, Prefilled, SplitBody
from herder.api.split.generate import GenerateSplit
from herder.api.split.openai import OpenAiSplit
from herder.api.sse import DONE, EventSplitter, data_event, split_events
from herder.core.call import Call
from herder.core.errors import Unsupported, WorkerError
from herder.core.events import Usage
from herder.core.handoff import Receipt
from herder.engines.base import PostsLegs
from herder.engines.failures import http_refusal
from herder.net.http1 import ReplySink
from herder.pipeline.fan_out import fan_out
from herder.pipeline.relay import GAVE_UP, MAX_ERROR_BYTES, MAX_REPLY_BYTES, is_stream
from herder.pipeline.split.legs import Legs, Transfer

STREAM_HEAD = {b"content-type": b"text/event-stream"}


class SplitPost:
    """The prompt's figures are prefill's, and the rest of the reply decode's."""

    def __init__(self, legs: Legs) -> None:
        self._legs = legs
        self._prefill = cast(PostsLegs, legs.engine(legs.prefill))
        self._decode = cast(PostsLegs, legs.engine(legs.decode))

    async def post(self, path: str, body: bytes, sink: ReplySink, call: Call) -> None:
        if self._legs.run.request.sampling.beams:
            raise Unsupported("Beam search cannot be split over HTTP workers", param="use_beam_search")
        self._path, self._sink, self._call = path, sink, call
        self._split = split = GenerateSplit(body) if path == "/generate" else OpenAiSplit(body)
        self._unprefilled, self._usage = len(split.strands), Usage()
        if split.streams:
            sink.head(200, STREAM_HEAD)
        strands = await fan_out(self._run_strand, range(len(split.strands)))
        if not split.streams:
            whole = msgspec.json.encode(split.join([strand.reply for strand in strands]))
            sink.head(200, {b"content-length": b"%d" % len(whole)})
            sink.body(whole)
        elif split.merges and all(strand.done for strand in strands):
            sink.body(b"".join(map(data_event, split.closing_events())) + DONE)

    async def _run_strand(self, number: int) -> "_Strand":
        transfer = self._legs.transfer()
        strand = _Strand(self._split, number, transfer, self._sink)

        def release(prefilled: Prefilled | None) -> bool:
            if prefilled is None and strand.decoding.done():
                self._legs.prefill_is_late(self._split.scores_prompt)
            strand.release(prefilled or UNHEARD)
            return True

        if transfer.handoff.parallel:
            legs = self._run_prefill(number, transfer), self._run_decode(strand, transfer, Receipt())
            await transfer.side_by_side(*legs, strand.decoding, release)
        else:
            release(prefilled := await self._run_prefill(number, transfer))
            await self._run_decode(strand, transfer, _receipt(prefilled.reply))
        strand.end()
        return strand

    async def _run_prefill(self, number: int, transfer: Transfer) -> Prefilled:
        fields, reply = self._split.for_prefill(number, not transfer.handoff.parallel), _Whole()
        with self._legs.on(self._legs.prefill):
            await self._prefill.post_leg(self._path, fields, transfer.handoff.prefill(), reply, self._call)
            reply.check_status()
            parsed = reply.parsed()
        transfer.prefilled(_receipt(parsed))
        if (usage := self._split.usage(parsed)) and number % self._split.samples == 0:
            cached = min(usage.cached_tokens, usage.prompt_tokens)
            self._usage.add(Usage(usage.prompt_tokens, 0, cached))
        self._unprefilled -= 1
        if not self._unprefilled:
            self._legs.prefilled(self._usage if self._split.cached_tokens(parsed) is not None else None)
        return Prefilled(parsed, usage)

    async def _run_decode(self, strand: "_Strand", transfer: Transfer, receipt: Receipt) -> None:
        fields, leg = self._split.for_decode(strand.number), transfer.handoff.decode(receipt)
        try:
            await self._decode.post_leg(self._path, fields, leg, strand, self._call)
            strand.check_status()
        finally:
            strand.judge()


def _receipt(reply: Json) -> Receipt:
    params = reply.get("kv_transfer_params")
    return Receipt(params if isinstance(params, dict) else None)


class _Whole:
    def __init__(self) -> None:
        self._content = bytearray()

    def head(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self._status, self._headers = status, headers

    def body(self, data: bytes) -> None:
        self._content += data
        if len(self._content) > (MAX_REPLY_BYTES if self._status < 300 else MAX_ERROR_BYTES):
            self.check_status()
            raise WorkerError(f"The worker's reply is over {MAX_REPLY_BYTES} bytes")

    def check_status(self) -> None:
        if self._status >= 300:
            content = bytes(self._content[:MAX_ERROR_BYTES])
            raise http_refusal(self._status, content, self._headers.get(b"retry-after", b""))

    def parsed(self) -> Json:
        if (reply := _json_object(self._content)) is None:
            raise WorkerError("The worker's reply is not a whole JSON object")
        if GAVE_UP.search(self._content):
            raise WorkerError("The worker gave up on the request")
        return reply


class _Strand(_Whole):
    """Decode's reply for one choice. Its events are held back until prefill has reported."""

    def __init__(self, split: SplitBody, number: int, transfer: Transfer, sink: ReplySink) -> None:
        super().__init__()
        self._split = split
        self.number = number
        self._transfer = transfer
        self._sink = sink
        self._splitter: EventSplitter | None = None
        self._prefilled: Prefilled | None = None
        self._held: list[bytes] = []
        self._reads_all = split.merges or split.scores_prompt
        self._prompt_tokens, self._not_computed = 0, cast(int | None, None)
        self.decoding: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.done = False
        self.reply: Json = {}

    def head(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        super().head(status, headers)
        if self._split.streams and is_stream(status, headers):
            self._splitter = EventSplitter()

    def body(self, data: bytes) -> None:
        if self._splitter is None:
            super().body(data)
        elif events := self._splitter.feed(data):
            if b'"error"' in events:
                _raise_any_error(events)
            if not self.decoding.done() and b"data:" in events:
                self._begin()
            if self._prefilled:
                self._pass_on(events, self._prefilled)
            else:
                self._held.append(events)

    def check_status(self) -> None:
        super().check_status()
        if self._splitter and self._splitter.rest().strip().endswith((b"]", b"}")):
            self.body(b"\n\n")
        elif not self._splitter:
            if self._split.streams:
                raise WorkerError("The worker did not stream its reply")
            self.reply = self.parsed()
            self._note_usage(self.reply)
            self._begin()

    def release(self, prefilled: Prefilled) -> None:
        self._prefilled = prefilled
        if held := b"".join(self._held):
            self._held.clear()
            self._pass_on(held, prefilled)

    def judge(self) -> None:
        """Only the usage, which comes last, shows what decode had to compute."""
        if self.decoding.done():
            self._transfer.judge(self._prompt_tokens, self._not_computed)

    def end(self) -> None:
        if not self._split.streams:
            self._split.amend(self.number, self.reply, self._prefilled or UNHEARD)

    def _begin(self) -> None:
        self.decoding.set_result(None)
        self._transfer.decoding()

    def _pass_on(self, events: bytes, prefilled: Prefilled) -> None:
        if self._reads_all or b'"prompt_tokens"' in events:
            events = b"".join(
                self._amended(event, data, prefilled) for event, _, data in split_events(events)
            )
        self._sink.body(events)

    def _amended(self, event: bytes, data: bytes, prefilled: Prefilled) -> bytes:
        if data == b"[DONE]":
            self.done = True
            return b"" if self._split.merges else event
        if (piece := _json_object(data)) is None:
            return event
        self._note_usage(piece)
        return data_event(piece) if self._split.amend(self.number, piece, prefilled) else b""

    def _note_usage(self, piece: Json) -> None:
        if usage := self._split.usage(piece):
            self._prompt_tokens, self._not_computed = usage.prompt_tokens, self._split.cached_tokens(piece)


def _raise_any_error(events: bytes) -> None:
    """Relayed as it is, a worker's error would not say which leg failed."""
    for _, _, data in split_events(events):
        if (piece := _json_object(data)) and (piece.get("error") or piece.get("object") == "error"):
            raise http_refusal(None, data)


def _json_object(content: bytes | bytearray) -> Json | None:
    try:
        return msgspec.json.decode(content, type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
