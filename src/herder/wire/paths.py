"""Which way a tensor travels."""

from typing import Literal, NamedTuple

from msgspec import Struct

from herder.settings.transport import SenderSettings, TransportMode
from herder.wire.descriptor import STAMP_BYTES

TensorPath = Literal["inline", "shm", "remote"]


class Recipient(Struct, frozen=True, kw_only=True):
    """What a worker can take, and what its operator has set for it."""

    runtime: str = "unknown"
    shm_namespace_id: str = ""
    pulls: bool = False
    mode: TransportMode | None = None
    shm_min_bytes: int | None = None


class Choice(NamedTuple):
    path: TensorPath
    fallback: str | None = None
    """Why it is not the path that was asked for."""


def choose_path(
    settings: SenderSettings, shm_namespace_id: str, to: Recipient, size: int, encoder_input: bool
) -> Choice:
    """`settings` already ranks the flag above the environment. Only encoder inputs can be pulled."""
    mode = to.mode or settings.multimodal_tensor_transport or ("rdma" if settings.mm_pixel_rdma else "inline")
    if mode == "inline" or not size:
        return Choice("inline")
    if mode == "rdma":
        if not encoder_input:
            return Choice("inline")
        obstacle = _pull_obstacle(settings, to, size)
        return Choice("inline" if obstacle else "remote", obstacle)
    if size < (settings.multimodal_shm_min_bytes if to.shm_min_bytes is None else to.shm_min_bytes):
        return Choice("inline")
    if shm_namespace_id and shm_namespace_id == to.shm_namespace_id:
        return Choice("shm")
    if mode == "shm":
        return Choice("inline", "shm_not_shared")
    return Choice("remote" if encoder_input and not _pull_obstacle(settings, to, size) else "inline")


def _pull_obstacle(settings: SenderSettings, to: Recipient, size: int) -> str | None:
    if not to.pulls:
        return "worker_cannot_pull"
    if not settings.rdma_listen_ip:
        return "no_listen_ip"
    return "over_slot_size" if size + STAMP_BYTES > settings.rdma_slot_bytes else None
