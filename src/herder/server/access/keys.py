"""The keys of clients and of admins, from flags and from files."""

import hashlib
from typing import Literal, NamedTuple, get_args

from herder.core.errors import SetupError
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

    def __init__(self, settings: AccessSettings, with_files: bool) -> None:
        self.tenants = {digest(settings.api_key): OPERATOR} if settings.api_key else {}
        self.admins: dict[bytes, Admin] = {}
        files = settings.tenant_api_key_file, settings.control_plane_api_keys_file
        tenant_file, admin_file = files if with_files else (None, None)
        for source, place, entry in key_entries("--tenant-api-key", settings.tenant_api_key, tenant_file):
            tenant, _, key = (part.strip() for part in entry.partition(":"))
            if not tenant or not key:
                raise SetupError(f"{source} takes TENANT:KEY, and {place} is not of that form")
            if (holder := self.tenants.get(digest(key))) is not None:
                other = "--api-key" if holder == OPERATOR else "an earlier entry"
                raise SetupError(f"{source}: {place} has the same key as {other}")
            self.tenants[digest(key)] = tenant
        flag = "--control-plane-api-keys"
        for source, place, entry in key_entries(flag, settings.control_plane_api_keys, admin_file):
            parts = [part.strip() for part in entry.split(":", 3)]
            if len(parts) < 4 or not all(parts) or (role := role_named(parts[2])) is None:
                form = f"ID:NAME:ROLE:KEY, with a role of {', '.join(ROLES)}"
                raise SetupError(f"{source} takes {form}, and {place} is not of that form")
            if digest(parts[3]) in self.admins or self.tenants.get(digest(parts[3])):
                raise SetupError(f"{source}: {place} has the same key as a tenant or an earlier entry")
            self.admins[digest(parts[3])] = Admin(f"key:{parts[0]} ({parts[1]})", role)


def role_named(name: str) -> AdminRole | None:
    return next((role for role in ROLES if role == name.strip().lower()), None)


def digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode("utf-8", "surrogateescape")).digest()
