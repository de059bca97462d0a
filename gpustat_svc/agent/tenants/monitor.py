"""The pipeline's step that finds out which pods and Slurm jobs share each device."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import anyio

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.tenants.attribution.idleness import IdlenessTracker
from gpustat_svc.agent.tenants.attribution.names import ProcessNames
from gpustat_svc.agent.tenants.attribution.owners import Attribution, Attributor, Owner, owners_of
from gpustat_svc.agent.tenants.replicas.config_files import SharingPaths
from gpustat_svc.agent.tenants.replicas.monitor import ReplicaMonitor
from gpustat_svc.v1.capacity_pb2 import ProcessRef
from gpustat_svc.v1.config_pb2 import GpuFiltering
from gpustat_svc.v1.snapshot_pb2 import Gpu, Workload

# How long the first reading waits for the kubelet, so that it does not show held GPUs as idle.
STARTUP_TIMEOUT_SECONDS = 3.0


class Tenants:
    """Combines what /proc says about processes with what the kubelet says about replicas."""

    def __init__(self, settings: NodeSettings, filtering: GpuFiltering, clock: Clock) -> None:
        self._clock = clock
        host_root = settings.host_root or Path("/")
        paths = SharingPaths(
            host_root,
            settings.kubelet_socket,
            settings.device_plugin_config,
            settings.device_plugin_config_key or "",
            settings.node_labels,
        )
        self.replicas = ReplicaMonitor(paths, settings.ignore_pod, clock)
        self.attributor = Attributor(host_root)
        self._names = ProcessNames(host_root)
        self._idleness = IdlenessTracker(settings.interval)
        self._filtering = filtering
        self.attributions: Mapping[int, Attribution] = {}  # By PID, for the latest reading.
        self._started = False

    async def run(self, request_reading: Callable[[], None]) -> None:
        """Follow the replicas until cancelled, and ask for a reading whenever they change."""
        # The first reading waits for the replicas anyway, so a change before it needs no other.
        await self.replicas.run(lambda: request_reading() if self._started else None)

    async def look_up_processes(self, gpus: Sequence[Gpu], *, simulated: bool) -> None:
        """Fill in each process's name, user, times and workload. This waits only briefly."""
        if not self._started:
            with anyio.move_on_after(STARTUP_TIMEOUT_SECONDS):
                await self.replicas.ready.wait()
            self._started = True
        processes = [process for gpu in gpus for process in gpu.processes]
        if not simulated:  # Simulated PIDs may belong to unrelated processes on this host.
            await self._names.fill(gpus)
        self._idleness.update(gpus, self._clock.time_ns() / 1e9)
        if simulated:
            workloads = {p.pid: p.workload if p.HasField("workload") else None for p in processes}
            self.attributions = {
                pid: Attribution(owners_of(workload), workload, certain=True)
                for pid, workload in workloads.items()
            }
            return
        self.attributions = await self.attributor.cache.get({p.pid for p in processes})
        for process in processes:
            if workload := self.attributions[process.pid].workload:
                process.workload.CopyFrom(workload)

    def set_gpus(self, gpus: Sequence[Gpu], all_gpus: Sequence[Gpu]) -> None:
        """Record a reading's visible GPUs, and all GPUs, so that a hidden one's pod is known."""
        self.replicas.set_gpus(gpus, all_gpus, self._filtering)

    async def identify_owner(
        self, process: ProcessRef | None, workload: Workload | None
    ) -> tuple[Owner | None, Workload | None]:
        """Return the owner of a lease and its workload, given what the request names."""
        if process and (attribution := await self.attributor.verify(process)):
            return attribution.owners[0], attribution.workload
        owner = next(iter(owners_of(workload)), None)
        if workload and workload.pod_uid and not workload.pod_name:
            return owner, await self.attributor.with_pod_name(workload)
        return owner, workload
