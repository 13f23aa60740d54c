"""Where other workers reach this one, and which of them it may call."""

import ipaddress
import socket
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from herder.core.errors import SetupError
from herder.core.handoff import Rendezvous
from herder.settings.worker import RoleSettings

T = TypeVar("T")


class Addresses:
    def __init__(self, settings: RoleSettings, url: str) -> None:
        listening = urlsplit(url)
        self._port = listening.port
        found = socket.getaddrinfo(listening.hostname, self._port, type=socket.SOCK_STREAM)
        self.bound = ipaddress.ip_address(found[0][4][0])
        host = settings.handoff_host
        self._host = _parse("--handoff-host", host, ipaddress.ip_address) if host else self.bound
        self._peers = [
            _parse("--handoff-peers", each, lambda text: ipaddress.ip_network(text, strict=False))
            for each in settings.handoff_peers
        ]

    def rendezvous(self, room: int, caller: str) -> Rendezvous:
        """`caller` is the gateway as gRPC names it, such as `ipv4:10.0.0.1:40000`."""
        return Rendezvous(_facing(caller) if self._host.is_unspecified else str(self._host), self._port, room)

    def allows(self, host: str) -> bool:
        """A request names the host, so without this any caller could make the worker dial anywhere."""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        address = getattr(address, "ipv4_mapped", None) or address
        if self._peers:
            return any(address in network for network in self._peers)
        if self.bound.is_loopback:
            return address.is_loopback
        return not (address.is_link_local or address.is_multicast or address.is_unspecified)


def _parse(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text.strip().strip("[]"))
    except ValueError as error:
        raise SetupError(f"{flag}: {error}") from None


def _facing(caller: str) -> str:
    """Connecting a datagram socket sends nothing, and only looks up the route."""
    kind, _, authority = unquote(caller).partition(":")
    host, _, port = authority.rpartition(":")
    with socket.socket(socket.AF_INET6 if kind == "ipv6" else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host.strip("[]"), int(port)))
        return str(probe.getsockname()[0])
