"""How tensors travel from the gateway to a worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from herder.settings.parse import parse_settings
from herder.settings.schema import setting

TransportMode = Literal["inline", "shm", "auto", "rdma"]

TTL_MARGIN_SECS = 30


@dataclass(frozen=True, kw_only=True)
class TransportSettings:
    """Tensor transport"""

    multimodal_tensor_transport: TransportMode | None = setting(
        None,
        "How tensors travel; `inline` by default. A worker starts its puller for `rdma`.",
        variables=("SMG_MM_TENSOR_TRANSPORT", "SMG_TOKENSPEED_MM_TENSOR_TRANSPORT"),
    )
    mm_pixel_rdma: bool = setting(
        False, "An older way to ask for RDMA; an explicit `inline` wins.", variables=("SMG_MM_PIXEL_RDMA",)
    )
    rdma_read_timeout_s: float = setting(
        60,
        "The longest that a worker takes for a pull.",
        minimum=0.01,
        variables=("SMG_RDMA_READ_TIMEOUT_S",),
    )
    rdma_landing_wait_s: float = setting(
        120, "The longest that a pull waits for its turn.", minimum=0, variables=("SMG_RDMA_LANDING_WAIT_S",)
    )

    @classmethod
    def from_variables(cls, environ: Mapping[str, str]) -> Self:
        """For another program's process. A gateway's settings file there would be full of unknown keys."""
        variables = {name: value for name, value in environ.items() if name != "HERDER_CONFIG"}
        return parse_settings(cls, [], prog="", description="", environ=variables)

    @property
    def wants_rdma(self) -> bool:
        mode = self.multimodal_tensor_transport
        return mode == "rdma" or (self.mm_pixel_rdma and mode != "inline")


@dataclass(frozen=True, kw_only=True)
class SenderSettings(TransportSettings):
    """Tensor transport"""

    multimodal_shm_min_bytes: int = setting(
        65_536,
        "Smaller tensors do not go through shared memory.",
        minimum=0,
        variables=("SMG_MM_SHM_MIN_BYTES", "SMG_TOKENSPEED_MM_SHM_MIN_BYTES"),
    )
    multimodal_shm_cache_bytes: int = setting(
        256 * 2**20, "Shared memory that keeps sent tensors for a repeat; 0 keeps none.", minimum=0
    )
    multimodal_shm_cache_secs: float = setting(10, "How long it keeps one after its last use.", minimum=0)
    rdma_listen_ip: str | None = setting(
        None,
        "The address at which workers reach this gateway; RDMA needs it.",
        variables=("SMG_RDMA_LISTEN_IP",),
    )
    rdma_listen_port: int = setting(
        18515,
        "Its port; if that is taken, or 0, a free one.",
        minimum=0,
        maximum=65535,
        variables=("SMG_RDMA_LISTEN_PORT",),
    )
    rdma_pool_slots: int = setting(
        64, "Tensors that can await a pull at once.", minimum=1, variables=("SMG_RDMA_POOL_SLOTS",)
    )
    rdma_slot_bytes: int = setting(
        32 * 2**20,
        "Size of a slot; a larger tensor goes inline.",
        minimum=64,
        maximum=8 * 2**30,
        variables=("SMG_RDMA_SLOT_BYTES",),
    )
    rdma_slot_ttl_s: float | None = setting(
        None,
        "A slot that nobody has read is freed after this long, which must exceed a worker's wait and read.",
        minimum=0,
        variables=("SMG_RDMA_SLOT_TTL_S",),
    )

    @property
    def slot_ttl(self) -> float:
        hold = self.rdma_landing_wait_s + self.rdma_read_timeout_s
        given = self.rdma_slot_ttl_s
        return given if given is not None and given > hold else hold + TTL_MARGIN_SECS
