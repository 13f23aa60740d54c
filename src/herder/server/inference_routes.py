"""The routes that generate, embed and tokenize."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

from herder.api.base import Dialect, Exchange, GenerationExchange
from herder.api.dialects import GENERATION_DIALECTS
from herder.api.embeddings import EmbeddingsDialect
from herder.api.tokenize import DetokenizeExchange, TokenizeExchange, parse_detokenize, parse_tokenize
from herder.core.errors import HerderError
from herder.pipeline.offload import prompt_bytes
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
    exchange = await services.offload.run(len(body) // PARSING_ADVANTAGE, partial(dialect.parse, body))
    original = Original(dialect, body, exchange.request.model, visit.reply)
    exchange.request.model = services.catalog.resolve(exchange.request.model)
    return exchange, original


async def _generate(services: Services, dialect: Dialect[GenerationExchange], visit: Visit) -> None:
    exchange, original = await _parse(services, dialect, visit)
    leave_unhosted_to_workers(services, exchange.request)
    sink = exchange.sink(visit.call, visit.reply)

    def fail_stream(error: HerderError) -> None:
        if original.watch is None:
            sink.fail(error)
        elif not original.watch.finished:
            visit.reply.write(original.watch.error_event(error))

    if exchange.request.stream:
        visit.fail_stream = fail_stream
        visit.reply.keep_open(services.settings.sse_keepalive_secs, sink.heartbeat)
    async with services.gate.admit(
        visit.call, exchange.request.model, prompt_bytes(exchange.request, urls=False)
    ):
        if exchange.request.served:
            tool_events = cast(ServingSink, sink).tool_events
            usage = await services.tools.generate(exchange.request, visit.call, sink, tool_events)
        else:
            usage = await services.lanes.generate(exchange.request, visit.call, sink, original)
    if not original.answered:
        if exchange.request.stream:
            visit.reply.gather()
        sink.end(usage)


async def _embed(services: Services, dialect: EmbeddingsDialect, visit: Visit) -> None:
    exchange, original = await _parse(services, dialect, visit)
    async with services.gate.admit(
        visit.call, exchange.request.model, prompt_bytes(exchange.request, urls=False)
    ):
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
