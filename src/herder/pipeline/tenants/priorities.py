"""Priority classes, in the format of SMG's scheduler file."""

import math
from collections.abc import Mapping
from typing import NamedTuple, get_args

from herder.core.call import Call
from herder.core.metrics import Metrics
from herder.pipeline.tenants.quotas import account_named
from herder.settings.access import PriorityClass, TenantSettings
from herder.settings.yaml_nodes import Node, read_yaml

HEADER = "x-smg-priority"
CLASSES: tuple[PriorityClass, ...] = get_args(PriorityClass)
"""Highest first. A class's rank is its place here."""
MOST_RESERVED = 0.5
"""Of all places. Reservations beyond it shrink in proportion, so that every class can be served."""


class Terms(NamedTuple):
    reserved_floor: float
    reserved_per_slot: float
    queue_size: float
    queue_timeout_secs: float
    starvation_threshold_secs: float


DEFAULT_TERMS = (
    Terms(32, 0, 64, 30, 5),
    Terms(128, 0.25, 256, 30, 5),
    Terms(0, 0.10, 512, 60, 30),
    Terms(0, 0, 1024, 300, 120),
)


class Priorities:
    def __init__(self, settings: TenantSettings, metrics: Metrics) -> None:
        path = settings.priority_scheduler_config
        file = (read_yaml(path) if path else Node(None, "")).keys("classes", "tenant_policies")
        given = file["classes"].keys(*CLASSES)
        self.terms = [_terms(given[name], usual) for name, usual in zip(CLASSES, DEFAULT_TERMS, strict=True)]
        self._usual_ceiling = CLASSES.index(settings.priority_scheduler_default_max_class)
        self._ceilings = {
            account_named(name, node): node.keys("max_class")["max_class"].choice(_RANKS)
            for name, node in file["tenant_policies"].entries().items()
        }
        self._unknown = metrics.counter(
            "smg_scheduler_unknown_priority_value_total", "Priority headers that name no class."
        )
        self._clamped = metrics.counter(
            "smg_scheduler_clamp_total",
            "Requests lowered to their tenant's highest class.",
            "requested_class",
        )

    def rank(self, call: Call) -> int:
        name = call.headers.get(HEADER, "").strip().lower() or "default"
        if name not in _RANKS:
            self._unknown.add()
            name = "default"
        ceiling = self._ceilings.get(call.account)
        if ceiling is None and call.account.startswith("ip:"):
            ceiling = self._ceilings.get("anonymous")
        rank = max(_RANKS[name], self._usual_ceiling if ceiling is None else ceiling)
        if rank != _RANKS[name]:
            self._clamped.add((name,))
        return rank

    def reservations(self, places: int) -> list[int]:
        """For each class, the places that lower ones leave to it. A class that nobody may use has none."""
        highest = min([self._usual_ceiling, *self._ceilings.values()])
        wanted = [
            max(terms.reserved_floor, math.ceil(terms.reserved_per_slot * places)) * (rank >= highest)
            for rank, terms in enumerate(self.terms[:-1])
        ]
        share = min(1, MOST_RESERVED * places / (sum(wanted) or 1))
        return [*(int(each * share) for each in wanted), 0]


_RANKS: Mapping[str, int] = {name: rank for rank, name in enumerate(CLASSES)}


def _terms(node: Node, usual: Terms) -> Terms:
    keys = node.keys(*Terms._fields, "can_preempt")
    keys["can_preempt"].flag()  # Herder never ends one request to make room for another.
    return Terms(*(keys[name].number(default) for name, default in usual._asdict().items()))
