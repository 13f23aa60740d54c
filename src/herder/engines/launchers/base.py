"""What `herder serve` must know of an engine to start it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from herder.core.handoff import Role
from herder.engines.launchers.flags import EngineFlags
from herder.engines.urls import ConnectionMode


@dataclass(frozen=True, kw_only=True)
class Seat:
    """One worker's place on the machine."""

    role: Role
    host: str
    port: int
    spare_port: int
    """For the engine's own use."""
    sockets: Path
    """How the names of its Unix sockets begin, in a private folder."""


@dataclass(frozen=True)
class Invocation:
    """What follows `python -m`."""

    words: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    """Defaults, below the operator's own."""


@dataclass(frozen=True)
class Launcher(ABC):
    model: str
    mode: ConnectionMode
    flags: EngineFlags

    title: ClassVar[str]
    package: ClassVar[str]
    modes: ClassVar[tuple[ConnectionMode, ...]]
    splits: ClassVar[bool] = False
    """Whether it can be started for prefill and for decode."""
    reserved: ClassVar[tuple[str, ...]]
    """The flags that only Herder may set."""
    host_variable: ClassVar[str | None] = None
    """Names the address at which the engine's own processes meet."""

    @property
    def packages(self) -> tuple[str, ...]:
        return (self.package, "smg_grpc_servicer") if self.mode == "grpc" else (self.package,)

    @property
    def claimed(self) -> tuple[str, ...]:
        """The flags that both it and the gateway have, and that are meant for it."""
        formats = ("--chat-template", "--tool-call-parser", "--reasoning-parser")
        return formats if self.mode == "http" else ()

    @property
    def ranks(self) -> int:
        """The data-parallel engines within one worker."""
        return self.flags.size("--data-parallel-size", "--dp-size", "--dp", "-dp")

    @property
    def gpus(self) -> int:
        """Of one worker."""
        tensor = self.flags.size("--tensor-parallel-size", "--tp-size", "--tp", "-tp")
        return tensor * self.flags.size("--pipeline-parallel-size", "--pp-size", "-pp") * self.ranks

    @abstractmethod
    def invocation(self, seat: Seat) -> Invocation: ...
