"""The operator's changes to the fleet, shared with peers."""

from msgspec import Struct

from herder.core.errors import HerderError
from herder.fleet.member import Member
from herder.fleet.registry import Fleet
from herder.fleet.spec import WorkerSpec
from herder.peers.peers import Peers


class Registration(Struct, omit_defaults=True):
    spec: WorkerSpec
    added: bool = False
    """If not, a flag or discovery lists the worker, and this only changes it where it is listed."""
    draining: bool = False
    removed: bool = False


class Registrations:
    def __init__(self, fleet: Fleet, peers: Peers) -> None:
        self._fleet = fleet
        self._started = peers.kinship.started
        self._table = peers.table("workers", Registration, self._changed)
        fleet.on_add.append(self._restore)
        fleet.on_remove.append(self._forget_if_undiscovered)

    async def share(self, member: Member, added: bool = False) -> None:
        """Returns once the peers within reach have made the same change."""
        url, spec = member.worker.url, member.worker.spec
        before = self._table.get(url)
        added |= before is not None and before.added and not before.removed
        if not member.leaving:
            self._table.put(url, Registration(spec, added, member.draining))
        else:
            self._table.put(url, None if added else Registration(WorkerSpec(url=url), removed=True))
            self._forget_split_worker(url)
        await self._table.settled()

    def _changed(self, url: str, registration: Registration | None, written: float) -> None:
        member = self._fleet.at(url)
        if registration is None or registration.removed:
            # As in a lone gateway, a restart brings back a worker that a flag lists.
            if member and written > self._started and (registration or not member.origin):
                self._fleet.remove(member)
        elif member:
            self._apply(member, registration)
        elif registration.added and not self._ranks_of(url):
            self._fleet.add(registration.spec)

    def _restore(self, member: Member) -> None:
        url = member.worker.url
        if not (registration := self._table.get(url)):
            return
        if not registration.removed:
            if registration.spec == member.worker.spec or not registration.added:
                self._apply(member, registration)
        elif member.worker.address.rank is not None:
            base = self._table.rows.get(url.rpartition("@")[0])
            if self._table.rows[url].written > (base.written if base else self._started) and member.split:
                self._fleet.remove(member)

    def _apply(self, member: Member, registration: Registration) -> None:
        try:
            self._fleet.replace(member, registration.spec)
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

    def _forget_split_worker(self, url: str) -> None:
        base = url.rpartition("@")[0]
        if base and self._table.get(base) and not self._ranks_of(base):
            self._table.put(base, None)

    def _ranks_of(self, url: str) -> list[Member]:
        members = self._fleet.members.values()
        return [
            one for one in members if one.split and not one.leaving and one.worker.url.startswith(f"{url}@")
        ]
