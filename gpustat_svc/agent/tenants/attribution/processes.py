"""Adds what the host's /proc says about each GPU process: its name, user, start and owners."""

import functools
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from gpustat_svc._base import proc
from gpustat_svc._base.threads import JobThread
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.tenants.attribution import names
from gpustat_svc.agent.tenants.attribution.lookup_cache import LookupCache
from gpustat_svc.agent.tenants.attribution.owners import Attribution, Attributor, ancestry
from gpustat_svc.v1 import snapshot_pb2 as pb

# PIDs are reused, processes rename themselves, and orphans get new parents. All that shows in
# their `stat` files, which are read this often.
CHECK_INTERVAL_SECONDS = 5.0
# A change of user or cgroup does not show there, but is rare.
REREAD_AFTER_SECONDS = 60.0


class _Facts(NamedTuple):
    """All that is known about one process."""

    names: names.ProcessNames
    attribution: Attribution = Attribution()
    stamp: object = None  # It differs whenever the `stat` of the process or an ancestor matters.
    read_at: float = 0.0


_PENDING = _Facts(
    names.ProcessNames(missing_reason=pb.MISSING_REASON_TIMED_OUT), Attribution(is_pending=True)
)


class ProcessTable:
    """Reads everything about a process when it appears, and then only checks it for changes."""

    def __init__(self, host_root: Path, attributor: Attributor, clock: Clock) -> None:
        self.users: Mapping[int, str] = {}  # The names that the last `fill` has found, by UID.
        self._host_root = host_root
        self._attributor = attributor
        self._clock = clock
        self._known: dict[int, _Facts] = {}  # Only the lookups' thread uses this.
        self._processes = LookupCache(attributor.thread, self._look_up, CHECK_INTERVAL_SECONDS)
        # A user lookup can hang on a directory server, so it shares its thread with nothing.
        user_names = functools.partial(names.user_names, host_root)
        self._users = LookupCache(JobThread("users"), user_names, REREAD_AFTER_SECONDS)

    async def fill(self, gpus: Sequence[pb.Gpu], other_uids: Set[int]) -> Mapping[int, Attribution]:
        """Fill in each process, or list its fields as missing. Returns the attributions by PID."""
        pids, now = {p.pid for gpu in gpus for p in gpu.processes}, self._clock.monotonic()
        found = dict.fromkeys(pids, _PENDING) | dict(await self._processes.get(pids, now))
        uids = {facts.names.uid for facts in found.values() if not facts.names.missing_reason}
        self.users = await self._users.get(uids | other_uids, now)
        for gpu in gpus:
            _fill_gpu(gpu, found, self.users)
        return {pid: facts.attribution for pid, facts in found.items()}

    def _look_up(self, pids: Collection[int]) -> dict[int, _Facts]:
        directory, now = self._host_root / "proc", self._clock.monotonic()
        # Ancestors are shared, so each `stat` is read only once.
        stat = functools.cache(functools.partial(proc.process_stat, directory=directory))
        stamps = {pid: ((own := stat(pid)) and own.name, *ancestry(pid, stat)) for pid in pids}
        self._known = {
            pid: facts
            for pid, facts in self._known.items()
            if facts.stamp == stamps.get(pid)
            and now - facts.read_at < REREAD_AFTER_SECONDS
            and not facts.attribution.lacks_pod_name
        }
        if changed := [pid for pid in pids if pid not in self._known]:
            boot_time = proc.boot_time(directory)
            for pid, attribution in self._attributor.look_up(changed, stat).items():
                found = names.read(directory, pid, stat(pid), boot_time)
                self._known[pid] = _Facts(found, attribution, stamps[pid], now)
        return dict(self._known)


def _fill_gpu(gpu: pb.Gpu, found: Mapping[int, _Facts], users: Mapping[int, str]) -> None:
    reason, lacks_start_time = None, False
    for process in gpu.processes:
        facts = found[process.pid]
        name, uid, start_time, missing_reason = facts.names
        if missing_reason or uid not in users:
            reason = missing_reason or pb.MISSING_REASON_TIMED_OUT
        else:
            process.name, process.user = name, users[uid]
        if start_time is None:
            lacks_start_time = True
        else:
            process.start_time.seconds = start_time
        if facts.attribution.workload:
            process.workload.CopyFrom(facts.attribution.workload)
    if reason:
        gpu.missing.add(field="processes.name", reason=reason)
        gpu.missing.add(field="processes.user", reason=reason)
    if lacks_start_time:
        gpu.missing.add(field="processes.start_time", reason=reason or pb.MISSING_REASON_FAILED)
