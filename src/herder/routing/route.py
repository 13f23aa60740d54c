"""What the router keeps for each model and role."""

from herder.routing.candidate import Candidate
from herder.routing.pace import Pace
from herder.routing.pins import Pins
from herder.routing.policy import Policy
from herder.routing.pool import Pool


class Route:
    def __init__(self, name: str, policy: Policy, pins: Pins) -> None:
        self.name = name
        self.policy = policy
        self.pins = pins
        self.pace = Pace()
        self.pool = Pool((), [])
        """The latest request's candidates, which are mostly the next one's too."""
        self.roster: list[Candidate] = []
        """Every worker that was a candidate and has not left, in the order of registration."""

    def use(self, pool: Pool) -> None:
        self.pool = pool
        known, following = set(self.roster), None
        for candidate in reversed(pool.candidates):
            if candidate not in known:
                self.roster.insert(self.roster.index(following) if following else len(self.roster), candidate)
            following = candidate

    def drop(self, candidate: Candidate) -> None:
        if candidate in self.roster:
            self.roster.remove(candidate)
            self.pool = Pool((), [])
