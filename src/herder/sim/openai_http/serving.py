"""The routes that run the model."""

import base64
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import jinja2
import msgspec
from aiohttp import WSCloseCode, web

from herder.sim.answer import Answer, Step, embedding_of
from herder.sim.backend import Backend
from herder.sim.openai_http import audio, scoring
from herder.sim.openai_http.chat import Chat
from herder.sim.openai_http.completion import Completion
from herder.sim.openai_http.generate import Generate
from herder.sim.openai_http.shapes import Shape, prompts_of
from herder.sim.script import Failure, Interrupted, RawReply, Room, SimCall, refusal
from herder.sim.spec import SimSpec
from herder.sim.status import http_status

SHAPES: dict[str, type[Shape]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/generate": Generate,
}
PATHS = (*SHAPES, "/v1/embeddings")
DONE = b"data: [DONE]\n\n"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
REALTIME = "/v1/realtime"


def task_paths(spec: SimSpec) -> list[str]:
    """Those that take a POST."""
    classify = "/classify" if spec.runtime == "vllm" else "/v1/classify"
    paths = {"rerank": "/v1/rerank", "classify": classify, "transcribe": TRANSCRIPTIONS}
    return [path for task, path in paths.items() if task in spec.tasks]


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def _event(body: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise refusal(f"Field required: {error}") from error
    except (AttributeError, OverflowError, TypeError, ValueError, jinja2.TemplateError) as error:
        raise refusal(f"Invalid request: {error}") from error


class Exchange:
    """One request and its reply."""

    def __init__(self, backend: Backend, request: web.Request, body: bytes) -> None:
        self._backend = backend
        self._request = request
        self._call = SimCall(request.path, None, request.headers, backend.tokenizer, body)
        self._stream: web.StreamResponse | None = None

    async def serve(self) -> web.StreamResponse:
        call = self._call
        try:
            with self._backend.recording(call):
                if call.path == REALTIME:
                    return await self._converse()
                if call.path == TRANSCRIPTIONS:
                    return await self._transcribe()
                with _reading():
                    call.request = msgspec.json.decode(call.body, type=dict[str, Any])
                if call.path in SHAPES:
                    return await self._generate()
                return await (self._embed() if call.path in PATHS else self._score())
        except Interrupted as interruption:
            return await self._fail(interruption.failure)
        except ConnectionError:
            return self._stream or web.Response()

    def _model(self) -> str:
        spec = self._backend.spec
        model = self._call.request.get("model") or spec.model
        if (
            model not in (spec.model, *spec.loras)
            and spec.runtime == "vllm"
            and self._call.path != "/generate"
        ):
            raise refusal(f"The model `{model}` does not exist.", 404)
        return str(model)

    async def _generate(self) -> web.StreamResponse:
        backend, call = self._backend, self._call
        with _reading():
            shape = SHAPES[call.path](call, self._model())
            self._place(shape)
        await backend.admit(call, shape.prompts)
        self._check_length(shape)
        reply = backend.script.next_reply(call)
        if isinstance(reply, RawReply):
            return await self._send_raw(reply)
        answers = backend.answers(call, shape.limits, reply)
        stream = (
            await self._open(200, "text/event-stream; charset=utf-8") if shape.body.get("stream") else None
        )

        async def send(choice: int, position: int, step: Step, finished: Answer | None) -> None:
            if stream is not None:
                for event in shape.events(choice, position, step, finished):
                    await stream.write(_event(event))

        await backend.play(call, reply, answers, send)
        if stream is None:
            return json_response(shape.whole(answers))
        for event in shape.closing_events():
            await stream.write(_event(event))
        await stream.write(DONE)
        return stream

    def _place(self, shape: Shape) -> None:
        """Notes on the call the rank that the request asks for, and its part in a handoff."""
        call, body = self._call, shape.body
        call.id = body.get("rid") or shape.id
        if self._backend.spec.runtime == "vllm":
            rank = call.headers.get("x-data-parallel-rank")
            call.rank, call.params = None if rank is None else int(rank), body.get("kv_transfer_params")
            return
        call.rank = body.get("routed_dp_rank", body.get("data_parallel_rank"))
        if body.get("bootstrap_room") is not None:
            keys: list[Any] = [body.get(f"bootstrap_{name}") for name in ("host", "port", "room")]
            rooms = zip(*keys, strict=True) if isinstance(keys[2], list) else [keys]
            call.rooms = [Room(h, p, n, body.get("disagg_prefill_dp_rank")) for h, p, n in rooms]

    def _check_length(self, shape: Shape) -> None:
        """Over HTTP, vLLM refuses a limit beyond the context; over gRPC it just stops there."""
        context, prompt = self._backend.spec.context_length, max(map(len, shape.prompts))
        if prompt + (shape.limits.max_tokens or 0) > context:
            raise refusal(
                f"This model's maximum context length is {context} tokens. However, you requested "
                f"{shape.limits.max_tokens} output tokens and your prompt contains {prompt} input tokens."
            )

    async def _send_raw(self, reply: RawReply) -> web.StreamResponse:
        stream = await self._open(reply.status, reply.content_type)
        for sent, chunk in enumerate(reply.chunks):
            await self._backend.checkpoint(self._call, sent)
            await stream.write(chunk)
        await self._backend.checkpoint(self._call, len(reply.chunks))
        return stream

    async def _embed(self) -> web.StreamResponse:
        backend, call = self._backend, self._call
        model = self._model()
        with _reading():
            prompts = prompts_of(call.request["input"], backend.tokenizer)
        await backend.admit(call, prompts)
        await backend.checkpoint(call, 0)
        vectors: list[Any] = [embedding_of(prompt) for prompt in prompts]
        if call.request.get("encoding_format") == "base64":
            vectors = [base64.b64encode(array("f", vector)).decode() for vector in vectors]
        data = [{"index": i, "object": "embedding", "embedding": vector} for i, vector in enumerate(vectors)]
        tokens = sum(map(len, prompts))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "model": model, "data": data, "usage": usage})

    async def _score(self) -> web.StreamResponse:
        backend, call, model = self._backend, self._call, self._model()
        body = call.request
        with _reading():
            if call.path.endswith("rerank"):
                prompts = prompts_of([body["query"] + each for each in body["documents"]], backend.tokenizer)
                answer = scoring.ranking(body, prompts, model, backend.spec.runtime)
            else:
                answer = scoring.classes(prompts := prompts_of(body["input"], backend.tokenizer), model)
        await backend.admit(call, prompts)
        return await self._send_unless_scripted(
            RawReply([msgspec.json.encode(answer)], 200, "application/json")
        )

    async def _transcribe(self) -> web.StreamResponse:
        call = self._call
        with _reading():
            call.request = audio.form_of(call.body, call.headers["content-type"])
            answer = audio.transcript(call.request, self._model())
        await self._backend.admit(call, [])
        return await self._send_unless_scripted(answer)

    async def _send_unless_scripted(self, answer: RawReply) -> web.StreamResponse:
        scripted = self._backend.script.next_reply(self._call)
        return await self._send_raw(scripted if isinstance(scripted, RawReply) else answer)

    async def _converse(self) -> web.StreamResponse:
        call = self._call
        call.request = dict(self._request.query)
        self._model()
        await self._backend.admit(call, [])
        socket = web.WebSocketResponse(protocols=["realtime"])
        await socket.prepare(self._request)
        try:
            await audio.converse(self._backend, call, socket)
        except Interrupted as interruption:
            call.outcome, failure = "failed", interruption.failure
            if failure.kind == "die" and self._request.transport is not None:
                self._request.transport.abort()
            else:
                code = WSCloseCode.OK if failure.kind == "end" else WSCloseCode.INTERNAL_ERROR
                await socket.close(code=code, message=failure.message.encode())
        return socket

    async def _open(self, status: int, content_type: str) -> web.StreamResponse:
        self._stream = web.StreamResponse(status=status, headers={"Content-Type": content_type})
        await self._stream.prepare(self._request)
        return self._stream

    async def _fail(self, failure: Failure) -> web.StreamResponse:
        stream = self._stream
        if failure.kind == "status":
            status = http_status(failure.status)
            name = {400: "BadRequest", 404: "NotFound", 500: "InternalServer"}.get(status)
            kind = f"{name}Error" if name else {s.value: s.phrase for s in HTTPStatus}.get(status, "Error")
            error = {"error": {"message": failure.message, "type": kind, "param": None, "code": status}}
            if stream is None:
                return json_response(error, status)
            await stream.write(_event(error) + DONE)
        elif failure.kind == "end" and stream is not None:
            if failure.done:
                await stream.write(DONE)
        elif self._request.transport is not None:
            self._request.transport.close()
        return stream or web.Response()
