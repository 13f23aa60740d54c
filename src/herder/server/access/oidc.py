"""Admins who show a token of an OpenID Connect issuer."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import jwt
import msgspec

from herder.core.errors import HerderError, SetupError, Unavailable
from herder.net.tls import client_context
from herder.server.access.browsers import is_loopback
from herder.server.access.keys import ROLES, Admin, AdminRole, role_named
from herder.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

ALGORITHMS = (*(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA")
"""None with a shared secret, which a public key could be passed off as."""
ROLE_CLAIMS = ("roles", "role", "groups", "group")
LEEWAY_SECS = 30
FRESH_SECS = 600.0
REFETCH_SECS = 5.0
"""The least time between two fetches, which anyone can cause with an unknown key id."""
FETCH_SECS = 5.0
MAX_DOCUMENT_BYTES = 2**20


class Issuer:
    def __init__(self, settings: GatewaySettings) -> None:
        if not (settings.jwt_issuer and settings.jwt_audience):
            raise SetupError("Tokens for admin routes need both --jwt-issuer and --jwt-audience")
        if not _is_secure(settings.jwt_jwks_uri or settings.jwt_issuer):
            raise SetupError("--jwt-issuer and --jwt-jwks-uri must be https:// URLs, unless on this machine")
        self._settings = settings
        self._issuer = settings.jwt_issuer
        self._roles = _role_mapping(settings.jwt_role_mapping)
        self._keys: list[dict[str, Any]] = []
        self._fetched = self._tried = -math.inf
        self._turn = asyncio.Lock()

    async def admin(self, token: str) -> Admin:
        try:
            header = jwt.get_unverified_header(token)
            if (algorithm := header.get("alg")) not in ALGORITHMS:
                raise jwt.InvalidAlgorithmError("its algorithm is not one with a public key")
            key = await self._key(header.get("kid"))
            if key.get("alg", algorithm) != algorithm:
                raise jwt.InvalidAlgorithmError("its algorithm is not that of its key")
            claims = jwt.decode(
                token,
                jwt.PyJWK(key, algorithm),
                [algorithm],
                {"require": ["exp", "iss", "aud"]},
                audience=self._settings.jwt_audience,
                issuer=self._issuer,
                leeway=LEEWAY_SECS,
            )
        except (jwt.PyJWTError, UnicodeError) as error:
            message = f"The token was not accepted: {str(error)[:200]}"
            raise HerderError(message, status=401, code="invalid_api_key") from None
        held = {self._roles.get(name) if self._roles else role_named(name) for name in _role_names(claims)}
        role: AdminRole = next((role for role in ROLES if role in held), "user")
        return Admin(f"jwt:{str(claims.get('sub', ''))[:200]}", role)

    def is_named_in(self, token: str) -> bool:
        try:
            return jwt.decode(token, options={"verify_signature": False}).get("iss") == self._issuer
        except (jwt.PyJWTError, UnicodeError):
            return False

    async def _key(self, key_id: object) -> dict[str, Any]:
        def known() -> dict[str, Any] | None:
            return next((key for key in self._keys if key_id in (None, key.get("kid"))), None)

        if not known() or time.monotonic() - self._fetched > FRESH_SECS:
            async with self._turn:
                if time.monotonic() - self._tried > REFETCH_SECS:
                    await self._refresh()
        if not self._keys:
            raise Unavailable("The token issuer's keys cannot be fetched", retry_after=REFETCH_SECS)
        if key := known():
            return key
        raise jwt.InvalidKeyError("the issuer has no such key")

    async def _refresh(self) -> None:
        self._tried = time.monotonic()
        try:
            tls = await asyncio.to_thread(client_context, "http/1.1", self._settings.ca_cert_paths)
            connector, timeout = aiohttp.TCPConnector(ssl=tls), aiohttp.ClientTimeout(FETCH_SECS)
            async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
                if not (url := self._settings.jwt_jwks_uri):
                    about = await _get(
                        session, f"{self._issuer.rstrip('/')}/.well-known/openid-configuration"
                    )
                    url = str(about.get("jwks_uri"))
                keys = msgspec.convert((await _get(session, url)).get("keys"), list[dict[str, Any]])
        except (aiohttp.ClientError, OSError, ValueError, msgspec.MsgspecError, SetupError) as error:
            log.warning("The keys of %s cannot be fetched: %r", self._issuer, error)
        else:
            self._keys = [key for key in keys if key.get("use", "sig") == "sig"]
            self._fetched = time.monotonic()
        self._tried = time.monotonic()  # Or each caller that waited through a timeout would start another.


async def _get(session: aiohttp.ClientSession, url: str) -> dict[str, Any]:
    if not _is_secure(url):
        raise ValueError(f"{url[:200]} is not an https:// URL")
    async with session.get(url, allow_redirects=False, raise_for_status=True) as reply:
        body = b""
        async for piece in reply.content.iter_any():
            if len(body := body + piece) > MAX_DOCUMENT_BYTES:
                raise ValueError(f"the document is over {MAX_DOCUMENT_BYTES} bytes")
    return msgspec.json.decode(body, type=dict[str, Any])


def _is_secure(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname or ""))


def _role_mapping(entries: Sequence[str]) -> dict[str, AdminRole]:
    mapping = {}
    for entry in entries:
        theirs, _, ours = entry.rpartition("=")
        if not theirs.strip() or (role := role_named(ours)) is None:
            raise SetupError(f"--jwt-role-mapping takes THEIRS={'|'.join(ROLES)}, but got {entry!r}")
        mapping[theirs.strip()] = role
    return mapping


def _role_names(claims: dict[str, Any]) -> Iterator[str]:
    realm = claims.get("realm_access")  # Keycloak's place for them.
    for value in (*map(claims.get, ROLE_CLAIMS), realm.get("roles") if isinstance(realm, dict) else None):
        yield from (name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str))
