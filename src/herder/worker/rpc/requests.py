"""Reads vLLM's requests. Every field that changes the answer is honoured or refused."""

import math
import secrets
from collections.abc import Collection
from dataclasses import replace

import msgspec
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import InvalidRequest
from herder.core.prompt import TokenIds, pack_ids
from herder.core.request import Constraint
from herder.wire.batches import ReceivedItem
from herder.wire.herder_service import OPTIONS_KEY, Options
from herder.worker.constraints import Matcher
from herder.worker.rpc.media import read_media
from herder.worker.rpc.status import Context
from herder.worker.sequence import SamplingParams, Sequence
from herder.worker.served import ServedModel
from herder.worker.stop_strings import StopScanner, check_stops

UNSUPPORTED = {
    "media_refs": "media links",
    "kv_transfer_params": "KV transfers by Mooncake",
}
RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0, math.inf),
}
MAX_LENGTH_PENALTY = 10
MAX_TEXT_CHARS = 2**22


def read_options(context: Context, model: ServedModel) -> Options:
    given = next((value for key, value in context.invocation_metadata() or () if key == OPTIONS_KEY), "{}")
    try:
        options = msgspec.json.decode(given, type=Options)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"{OPTIONS_KEY} is malformed: {error}") from None
    if beams := options.beams:
        most = model.settings.max_num_seqs
        if not (beams.widths and min(beams.widths) > 0 and 0 < beams.results <= beams.widths[-1]):
            raise InvalidRequest("A beam search needs widths from 1 up, the last no less than its results")
        if max(beams.widths) > most or not abs(beams.length_penalty) <= MAX_LENGTH_PENALTY:
            limits = (
                f"widths up to {most} (--max-num-seqs) and a length_penalty within {MAX_LENGTH_PENALTY} of 0"
            )
            raise InvalidRequest(f"This worker's beam search takes {limits}")
    return options


def read_generate(
    request: pb.GenerateRequest, model: ServedModel, items: list[ReceivedItem], options: Options
) -> list[Sequence]:
    """One sequence for each choice. Tokenizes and compiles grammars, so call it off the event loop."""
    for field, _ in request.ListFields():
        if field.name in UNSUPPORTED:
            raise InvalidRequest(f"{field.name} is set, and this worker takes no {UNSUPPORTED[field.name]}")
    if request.data_parallel_rank:
        raise InvalidRequest(f"data_parallel_rank is {request.data_parallel_rank}, and the only rank is 0")
    wire = request.sampling_params
    prompt = _read_prompt(request, model)
    if items and len(prompt) < len(request.tokenized.input_ids):
        raise InvalidRequest("truncate_prompt_tokens cannot cut a prompt that has media")
    media = read_media(items, model.vision, len(prompt)) if items and model.vision else None
    params = _read_sampling(wire, model, room=model.context_length - len(prompt))
    params = replace(params, filtered_logprobs=options.filtered_logprobs, beams=options.beams)
    grammar = _read_constraint(wire, model)
    if options.beams and (grammar or wire.stop or wire.n > 1):
        raise InvalidRequest("A beam search takes no constraint, stop strings or n")
    check_stops(wire.stop)
    stops = list(wire.stop)
    return [
        Sequence(
            prompt,
            replace(params, seed=params.seed + choice),
            grammar.copy() if grammar else None,
            StopScanner(stops, model.vocabulary, prompt, wire.skip_special_tokens) if stops else None,
            media,
        )
        for choice in range(wire.n or 1)
    ]


def read_embed(request: pb.EmbedRequest, model: ServedModel) -> TokenIds:
    ids = request.tokenized.input_ids
    if len(ids) > model.context_length:
        raise InvalidRequest(
            f"The input has {len(ids)} tokens, and the maximum context length is {model.context_length}"
        )
    return _pack_prompt(ids, model)


