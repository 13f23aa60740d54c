"""What placement knows of a request."""

from collections.abc import Sequence

from msgspec import Struct

from herder.core.call import Call
from herder.core.media import MediaItem, MediaLink
from herder.core.prompt import TokenIds
from herder.core.request import Request
from herder.routing.decision import Decision
from herder.routing.fingerprint import Fingerprint

BRIEF_PROMPT_TOKENS = 256
BRIEF_ANSWER_TOKENS = 16


class Query(Struct):
    model: str
    call: Call
    request: Request
    ids: "TokenIds | None" = None
    """What the worker will read, on the token lane. Elsewhere the request's own text stands for it."""
    prompt_index: int = 0
    """Which of `request.prompts` this is about, where a batch is split."""
    media: Sequence[MediaItem] = ()
    links: Sequence[MediaLink] = ()
    """The prompt's items, which `ids` do not tell apart."""
    brief: bool = False
    """It is not streamed, and over so soon that nothing depends on the time of its first token."""
    fingerprint: Fingerprint | None = None
    """The router's own: its hashes of the prompt, kept for further attempts."""
    decode: Decision | None = None
    """The router's own too: the latest decode leg, which is placed just before its prefill leg."""


def is_brief(request: Request, ids: TokenIds) -> bool:
    limit = request.sampling.max_tokens
    return (
        not (request.stream or request.decoding.stop)
        and limit is not None
        and limit <= BRIEF_ANSWER_TOKENS
        and len(ids) <= BRIEF_PROMPT_TOKENS
    )
