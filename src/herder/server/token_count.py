"""How long a request's prompt is, without generating."""

from functools import partial

from herder.core.call import Call
from herder.core.request import Request
from herder.pipeline.offload import prompt_bytes
from herder.server.services import Services


async def count_prompt_tokens(services: Services, request: Request, call: Call) -> int:
    """It passes the gate itself, so the caller must not hold a place."""
    async with services.gate.admit(call):
        return await prompt_length(services, request)


async def prompt_length(services: Services, request: Request) -> int:
    format = await services.catalog.format_for(request.model)
    prompts = await services.offload.run(prompt_bytes(request), partial(format.render, request))
    return sum(len(prompt.ids) for prompt in prompts)
