"""Where a URL that a request names may lead: to public addresses, and to those that the operator allows."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from herder.core.errors import SetupError

Address = IPv4Address | IPv6Address
Resolver = Callable[[str], Awaitable[Sequence[str]]]

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# What `is_global` lets through in some versions of Python, and Azure's platform address.
_RESERVED = tuple(
    map(
        ip_network,
        ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20"),
    )
)


class Blocked(Exception):
    """The message names no address, since what a name resolves to is the operator's business."""


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if carried := address.ipv4_mapped or address.sixtofour:
            return is_public(carried)
        if address in _NAT64:
            return is_public(IPv4Address(address.packed[-4:]))
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in each for each in _RESERVED)


def literal_address(host: str) -> Address | None:
    """Reads what the system would, such as `0x7f.1` and `2130706433`."""
    try:
        return ip_address(host)
    except ValueError:
        try:
            return IPv4Address(socket.inet_aton(host))
        except (OSError, ValueError):
            return None


async def system_resolver(host: str) -> Sequence[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(each[4][0]) for each in found]


class Guard:
    def __init__(self, allowed: Iterable[str] = (), resolver: Resolver = system_resolver) -> None:
        """Each of `allowed` is a host name, an address or a CIDR range."""
        self._resolver = resolver
        self._names: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in map(_plain, allowed):
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                if not entry or set(entry) & set("/:*@ "):
                    raise SetupError(f"{entry!r} is not a host name, an address or a CIDR range") from None
                self._names.add(entry)

    def permits(self, address: Address) -> bool:
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return is_public(address) or any(address in network for network in self._networks)

    async def addresses(self, host: str) -> list[str]:
        """Connect to these and never to the name, which may resolve differently next time.

        Raises `Blocked` unless all are permitted, and `OSError` for a name that does not resolve.
        """
        name = _plain(host)
        literal = literal_address(name)
        found = [literal] if literal is not None else list(map(ip_address, await self._resolver(host)))
        if name not in self._names and not all(map(self.permits, found)):
            raise Blocked("its address is not public")
        return list(dict.fromkeys(map(str, found)))


def _plain(host: str) -> str:
    return host.strip().lower().strip("[]").removesuffix(".")
