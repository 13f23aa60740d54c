"""The settings of the routing policies."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.schema import setting

PolicyName = Literal["cache_aware", "round_robin"]


@dataclass(frozen=True, kw_only=True)
class RoutingSettings:
    """Routing"""

    policy: PolicyName = setting("cache_aware", "How workers are chosen.")
    routing_key_headers: tuple[str, ...] = setting(
        ("x-smg-routing-key",), "Headers that hold the affinity key."
    )
