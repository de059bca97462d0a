"""The pipeline's step that finds out which pods and Slurm jobs share each device."""

from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path

import anyio

from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.tenants.attribution.idleness import IdlenessTracker
from gpustat_svc.agent.tenants.attribution.owners import Attribution, Attributor, owners_of
from gpustat_svc.agent.tenants.attribution.processes import ProcessTable
from gpustat_svc.agent.tenants.replicas.config_files import SharingPaths
from gpustat_svc.agent.tenants.replicas.monitor import ReplicaMonitor
from gpustat_svc.v1.capacity_pb2 import ProcessRef
from gpustat_svc.v1.config_pb2 import GpuFiltering
from gpustat_svc.v1.snapshot_pb2 import Gpu, Process, Workload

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
        self._processes = ProcessTable(host_root, self.attributor, clock)
        self.idleness = IdlenessTracker(settings.interval)
        self._filtering = filtering
        self.attributions: Mapping[int, Attribution] = {}  # By PID, for the latest reading.
        self._started = False

    async def run(self, request_reading: Callable[[], None]) -> None:
        """Follow the replicas until cancelled, and ask for a reading whenever they change."""
        # The first reading waits for the replicas anyway, so a change before it needs no other.
        await self.replicas.run(lambda: request_reading() if self._started else None)

    @property
    def users(self) -> Mapping[int, str]:
        return self._processes.users

    async def look_up_processes(
        self, gpus: Sequence[Gpu], lease_uids: Set[int], *, simulated: bool
    ) -> None:
        """Fill in each process's name, user, times and workload, and look up `users`.

        This waits only briefly.
        """
        if not self._started:
            with anyio.move_on_after(STARTUP_TIMEOUT_SECONDS):
                await self.replicas.ready.wait()
            self._started = True
        if simulated:  # Simulated PIDs may belong to unrelated processes on this host.
            self.attributions = {p.pid: _given_attribution(p) for g in gpus for p in g.processes}
            await self._processes.fill((), lease_uids)
        else:
            self.attributions = await self._processes.fill(gpus, lease_uids)
        self.idleness.update(gpus, self._clock.time_ns() / 1e9)

    def set_gpus(self, gpus: Sequence[Gpu], all_gpus: Sequence[Gpu]) -> None:
        """Record a reading's visible GPUs, and all GPUs, so that a hidden one's pod is known."""
        self.replicas.set_gpus(gpus, all_gpus, self._filtering)

    async def identify_owner(
        self, process: ProcessRef | None, workload: Workload | None
    ) -> Attribution:
        """Return the owner of a lease, given what the request names. This can take any time."""
        if process and (attribution := await self.attributor.verify(process)):
            return attribution
        owners = owners_of(workload)[:1]
        if workload and workload.pod_uid and not workload.pod_name:
            workload = await self.attributor.with_pod_name(workload)
        return Attribution(owners, workload)


def _given_attribution(process: Process) -> Attribution:
    workload = process.workload if process.HasField("workload") else None
    return Attribution(owners_of(workload), workload, certain=True)
