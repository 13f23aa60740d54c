"""The settings of disaggregated serving."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.routing import PolicyName
from herder.settings.schema import setting


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """Prefill, decode and encode"""

    pd_disaggregation: bool = setting(False, "Be ready only with a prefill and a decode worker that pair.")
    epd_disaggregation: bool = setting(False, "The same with an encoder too, and send all media to encoders.")
    prefill: tuple[str, ...] = setting((), "A prefill worker's URL, then its bootstrap port if it has one.")
    decode: tuple[str, ...] = setting((), "A decode worker's URL.")
    encode: tuple[str, ...] = setting((), "An encoder's URL, then its bootstrap port if it has one.")
    prefill_policy: PolicyName | None = setting(None, "How prefill workers are chosen; --policy by default.")
    decode_policy: PolicyName | None = setting(None, "How decode workers are chosen; --policy by default.")
    encode_policy: Literal["consistent_hashing", "round_robin", "random"] = setting(
        "consistent_hashing", "How each item's encoder is chosen; consistent_hashing goes by its content."
    )
    pd_split_min_tokens: int = setting(
        0,
        "A decode worker that can prefill serves a prompt alone if it lacks fewer of its tokens than this, "
        "or while no prefill worker is up; 0 always splits.",
        minimum=0,
    )
    pd_admission_wait_secs: float = setting(
        30, "How long a request waits for room among a decode worker's running requests.", minimum=0
    )
    prefill_max_inflight_requests_per_worker: int = setting(
        -1, "Requests on one prefill worker at once; 0 or less is no limit."
    )
    prefill_queue_size: int = setting(
        100, "Requests that may wait for room there; more get a 429.", minimum=0
    )
    prefill_queue_timeout_secs: float = setting(60, "A request that waited this long gets a 503.", minimum=0)
