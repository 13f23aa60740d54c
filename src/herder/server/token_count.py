"""How long a request's prompt is, without generating."""

from functools import partial

from herder.core.call import Call
from herder.core.errors import Unsupported
from herder.core.request import Request
from herder.pipeline.counting import ask_length
from herder.pipeline.jobs import refuse_relay_only
from herder.pipeline.offload import prompt_bytes
from herder.pipeline.run import Run
from herder.server.services import Services


async def count_prompt_tokens(
    services: Services, request: Request, call: Call, messages_body: bytes | None = None
) -> int:
    """It passes the gate itself, so the caller must not hold a place. Workers that can count are asked."""
    async with services.gate.admit(call):
        request.model = services.catalog.resolve(request.model)
        pools = await services.catalog.pools(request.model)
        if not any(pool.format for pool in pools):
            try:
                length = await ask_length(Run(request, call, pools[0], last_resort=True), messages_body)
            except Unsupported:
                if not services.formats.flagged:
                    raise
            else:
                if length is not None:
                    return length
        refuse_relay_only(request)
        return await prompt_length(services, request, exact=True)


async def prompt_length(services: Services, request: Request, exact: bool = False) -> int:
    """Unless `exact`, it leaves out media that only a worker can preprocess."""
    format = await services.catalog.format_for(request.model)
    if format.media_files:
        return await services.lanes.media.count(request, format, exact)
    prompts = await services.offload.run(prompt_bytes(request), partial(format.render, request))
    return sum(len(prompt.ids) for prompt in prompts)
