"""The accounts of all visible devices at one reading."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpustat_svc.agent.leases.account import Account, Reservation
from gpustat_svc.agent.leases.demand import ParsedDemand
from gpustat_svc.agent.leases.listing import MAX_LISTED_LEASE_BYTES
from gpustat_svc.agent.leases.platform import DEFAULT_PLATFORM, Platform
from gpustat_svc.agent.snapshots.query import Query
from gpustat_svc.agent.snapshots.selection import select
from gpustat_svc.agent.tenants.attribution.owners import Attribution
from gpustat_svc.agent.tenants.replicas.monitor import Placements
from gpustat_svc.model.devices import is_mig_parent, memory_groups, mig_query_failed
from gpustat_svc.v1.snapshot_pb2 import Gpu


class Candidate(NamedTuple):
    """A device that a demand's selectors name."""

    uuid: str
    account: Account
    passes_filter: bool  # It also meets the filter's conditions, such as `min_free_bytes`.


class Ledger:
    """One `Account` for each GPU and each MIG GPU instance. `attributions` is by PID."""

    def __init__(
        self,
        gpus: Sequence[Gpu],
        attributions: Mapping[int, Attribution],
        placements: Placements,
        placement_time_ns: int | None = None,
        platform: Platform = DEFAULT_PLATFORM,
    ) -> None:
        self.gpus = gpus
        self.accounts = [
            Account(gpu, devices, attributions, placements, platform)
            for gpu in gpus
            for devices in memory_groups(gpu)
        ]
        self.by_uuid = {d.uuid: account for account in self.accounts for d in account.devices}
        self._by_gpu_index = {a.gpu.index: a for a in self.accounts if not a.is_mig}
        self._mig_accounts: dict[str, list[Account]] = {}  # By the UUID of their GPU.
        for account in (account for account in self.accounts if account.is_mig):
            self._mig_accounts.setdefault(account.gpu.uuid, []).append(account)
        self._placement_time_ns = placement_time_ns
        self._candidates: dict[tuple[Query, bool], list[Candidate]] = {}

    def add_lease(
        self, reservation: Reservation, uuids: Sequence[str], gpu_uuids: Sequence[str]
    ) -> None:
        """Charge a lease to its devices. `gpu_uuids` has the GPU that each was part of."""
        for uuid, gpu_uuid in zip(uuids, gpu_uuids, strict=True):
            if account := self.by_uuid.get(uuid):
                account.add_lease(reservation, uuid)
            # If MIG has been turned on or off since the grant, other devices have the same memory.
            overlapping = self._mig_accounts.get(uuid, [])
            if not account and (gpu := self.by_uuid.get(gpu_uuid)) and not is_mig_parent(gpu.gpu):
                overlapping = [gpu]
            for other in overlapping:
                whole = Reservation(None, reservation.holder, start_time=reservation.start_time)
                other.add_lease(whole, other.devices[0].uuid)

    def candidates(self, demand: ParsedDemand) -> list[Candidate]:
        """Return the devices that a demand names. If it allows MIG, they replace their parent."""
        query, mig = demand.query, demand.allow_mig and demand.device_count == 1
        if (query, mig) not in self._candidates:
            passing = {uuid for uuid, _account in self._devices(query, mig)}
            named = self._devices(Query(query.devices), mig)
            self._candidates[query, mig] = [Candidate(u, a, u in passing) for u, a in named]
        return self._candidates[query, mig]

    @property
    def may_lack_devices(self) -> bool:
        """Whether some GPU's UUID or MIG devices could not be read, so `by_uuid` is incomplete."""
        return any(not gpu.uuid or mig_query_failed(gpu) for gpu in self.gpus)

    def write_sharing(self) -> None:
        """Set the `sharing` field of every device."""
        share = MAX_LISTED_LEASE_BYTES // max(1, sum(bool(a.leases) for a in self.accounts))
        for account in self.accounts:
            account.write_sharing(self._placement_time_ns, share)

    def _devices(self, query: Query, mig: bool) -> Iterator[tuple[str, Account]]:
        for gpu in select(self.gpus, query):
            if mig and gpu.mig_devices:
                yield from ((d.uuid, self.by_uuid[d.uuid]) for d in gpu.mig_devices)
            else:  # This goes by index, because a GPU that has never been read has no UUID.
                yield gpu.uuid, self._by_gpu_index[gpu.index]
