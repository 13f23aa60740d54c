"""The built-in engine's settings."""

from dataclasses import dataclass

from herder.settings.gateway import LogSettings
from herder.settings.schema import setting


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Built-in engine"""

    served_model_name: str | None = setting(None, "The name that clients ask for; MODEL by default.")


@dataclass(frozen=True, kw_only=True)
class WorkerListenSettings:
    """Listening"""

    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(50051, "Port to listen on; 0 picks a free one.", minimum=0, maximum=65535)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(WorkerListenSettings, EngineSettings, LogSettings):
    pass
