"""The command line of SGLang or TokenSpeed, as the engine or its operator reports it."""

import re
from collections.abc import Mapping
from typing import cast, get_args

from herder.core.capabilities import SamplingFeature
from herder.core.handoff import KvFacts, Role
from herder.core.media import Modality

FULL_SAMPLING: frozenset[SamplingFeature] = frozenset(
    {"min_p", "logit_bias", "frequency_penalty", "presence_penalty", "repetition_penalty"}
)


class ServerArgs:
    """A value that is absent, null or of another type reads as empty."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values = values

    def text(self, name: str) -> str:
        return value if isinstance(value := self._values.get(name), str) else ""

    def count(self, name: str) -> int:
        """Numbers arrive as doubles."""
        value = self._values.get(name)
        return int(value) if isinstance(value, int | float) and 0 < value < 2**63 else 0

    def flag(self, name: str, unsaid: bool = False) -> bool:
        return self._values.get(name, unsaid) not in (None, False, "", "false", "False", "0")

    @property
    def role(self) -> Role:
        mode = self.text("disaggregation_mode")
        return cast(Role, mode) if mode in get_args(Role) else "regular"

    @property
    def kv(self) -> KvFacts:
        if self.role == "regular":
            return KvFacts(role="regular")
        return KvFacts(
            role=self.role,
            connector=self.text("disaggregation_transfer_backend") or None,
            bootstrap_port=self.count("disaggregation_bootstrap_port") or None,
            pairing_protocol=self.text("pairing_protocol") or None,
        )

    @property
    def item_limits(self) -> tuple[tuple[Modality, int], ...]:
        limits = dict(re.findall(r"(\w+)=(\d+)", self.text("mm_item_limits")))
        return tuple((each, int(limits[each])) for each in get_args(Modality) if each in limits)


def sglang_capacity(args: ServerArgs) -> tuple[int, int]:
    """Its ranks, and the window of each. Only ranks that share their attention divide it among them."""
    replicas, attention = args.count("dp_size") or 1, args.count("attn_dp_size") or 1
    sharers = replicas if attention == 1 and args.flag("enable_dp_attention") else attention
    return replicas * attention, args.count("max_running_requests") // sharers


def tokenspeed_lacks(args: ServerArgs) -> frozenset[SamplingFeature]:
    """It refuses `top_logprobs`, and passes over the rest in silence."""
    lacks: set[SamplingFeature] = {"top_logprobs", "min_tokens"}
    if not args.flag("enable_output_logprobs"):
        lacks.add("logprobs")
    backend = args.text("sampling_backend")
    if backend and not backend.endswith("_full"):
        lacks |= FULL_SAMPLING
    if backend == "greedy":
        lacks.add("temperature")
    return frozenset(lacks)
