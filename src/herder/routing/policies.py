"""The policies that `--policy` names."""

from collections.abc import Callable
from random import Random

from herder.routing import filters, scorers
from herder.routing.affinity import CLIENT_HEADERS, Sticky, first_header
from herder.routing.buckets import Buckets
from herder.routing.cost import CacheCost
from herder.routing.pins import Pins
from herder.routing.policy import Placement, Policy, Rule, Scorer
from herder.settings.routing import AssignmentMode, PolicyName, RoutingSettings


class Policies:
    """One method for each policy name."""

    def __init__(self, settings: RoutingSettings, random: Random, pins: Pins, custom: Scorer | None) -> None:
        self._custom = custom
        self._pins = pins
        self._settings = settings
        self._random = random
        self._key_headers = tuple(name.strip().lower() for name in settings.routing_key_headers)

    def build(self, name: PolicyName) -> Policy:
        make: Callable[[], Policy] = getattr(self, name)
        if self._settings.routing_key_override and name != "manual":
            return self._sticky(self._settings.assignment_mode or "delegate", make())
        return make()

    def cache_aware(self) -> Policy:
        cost, settings = CacheCost(), self._settings
        spill = filters.uncrowded(settings.balance_rel_threshold, settings.balance_abs_threshold)
        return Rule(spill, scorer=cost.score, recorder=cost.record)

    def round_robin(self) -> Policy:
        return Rule(scorer=scorers.turn)

    def random(self) -> Policy:
        return Rule(scorer=scorers.chance(self._random))

    def passthrough(self) -> Policy:
        return Rule(filters.first, scorer=scorers.in_flight)

    def power_of_two(self) -> Policy:
        metrics = {
            "expected_wait": scorers.expected_wait(self._settings),
            "requests": scorers.requests,
            "least_requests": scorers.in_flight,
        }
        return Rule(filters.sample(2, self._random), scorer=metrics[self._settings.power_of_two_load_metric])

    def least_load(self) -> Policy:
        short_queue = filters.short_queue(self._settings.least_load_max_waiting_requests)
        return Rule(short_queue, scorer=scorers.expected_wait(self._settings))

    def prefix_hash(self) -> Policy:
        settings = self._settings

        def head(placement: Placement) -> bytes:
            return placement.prompt.ids[: settings.prefix_token_count].tobytes()

        spill = filters.uncrowded(
            settings.prefix_hash_load_factor, settings.prefix_hash_balance_abs_threshold
        )
        return Rule(spill, scorer=scorers.rendezvous(head, otherwise=scorers.in_flight))

    def consistent_hashing(self) -> Policy:
        headers = (*self._key_headers, *CLIENT_HEADERS)

        def key(placement: Placement) -> bytes:
            return (first_header(placement, headers) or "").encode("utf-8", "surrogatepass")

        return Rule(scorer=scorers.rendezvous(key, otherwise=scorers.chance(self._random)))

    def manual(self) -> Policy:
        mode = self._settings.assignment_mode or "random"
        return self._sticky(mode, self.random() if mode == "random" else Rule(scorer=scorers.in_flight))

    def bucket(self) -> Policy:
        buckets = Buckets(self._settings)
        return Rule(buckets.owners, scorer=buckets.recent_tokens, recorder=buckets.record)

    def plugin(self) -> Policy:
        assert self._custom
        return Rule(scorer=self._custom)

    def _sticky(self, mode: AssignmentMode, policy: Policy) -> Policy:
        assign = {
            "random": self.random(),
            "min_load": Rule(scorer=scorers.in_flight),
            "min_group": None,
            "delegate": policy,
        }
        return Sticky(self._key_headers, self._pins, assign[mode], policy)
