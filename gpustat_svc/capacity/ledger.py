"""The accounts of one reading, and which of them a filter names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpustat_svc.capacity.account import Account
from gpustat_svc.capacity.demand import ParsedDemand
from gpustat_svc.model.devices import memory_groups, mig_query_failed
from gpustat_svc.sharing.attribution.owners import Attribution, Owner
from gpustat_svc.sharing.replicas.monitor import Placements
from gpustat_svc.telemetry.query import Query
from gpustat_svc.telemetry.selection import select
from gpustat_svc.v1.snapshot_pb2 import Gpu


class Candidate(NamedTuple):
    uuid: str
    account: Account
    passes: bool  # The filter's conditions hold.


class Ledger:
    def __init__(
        self,
        gpus: Sequence[Gpu],
        attributions: Mapping[int, Attribution],
        placements: Placements,
        placement_time_ns: int | None = None,
    ) -> None:
        self.gpus = gpus
        self._placement_time_ns = placement_time_ns
        self.accounts = [
            Account(gpu, devices, attributions, placements)
            for gpu in gpus
            for devices in memory_groups(gpu)
        ]
        self.by_uuid = {d.uuid: account for account in self.accounts for d in account.devices}
        self._wholes = {a.gpu.index: a for a in self.accounts if not a.is_mig}
        self._candidates: dict[tuple[Query, bool], list[Candidate]] = {}

    def candidates(self, demand: ParsedDemand) -> list[Candidate]:
        """The devices that it names. Where they may serve it, MIG devices stand for their GPU."""
        query, mig = demand.query, demand.allow_mig and demand.device_count == 1
        if (query, mig) not in self._candidates:
            passing = {uuid for uuid, _account in self._devices(query, mig)}
            named = self._devices(Query(query.devices), mig)
            self._candidates[query, mig] = [Candidate(u, a, u in passing) for u, a in named]
        return self._candidates[query, mig]

    @property
    def may_lack_devices(self) -> bool:
        """Some GPU has never told its UUID, or is not telling its MIG devices."""
        return any(not gpu.uuid or mig_query_failed(gpu) for gpu in self.gpus)

    def is_used_by(self, owner: Owner | None) -> bool:
        return owner is not None and any(account.is_used_by(owner) for account in self.accounts)

    def write_sharing(self) -> None:
        """Write each device's `sharing`."""
        for account in self.accounts:
            account.describe()
            if self._placement_time_ns:
                for device in account.devices:
                    device.sharing.placement_time.FromNanoseconds(self._placement_time_ns)

    def _devices(self, query: Query, mig: bool) -> Iterator[tuple[str, Account]]:
        for gpu in select(self.gpus, query):
            if mig and gpu.mig_devices:
                yield from ((d.uuid, self.by_uuid[d.uuid]) for d in gpu.mig_devices)
            else:  # By index: a GPU that has never been readable has no UUID.
                yield gpu.uuid, self._wholes[gpu.index]
