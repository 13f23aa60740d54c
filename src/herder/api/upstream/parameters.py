"""A request's parameters under the names that upstreams know, in groups by who takes them."""

from herder.api.upstream.base import Json, given
from herder.core.capabilities import Capabilities
from herder.core.request import Request, Tool


def openai_parameters(request: Request) -> Json:
    """Those of OpenAI's that Anthropic lacks."""
    sampling = request.sampling
    return given(
        {
            "n": request.n if request.n > 1 else None,
            "frequency_penalty": sampling.frequency_penalty or None,
            "presence_penalty": sampling.presence_penalty or None,
            "seed": sampling.seed,
            "logit_bias": sampling.logit_bias,
            "logprobs": None if sampling.logprobs is None else True,
            "top_logprobs": sampling.logprobs or None,
        }
    )


def engine_parameters(request: Request) -> Json:
    """Those that only self-hosted engines take."""
    sampling, decoding, templating = request.sampling, request.decoding, request.templating
    return given(
        {
            "top_k": -1 if sampling.top_k == 0 else sampling.top_k,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "min_tokens": sampling.min_tokens or None,
            "stop_token_ids": sampling.stop_token_ids or None,
            "ignore_eos": sampling.ignore_eos or None,
            "include_stop_str_in_output": decoding.include_stop or None,
            "no_stop_trim": decoding.include_stop or None,
            "skip_special_tokens": None if decoding.skip_special_tokens else False,
            "add_special_tokens": templating.add_special_tokens,
            "continue_final_message": templating.continue_final_message or None,
            "add_generation_prompt": None if templating.add_generation_prompt else False,
            "chat_template_kwargs": templating.variables,
            "mm_processor_kwargs": request.media_options.processor,
            "media_io_kwargs": request.media_options.io,
        }
    )


def for_tokens_only(request: Request) -> list[str]:
    """Herder's own parameters, which an HTTP worker would pass over."""
    sampling = request.sampling
    if not (sampling.logprobs_mode or sampling.beams):
        return []
    own_widths = sampling.beams and sampling.beams.widths != (request.n,)
    return ["logprobs_mode"] * bool(sampling.logprobs_mode) + ["beam_width"] * bool(own_widths)


def untranslatable(request: Request, can: Capabilities) -> list[str]:
    """What no upstream is asked for, since only token engines and relayed bodies honour it."""
    constraint = request.constraint
    names = [*request.relay_only, *for_tokens_only(request)] + ["use_beam_search"] * bool(
        request.sampling.beams
    )
    if constraint and constraint.kind not in ("json_object", "json_schema"):
        names.append(constraint.kind)
    names += sorted({name for _, ref in request.media() for name in ref.options or () if name != "detail"})
    if request.decoding.token_ids and not (request.prompts and can.returns_token_ids):
        names.append("return_token_ids")
    if request.sampling.prompt_logprobs is not None:
        names.append("prompt_logprobs")
    return names


def offered_tools(request: Request) -> list[Tool]:
    """Few upstreams know allowed sets, so the other tools are left out."""
    choice = request.tool_choice
    if choice.names is None or forced_tool(request):
        return request.tools
    return [tool for tool in request.tools if tool.name in choice.names]


def forced_tool(request: Request) -> str | None:
    choice = request.tool_choice
    return choice.names[0] if choice.mode == "required" and choice.names and len(choice.names) == 1 else None
