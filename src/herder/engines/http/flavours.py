"""What differs between the engines behind one HTTP API: ranks, handoffs, and the route that takes ids."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from herder.core.handoff import KvLeg
from herder.core.job import Job, Logprob
from herder.engines.logprobs import logprobs_of
from herder.engines.sampling import basic, distribution, least_tokens, token_limit

Json = dict[str, Any]


class Step(Struct, kw_only=True):
    """One event of a job's stream."""

    ids: Sequence[int] = ()
    logprobs: Sequence[Logprob] | None = None
    prompt_logprobs: Sequence[Logprob] | None = None
    cached_tokens: int | None = None
    reason: str | None = None
    stop_token: object = None
    params: Json | None = None


class Flavour(ABC):
    job_path: str
    own_paths: Mapping[str, str] = MappingProxyType({})
    """Where it has a route elsewhere than the gateway does."""

    @abstractmethod
    def pin(self, rank: int) -> tuple[Json, dict[str, str]]:
        """The fields and the headers that name a data-parallel rank."""

    @abstractmethod
    def leg_fields(self, leg: KvLeg) -> Json: ...

    @abstractmethod
    def job_fields(self, job: Job, model: str) -> Json: ...

    @abstractmethod
    def read_step(self, event: Json, job: Job, seen: int) -> Step:
        """`seen` counts the tokens of earlier events."""


class Vllm(Flavour):
    job_path = "/v1/completions"
    own_paths = MappingProxyType({"/v1/classify": "/classify"})

    def pin(self, rank: int) -> tuple[Json, dict[str, str]]:
        return {}, {"x-data-parallel-rank": str(rank)}

    def leg_fields(self, leg: KvLeg) -> Json:
        return {"kv_transfer_params": leg.params} if leg.params else {}

    def job_fields(self, job: Job, model: str) -> Json:
        sampling = job.sampling
        fields = {
            "model": model,
            "prompt": job.ids.tolist(),
            **distribution(sampling),
            "max_tokens": token_limit(sampling),
            "min_tokens": least_tokens(sampling),
            "seed": sampling.seed,
            "ignore_eos": sampling.ignore_eos,
            "stop_token_ids": sampling.stop_token_ids,
            "logit_bias": sampling.logit_bias,
            "logprobs": sampling.logprobs,
            "prompt_logprobs": sampling.prompt_logprobs,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if job.constraint:
            constraint = basic(job.constraint)
            name = "json" if constraint.kind == "json_schema" else constraint.kind
            fields["structured_outputs"] = {name: constraint.value}
        return fields

    def read_step(self, event: Json, job: Job, seen: int) -> Step:
        details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
        step = Step(cached_tokens=details.get("cached_tokens"), params=event.get("kv_transfer_params"))
        for choice in event.get("choices") or ():
            step.ids, step.reason = choice.get("token_ids") or (), choice.get("finish_reason")
            step.stop_token = choice.get("stop_reason")
            if scores := choice.get("logprobs"):
                tables = [
                    [(int(name.removeprefix("token_id:")), value) for name, value in (table or {}).items()]
                    for table in scores["top_logprobs"]
                ]
                step.logprobs = logprobs_of(
                    step.ids, scores["token_logprobs"], tables, job.sampling.logprobs or 0
                )
            if scored := choice.get("prompt_logprobs"):
                tables = [[(int(id), each["logprob"]) for id, each in (row or {}).items()] for row in scored]
                values = [dict(table).get(id) for id, table in zip(job.ids, tables, strict=True)]
                step.prompt_logprobs = logprobs_of(job.ids, values, tables, job.sampling.prompt_logprobs or 0)
        return step


class Sglang(Flavour):
    job_path = "/generate"

    def pin(self, rank: int) -> tuple[Json, dict[str, str]]:
        return {"data_parallel_rank": rank, "routed_dp_rank": rank}, {}

    def leg_fields(self, leg: KvLeg) -> Json:
        assert leg.rendezvous is not None
        where = leg.rendezvous
        host = f"[{where.host}]" if ":" in where.host else where.host
        fields = {"bootstrap_host": host, "bootstrap_port": where.port, "bootstrap_room": where.room}
        return fields if leg.prefill_rank is None else fields | {"disagg_prefill_dp_rank": leg.prefill_rank}

    def job_fields(self, job: Job, model: str) -> Json:
        sampling = job.sampling
        params = {
            **distribution(sampling, top_k_off=-1),
            "max_new_tokens": token_limit(sampling),
            "min_new_tokens": least_tokens(sampling),
            "ignore_eos": sampling.ignore_eos,
            "stop_token_ids": sampling.stop_token_ids,
            "logit_bias": sampling.logit_bias,
            "no_stop_trim": True,
        }
        if job.constraint:
            constraint = basic(job.constraint)
            params["ebnf" if constraint.kind == "grammar" else constraint.kind] = constraint.value
        return {
            "rid": job.id,
            "input_ids": job.ids.tolist(),
            "sampling_params": params,
            "return_logprob": sampling.logprobs is not None or sampling.prompt_logprobs is not None,
            "logprob_start_len": -1 if sampling.prompt_logprobs is None else 0,
            "top_logprobs_num": max(sampling.logprobs or 0, sampling.prompt_logprobs or 0),
        }

    def read_step(self, event: Json, job: Job, seen: int) -> Step:
        """An event holds all the tokens so far or, by a flag of the engine's, only the new ones."""
        meta, sampling = event["meta_info"], job.sampling
        reason, new = meta.get("finish_reason") or {}, meta["completion_tokens"] - seen
        step = Step(cached_tokens=meta.get("cached_tokens") or 0, reason=reason.get("type"))
        step.stop_token = reason.get("matched")
        if new > 0:
            step.ids = event["output_ids"][-new:]
            if sampling.logprobs is not None:
                step.logprobs = _scored(meta, "output", step.ids, sampling.logprobs)
        if not seen and sampling.prompt_logprobs is not None:
            step.prompt_logprobs = _scored(meta, "input", job.ids, sampling.prompt_logprobs)
        return step


def _scored(meta: Json, side: str, ids: Sequence[int], alternatives: int) -> list[Logprob]:
    values = [entry[0] for entry in meta[f"{side}_token_logprobs"][-len(ids) :]]
    rows = (meta.get(f"{side}_top_logprobs") or [None] * len(ids))[-len(ids) :]
    return logprobs_of(
        ids, values, [[(entry[1], entry[0]) for entry in row or ()] for row in rows], alternatives
    )


FLAVOURS = MappingProxyType({"vllm": Vllm(), "sglang": Sglang()})
