"""One company's rules for its gateway, which use each thing that a plugin can do."""

import re

from herder import Plugin, ReasoningMarkers, Refused, ToolMarkers

CARD_NUMBER = re.compile(r"\b(?:\d{4}[ -]){3}\d{4}\b")
TOKENS_PER_REQUEST = 500


class HouseRules(Plugin):
    def __init__(self):
        self.tool_parsers = {"house": ToolMarkers(open="<use {name}>", close="</use>")}
        self.reasoning_parsers = {"house": ReasoningMarkers(open="<muse>", close="</muse>")}
        self.media_families = {"house_vl": "qwen2_vl"}

    def score(self, caller, workers):
        """Workers in the caller's zone first, and among them the one with the least to do."""
        zone = caller.headers.get("x-zone")
        return [
            1e9 * (worker.labels.get("zone") != zone)
            + worker.uncached_tokens
            + TOKENS_PER_REQUEST * worker.load
            for worker in workers
        ]

    async def on_request(self, caller, body):
        if body.get("n") not in (None, 1):
            raise Refused("One answer for each request, please", status=400)
        return {"max_tokens": 256} | body if caller.endpoint == "chat" else None

    async def on_response(self, caller, answer):
        return answer.body and answer.body | {"billed_to": caller.tenant}

    async def on_store(self, caller, record):
        return without_cards(record)


def without_cards(value):
    if isinstance(value, dict):
        return {key: without_cards(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_cards(each) for each in value]
    return CARD_NUMBER.sub("[card]", value) if isinstance(value, str) else value
