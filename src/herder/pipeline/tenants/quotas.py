"""Each tenant's requests and tokens a minute, in the format of SMG's rate-limit file."""

from typing import NamedTuple

from msgspec.structs import replace

from herder.core.errors import HerderError, SetupError
from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.peers.ledger import Tokens
from herder.peers.limits import Limits
from herder.settings.access import TenantSettings
from herder.settings.yaml_nodes import Node, read_yaml

ACCOUNT_KINDS = ("auth:", "header:", "ip:")
_RATES = ("requests_per_minute", "tokens_per_minute")


class Rule(NamedTuple):
    name: str
    model: str
    exact: bool
    requests: float
    tokens: float
    """Both a minute. 0 is no limit."""


class Policy(NamedTuple):
    overall: Rule
    by_model: list[Rule]
    """Exact names first, and then the longest prefixes."""

    def rules(self, model: str) -> list[Rule]:
        fits = (
            one for one in self.by_model if (model == one.model if one.exact else model.startswith(one.model))
        )
        return [self.overall, rule] if (rule := next(fits, None)) else [self.overall]


class Quotas:
    """A prompt's tokens are estimated at the start, and the difference is settled at the end."""

    def __init__(
        self, settings: TenantSettings, limits: Limits, reloader: Reloader, metrics: Metrics
    ) -> None:
        if not (path := settings.tenant_rate_limit_config):
            raise SetupError("--tenant-rate-limit-enabled needs --tenant-rate-limit-config")
        self._limits = limits
        self._policies: dict[str, Policy] = {}
        reloader.watch([path], lambda: read_policies(path), self._use)
        self._refusals = metrics.counter("herder_tenant_refusals_total", "Requests over a limit.", "limit")

    async def reserve(self, account: str, model: str, prompt_tokens: int) -> list[Tokens]:
        """What to give to `settle`."""
        policies = self._policies
        policy = (
            policies.get(account) or (account.startswith("ip:") and policies.get("anonymous")) or policies[""]
        )
        requests, tokens = [], []
        for rule in policy.rules(model):
            if rule.requests:
                requests.append(Tokens(f"requests {rule.name} {account}", rule.requests / 60, rule.requests))
            if rule.tokens:
                name = f"tokens {rule.name} {account}"
                tokens.append(Tokens(name, rule.tokens / 60, rule.tokens, prompt_tokens))
        if refusal := await self._limits.take(*requests, *tokens):
            kind = refusal.name.partition(" ")[0]
            most = next(need.burst for need in (*requests, *tokens) if need.name == refusal.name)
            self._refusals.add((kind,))
            message = f"The limit of {most:.0f} {kind} a minute is reached"
            raise HerderError(
                message, status=429, code="rate_limit_exceeded", retry_after=refusal.retry_after
            )
        return [*requests, *tokens]

    def settle(self, reserved: list[Tokens], used: int | None) -> None:
        """None for a request that got no place, which costs nothing."""
        for need in reserved:
            if used is None or need.name.startswith("tokens"):
                self._limits.debit(replace(need, amount=(used or 0) - need.amount))

    def _use(self, policies: dict[str, Policy]) -> None:
        self._policies = policies


def read_policies(path: str) -> dict[str, Policy]:
    """By account, and the default under ""."""
    root = read_yaml(path)
    file = root.keys("default_policy", "tenants")
    if not any(file.values()):
        raise root.error("has neither default_policy nor tenants")
    policies = {"": _policy(file["default_policy"].keys("tenant_key", "model_rules", *_RATES))}
    for entry in file["tenants"].items():
        keys = entry.keys("tenant_key", "model_rules", *_RATES)
        if (account := account_named(keys["tenant_key"].text(), keys["tenant_key"])) in policies:
            raise keys["tenant_key"].error("names a tenant for the second time")
        policies[account] = _policy(keys)
    return policies


def account_named(name: str, node: Node) -> str:
    if name.lower() in ("anonymous", "operator"):
        return name.lower()
    kind, colon, rest = name.partition(":")
    if kind.strip().lower() + colon not in ACCOUNT_KINDS or not rest.strip():
        raise node.error("must be auth:TENANT, header:TENANT, ip:ADDRESS, operator or anonymous")
    return f"{kind.strip().lower()}:{rest.strip()}"


def _rates(keys: dict[str, Node]) -> tuple[float, float]:
    for node in map(keys.__getitem__, _RATES):
        if node.written and not node:
            raise node.error("is empty; 0 is no limit")
    return keys["requests_per_minute"].number(0), keys["tokens_per_minute"].number(0)


def _policy(keys: dict[str, Node]) -> Policy:
    rules: list[Rule] = []
    for entry in keys["model_rules"].items():
        rule = entry.keys("rule_id", "matcher", *_RATES)
        matcher = rule["matcher"].keys("type", "value")
        exact = matcher["type"].word(("exact", "prefix")) == "exact"
        if (name := f"[{rule['rule_id'].text()}]") in (one.name for one in rules):
            raise rule["rule_id"].error("is given twice")
        rules.append(Rule(name, matcher["value"].text(), exact, *_rates(rule)))
    overall = Rule("[]", "", False, *_rates(keys))
    return Policy(overall, sorted(rules, key=lambda one: (not one.exact, -len(one.model))))
