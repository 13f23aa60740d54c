"""Chooses a worker for each attempt."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from herder.core.cache_events import CacheBatch
from herder.core.call import Call
from herder.core.handoff import Role
from herder.core.metrics import Metrics
from herder.fleet.lease import Lease
from herder.fleet.worker import Worker
from herder.peers.bus import Bus, Channel
from herder.routing import affinity, filters
from herder.routing.attempt import Attempt
from herder.routing.booking import Booking
from herder.routing.cache import WorkerCache
from herder.routing.candidate import Candidate
from herder.routing.decision import Decision
from herder.routing.encoders import EncoderChoice
from herder.routing.explanation import Explanation
from herder.routing.fingerprint import Fingerprint
from herder.routing.history import History
from herder.routing.mirror import Mirror, Placed
from herder.routing.pins import Pins
from herder.routing.policies import Policies
from herder.routing.policy import Choice, Pin, Placement, Scorer
from herder.routing.pool import Pool
from herder.routing.query import Query
from herder.routing.route import Route
from herder.settings.routing import PolicyName, RoutingSettings
from herder.settings.split import SplitSettings

MAX_MODELS = 1024
LISTED_CANDIDATES = 16
NOBODY = Call(id="")


class Router:
    """A `FleetObserver`. Only `study` may be called off the event loop."""

    def __init__(
        self,
        settings: RoutingSettings,
        metrics: Metrics,
        clock: Callable[[], float] = time.monotonic,
        *,
        random: Random | None = None,
        bus: Bus | None = None,
        custom: Scorer | None = None,
    ) -> None:
        """`bus` is given where there may be peers. `custom` scores for the policy `plugin`."""
        split = settings if isinstance(settings, SplitSettings) else SplitSettings()
        random = random or Random()
        self._rules: dict[Role, PolicyName] = {
            "regular": settings.policy,
            "prefill": split.prefill_policy or settings.policy,
            "decode": split.decode_policy or settings.policy,
        }
        self.policy_names: dict[Role, str] = {**self._rules, "encode": split.encode_policy}
        self.encoders = EncoderChoice(split.encode_policy, random)
        self._settings = settings
        self._clock = clock
        self._policies = partial(Policies, settings, random, custom=custom)
        # Reports are what lifts an overload, and the gateway's settings say how often they come.
        self._not_overloaded = filters.not_overloaded(settings, getattr(settings, "load_monitor_interval", 1))
        self._history = History(settings.routing_history_size, metrics)
        self._candidates: dict[Worker, Candidate] = {}
        self._routes: dict[tuple[str, Role], Route] = {}
        self._by_url: dict[str, Candidate] = {}
        self._turn = 0
        self._mirror = Mirror(bus, self._book, clock) if bus else None
        if bus:
            pins = bus.channel("pins", tuple[str, Role, list[Pin]], self._adopt_pins)
            bus.on_join.append(lambda peer: self._hand_over_pins(pins, peer))
        self._branches = metrics.counter(
            "smg_cache_aware_policy_branch_total", "Decisions of cache_aware, by kind.", "branch"
        )

    def study(self, query: Query) -> None:
        """Hashes the prompt ahead of `lease`."""
        self._fingerprint(query)

    def lease(
        self, query: Query, candidates: Sequence[Worker], role: Role = "regular", prefills: bool = True
    ) -> Lease:
        """Unless the worker `prefills`, it is sent the prompt's blocks, and its hits explain nothing."""
        route = self._route(query.model, role, candidates)
        placement = self._placement(query, route)
        choice = self._choose(placement, route)
        chosen = choice.chosen
        self._turn = chosen.last_turn = self._turn + 1
        route.policy.record(placement, chosen)
        decision = Decision.of(placement, route.pool, choice, route.name)
        if not prefills:
            query.decode = decision
        elif role == "prefill":
            decision.decode = query.decode
        history = self._history if prefills else None
        if history and history.size:
            history.add(decision.request_id, placement.prompt, decision.deepest, decision)
        if route.name == "cache_aware" and prefills:
            matched = "tree_match" if chosen.cached >= placement.deepest else "spill"
            self._branches.add((matched if placement.deepest else "expected_wait_fallback",))
        streams = query.request.stream or not (placement.prompt.is_text or query.brief)
        attempt = Attempt(placement, chosen, decision, streams, history, self._clock)
        if mirror := self._mirror:
            attempt.mirror = mirror
            mirror.placed(
                attempt.booking, Placed.of(placement, chosen, role, prefills, streams, attempt.uncached)
            )
        return Lease(chosen.worker, attempt)

    def nearly_holding(self, query: Query, workers: Sequence[Worker], tokens: int) -> list[Worker]:
        """The decode workers that lack fewer than `tokens` of the prompt."""
        route = self._route(query.model, "decode", workers)
        placement = self._placement(query, route)
        enough = placement.prompt.length - tokens / placement.scale
        return [one.worker for one in route.pool.candidates if one.cached > enough]

    def recent(self, limit: int) -> list[Explanation]:
        """The latest decisions, newest first."""
        return [one.explain(self._clock(), LISTED_CANDIDATES) for one in self._history.latest(limit)]

    def explain(self, request_id: str) -> Explanation | None:
        """The request's latest attempt."""
        decision = self._history.find(request_id)
        return decision.explain(self._clock()) if decision else None

    def worker_joined(self, worker: Worker) -> None:
        self.worker_left(worker)
        candidate = Candidate(worker, WorkerCache(worker, self._settings.block_size))
        self._candidates[worker] = self._by_url[worker.url] = candidate
        self._share_memory()
        if self._mirror:
            self._mirror.worker_joined()

    def worker_left(self, worker: Worker) -> None:
        if (candidate := self._candidates.pop(worker, None)) is None:
            return
        if self._by_url.get(worker.url) is candidate:
            del self._by_url[worker.url]
        candidate.cache.forget()
        for route in self._routes.values():
            route.drop(candidate)
        self._share_memory()

    def cache_lost(self, worker: Worker) -> None:
        if candidate := self._candidates.get(worker):
            candidate.cache.forget()

    def cache_changed(self, worker: Worker, batch: CacheBatch) -> None:
        if candidate := self._candidates.get(worker):
            candidate.cache.apply(batch, self._clock())

    def _fingerprint(self, query: Query) -> Fingerprint:
        prompt = query.fingerprint
        if prompt is None or (query.ids is not None and query.ids is not prompt.ids):
            grain = self._settings.block_size
            prompt = Fingerprint(query.model, query.request, query.ids, grain, query.media, query.links)
            query.fingerprint = prompt
        return prompt

    def _placement(self, query: Query, route: Route) -> Placement:
        prompt, now = self._fingerprint(query), self._clock()
        scale = route.pace.tokens_per_word.value if prompt.is_text else 1.0
        return Placement(
            query.call, query.model, prompt, route.pace, scale, route.pool.look_up(prompt, now), now
        )

    def _book(self, placed: Placed) -> Booking | None:
        """A peer's placement."""
        chosen, now = self._by_url.get(placed.url), self._clock()
        if chosen is None or placed.grain != self._settings.block_size:
            return None
        route, prompt = self._route_of(placed.model, placed.role), placed.prompt()
        scale = route.pace.tokens_per_word.value if prompt.is_text else 1.0
        placement = Placement(
            NOBODY, placed.model, prompt, route.pace, scale, placed.deepest, now, placed.pin
        )
        chosen.read_report()
        chosen.cached = placed.cached
        self._turn = chosen.last_turn = self._turn + 1
        route.policy.record(placement, chosen)
        if placed.prefills and self._history.size:
            self._history.add(placed.request_id, prompt, placed.deepest, None)
        return Booking(placement, chosen, placed.uncached, placed.streams)

    def _hand_over_pins(self, channel: Channel[tuple[str, Role, list[Pin]]], peer: str) -> None:
        for (model, role), route in self._routes.items():
            if pins := route.pins.all():
                channel.send((model, role, pins), peer)

    def _adopt_pins(self, _: str, news: tuple[str, Role, list[Pin]]) -> None:
        model, role, theirs = news
        pins, now = self._route_of(model, role).pins, self._clock()
        for pin in theirs:
            pins.put(pin, now)

    def _route_of(self, model: str, role: Role) -> Route:
        route = self._routes.get((model, role))
        if route is None:
            if len(self._routes) >= MAX_MODELS:
                del self._routes[next(iter(self._routes))]
            name, pins = self._rules[role], Pins(self._settings.max_idle_secs)
            policy = self._policies(pins).build(name)
            route = self._routes[model, role] = Route(name, policy, pins)
        return route

    def _route(self, model: str, role: Role, workers: Sequence[Worker]) -> Route:
        route = self._routes.get((model, role)) or self._route_of(model, role)
        if workers is not route.pool.workers and workers != route.pool.workers:
            for worker in workers:
                if worker not in self._candidates:
                    self.worker_joined(worker)
            route.use(Pool(workers, [self._candidates[worker] for worker in workers]))
        return route

    def _choose(self, placement: Placement, route: Route) -> Choice:
        candidates = route.pool.candidates
        if route.name == "consistent_hashing" and (
            named := affinity.target(placement, candidates, route.roster)
        ):
            return Choice(named)
        return route.policy.choose(placement, self._not_overloaded(placement, candidates) or candidates)

    def _share_memory(self) -> None:
        for candidate in self._candidates.values():
            candidate.cache.limit = self._settings.max_tree_size // len(self._candidates)
