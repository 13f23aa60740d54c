"""What placement knows of a request."""

from collections.abc import Sequence

from msgspec import Struct

from herder.core.call import Call
from herder.core.media import MediaItem, MediaLink
from herder.core.prompt import TokenIds
from herder.core.request import Request
from herder.routing.decision import Decision
from herder.routing.fingerprint import Fingerprint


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
    fingerprint: Fingerprint | None = None
    """The router's own: its hashes of the prompt, kept for further attempts."""
    decode: Decision | None = None
    """The router's own too: the latest decode leg, which is placed just before its prefill leg."""
