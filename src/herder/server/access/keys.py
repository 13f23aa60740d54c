"""The keys of clients and of admins, from flags and from files."""

import hashlib
from functools import partial
from typing import Literal, NamedTuple, get_args

from herder.core.errors import SetupError
from herder.core.reloader import Reloader
from herder.settings.access import AccessSettings
from herder.settings.key_entries import key_entries

OPERATOR = ""
"""The tenant of `--api-key`, and of every caller where no key is set."""

AdminRole = Literal["admin", "viewer", "user"]
ROLES: tuple[AdminRole, ...] = get_args(AdminRole)
"""Strongest first."""


class Admin(NamedTuple):
    name: str
    role: AdminRole


class Keys:
    """By their digests: looking one up takes a time that says nothing about the right key.

    Either side of a mistyped entry may be a key, so messages name entries by number.
    """

    def __init__(self, settings: AccessSettings, reloader: Reloader) -> None:
        """Each file reloads alone, so that a typo in one does not keep a key of the other in force."""
        self._settings = settings
        self.admins: dict[bytes, Admin] = {}
        self.tenants = self._read_tenants(None)
        self.admins = self._read_admins(None)
        tenant_file, admin_file = settings.tenant_api_key_file, settings.control_plane_api_keys_file
        reloader.watch([tenant_file], partial(self._read_tenants, tenant_file), self._use_tenants)
        reloader.watch([admin_file], partial(self._read_admins, admin_file), self._use_admins)

    def _read_tenants(self, file: str | None) -> dict[bytes, str]:
        settings = self._settings
        tenants = {digest(settings.api_key): OPERATOR} if settings.api_key else {}
        for source, place, entry in key_entries("--tenant-api-key", settings.tenant_api_key, file):
            tenant, _, key = (part.strip() for part in entry.partition(":"))
            if not tenant or not key:
                raise SetupError(f"{source} takes TENANT:KEY, and {place} is not of that form")
            if (holder := tenants.get(digest(key))) is not None:
                other = "--api-key" if holder == OPERATOR else "an earlier entry"
                raise SetupError(f"{source}: {place} has the same key as {other}")
            if digest(key) in self.admins:
                raise SetupError(f"{source}: {place} has the same key as an admin")
            tenants[digest(key)] = tenant
        return tenants

    def _read_admins(self, file: str | None) -> dict[bytes, Admin]:
        admins: dict[bytes, Admin] = {}
        given = self._settings.control_plane_api_keys
        for source, place, entry in key_entries("--control-plane-api-keys", given, file):
            parts = [part.strip() for part in entry.split(":", 3)]
            if len(parts) < 4 or not all(parts) or (role := role_named(parts[2])) is None:
                form = f"ID:NAME:ROLE:KEY, with a role of {', '.join(ROLES)}"
                raise SetupError(f"{source} takes {form}, and {place} is not of that form")
            if digest(parts[3]) in admins or self.tenants.get(digest(parts[3])):
                raise SetupError(f"{source}: {place} has the same key as a tenant or an earlier entry")
            admins[digest(parts[3])] = Admin(f"key:{parts[0]} ({parts[1]})", role)
        return admins

    def _use_tenants(self, tenants: dict[bytes, str]) -> None:
        self.tenants = tenants

    def _use_admins(self, admins: dict[bytes, Admin]) -> None:
        self.admins = admins


def role_named(name: str) -> AdminRole | None:
    return next((role for role in ROLES if role == name.strip().lower()), None)


def digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode("utf-8", "surrogateescape")).digest()
