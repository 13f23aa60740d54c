"""Reranking. Engines answer in different shapes and honour different options, so the reply is rebuilt."""

import time
from typing import Any

import msgspec
from msgspec import Struct

from herder.api.fields import Fields, check_depth, check_length, invalid, wrong_type
from herder.api.json_body import decode_reply, token_count
from herder.api.limits import MAX_INPUTS
from herder.api.openai_relay import OpenAIDialect, usage_of
from herder.core.errors import WorkerError
from herder.core.events import Usage
from herder.core.request import Request


class _Result(Struct):
    index: int
    score: float | None = None
    relevance_score: float | None = None
    meta_info: dict[str, Any] | None = None


class _Ranking(Struct):
    results: list[_Result]
    usage: Any = None


_REPLY: msgspec.json.Decoder[_Ranking | list[_Result]] = msgspec.json.Decoder(_Ranking | list[_Result])


class RerankExchange(Struct):
    request: Request
    documents: list[object]
    top_n: int | None
    return_documents: bool
    rid: object

    def reply(self, answer: bytes, request_id: str) -> bytes:
        """From the worker's own reply."""
        if (ranking := _read_ranking(answer)) is None:
            raise WorkerError("The worker's reply is not a ranking")
        results = sorted(map(self._result, ranking.results), key=lambda result: -result["score"])
        tokens = _usage_of(ranking).prompt_tokens
        return msgspec.json.encode(
            {
                "id": self.rid or request_id,
                "object": "rerank",
                "created": int(time.time()),
                "model": self.request.model,
                "results": results[: self.top_n],
                "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
            }
        )

    def _result(self, given: _Result) -> dict[str, Any]:
        score = given.relevance_score if given.score is None else given.score
        if score is None or not 0 <= given.index < len(self.documents):
            raise WorkerError("The worker's ranking lacks a score, or names a document that was not sent")
        result: dict[str, Any] = {"index": given.index, "score": score, "relevance_score": score}
        if self.return_documents:
            result["document"] = self.documents[given.index]
        if given.meta_info:
            result["meta_info"] = given.meta_info
        return result


class RerankDialect(OpenAIDialect[RerankExchange]):
    name = "rerank"
    path = "/v1/rerank"
    id_prefix = "rerank-"
    depends_on_model = True

    def parse(self, body: bytes) -> RerankExchange:
        fields = Fields.of_body(body)
        if (query := fields.take("query")) is None:
            raise fields.missing("query")
        _check_input("query", query)
        if type(query) is str and not query.strip():
            raise invalid("query", "expected some text, but got an empty string")
        documents = fields.required("documents", list)
        check_length("documents", documents, MAX_INPUTS)
        for index, document in enumerate(documents):
            _check_input(f"documents[{index}]", document)
        top_n, top_k = fields.integer("top_n", 0), fields.integer("top_k", 1)
        if top_n and top_k and top_n != top_k:
            raise invalid("top_k", "it is another name for 'top_n', which has a different value")
        check_depth("rid", rid := fields.take("rid"))
        request = Request(model=fields.model(), prompts=[query] if type(query) is str else [])
        return RerankExchange(request, documents, top_n or top_k, fields.flag("return_documents", True), rid)

    def read_usage(self, body: bytes, n: int = 1) -> Usage:
        ranking = _read_ranking(body)
        return _usage_of(ranking) if ranking else Usage()


def _check_input(param: str, value: object) -> None:
    """Engines take an object or an array of parts for input with media."""
    if type(value) not in (str, dict, list):
        raise wrong_type(param, "a string", value)
    if type(value) is not str:
        check_depth(param, value)


def _read_ranking(body: bytes) -> _Ranking | None:
    reply = decode_reply(body, _REPLY)
    return _Ranking(reply) if isinstance(reply, list) else reply


def _usage_of(ranking: _Ranking) -> Usage:
    usage = usage_of(ranking.usage)
    if not usage.prompt_tokens and isinstance(ranking.usage, dict):
        usage.prompt_tokens = token_count(ranking.usage.get("total_tokens"))
    for result in () if ranking.usage else ranking.results:
        usage.add(usage_of(result.meta_info))
    return usage
