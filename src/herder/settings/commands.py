"""The settings of the commands `serve`, `worker` and `chat`, beyond the gateway's and the engine's."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.gateway import GatewaySettings
from herder.settings.key_entries import key_entries
from herder.settings.schema import setting
from herder.settings.worker import EngineSettings, WorkerSettings


@dataclass(frozen=True, kw_only=True)
class WorkerCommandSettings(WorkerSettings):
    """Model"""

    model_path: str = setting("", "A Hugging Face hub id, or a folder.", "--model")


@dataclass(frozen=True, kw_only=True)
class ServeSettings(GatewaySettings, EngineSettings):
    """Worker processes"""

    model_path: str = setting("", "A Hugging Face hub id, or a folder.", "--model")
    data_parallel_size: int = setting(
        1, "Workers of each role, each with its own copy of the model.", "--dp-size", minimum=1, maximum=1024
    )
    topology: Literal["single", "pd", "epd"] = setting(
        "single", "pd starts prefill and decode workers, and epd encoders too."
    )
    worker_host: str = setting("127.0.0.1", "Address that the workers listen on.")
    worker_base_port: int = setting(
        0, "Port of the first worker; the others follow it. 0 picks free ones.", minimum=0, maximum=65535
    )
    connection_mode: Literal["grpc", "http", "zmq"] = setting(
        "grpc", "How the gateway reaches the engine that --backend starts."
    )
    engine_python: str | None = setting(
        None, "That engine's environment, or the Python in it; Herder's own by default."
    )
    engine_args: tuple[str, ...] = setting((), "That engine's flags, as a file or a variable lists them.")
    zmq_socket_dir: str | None = setting(
        None,
        "Where the folder for that engine's sockets is made; the temporary folder by default.",
        variables=("SMG_ZMQ_SOCKET_DIR",),
    )

    @property
    def client_key(self) -> str | None:
        """One that the gateway takes. It may read a file."""
        entries = key_entries("--tenant-api-key", self.tenant_api_key, self.tenant_api_key_file)
        return self.api_key or next((entry.partition(":")[2].strip() for *_, entry in entries), None)


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    """Chat"""

    url: str = setting("http://127.0.0.1:30000", "The server; /v1 is added to a URL with no path.")
    model: str | None = setting(None, "The model to ask; needed only if the server has several.")
    system: str | None = setting(None, "A system prompt.", "--system-prompt")
    api_key: str | None = setting(None, "Sent as a bearer token.")
    temperature: float | None = setting(None, "Sampling temperature; the model's own by default.", minimum=0)
    max_tokens: int | None = setting(None, "The most tokens in one reply.", minimum=1)
    timeout_secs: float = setting(
        600, "Give up on a server that is silent for this long.", minimum=0.01, maximum=86400
    )
