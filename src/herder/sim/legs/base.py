from collections.abc import Callable
from dataclasses import dataclass, field
from uuid import uuid4

from herder.core.prompt import TokenIds
from herder.sim.fabric import Cargo, Fabric
from herder.sim.script import SimCall
from herder.sim.spec import SimSpec


@dataclass(frozen=True)
class Station:
    """One worker, as the others on its fabric know it."""

    spec: SimSpec
    fabric: Fabric
    engine_id: str = field(default_factory=lambda: str(uuid4()))

    def cargo(self, call: SimCall, prompt: "TokenIds | None" = None) -> Cargo:
        return Cargo(
            owner=self.engine_id,
            host=self.spec.host,
            port=self.spec.bootstrap_port,
            rank=call.rank or 0,
            prompt=prompt,
            hashes=tuple(item.hash for item in call.media),
        )

    def accept(self, call: SimCall, prompt: TokenIds, cargo: Cargo) -> None:
        """Counts a KV cache that reached decode, if it is the right one."""
        if cargo.prompt != prompt or self.cargo(call).hashes not in ((), cargo.hashes):
            raise self.fabric.mismatch("The KV cache that was handed over is of another prompt")
        self.fabric.moved += 1


def is_at(cargo: Cargo, host: str, port: int | None) -> bool:
    """No port is the default one."""
    local = cargo.host in ("127.0.0.1", "0.0.0.0", "::1", "::") and host in ("127.0.0.1", "localhost")
    return (local or host.strip("[]") == cargo.host) and (port or SimSpec.bootstrap_port) == cargo.port


class Leg:
    """A whole request, with no handoff."""

    async def prepare(self, choice: int, prompt: TokenIds) -> bool:
        """Waits for what the choice needs from other workers, and says whether that was its KV cache."""
        return False

    def hand_over(self, choice: int, prompt: TokenIds, pin: Callable[[], Callable[[], None]]) -> None:
        """At a prefill's end. `pin` keeps the prompt's blocks until its result is called."""

    def close(self, ended: bool) -> None:
        pass
