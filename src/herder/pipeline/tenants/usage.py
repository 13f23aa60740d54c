"""What each tenant has used."""

import logging

from herder.core.call import Call
from herder.core.events import Usage
from herder.core.metrics import OVERFLOW, Metrics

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

    def record(self, call: Call, model: str, usage: Usage) -> None:
        tenant = self._label(call.account)
        self._requests.add((tenant,))
        self._tokens.add((tenant, "input"), usage.prompt_tokens)
        self._tokens.add((tenant, "cached"), usage.cached_tokens)
        self._tokens.add((tenant, "output"), usage.completion_tokens)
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

    def _label(self, account: str) -> str:
        if account.startswith("ip:"):
            return "anonymous"
        if account.startswith("header:") and account not in self._named:
            if len(self._named) >= MAX_HEADER_TENANTS:
                return OVERFLOW
            self._named.add(account)
        return account
