"""What the two legs of a KV handoff are told. Each attempt makes a new handoff, so no id is used twice."""

import secrets
import uuid

from msgspec import Struct

from herder.core.handoff import HandoffSupport, KvFacts, KvLeg, Receipt, Rendezvous

DEFAULT_BOOTSTRAP_PORT = 8998
VLLM_HANDOFF = HandoffSupport(family="vllm", serves_alone=True)
SGLANG_HANDOFF = HandoffSupport(family="sglang", parallel=True, room_bits=31)
STORE_CONNECTORS = ("MooncakeStore", "SharedStorage", "Example", "FlexKV", "HF3FS", "LMCache")


class Source(Struct, frozen=True, kw_only=True):
    """The prefill worker."""

    host: str
    support: HandoffSupport
    facts: KvFacts
    rank: int | None = None
    ranks: int = 1


def new_room(bits: int = 63) -> int:
    return 1 + secrets.randbelow(2**bits - 2)


class Handoff:
    """Prefill keeps the blocks, and its receipt tells decode where to read them.

    This is NIXL's way. It is also tried where the connector is unknown, as it is over HTTP and ZMQ.
    """

    mode = "nixl"
    parallel = False

    def __init__(self, source: Source) -> None:
        self._source = source

    def prefill(self) -> KvLeg:
        return KvLeg(role="prefill", params={"do_remote_decode": True, "do_remote_prefill": False})

    def decode(self, receipt: Receipt) -> KvLeg:
        # With this key, vLLM's decode reports prefill's cached tokens as its own, and hides whether KV came.
        params = {k: v for k, v in (receipt.params or {}).items() if k != "remote_prefill_cached_tokens"}
        return KvLeg(role="decode", params=params or None, media_identity=receipt.media_identity)

    def lacks(self, receipt: Receipt) -> str | None:
        """Why decode cannot get the blocks, if that is already plain."""
        if receipt.params:
            return None
        return "prefill returned no kv_transfer_params; check its connector, or set the worker's kv_connector"


class StoreHandoff(Handoff):
    """Both legs use one store, and need to be told nothing."""

    mode = "store"

    def prefill(self) -> KvLeg:
        return KvLeg(role="prefill")

    def lacks(self, receipt: Receipt) -> str | None:
        return None


class MooncakeHandoff(Handoff):
    """Prefill returns nothing, so the gateway names the transfer and prefill's engine."""

    mode = "mooncake"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._transfer = {"transfer_id": f"xfer-{uuid.uuid4()}"}
        self._engine_id = source.facts.engine_id
        if self._engine_id and source.ranks > 1:
            self._engine_id = None if source.rank is None else f"{self._engine_id}_dp{source.rank}"

    def prefill(self) -> KvLeg:
        if not self._engine_id:
            return KvLeg(role="prefill")
        return KvLeg(role="prefill", params={**(super().prefill().params or {}), **self._transfer})

    def decode(self, receipt: Receipt) -> KvLeg:
        host, port = self._source.host, self._source.facts.bootstrap_port or DEFAULT_BOOTSTRAP_PORT
        if not self._engine_id:
            where = Rendezvous(host, port, 0)
            return KvLeg(role="decode", rendezvous=where, media_identity=receipt.media_identity)
        params = {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            **self._transfer,
            "remote_engine_id": self._engine_id,
            "remote_bootstrap_addr": f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}",
        }
        return KvLeg(role="decode", params=params, media_identity=receipt.media_identity)

    def lacks(self, receipt: Receipt) -> str | None:
        return None if self._engine_id else "prefill's kv_engine_id, or its rank (--dp-aware), is unknown"


class BootstrapHandoff(Handoff):
    """Both legs start at once, and find each other at prefill's bootstrap server."""

    mode = "bootstrap"
    parallel = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._where = Rendezvous(source.host, source.facts.bootstrap_port, new_room(source.support.room_bits))

    def prefill(self) -> KvLeg:
        return KvLeg(role="prefill", rendezvous=self._where)

    def decode(self, receipt: Receipt) -> KvLeg:
        return KvLeg(role="decode", rendezvous=self._where, prefill_rank=self._source.rank)

    def lacks(self, receipt: Receipt) -> str | None:
        return None


def handoff_from(source: Source) -> Handoff:
    connector = source.facts.connector or ""
    if source.support.parallel:
        return BootstrapHandoff(source)
    if connector.startswith(STORE_CONNECTORS):
        return StoreHandoff(source)
    return MooncakeHandoff(source) if connector.startswith("Mooncake") else Handoff(source)
