"""Ports for servers that start late, or stop and start again."""

import contextlib
import random

from herder.sim.sockets import reserve_port

PORTS = range(12_000, 19_000)
"""Below those that the kernel gives out, so that no other test gets one while its server is down."""
RESERVATIONS = contextlib.ExitStack()


def free_port(count=1):
    """The first of so many in a row, which stay reserved until this process ends."""
    for first in random.SystemRandom().sample(PORTS, 100):
        if all(reserve_port(port, RESERVATIONS) for port in range(first, first + count)):
            return first
    raise OSError("no port is free")
