"""What passes between the workers of one request: its KV cache, and its media's embeddings."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

Role = Literal["regular", "prefill", "decode", "encode"]


class HandoffSupport(Struct, frozen=True, kw_only=True):
    """How an engine passes a prompt's KV cache to another of its kind."""

    family: str
    """Only workers of one family can be paired, whatever their transports."""
    parallel: bool = False
    """Both legs start at once and meet in a room. Otherwise decode starts with prefill's receipt."""
    room_bits: int = 63
    serves_alone: bool = False
    """Whether a prefill or decode worker can also take a whole request."""


class KvFacts(Struct, frozen=True, kw_only=True):
    """How one worker was set up for handoffs. None is what it does not say."""

    role: Role | None = None
    """Set only if it can serve in no other."""
    connector: str | None = None
    engine_id: str | None = None
    bootstrap_port: int | None = None
    pairing_protocol: str | None = None


class Rendezvous(Struct, frozen=True):
    """Where a worker finds what another has made for it."""

    host: str
    port: int | None
    """None is the engine's default."""
    room: int


class Receipt(Struct, frozen=True):
    """What prefill says at its end, for decode to be told."""

    params: Mapping[str, Any] | None = None
    media_identity: bytes = b""
    """Of media that prefill preprocessed itself, in the engine's own encoding."""


class KvLeg(Struct, frozen=True, kw_only=True):
    """A job's part in a handoff."""

    role: Literal["prefill", "decode"]
    rendezvous: Rendezvous | None = None
    """Prefill's. In a sequential handoff it is set, with no room, only where `params` cannot name prefill."""
    params: Mapping[str, Any] | None = None
    """A sequential handoff's `kv_transfer_params`. With neither these nor a rendezvous, decode recomputes."""
    media_identity: bytes = b""
    prefill_rank: int | None = None
