"""vLLM's handoffs: prefill ends and keeps its blocks, and decode is told where they are."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any
from urllib.parse import urlsplit

from herder.core.prompt import TokenIds
from herder.sim.fabric import Cargo
from herder.sim.legs.base import Leg, Station, is_at
from herder.sim.script import SimCall

MOONCAKE = "MooncakeConnector"
CONNECTORS = ("NixlConnector", MOONCAKE)
SIDE_CHANNEL_PORT = 5600


class SequentialLeg(Leg):
    def __init__(self, station: Station, call: SimCall) -> None:
        self._station = station
        self._call = call
        self._mooncake = station.spec.connector == MOONCAKE
        self._params: Mapping[str, Any] = call.params or {}
        self._held: list[Hashable] = []
        if self._params.get("do_remote_decode"):
            call.leg = "prefill"
        elif self._params.get("do_remote_prefill") or station.spec.role == "decode":
            call.leg = "decode"

    async def prepare(self, choice: int, prompt: TokenIds) -> bool:
        if self._call.leg != "decode":
            return False
        if cargo := self._claim():
            self._station.accept(self._call, prompt, cargo)
        else:
            self._station.fabric.recomputed += 1
        return cargo is not None

    def hand_over(self, choice: int, prompt: TokenIds, pin: Callable[[], Callable[[], None]]) -> None:
        station, call = self._station, self._call
        cargo = station.cargo(call, prompt)
        engine = station.engine_id + (f"_dp{call.rank}" if station.spec.ranks > 1 else "")
        name = self._params.get("transfer_id") if self._mooncake else f"{call.id}-{id(call):x}-{choice}"
        if not name:
            return
        self._held.append((engine, str(name)))
        station.fabric.hold(self._held[-1], cargo, pin())
        if not self._mooncake:
            blocks = -(-len(prompt) // station.spec.engine.block_size)
            call.receipt = {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "remote_block_ids": [list(range(1, blocks + 1))],
                "remote_engine_id": engine,
                "remote_request_id": name,
                "remote_host": cargo.host,
                "remote_port": SIDE_CHANNEL_PORT + cargo.rank,
                "tp_size": 1,
            }

    def close(self, ended: bool) -> None:
        if ended:
            return
        for key in self._held:
            self._station.fabric.claim(key)
        # A decode worker that lives tells prefill to free the blocks of a request that it gave up.
        failure = self._call.failure
        if failure is None or failure.kind != "die":
            self._claim()

    def _claim(self) -> Cargo | None:
        params, fabric = self._params, self._station.fabric
        name = params.get("transfer_id" if self._mooncake else "remote_request_id")
        key = (str(params.get("remote_engine_id")), str(name))
        if not params.get("do_remote_prefill") or (cargo := fabric.peek(key)) is None:
            return None
        return fabric.claim(key) if self._reaches(cargo) else None

    def _reaches(self, cargo: Cargo) -> bool:
        params = self._params
        if not self._mooncake:
            address = (params.get("remote_host"), params.get("remote_port"))
            return "remote_block_ids" in params and address == (cargo.host, SIDE_CHANNEL_PORT + cargo.rank)
        try:
            url = urlsplit(str(params.get("remote_bootstrap_addr")))
            return url.scheme == "http" and bool(url.port) and is_at(cargo, url.hostname or "", url.port)
        except ValueError:
            return False
