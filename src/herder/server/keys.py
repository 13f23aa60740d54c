"""Who may call which route, and as which tenant."""

import hashlib
import ipaddress

from aiohttp import web

from herder.core.errors import HerderError, SetupError
from herder.server.visit import Access
from herder.settings.gateway import ListenSettings

OPERATOR = ""
"""The tenant of `--api-key`, and of every caller where no key is set."""
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Keys:
    def __init__(self, settings: ListenSettings) -> None:
        self._has_admin_key = bool(settings.api_key)
        self._tenants = {_digest(settings.api_key): OPERATOR} if settings.api_key else {}
        # Either side of a mistyped entry may be a key, so messages name entries by number.
        for number, entry in enumerate(settings.tenant_api_key, 1):
            tenant, _, key = (part.strip() for part in entry.partition(":"))
            if not tenant or not key:
                raise SetupError(f"--tenant-api-key takes TENANT:KEY, and entry {number} is not of that form")
            if (holder := self._tenants.get(_digest(key))) is not None:
                other = "--api-key" if holder == OPERATOR else "an earlier entry"
                raise SetupError(f"--tenant-api-key: entry {number} has the same key as {other}")
            self._tenants[_digest(key)] = tenant
        self.checked = bool(self._tenants)

    def tenant(self, http: web.Request, access: Access) -> str:
        """Raises if the request may not use a route with this access."""
        if not self.checked or access is Access.PUBLIC:
            return OPERATOR
        scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
        given = [key for key in (bearer * (scheme.lower() == "bearer"), http.headers.get("x-api-key")) if key]
        tenants = [tenant for key in given if (tenant := self._tenants.get(_digest(key))) is not None]
        if access is Access.ADMIN:
            if OPERATOR in tenants:
                return OPERATOR
            if tenants:
                raise _forbidden("A tenant's key does not open admin routes")
            if not self._has_admin_key:
                if _is_local(http):
                    return OPERATOR
                raise _forbidden(
                    "Without --api-key, admin routes answer only callers on the gateway's machine"
                )
        if tenants:
            return tenants[0]
        message = "The API key is wrong" if given else "Send an API key, as 'Authorization: Bearer KEY'"
        raise HerderError(message, status=401, code="invalid_api_key")


def _digest(key: str) -> bytes:
    """Looking up a key's digest takes a time that says nothing about the right key."""
    return hashlib.sha256(key.strip().encode("utf-8", "surrogateescape")).digest()


def _is_local(http: web.Request) -> bool:
    """A proxy on this machine connects from loopback for callers that may be anywhere."""
    try:
        address = ipaddress.ip_address(http.remote or "")
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback and not any(name in http.headers for name in PROXY_HEADERS)


def _forbidden(message: str) -> HerderError:
    return HerderError(message, status=403, code="permission_denied")
