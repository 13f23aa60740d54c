"""A server that records an engine's replies, or plays them back to the very same requests."""

import asyncio
import base64
import contextlib
import json
from collections import defaultdict
from pathlib import Path

import aiohttp
import grpc
from aiohttp import web
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

RECORDINGS = Path(__file__).parent / "recordings"
KEPT_GAUGES = ("vllm:num_requests", "vllm:kv_cache")


def packed(data):
    return base64.b64encode(data).decode()


class Tape:
    """With an `upstream` it records, and otherwise it plays. A repeated request gets its replies in order."""

    def __init__(self, protocol, upstream=None):
        self.path = RECORDINGS / f"vllm-{protocol}.jsonl"
        self.protocol = protocol
        self.upstream = upstream
        self.unknown = []
        self.replies = defaultdict(list)
        for line in [] if upstream else self.path.read_text().splitlines():
            entry = json.loads(line)
            self.replies[entry.pop("call"), entry.pop("request")].append(entry)

    def add(self, key, **reply):
        self.replies[key].append(reply)
        return reply

    def take(self, key):
        if replies := self.replies.get(key):
            return replies.pop(0) if len(replies) > 1 else replies[0]
        self.unknown.append(key)
        raise LookupError("This request was not recorded; record again with HERDER_RECORD=1 make interop")

    @contextlib.asynccontextmanager
    async def serving(self):
        async with (self._grpc if self.protocol == "grpc" else self._http)() as url:
            yield url
        if self.upstream:
            with self.path.open("w") as file:
                for (call, request), replies in sorted(self.replies.items()):
                    for reply in replies[:2]:
                        print(json.dumps({"call": call, "request": request, **reply}), file=file)

    @contextlib.asynccontextmanager
    async def _grpc(self):
        tape = self

        class AnyMethod(grpc.GenericRpcHandler):
            def service(self, details):
                async def answer(request, context):
                    await (tape._record_grpc if tape.upstream else tape._play_grpc)(
                        details.method, request, context
                    )

                return grpc.unary_stream_rpc_method_handler(answer)

        server = grpc.aio.server(handlers=[AnyMethod()])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            await server.stop(0)

    @staticmethod
    def _grpc_key(method, request):
        if method.endswith("/Generate"):
            message = pb.GenerateRequest.FromString(request)
            message.request_id = ""
            request = message.SerializeToString(deterministic=True)
        return method, "" if method.endswith("/Abort") else packed(request)

    async def _record_grpc(self, method, request, context):
        reply = self.add(self._grpc_key(method, request), messages=[], status=None)
        async with grpc.aio.insecure_channel(self.upstream.removeprefix("grpc://")) as channel:
            try:
                async for message in channel.unary_stream(method)(request):
                    reply["messages"].append(packed(message))
                    await context.write(message)
                reply["status"] = "OK"
            except grpc.aio.AioRpcError as error:
                reply |= {"status": error.code().name, "details": error.details()}
                await context.abort(error.code(), error.details())

    async def _play_grpc(self, method, request, context):
        reply = self.take(self._grpc_key(method, request))
        for message in reply["messages"]:
            await context.write(base64.b64decode(message))
        if reply["status"] is None:  # The gateway left before the engine had finished.
            await asyncio.Event().wait()
        if reply["status"] != "OK":
            await context.abort(grpc.StatusCode[reply["status"]], reply["details"])

    @contextlib.asynccontextmanager
    async def _http(self):
        runner = web.ServerRunner(web.Server(self._answer_http))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _answer_http(self, request):
        body = await request.read()
        key = (
            f"{request.method} {request.path_qs}",
            json.dumps(json.loads(body), sort_keys=True) if body else "",
        )
        reply = await self._record_http(key, request, body) if self.upstream else self.take(key)
        response = web.StreamResponse(status=reply["status"], headers={"content-type": reply["type"]})
        await response.prepare(request)
        for chunk in reply["chunks"]:
            await response.write(chunk.encode("latin-1"))
        return response

    async def _record_http(self, key, request, body):
        headers = {"content-type": "application/json"}
        async with aiohttp.request(
            request.method, self.upstream + request.path_qs, data=body, headers=headers
        ) as real:
            chunks = [chunk.decode("latin-1") async for chunk, _ in real.content.iter_chunks() if chunk]
        if request.path == "/metrics":
            chunks = [line for line in "".join(chunks).splitlines(True) if line.startswith(KEPT_GAUGES)]
        return self.add(key, status=real.status, type=real.headers.get("content-type", ""), chunks=chunks)
