"""What a page in a browser may ask of the gateway."""

import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from herder.core.errors import SetupError
from herder.server.incoming import Incoming
from herder.server.reply import Reply

ANY = "*"
EXPOSED = "x-request-id, x-smg-error-code, x-smg-routed-worker-id, retry-after"
PREFLIGHT_SECS = 3600
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Origins:
    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = frozenset(map(_origin, allowed))

    def allow(self, http: Incoming) -> bool:
        return ANY in self._allowed or http.headers.get("origin", "").lower() in self._allowed

    def label(self, http: Incoming, reply: Reply) -> None:
        """Lets an allowed page read the reply."""
        reply.add_header("vary", "origin")
        if "origin" in http.headers and self.allow(http):
            reply.add_header("access-control-allow-origin", http.headers["origin"])
            reply.add_header("access-control-expose-headers", EXPOSED)

    def answer_preflight(self, http: Incoming, reply: Reply, methods: str) -> None:
        reply.add_header("access-control-allow-methods", methods)
        reply.add_header(
            "access-control-allow-headers", http.headers.get("access-control-request-headers", "")
        )
        reply.add_header("access-control-max-age", str(PREFLIGHT_SECS))
        reply.send(b"", content_type="text/plain")


def is_cross_site(http: Incoming) -> bool:
    if site := http.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = http.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != http.headers.get("host", "").lower()


def is_local(http: Incoming) -> bool:
    """A proxy on this machine connects from loopback for callers that may be anywhere."""
    return is_loopback(http.remote) and not any(name in http.headers for name in PROXY_HEADERS)


def names_this_machine(http: Incoming) -> bool:
    """Any other name may be a site's own, pointed here to pass as same-origin."""
    try:
        host = urlsplit("//" + http.headers.get("host", "localhost")).hostname or ""
        return is_loopback(host) or bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _origin(typed: str) -> str:
    origin = typed.strip().lower().rstrip("/")
    scheme, _, host = origin.partition("://")
    if origin != ANY and (not scheme or not host or "/" in host or ANY in host):
        raise SetupError(
            f"--cors-allowed-origins takes origins like https://example.com, or *; not {typed!r}"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))
