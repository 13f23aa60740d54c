"""Who may call which route."""

import hashlib

from aiohttp import web

from herder.core.errors import HerderError
from herder.server.visit import Access
from herder.settings.gateway import ListenSettings


def _digest(key: str) -> bytes:
    """Looking up a key's digest takes a time that says nothing about the right key."""
    return hashlib.sha256(key.strip().encode("utf-8", "surrogateescape")).digest()


class Keys:
    def __init__(self, settings: ListenSettings) -> None:
        self._tenants = {_digest(settings.api_key): ""} if settings.api_key else {}
        self.checked = bool(self._tenants)

    def tenant(self, http: web.Request, access: Access) -> str:
        """Raises if the request may not use a route with this access."""
        if not self.checked or access is Access.PUBLIC:
            return ""
        scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
        given = [key for key in (bearer * (scheme.lower() == "bearer"), http.headers.get("x-api-key")) if key]
        for key in given:
            if (tenant := self._tenants.get(_digest(key))) is not None:
                return tenant
        message = "The API key is wrong" if given else "Send an API key, as 'Authorization: Bearer KEY'"
        raise HerderError(message, status=401, code="invalid_api_key")
