"""Whether a token engine can take a request's media."""

from collections import Counter
from collections.abc import Iterable

from herder.core.errors import HerderError, InvalidRequest, Unsupported
from herder.core.media import MediaSupport, Modality
from herder.core.prompt import Prompt
from herder.media.errors import BadMedia
from herder.settings.media import MediaSettings


def check_counts(modalities: Iterable[Modality], settings: MediaSettings) -> None:
    limits = {
        "image": settings.mm_per_request_image_limit,
        "video": settings.mm_per_request_video_limit,
        "audio": settings.mm_per_request_audio_limit,
    }
    for modality, count in Counter(modalities).items():
        if count > limits[modality]:
            limit = f"the limit is {limits[modality]} (--mm-per-request-{modality}-limit)"
            raise InvalidRequest(f"The request has {count} {modality} items; {limit}.", param="messages")


def check_bytes(nbytes: int, settings: MediaSettings) -> None:
    if nbytes > (most := settings.mm_per_request_max_decoded_bytes):
        flag = "--mm-per-request-max-decoded-bytes"
        raise BadMedia(f"with it, the request's items take over {most:,} bytes ({flag})")


def count_objection(modalities: Iterable[Modality], support: MediaSupport) -> HerderError | None:
    limits = dict(support.item_limits)
    for modality, count in Counter(modalities).items():
        if modality not in support.modalities or limits.get(modality) == 0:
            return refusal(
                f"{modality.capitalize()} 1", f"the workers of this model take no {modality} input"
            )
        if count > limits.get(modality, count):
            limit = f"the workers of this model take at most {limits[modality]}"
            return Unsupported(f"The request has {count} {modality} items; {limit}.", param="messages")
    return None


def budget_objection(embeddings: int, support: MediaSupport) -> HerderError | None:
    if support.encoder_budget is None or embeddings <= support.encoder_budget:
        return None
    cause = (
        f"it makes {embeddings} tokens, and the workers encode at most {support.encoder_budget} for one item"
    )
    return Unsupported(f"{cause}; send a smaller one, or lower its size in mm_processor_kwargs")


def link_objection(schemes: Iterable[str], support: MediaSupport) -> HerderError | None:
    if support.link_schemes.issuperset(schemes):
        return None
    if not support.link_schemes:
        return Unsupported("The workers of this model cannot preprocess media themselves.", param="messages")
    message = (
        f"The workers of this model take media only by {', '.join(sorted(support.link_schemes))} URLs. "
        "A web address is passed on only with --mm-allow-private-media-hosts and no list of domains."
    )
    return Unsupported(message, param="messages")


def tensor_objection(support: MediaSupport) -> HerderError | None:
    if support.takes_tensors:
        return None
    message = "The workers of this model take no media that the gateway has preprocessed (--mm-processing)."
    return Unsupported(message, param="messages")


def media_objection(prompt: Prompt, support: MediaSupport) -> HerderError | None:
    """For a pool whose workers differ. What none of them takes was refused earlier, by name."""
    largest = max((sum(run.length for run in item.ranges) for item in prompt.media), default=0)
    return (
        count_objection(
            [item.modality for item in prompt.media] + [link.modality for link in prompt.links], support
        )
        or (tensor_objection(support) if prompt.media else None)
        or budget_objection(largest, support)
        or link_objection((scheme_of(link.url) for link in prompt.links), support)
    )


def scheme_of(url: str) -> str:
    return url[:8].partition(":")[0].lower()


def refusal(name: str, cause: str) -> Unsupported:
    return Unsupported(f"{name} cannot be used: {cause}.", param="messages")
