"""What each tenant has used."""

import logging

from herder.core.call import Call
from herder.core.events import Usage
from herder.core.metrics import OVERFLOW, Cell, Metrics

log = logging.getLogger("herder.usage")

REQUESTS, TOKENS = "herder_tenant_requests_total", "herder_tenant_tokens_total"
MAX_HEADER_TENANTS = 1000
"""Callers choose these names, so further ones are counted together."""


class UsageRecords:
    def __init__(self, metrics: Metrics, logged: bool) -> None:
        self._logged = logged
        self._named: set[str] = set()
        self._requests = metrics.counter(REQUESTS, "Admitted requests.", "tenant")
        self._tokens = metrics.counter(TOKENS, "Tokens used.", "tenant", "token_type")
        self._cells = metrics.by_key(self._cells_of)

    def record(self, call: Call, model: str, usage: Usage) -> None:
        requests, read, cached, written = self._cells[call.account]
        requests.value += 1
        read.value += usage.prompt_tokens
        cached.value += usage.cached_tokens
        written.value += usage.completion_tokens
        if self._logged:
            who = {
                "request_id": call.id,
                "tenant": call.account,
                "endpoint": call.endpoint,
                "model": model[:256],
            }
            tokens = {
                "input_tokens": usage.prompt_tokens,
                "cached_tokens": usage.cached_tokens,
                "output_tokens": usage.completion_tokens,
            }
            log.info("usage", extra=who | tokens)

    def _cells_of(self, account: str) -> list[Cell]:
        tenant = self._label(account)
        tokens = (self._tokens.cell((tenant, kind)) for kind in ("input", "cached", "output"))
        return [self._requests.cell((tenant,)), *tokens]

    def _label(self, account: str) -> str:
        if account.startswith("ip:"):
            return "anonymous"
        if account.startswith("header:") and account not in self._named:
            if len(self._named) >= MAX_HEADER_TENANTS:
                return OVERFLOW
            self._named.add(account)
        return account
