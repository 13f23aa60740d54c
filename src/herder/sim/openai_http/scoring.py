"""Reranking and classification. A document scores by the words that it shares with the query."""

import time
from collections.abc import Sequence
from typing import Any

from herder.core.prompt import TokenIds
from herder.sim.spec import Runtime

LABELS = ("even", "odd")
"""Of the number of a text's tokens."""


def ranking(body: dict[str, Any], prompts: Sequence[TokenIds], model: str, runtime: Runtime) -> object:
    asked = set(body["query"].lower().split())
    scores = [len(asked & set(text.lower().split())) / (len(asked) or 1) for text in body["documents"]]
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.get("top_n") or None]
    if runtime != "vllm":
        return [
            {
                "score": scores[index],
                "document": body["documents"][index],
                "index": index,
                "meta_info": {"prompt_tokens": len(prompts[index])},
            }
            for index in order
        ]
    results = [
        {"index": index, "document": {"text": body["documents"][index]}, "relevance_score": scores[index]}
        for index in order
    ]
    return {"id": "score-sim", "model": model, "usage": _usage(prompts), "results": results}


def classes(prompts: Sequence[TokenIds], model: str) -> object:
    odd = [len(prompt) % 2 for prompt in prompts]
    data = [
        {"index": index, "label": LABELS[each], "probs": [1.0 - each, float(each)], "num_classes": 2}
        for index, each in enumerate(odd)
    ]
    return {
        "id": "classify-sim",
        "object": "list",
        "created": int(time.time()),
        "model": model,
        "data": data,
        "usage": _usage(prompts),
    }


def _usage(prompts: Sequence[TokenIds]) -> dict[str, int]:
    tokens = sum(map(len, prompts))
    return {"prompt_tokens": tokens, "total_tokens": tokens}
