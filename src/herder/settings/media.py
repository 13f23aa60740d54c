"""How images, video and audio are fetched, decoded and cached."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.schema import setting

_MIB = 2**20


@dataclass(frozen=True, kw_only=True)
class MediaSettings:
    """Images, video and audio"""

    mm_processing: Literal["auto", "router", "worker"] = setting(
        "auto",
        "Who preprocesses media for gRPC workers; `auto` is the gateway if it knows the model.",
        variables=("SMG_MM_PROCESSING",),
    )
    mm_allowed_media_domains: tuple[str, ...] = setting(
        (), "The only hosts that media is fetched from.", restricts=True
    )
    mm_allow_private_media_hosts: bool = setting(
        False,
        "Fetch from private and loopback addresses too.",
        variables=("SMG_MM_ALLOW_PRIVATE_MEDIA_HOSTS",),
    )
    mm_fetch_timeout_secs: float = setting(30, "Time for one download, redirects included.", minimum=0.001)
    mm_pixel_cache_mb: int = setting(
        128,
        "MiB for preprocessed media; 0 turns the cache off.",
        minimum=0,
        variables=("SMG_MM_PIXEL_CACHE_MB",),
    )
    mm_alpha_background: tuple[str, ...] = setting(
        (),
        "The colour under transparent pixels: `white` (the default), `black` or RRGGBB; also MODEL=COLOUR.",
    )
    mm_per_request_image_limit: int = setting(
        256, "Images in one request.", minimum=1, variables=("SMG_IMAGE_MAX_COUNT",)
    )
    mm_per_request_video_limit: int = setting(
        16, "Clips in one request.", minimum=1, variables=("SMG_VIDEO_MAX_COUNT",)
    )
    mm_per_request_audio_limit: int = setting(
        32, "Sounds in one request.", minimum=1, variables=("SMG_AUDIO_MAX_COUNT",)
    )
    mm_image_max_input_bytes: int = setting(
        256 * _MIB, "Largest image file.", minimum=1, variables=("SMG_IMAGE_MAX_INPUT_BYTES",)
    )
    mm_video_max_input_bytes: int = setting(
        256 * _MIB, "Largest video file.", minimum=1, variables=("SMG_VIDEO_MAX_INPUT_BYTES",)
    )
    mm_audio_max_input_bytes: int = setting(
        256 * _MIB, "Largest audio file.", minimum=1, variables=("SMG_AUDIO_MAX_INPUT_BYTES",)
    )
    mm_max_pixels: int = setting(
        128_000_000, "Pixels of one image or video frame.", minimum=1, maximum=178_956_970
    )
    mm_max_frames: int = setting(2048, "Frames sampled from one clip.", minimum=1)
    mm_max_duration_secs: float = setting(4 * 3600, "Longest clip or sound.", minimum=0.001)
    mm_video_max_decoded_bytes: int = setting(
        1024 * _MIB,
        "Bytes of one clip's sampled frames.",
        minimum=1,
        variables=("SMG_VIDEO_MAX_DECODED_BYTES",),
    )
    mm_audio_max_decoded_bytes: int = setting(
        256 * _MIB, "Bytes of one sound's samples.", minimum=1, variables=("SMG_AUDIO_MAX_DECODED_BYTES",)
    )
    mm_per_request_max_decoded_bytes: int = setting(
        1024 * _MIB, "Bytes of one request's preprocessed items together.", minimum=1
    )
    multimodal_max_inflight_bytes: int | None = setting(
        None, "Bytes of preprocessed media that the requests of one gateway hold together.", minimum=1024
    )
    mm_image_process_timeout_secs: float = setting(
        30, "Time to decode one large or unusual image.", minimum=0.001
    )
    mm_video_process_timeout_secs: float = setting(
        30, "Time to decode one clip.", minimum=0.001, variables=("SMG_VIDEO_PROCESS_TIMEOUT_SECS",)
    )
    mm_audio_process_timeout_secs: float = setting(
        30, "Time to decode one sound.", minimum=0.001, variables=("SMG_AUDIO_PROCESS_TIMEOUT_SECS",)
    )
