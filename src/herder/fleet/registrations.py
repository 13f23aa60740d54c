"""The operator's changes to the fleet, shared with peers."""

from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import asdict, replace

from herder.core.errors import HerderError
from herder.fleet.member import Member
from herder.fleet.registry import Fleet
from herder.fleet.spec import WorkerSpec
from herder.peers.peers import Peers


class Registration(Struct, omit_defaults=True):
    spec: WorkerSpec
    listed: WorkerSpec | None = None
    """As a flag, discovery or a split into ranks gave it. Only what differs from this is the operator's."""
    draining: bool = False
    removed: bool = False

    @property
    def added(self) -> bool:
        """If not, this only changes the worker where it is listed."""
        return self.listed is None and not self.removed

    def over(self, own: WorkerSpec) -> WorkerSpec:
        if self.listed is None:
            return self.spec
        before = asdict(self.listed)
        return replace(own, **{key: now for key, now in asdict(self.spec).items() if now != before[key]})


class Registrations:
    """Each change returns once the peers within reach have made it too.

    Peers split a worker at their own times, so a rank follows the later of its own entry and the whole's.
    """

    def __init__(self, fleet: Fleet, peers: Peers) -> None:
        self._fleet = fleet
        self._started = peers.kinship.started
        self._listed: WeakKeyDictionary[Member, WorkerSpec] = WeakKeyDictionary()
        self._table = peers.table("workers", Registration, self._changed)
        fleet.on_add.append(self._restore)
        fleet.on_remove.append(self._forget_if_undiscovered)

    async def add(self, spec: WorkerSpec) -> Member:
        member = self._fleet.add(spec)
        registration = Registration(self._listed[member])
        self._apply(member, registration)  # Over whatever was said of an earlier worker at this address.
        await self._share(member.worker.url, registration)
        return member

    async def share(self, member: Member) -> None:
        """Its spec, and whether it is draining."""
        if not member.leaving:  # Its URL may be another worker's by now.
            url = member.worker.url
            listed = None if self._was_added(url) else self._listed[member]
            await self._share(url, Registration(member.worker.spec, listed, member.draining))

    async def remove(self, member: Member) -> None:
        if member.leaving:
            return
        url = member.worker.url
        self._fleet.remove(member)
        base = url.rpartition("@")[0]
        if member.split and self._table.get(base) and not self._ranks_of(base) and not self._fleet.at(base):
            self._table.put(base, None)
        gone = None if self._was_added(url) else Registration(WorkerSpec(url=url), removed=True)
        await self._share(url, gone)

    async def _share(self, url: str, registration: Registration | None) -> None:
        self._table.put(url, registration)
        self._change_ranks(url, registration, self._table.rows[url].written)
        await self._table.settled()

    def _was_added(self, url: str) -> bool:
        return (known := self._table.get(url)) is not None and known.added

    def _changed(self, url: str, registration: Registration | None, written: float) -> None:
        self._change_ranks(url, registration, written)
        member = self._fleet.at(url)
        if member is None:
            if registration and registration.added:
                self._fleet.add(registration.spec)
        elif member.split and self._whole_is_later(url, written):
            return
        elif registration and not registration.removed:
            self._apply(member, registration)
        else:
            self._remove_if_due(member, registration, written)

    def _change_ranks(self, url: str, registration: Registration | None, written: float) -> None:
        for rank in self._ranks_of(url):
            own = self._table.rows.get(rank.worker.url)
            if own and own.written > written:
                continue
            if registration and not registration.removed:
                spec = replace(registration.over(self._listed[rank]), url=rank.worker.url)
                self._listed[rank] = spec
                self._apply(rank, Registration(spec, spec, registration.draining))
            else:
                self._remove_if_due(rank, registration, written)

    def _remove_if_due(self, member: Member, registration: Registration | None, written: float) -> None:
        # As in a lone gateway, a restart brings back a worker that a flag lists.
        if written > self._started and (registration or not member.origin):
            self._fleet.remove(member)

    def _restore(self, member: Member) -> None:
        url = member.worker.url
        self._listed[member] = member.worker.spec
        if not (registration := self._table.get(url)):
            return
        written = self._table.rows[url].written
        if member.split and self._whole_is_later(url, written):
            return
        if not registration.removed:
            if registration.spec == member.worker.spec or not registration.added:
                self._apply(member, registration)
        elif member.split and (written > self._started or self._was_added(url.rpartition("@")[0])):
            self._fleet.remove(member)

    def _whole_is_later(self, rank_url: str, written: float) -> bool:
        whole = self._table.rows.get(rank_url.rpartition("@")[0])
        return whole is not None and bool(whole.value) and whole.written > written

    def _apply(self, member: Member, registration: Registration) -> None:
        try:
            self._fleet.replace(member, registration.over(self._listed[member]))
        except HerderError:  # It was deleted and added as another provider.
            if registration.added:
                self._fleet.remove(member)
                self._fleet.add(registration.spec)
        else:
            member.set_draining(registration.draining)

    def _forget_if_undiscovered(self, member: Member) -> None:
        """The next pod at this address is another worker."""
        if member.origin and (known := self._table.get(member.worker.url)) and not known.added:
            self._table.put(member.worker.url, None)

    def _ranks_of(self, url: str) -> list[Member]:
        members = self._fleet.members.values()
        return [
            one for one in members if one.split and not one.leaving and one.worker.url.startswith(f"{url}@")
        ]
