"""One process's ties to the others."""

from herder.peers.bus import Bus
from herder.peers.limits import Limits


class Peers:
    def __init__(self) -> None:
        self.processes = Bus()
        """Reaches the other processes of this gateway."""
        self.everyone = self.processes
        """Reaches every process of every replica."""
        self.limits = Limits()
