"""The routes that only an HTTP worker can answer: rerank, classify and transcriptions."""

from functools import partial

from herder.api.classify import ClassifyDialect
from herder.api.multipart import Form
from herder.api.rerank import RerankDialect
from herder.api.sse import HEARTBEAT
from herder.api.transcriptions import Transcriptions, read_transcription
from herder.core.errors import HerderError
from herder.core.request import Request
from herder.pipeline.offload import prompt_bytes
from herder.pipeline.relay import Original, OriginalForm, Relay
from herder.server.inference_routes import PARSING_ADVANTAGE
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

RERANK, CLASSIFY, TRANSCRIPTIONS = RerankDialect(), ClassifyDialect(), Transcriptions()


def relayed_routes(services: Services) -> list[Route]:
    return [
        Route(
            "POST", path, partial(handler, services), Access.CLIENT, api.error_body, api.name, api.id_prefix
        )
        for api, path, handler in (
            (RERANK, RERANK.path, _rerank),
            (RERANK, "/rerank", _rerank),
            (CLASSIFY, CLASSIFY.path, _classify),
            (TRANSCRIPTIONS, TRANSCRIPTIONS.path, _transcribe),
        )
    ]


class _Held:
    """Takes a whole reply in place of the client."""

    body = b""

    def write(self, events: bytes) -> None:
        self.body += events

    def send(self, body: bytes, status: int = 200, content_type: str = "application/json") -> None:
        self.body = body


async def _relay(services: Services, visit: Visit, request: Request, original: Original, size: int) -> None:
    request.model = model = services.catalog.resolve(request.model)
    async with services.gate.admit(visit.call, model, size):
        work = partial(Relay, original=original)
        await services.lanes.relay(request, visit.call, original.dialect.path, work)


async def _rerank(services: Services, visit: Visit) -> None:
    body, held = await visit.body(), _Held()
    exchange = await services.offload.run(len(body) // PARSING_ADVANTAGE, partial(RERANK.parse, body))
    request = exchange.request
    await _relay(services, visit, request, Original(RERANK, body, request.model, held), len(body))
    size = (len(body) + len(held.body)) // PARSING_ADVANTAGE
    visit.reply.send(await services.offload.run(size, partial(exchange.reply, held.body, visit.call.id)))


async def _classify(services: Services, visit: Visit) -> None:
    body = await visit.body()
    request = (
        await services.offload.run(len(body) // PARSING_ADVANTAGE, partial(CLASSIFY.parse, body))
    ).request
    await _relay(services, visit, request, Original(CLASSIFY, body, request.model, visit.reply), len(body))


async def _transcribe(services: Services, visit: Visit) -> None:
    body, reply = await visit.body(), visit.reply
    read = partial(Form, body, visit.http.headers.get("content-type", ""))
    form = await services.offload.run(len(body), read)
    request = read_transcription(form)
    original = OriginalForm(TRANSCRIPTIONS, form, request.model, reply)

    def fail_stream(error: HerderError) -> None:
        watch = original.watch or TRANSCRIPTIONS.watch(request)
        if not watch.finished:
            reply.write(watch.error_event(error))

    if request.stream:
        visit.fail_stream = fail_stream
        reply.keep_open(services.settings.sse_keepalive_secs, partial(reply.write, HEARTBEAT))
    await _relay(services, visit, request, original, prompt_bytes(request))
