"""The check in front of each route."""

import logging

from herder.core.call import Call
from herder.core.errors import HerderError, InvalidRequest
from herder.core.reloader import Reloader
from herder.server.access.browsers import Origins, is_cross_site, is_local, names_this_machine
from herder.server.access.keys import OPERATOR, Admin, Keys, digest
from herder.server.incoming import Incoming
from herder.settings.gateway import GatewaySettings

audit_log = logging.getLogger("herder.audit")

SOCKET_KEY = "openai-insecure-api-key."
"""A page cannot set a WebSocket's headers, so it offers its key as a subprotocol."""
KEY_HEADERS = frozenset({"authorization", "x-api-key", "sec-websocket-protocol"})
READS = ("GET", "HEAD")
MAX_TENANT_CHARS = 256


class Guard:
    def __init__(self, settings: GatewaySettings, reloader: Reloader) -> None:
        self._settings = settings
        self._keys = Keys(settings, reloader)
        self._issuer = None
        if settings.jwt_issuer or settings.jwt_audience or settings.jwt_jwks_uri:
            from herder.server.access.oidc import Issuer

            self._issuer = Issuer(settings)
        self._tenant_header = (
            settings.tenant_header_name.strip().lower() if settings.trust_tenant_header else None
        )
        # These follow the flags, not the files: emptying a file must not open the gateway.
        self._checks_clients = bool(self._keys.tenants or settings.tenant_api_key_file)
        self._has_admins = bool(self._keys.admins or settings.control_plane_api_keys_file or self._issuer)
        self.origins = Origins(settings.cors_allowed_origins)

    def admit_client(self, http: Incoming, call: Call) -> None:
        """Sets the call's tenant and account, or raises. A key that nobody checked goes to workers."""
        headers = http.headers
        if self._checks_clients:
            if not (tenants := self._tenants(given := keys_of(http))):
                raise _unauthorized(given)
            call.tenant = tenants[0]
            call.account = f"auth:{call.tenant}" if call.tenant else "operator"
        else:
            # A page can send a form, or open a socket, with no preflight.
            if "origin" in headers and is_cross_site(http) and not self.origins.allow(http):
                raise _forbidden(
                    "A page of another site may call the gateway if --cors-allowed-origins has it"
                )
            call.account = f"ip:{http.connection.remote}"
            if not KEY_HEADERS.isdisjoint(headers):
                self._pass_on(keys_of(http), call)
        if (
            self._tenant_header
            and not call.tenant
            and (named := headers.get(self._tenant_header, "").strip())
        ):
            if len(named) > MAX_TENANT_CHARS or not named.isprintable():
                raise InvalidRequest(
                    f"{self._tenant_header} takes up to {MAX_TENANT_CHARS} printable characters"
                )
            call.tenant = call.account = f"header:{named}"

    async def admit_admin(self, http: Incoming, call: Call) -> None:
        """Sets the call's account, as far as it is known, or raises."""
        admin = await self._admin(http)
        call.account = admin.name
        if admin.role != "admin" and not (admin.role == "viewer" and http.method in READS):
            raise _forbidden(f"The role {admin.role} may not {http.method} an admin route")

    def audit(self, http: Incoming, call: Call, status: int) -> None:
        if self._settings.control_plane_audit_enabled and (http.method not in READS or status in (401, 403)):
            outcome = "denied" if status in (401, 403) else "success" if status < 400 else "failed"
            fields = {"principal": call.account, "method": http.method, "path": http.path[:200]}
            more = {"status": status, "outcome": outcome, "remote": http.remote, "request_id": call.id}
            audit_log.info("admin request", extra=fields | more)

    def _pass_on(self, given: list[str], call: Call) -> None:
        passed = call.headers.get("authorization") or (given and f"Bearer {given[0]}")
        if passed and not (self._has_admins and any(map(self._is_an_admin_s, given))):
            call.forwarded = {**call.forwarded, "authorization": passed}

    async def _admin(self, http: Incoming) -> Admin:
        given = keys_of(http)
        for key in given:
            if admin := self._keys.admins.get(digest(key)):
                return admin
        tenants = self._tenants(given)
        if OPERATOR in tenants and not self._has_admins:
            return Admin("operator", "admin")
        if tenants:
            raise _forbidden(f"{'A tenant' if tenants[0] else 'A client'}'s key does not open admin routes")
        if self._issuer and given and given[0].count(".") == 2:
            return await self._issuer.admin(given[0])
        if self._has_admins or self._settings.api_key:
            raise _unauthorized(given)
        if not is_local(http):
            raise _forbidden("With no admin key, admin routes answer only callers on the gateway's machine")
        if is_cross_site(http) or not names_this_machine(http):
            raise _forbidden(
                "With no admin key, admin routes answer only at localhost, and no other site's page"
            )
        return Admin("loopback", "admin")

    def _is_an_admin_s(self, key: str) -> bool:
        return digest(key) in self._keys.admins or (
            self._issuer is not None and self._issuer.is_named_in(key)
        )

    def _tenants(self, keys: list[str]) -> list[str]:
        return [tenant for key in keys if (tenant := self._keys.tenants.get(digest(key))) is not None]


def keys_of(http: Incoming) -> list[str]:
    headers = http.headers
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = [bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", "")]
    if offered := headers.get("sec-websocket-protocol"):
        keys += (name.partition(SOCKET_KEY)[2] for name in offered.split(","))
    return [key.strip() for key in keys if key.strip()]


def _unauthorized(given: list[str]) -> HerderError:
    message = "The API key is wrong" if given else "Send an API key, as 'Authorization: Bearer KEY'"
    return HerderError(message, status=401, code="invalid_api_key")


def _forbidden(message: str) -> HerderError:
    return HerderError(message, status=403, code="permission_denied")
