"""The routes that generate, embed and tokenize."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

from herder.api.base import Dialect, Exchange, GenerationExchange
from herder.api.dialects import GENERATION_DIALECTS
from herder.api.embeddings import EmbeddingsDialect
from herder.api.tokenize import DetokenizeExchange, TokenizeExchange, parse_detokenize, parse_tokenize
from herder.core.errors import HerderError
from herder.core.events import Sink
from herder.pipeline.offload import INLINE_BYTES
from herder.pipeline.relay import Original
from herder.server.served import ServingSink, leave_unhosted_to_workers
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

ExchangeT = TypeVar("ExchangeT", bound=Exchange)

PARSING_ADVANTAGE = 16
"""How much faster a body is parsed than its text is tokenized."""


def inference_routes(services: Services) -> list[Route]:
    embeddings = EmbeddingsDialect()
    handlers = [(dialect, partial(_generate, services, dialect)) for dialect in GENERATION_DIALECTS]
    return [
        *(
            Route("POST", each.path, handler, Access.CLIENT, each.error_body, each.name, each.id_prefix)
            for each, handler in (*handlers, (embeddings, partial(_embed, services, embeddings)))
        ),
        Route("POST", "/v1/tokenize", partial(_convert, services, parse_tokenize), Access.CLIENT),
        Route("POST", "/v1/detokenize", partial(_convert, services, parse_detokenize), Access.CLIENT),
    ]


async def _parse(services: Services, dialect: Dialect[ExchangeT], visit: Visit) -> tuple[ExchangeT, Original]:
    body = await visit.body()
    if (size := len(body) // PARSING_ADVANTAGE) > INLINE_BYTES:
        exchange = await services.offload.run(size, partial(dialect.parse, body))
    else:
        exchange = dialect.parse(body)
    request = exchange.request
    original = Original(dialect, body, request.model, visit.reply)
    request.model = services.catalog.resolve(request.model)
    return exchange, original


async def _generate(services: Services, dialect: Dialect[GenerationExchange], visit: Visit) -> None:
    exchange, original = await _parse(services, dialect, visit)
    request, call = exchange.request, visit.call
    if request.served:
        leave_unhosted_to_workers(services, request)
    sink = exchange.sink(call, visit.reply)
    if request.stream:
        visit.fail_stream = partial(_fail_stream, sink, original)
        visit.reply.keep_open(services.settings.sse_keepalive_secs, sink.heartbeat)
    async with services.gate.admit(call, request.model, request):
        if request.served:
            usage = await services.tools.generate(request, call, sink, cast(ServingSink, sink).tool_events)
        else:
            usage = await services.lanes.generate(request, call, sink, original)
    if not original.answered:
        if request.stream:
            visit.reply.gather()
        sink.end(usage)


def _fail_stream(sink: Sink, original: Original, error: HerderError) -> None:
    if original.watch is None:
        sink.fail(error)
    elif not original.watch.finished:
        original.output.write(original.watch.error_event(error))


async def _embed(services: Services, dialect: EmbeddingsDialect, visit: Visit) -> None:
    exchange, original = await _parse(services, dialect, visit)
    async with services.gate.admit(visit.call, exchange.request.model, exchange.request):
        vectors, usage = await services.lanes.embed(exchange.request, visit.call, original)
    if not original.answered:
        size = sum(map(len, vectors))
        visit.reply.send(await services.offload.run(size, partial(exchange.reply, vectors, usage)))


async def _convert(
    services: Services, parse: Callable[[bytes], TokenizeExchange | DetokenizeExchange], visit: Visit
) -> None:
    body = await visit.body()
    exchange = await services.offload.run(len(body) // PARSING_ADVANTAGE, partial(parse, body))
    async with services.gate.admit(visit.call):
        tokenizer = (await services.catalog.format_for(exchange.model)).tokenizer
        visit.reply.send(await services.offload.run(len(body), partial(exchange.reply, tokenizer)))
