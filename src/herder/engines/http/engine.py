"""An HTTP worker."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial

import msgspec

from herder.api.patch import patch_body
from herder.core.call import Call
from herder.core.capabilities import EngineInfo, Load
from herder.core.errors import Fault, WorkerError
from herder.core.handoff import KvLeg
from herder.core.job import Job, JobEnd, TokenSink
from herder.engines.base import Target, WorkerSocket, with_key
from herder.engines.failures import WorkerErrors, http_refusal
from herder.engines.http import reports
from herder.engines.http.flavours import FLAVOURS, Flavour, Json
from herder.engines.http.jobs import JobReply, Stopped
from herder.engines.http.sockets import open_socket
from herder.engines.redaction import Secrets
from herder.engines.urls import ConnectionMode
from herder.net.http1 import HttpClient, ReplySink, WholeReply

ABSENT = (404, 405, 501)
LOAD_ROUTES = (
    ("/v1/loads?include=core,disagg,queues,memory", reports.loads_from_json),
    ("/metrics", reports.loads_from_gauges),
)


class OpenAiHttp:
    connection_mode: ConnectionMode = "http"

    def __init__(self, client: HttpClient, target: Target, health_path: str, backend: str | None) -> None:
        self._client = client
        self._url = target.url
        self._prefix = target.url.prefix
        self._health_path = "/" + health_path.lstrip("/")
        self._runtime = target.runtime or backend
        self._load_routes = list(LOAD_ROUTES)
        self._rank = target.url.rank
        self._flavour: Flavour | None = None
        self._model = ""
        self._pin: tuple[Json, dict[str, str]] = {}, {}
        self.api_key: str | None = None

    async def post(self, path: str, body: bytes, sink: ReplySink, call: Call) -> None:
        pinned, headers = self._pin
        path = self._flavour.own_paths.get(path, path) if self._flavour else path
        await self._post(path, patch_body(body, pinned) if pinned else body, headers, sink, call)

    async def post_form(self, path: str, body: bytes, content_type: str, sink: ReplySink, call: Call) -> None:
        await self._post(path, body, {**self._pin[1], "content-type": content_type}, sink, call)

    def socket(
        self, target: str, protocols: Sequence[str], call: Call
    ) -> AbstractAsyncContextManager[WorkerSocket]:
        headers = with_key({**call.forwarded, **self._pin[1]}, self.api_key)
        return open_socket(self._client, self._prefix + target, headers, protocols)

    async def post_leg(
        self, path: str, fields: Mapping[str, object], leg: KvLeg | None, sink: ReplySink, call: Call
    ) -> None:
        assert self._flavour is not None
        pinned, headers = self._pin
        body = msgspec.json.encode({**fields, **pinned, **(self._flavour.leg_fields(leg) if leg else {})})
        # A handoff's ids are good for one try, and the worker may have read them.
        await self._post(path, body, headers, sink, call, resend=leg is None)

    async def generate(self, job: Job, sink: TokenSink, call: Call) -> JobEnd | None:
        assert self._flavour is not None
        reply = JobReply(self._flavour, job, sink)
        fields = self._flavour.job_fields(job, self._model) | {"stream": reply.streams}
        try:
            await self.post_leg(self._flavour.job_path, fields, job.leg, reply, call)
            return reply.finish()
        except Stopped:
            return None
        except WorkerError:
            if reply.end is None:
                raise
            return reply.end

    def abort(self, job_id: str, call: Call) -> None:
        """No route frees what prefill has set aside. It expires."""

    async def _post(
        self, path: str, body: bytes, own: dict[str, str], sink: ReplySink, call: Call, resend: bool = True
    ) -> None:
        headers = with_key({"content-type": "application/json", **call.forwarded, **own}, self.api_key)
        with WorkerErrors():
            await self._client.request("POST", self._prefix + path, sink, headers, body, call.flow, resend)

    async def describe(self) -> EngineInfo:
        denied = False
        try:
            models = await self._fetch("GET", "/v1/models")
        except WorkerError as error:
            # A worker that takes only its clients' own keys cannot be asked what it serves.
            if error.status != 401 or self.api_key:
                raise
            models, denied = None, True
        # Without a list, this is what names the model, and its failure must not pass for silence.
        ask = self._optional if models or denied else partial(self._fetch, "GET")
        model_info = await ask("/model_info", "/get_model_info")
        server_info = await self._optional("/server_info", "/get_server_info")
        if models is None and model_info is None:
            await self.check_health()
        info = reports.describe(models, model_info, server_info, self._runtime)
        self._flavour, self._model = FLAVOURS.get(info.runtime), next(iter(info.models), "")
        if self._flavour and self._rank is not None:
            self._pin = self._flavour.pin(self._rank)
        return info

    async def check_health(self) -> None:
        if await self._fetch("GET", self._health_path, "/v1/models") is None:
            raise WorkerError(f"The worker has no {self._health_path}")

    async def loads(self) -> Sequence[Load]:
        for path, read in self._load_routes:
            if loads := read(await self._optional(path) or b""):
                self._load_routes = [(path, read)]
                return loads
        self._load_routes = list(LOAD_ROUTES)
        return ()

    async def flush_cache(self) -> None:
        if await self._fetch("POST", "/flush_cache", "/reset_prefix_cache") is None:
            raise WorkerError("The worker has no route that flushes its cache", status=501)

    async def start_profile(self, options: Mapping[str, object]) -> None:
        await self._profile("/start_profile", msgspec.json.encode(options) if options else b"")

    async def stop_profile(self) -> None:
        await self._profile("/stop_profile")

    async def _profile(self, path: str, body: bytes = b"") -> None:
        if await self._fetch("POST", path, body=body) is None:
            raise WorkerError(f"The worker has no {path}; its profiler may need a flag", status=501)

    async def metrics(self) -> bytes:
        return await self._fetch("GET", "/metrics") or b""

    async def model_info(self) -> bytes:
        return await self._optional("/model_info", "/get_model_info") or b"{}"

    async def server_info(self) -> bytes:
        return await self._optional("/server_info", "/get_server_info") or b"{}"

    def disconnect(self) -> None:
        self._client.disconnect()

    async def _fetch(self, method: str, *paths: str, body: bytes = b"") -> bytes | None:
        """The reply of the first of these routes that the worker has."""
        headers = with_key({"content-type": "application/json"} if body else {}, self.api_key)
        for path in paths:
            reply = WholeReply()
            with WorkerErrors():
                await self._client.request(method, self._prefix + path, reply, headers, body)
            if reply.status < 300:
                return bytes(reply.content)
            if reply.status not in ABSENT:
                raise Secrets(self._url, self.api_key).hide_in(
                    http_refusal(reply.status, bytes(reply.content))
                )
        return None

    async def _optional(self, *paths: str) -> bytes | None:
        try:
            return await self._fetch("GET", *paths)
        except WorkerError as error:
            if error.fault is Fault.UNREACHABLE:
                raise
            return None
