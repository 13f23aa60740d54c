"""Reads what HTTP engines say of themselves. Anything that is missing or malformed counts as unsaid."""

import re
from collections import defaultdict
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from herder.core.capabilities import Capabilities, EngineInfo, Load
from herder.core.handoff import KvFacts
from herder.engines.handoffs import SGLANG_HANDOFF, VLLM_HANDOFF
from herder.engines.labels import label
from herder.engines.sampling import CONSTRAINTS
from herder.engines.server_args import ServerArgs, sglang_capacity

T = TypeVar("T")

RUNTIME_OF_OWNER = {"sglang": "sglang", "nvidia": "sglang", "vllm": "vllm"}
OPENAI_DIALECTS = frozenset({"chat", "completions", "embeddings", "rerank", "transcriptions", "realtime"})
ENGINE_DIALECTS = OPENAI_DIALECTS | {"classify"}
ANY_ENGINE = Capabilities(dialects=ENGINE_DIALECTS | {"generate"}, embeds=True)
KNOWN_ENGINE = replace(
    ANY_ENGINE, takes_jobs=True, constraints=CONSTRAINTS, prompt_logprobs=True, pins_ranks=True
)
CAPABILITIES = {
    "vllm": replace(
        KNOWN_ENGINE,
        dialects=ENGINE_DIALECTS,
        counts_tokens=True,
        returns_token_ids=True,
        handoff=VLLM_HANDOFF,
    ),
    "sglang": replace(KNOWN_ENGINE, lacks=frozenset({"seed"}), handoff=SGLANG_HANDOFF),
}
LABELS = (
    *("model_path", "served_model_name", "tokenizer_path", "model_type", "is_generation", "version"),
    *("tp_size", "dp_size", "pp_size", "page_size", "max_running_requests", "disaggregation_mode"),
)
GAUGE = re.compile(
    rb"^vllm:(num_requests_running|num_requests_waiting|kv_cache_usage_perc|gpu_cache_usage_perc)"
    rb'(?:\{(?:[^\n]*?\bengine="(\d+)")?[^\n]*\})? +(\d+(?:\.\d+)?(?:e-\d+)?)\b',
    re.MULTILINE,
)


class _Model(msgspec.Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Loads(msgspec.Struct):
    loads: list[dict[str, Any]]


def _decode(body: bytes | None, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(body or b"", type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def describe(
    models: bytes | None, model_info: bytes | None, server_info: bytes | None, runtime: str | None
) -> EngineInfo:
    listing = _decode(models, _Models)
    listed = listing.data if listing else []
    facts = (_decode(server_info, dict[str, Any]) or {}) | (_decode(model_info, dict[str, Any]) or {})
    labels = {key: label(facts[key]) for key in LABELS if isinstance(facts.get(key), str | int | float)}
    base = listed[0] if listed else _Model(labels.get("served_model_name") or labels.get("model_path", ""))
    runtime = RUNTIME_OF_OWNER.get(base.owned_by or "", runtime or "unknown")
    args = ServerArgs(facts)
    ranks, max_running = sglang_capacity(args)
    return EngineInfo(
        models=tuple(dict.fromkeys(model.id for model in (base, *listed) if model.id)),
        capabilities=CAPABILITIES.get(runtime, ANY_ENGINE),
        runtime=runtime,
        tokenizer=labels.get("tokenizer_path") or labels.get("model_path") or base.root,
        context_length=base.max_model_len,
        ranks=ranks,
        max_running=max_running or None,
        kv=args.kv if args.text("disaggregation_mode") else KvFacts(),
        labels=labels,
    )


def listed_models(body: bytes) -> tuple[str, ...]:
    listing = _decode(body, _Models)
    return tuple(dict.fromkeys(model.id for model in listing.data if model.id)) if listing else ()


def loads_from_json(body: bytes) -> list[Load]:
    report = _decode(body, _Loads)
    ranks = [{k: v for k, v in rank.items() if v is not None} for rank in report.loads] if report else []
    try:
        return msgspec.convert(ranks, list[Load], strict=False)
    except msgspec.ValidationError:
        return []


def loads_from_gauges(body: bytes) -> list[Load]:
    ranks: dict[int, dict[bytes, float]] = defaultdict(lambda: defaultdict(float))
    for name, rank, value in GAUGE.findall(body):
        ranks[int(rank or 0)][name] = float(value)
    loads = []
    for rank, gauges in ranks.items():
        running, waiting = int(gauges[b"num_requests_running"]), int(gauges[b"num_requests_waiting"])
        loads.append(
            Load(
                dp_rank=rank,
                num_running_reqs=running,
                num_waiting_reqs=waiting,
                num_total_reqs=running + waiting,
                token_usage=gauges[b"kv_cache_usage_perc"] or gauges[b"gpu_cache_usage_perc"],
            )
        )
    return loads
