import ssl
import time
from datetime import UTC, datetime

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import structs

from herder.sim.backend import Backend
from herder.sim.openai_http.serving import PATHS, REALTIME, Exchange, json_response, task_paths
from herder.sim.spec import VLLM_VERSION

MAX_BODY_BYTES = 512 * 2**20
BACKLOG = 4096


class HttpFront:
    scheme = "http"

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._spec = backend.spec
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        app.add_routes(web.post(path, self._serve) for path in (*PATHS, *task_paths(self._spec)))
        if "realtime" in self._spec.tasks:
            app.add_routes([web.get(REALTIME, self._serve)])
        if self._spec.profiler:
            app.add_routes(web.post(path, self._profile) for path in ("/start_profile", "/stop_profile"))
        app.add_routes(web.get(path, self._health) for path in ("/health", "/health_generate"))
        app.add_routes(web.get(path, self._model_info) for path in ("/model_info", "/get_model_info"))
        app.add_routes(web.get(path, self._server_info) for path in ("/server_info", "/get_server_info"))
        app.add_routes([web.get("/v1/models", self._models), web.post("/flush_cache", self._flush)])
        if self._spec.runtime == "vllm":
            app.add_routes([web.get("/metrics", self._metrics), web.get("/version", self._version)])
        else:
            app.add_routes([web.get("/v1/loads", self._loads)])
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    async def listen(self, host: str, port: int) -> int:
        tls = None
        if self._spec.tls is not None:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(*self._spec.tls)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, host, port, ssl_context=tls, backlog=BACKLOG)
        await self._site.start()
        return int(self._runner.addresses[0][1])

    async def kill(self) -> None:
        assert self._runner.server is not None
        await self._site.stop()
        for connection in self._runner.server.connections:
            if connection.transport is not None:
                connection.transport.abort()
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in PATHS:  # Those are recorded first.
            await self._backend.awake.wait()
        key = self._spec.api_key
        guarded = request.path.startswith("/v1/") or request.path == "/generate"
        if key and guarded and request.headers.get("Authorization") != f"Bearer {key}":
            return json_response({"error": "Unauthorized"}, 401)
        return await handler(request)

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        return await Exchange(self._backend, request, await request.read()).serve()

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if self._backend.healthy else 503)

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": VLLM_VERSION})

    async def _models(self, request: web.Request) -> web.Response:
        spec = self._spec
        card = {"object": "model", "created": int(time.time()), "owned_by": spec.runtime}
        base = {"id": spec.model, **card, "root": spec.model, "parent": None}
        adapters = [
            {"id": name, **card, "root": name, "parent": spec.model, "max_model_len": None}
            for name in spec.loras
        ]
        return json_response(
            {"object": "list", "data": [base | {"max_model_len": spec.context_length}, *adapters]}
        )

    async def _model_info(self, request: web.Request) -> web.Response:
        return json_response(
            {
                "model_path": self._spec.model,
                "tokenizer_path": str(self._backend.tokenizer.folder),
                "is_generation": not self._spec.embedding_model,
            }
        )

    async def _server_info(self, request: web.Request) -> web.Response:
        spec = self._spec
        handoff = {
            "disaggregation_mode": "null" if spec.role == "regular" else spec.role,
            "disaggregation_bootstrap_port": spec.bootstrap_port,
            "max_running_requests": spec.engine.max_running,
        }
        return json_response(
            {
                **(handoff if spec.runtime == "sglang" else {}),
                "model_path": spec.model,
                "served_model_name": spec.model,
                "context_length": spec.context_length,
                "page_size": spec.engine.block_size,
                "max_total_num_tokens": spec.engine.cache_blocks * spec.engine.block_size,
                "dp_size": spec.ranks,
                "tp_size": 1,
            }
        )

    async def _metrics(self, request: web.Request) -> web.Response:
        gauges = {
            "vllm:num_requests_running": "num_running_reqs",
            "vllm:num_requests_waiting": "num_waiting_reqs",
            "vllm:kv_cache_usage_perc": "token_usage",
        }
        model = self._spec.model.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        lines = []
        for name, field in gauges.items():
            lines.append(f"# TYPE {name} gauge\n")
            for load in self._backend.loads():
                labels = f'engine="{load.dp_rank}",model_name="{model}"'
                lines.append(f"{name}{{{labels}}} {float(getattr(load, field))}\n")
        return web.Response(text="".join(lines))

    async def _loads(self, request: web.Request) -> web.Response:
        loads = [structs.asdict(load) for load in self._backend.loads()]
        return json_response(
            {"timestamp": datetime.now(UTC).isoformat(), "dp_rank_count": len(loads), "loads": loads}
        )

    async def _profile(self, request: web.Request) -> web.Response:
        options = msgspec.json.decode(await request.read() or b"{}")
        self._backend.profiling = options if request.path == "/start_profile" else None
        return web.Response()

    async def _flush(self, request: web.Request) -> web.Response:
        if self._backend.flush():
            return web.Response(text="Cache flushed.\n")
        return web.Response(text="Cache not flushed: requests are still running.\n", status=400)