def _read_prompt(request: pb.GenerateRequest, model: ServedModel) -> TokenIds:
    if len(text := request.text) > MAX_TEXT_CHARS:
        raise InvalidRequest(f"The text is over {MAX_TEXT_CHARS} characters long")
    # Unlike `encode`, the batch form lets go of the GIL.
    ids = model.tokenizer.encode_batch_fast([text])[0].ids if text else request.tokenized.input_ids
    wire, context = request.sampling_params, model.context_length
    if wire.HasField("truncate_prompt_tokens"):
        keep = wire.truncate_prompt_tokens
        if keep != -1 and not 1 <= keep <= context:
            raise InvalidRequest(f"truncate_prompt_tokens must be -1 or from 1 to {context}, not {keep}")
        ids = ids[-(keep if keep > 0 else max(1, context - max(1, wire.max_tokens))) :]
    if len(ids) >= context:
        raise InvalidRequest(
            f"The prompt has {len(ids)} tokens and must be below the maximum context length, {context}"
        )
    return _pack_prompt(ids, model)


def _pack_prompt(ids: Collection[int], model: ServedModel) -> TokenIds:
    if not ids:
        raise InvalidRequest("The prompt is empty")
    _check_ids("The prompt", ids, model)
    return pack_ids(list(ids))


def _check_ids(where: str, ids: Collection[int], model: ServedModel) -> None:
    if len(ids) > max(model.vocab_size, model.context_length):
        raise InvalidRequest(f"{where} has {len(ids)} token ids, more than the vocabulary")
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < model.vocab_size:
            raise InvalidRequest(
                f"{where} has the token id {token}, outside the vocabulary of {model.vocab_size}"
            )


def _read_sampling(wire: pb.SamplingParams, model: ServedModel, room: int) -> SamplingParams:
    for name, (lowest, highest) in RANGES.items():
        if not (math.isfinite(value := getattr(wire, name)) and lowest <= value <= highest):
            upper = f"to {highest}" if highest < math.inf else "up"
            raise InvalidRequest(f"{name} must be a number from {lowest} {upper}, not {value:g}")
    max_tokens = min(wire.max_tokens, room) if wire.HasField("max_tokens") else room
    if not max_tokens:
        raise InvalidRequest("max_tokens must be at least 1")
    if wire.min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens is {wire.min_tokens}, and at most {max_tokens} can be generated")
    _check_ids("stop_token_ids", wire.stop_token_ids, model)
    _check_ids("logit_bias", wire.logit_bias, model)
    if not all(-100 <= bias <= 100 for bias in wire.logit_bias.values()):
        raise InvalidRequest("The values of logit_bias must be from -100 to 100")
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=wire.min_tokens,
        temperature=wire.temperature if wire.HasField("temperature") else 1.0,
        top_k=wire.top_k,
        top_p=wire.top_p or 1.0,
        min_p=wire.min_p,
        repetition_penalty=wire.repetition_penalty or 1.0,
        frequency_penalty=wire.frequency_penalty,
        presence_penalty=wire.presence_penalty,
        logit_bias=dict(wire.logit_bias),
        seed=wire.seed if wire.HasField("seed") and wire.seed != -1 else secrets.randbits(63),
        eos_token_ids=frozenset() if wire.ignore_eos else model.eos_token_ids,
        stop_token_ids=frozenset(wire.stop_token_ids),
        logprobs=_alternatives("logprobs", wire.logprobs, model) if wire.HasField("logprobs") else None,
        prompt_logprobs=(
            _alternatives("prompt_logprobs", wire.prompt_logprobs, model)
            if wire.HasField("prompt_logprobs")
            else None
        ),
    )


def _alternatives(name: str, asked: int, model: ServedModel) -> int:
    count = model.vocab_size if asked == -1 else asked
    if not 0 <= count <= model.settings.max_logprobs:
        raise InvalidRequest(f"{name} must be from 0 to {model.settings.max_logprobs}, not {asked}")
    return count


def _read_constraint(wire: pb.SamplingParams, model: ServedModel) -> Matcher | None:
    kind = wire.WhichOneof("constraint")
    if kind is None or (kind == "json_object" and not wire.json_object):
        return None
    if model.grammars is None:
        raise InvalidRequest(f"{kind} is set, and this model's tokenizer allows no constraints")
    if kind == "choice":
        value = msgspec.json.encode(list(wire.choice.choices)).decode()
    else:
        value = "" if kind == "json_object" else getattr(wire, kind)
    return model.grammars.compile(Constraint(kind, value))
