"""A simulated node of H100s, for trying the service and testing its clients without a GPU."""

import functools
import math
import random
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import anyio

from gpustat_svc.agent import conditions
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver import outages, table
from gpustat_svc.agent.driver.source import DriverEvent, Plan, Reading, SourceCallbacks
from gpustat_svc.model.devices import unreadable_gpu, was_read
from gpustat_svc.v1 import snapshot_pb2 as pb
from gpustat_svc.v1.finding_pb2 import Finding

MIB = 1 << 20
TOTAL_MIB, RESERVED_MIB = 81_559, 564
IDLE_WATTS, LIMIT_WATTS = 70.0, 700.0
BUSES = (0x18, 0x2A, 0x3A, 0x5D, 0x9A, 0xAB, 0xBA, 0xDB)  # Further GPUs are in further PCI domains.
FIRST_LOAD_PID = 5_000_000  # This is above Linux's highest PID, so no lease's owner can have it.


class _Job(NamedTuple):
    """A simulated process."""

    pid: int
    name: str
    user: str
    mib: int
    # Its load swings between these percentages, once in `period` seconds.
    low: int
    high: int
    period: float
    pod: str = ""  # Its namespace is named after its user.

    def load(self, seconds: float) -> float:
        swing = (1 + math.sin(2 * math.pi * seconds / self.period + self.pid)) / 2
        return self.low + (self.high - self.low) * swing


class Load(NamedTuple):
    """A steady use of one GPU, by a process that has no lease. Its times are Unix seconds."""

    used_bytes: int = 0
    utilization_percent: int = 0
    start_time: int = 0
    idle_since_time: int = 0  # This counts only while the utilization is zero.

    @property
    def is_running(self) -> bool:
        return bool(self.used_bytes or self.utilization_percent)


class SimulatedLayout(NamedTuple):
    """The GPUs of a simulated node. By default they are all healthy and idle."""

    gpu_count: int
    seed: str = ""  # Nodes with different seeds have different UUIDs.
    jobs: Mapping[int, Sequence[_Job]] = {}
    overheated_index: int | None = None
    mig_index: int | None = None

    def uuid(self, index: int) -> str:
        return _uuid("GPU", f"{self.seed}{index}")


_JOBS = {
    0: [_Job(41_210, "pt_main_thread", "training", 71_340, 78, 100, 23)],
    1: [_Job(41_211, "pt_main_thread", "training", 71_196, 76, 100, 23)],
    2: [_Job(38_455, "vllm", "serving", 60_812, 4, 92, 13)],
    3: [
        _Job(52_077, "tritonserver", "serving", 11_264, 2, 45, 7, "triton-0"),
        _Job(60_318, "python3", "notebooks", 5_930, 0, 0, 41, "jupyter-4"),
    ],
    6: [_Job(47_902, "python3", "batch", 38_420, 85, 100, 31)],
}
DEMO = SimulatedLayout(8, jobs=_JOBS, overheated_index=6, mig_index=7)  # For `serve --simulate`.
# Profile, GPU instance, size in MiB, and what runs there.
_MIG_DEVICES = (
    ("3g.40gb", 2, 40_192, _Job(55_140, "tritonserver", "serving", 22_480, 20, 70, 11)),
    ("2g.20gb", 3, 20_096, _Job(61_733, "python3", "notebooks", 3_116, 0, 25, 37)),
    ("1g.10gb", 9, 9_984, None),
)


class SimulatedSource:
    """A `Source` whose GPUs run jobs with changing loads, and fail when they are told to."""

    def __init__(self, callbacks: SourceCallbacks, layout: SimulatedLayout, clock: Clock) -> None:
        self._clock = clock
        self._callbacks = callbacks
        self._layout = layout
        self._lost: set[int] = set()
        self._loads: dict[int, Load] = {}
        self._start_time = clock.time_ns() // 10**9
        self.sampler_totals: dict[str, list[float]] = {}
        self._noise = random.Random(0)
        self._read_at = clock.monotonic()
        # The counters start above where an earlier server left them, or a restart would count as
        # a reset of the GPUs.
        self._joules = [LIMIT_WATTS * self._read_at + 1.0e7 * n for n in range(layout.gpu_count)]

    def sampler_costs(self) -> Mapping[str, float]:
        return {}

    def findings(self, _visible: Sequence[pb.Gpu]) -> list[Finding]:
        return []

    async def run(self) -> None:
        await anyio.sleep_forever()

    async def read(self, _plan: Plan) -> Reading:
        now, gpus = self._clock.monotonic(), []
        header = pb.Snapshot(simulated=True, driver_version="580.95.05", cuda_version="13.0")
        for index in range(self._layout.gpu_count):
            if index in self._lost:
                identity = index, self._layout.uuid(index)
                lost = unreadable_gpu(*identity, pb.MISSING_REASON_FAILED, conditions.GPU_LOST)
                gpus.append(lost)
                continue
            gpus.append(gpu := pb.Gpu(index=index))
            _fill_constants(gpu, self._layout)
            load = self._run_mig_jobs(gpu, now) if gpu.mig_enabled else self._run_jobs(gpu, now)
            used_bytes = sum(process.used_bytes for process in gpu.processes)
            _fill_memory(gpu.memory, TOTAL_MIB, RESERVED_MIB, used_bytes)
            self._fill_sensors(gpu, load, now - self._read_at)
        if len(self._lost) == self._layout.gpu_count:
            header.error.CopyFrom(outages.NO_GPU_READABLE)
        self._read_at = now
        times = dict.fromkeys(table.ALL, now)
        return Reading(header, gpus, {gpu.uuid: times for gpu in gpus if was_read(gpu)})

    def raise_xid(self, index: int, xid: int) -> None:
        times = self._clock.time_ns(), self._clock.monotonic()
        self._callbacks.on_event(DriverEvent(self._layout.uuid(index), xid, *times))

    def lose_gpu(self, index: int) -> None:
        self._lost.add(index)

    def restore_gpu(self, index: int) -> None:
        self._lost.discard(index)

    def set_load(self, index: int, load: Load) -> None:
        self._loads[index] = load

    def _run_jobs(self, gpu: pb.Gpu, now: float) -> float:
        """Add a GPU's processes and utilization, and return its load between 0 and 1."""
        for job in self._layout.jobs.get(gpu.index, ()):
            process = self._add_process(gpu, job, now, "")
            if job.high:
                process.sm_percent = round(
                    min(100, max(1, job.load(now) + self._noise.gauss(0, 2)))
                )
            else:  # This is a notebook that somebody left open.
                process.sm_percent = 0
                process.idle_since_time.seconds = process.start_time.seconds + 1800
        if (load := self._loads.get(gpu.index)) and load.is_running:
            _add_load(gpu, load)
        utilization = gpu.utilization
        utilization.gpu_percent = min(100, sum(process.sm_percent for process in gpu.processes))
        utilization.memory_percent = round(0.55 * utilization.gpu_percent)
        _fill_activity(gpu.activity, utilization.gpu_percent / 100)
        utilization.encoder_percent = utilization.decoder_percent = 0
        return utilization.gpu_percent / 100

    def _run_mig_jobs(self, gpu: pb.Gpu, now: float) -> float:
        """Add a GPU's MIG devices and their processes, and return its load between 0 and 1."""
        load = 0.0
        for profile, instance, mib, job in _MIG_DEVICES:
            device = gpu.mig_devices.add(uuid=_uuid("MIG", profile), profile=profile)
            device.gpu_instance_id, device.compute_instance_id = instance, 0
            used_bytes = self._add_process(gpu, job, now, device.uuid).used_bytes if job else 0
            _fill_memory(device.memory, mib, 0, used_bytes)
            _fill_activity(device.activity, job.load(now) / 100 if job else 0)
            load += job.load(now) / 100 * mib / TOTAL_MIB if job else 0
        for field in ("utilization", "processes.sm_percent", "activity"):  # As on a real MIG GPU.
            gpu.missing.add(field=field, reason=pb.MISSING_REASON_UNSUPPORTED)
        return load

    def _add_process(self, gpu: pb.Gpu, job: _Job, now: float, mig_uuid: str) -> pb.Process:
        process = gpu.processes.add(pid=job.pid, name=job.name, user=job.user, mig_uuid=mig_uuid)
        process.used_bytes = (job.mib + 64 * round(job.load(now) / 10)) * MIB
        process.start_time.seconds = self._start_time - 4 * (65_000 - job.pid)
        if job.pod:
            process.workload.pod_namespace, process.workload.pod_name = job.user, job.pod
        return process

    def _fill_sensors(self, gpu: pb.Gpu, load: float, elapsed: float) -> None:
        """Set the power, temperature and clocks that match a load between 0 and 1."""
        overheated = gpu.index == self._layout.overheated_index
        # The overheated GPU is throttled, so it is hotter but draws less power at the same load.
        added_watts, added_celsius = (390, 58) if overheated else (615, 39)
        watts = IDLE_WATTS + load * added_watts + self._noise.uniform(-3, 3)
        self._joules[gpu.index] += watts * elapsed
        gpu.power.draw_watts = round(watts, 2)
        gpu.power.limit_watts = gpu.power.management_limit_watts = LIMIT_WATTS
        gpu.power.energy_joules = round(self._joules[gpu.index], 3)
        gpu.thermal.gpu_celsius = round(31 + load * added_celsius)
        gpu.thermal.memory_celsius = gpu.thermal.gpu_celsius + 5
        gpu.clocks.memory_mhz = 2619
        if overheated:
            gpu.clocks.sm_mhz = 1200
            gpu.clocks.throttle_reasons.append("sw_thermal_slowdown")
        elif gpu.processes:
            gpu.clocks.sm_mhz = 1980
        else:
            gpu.clocks.sm_mhz = 345
            gpu.clocks.throttle_reasons.append("gpu_idle")


def _add_load(gpu: pb.Gpu, load: Load) -> None:
    process = gpu.processes.add(pid=FIRST_LOAD_PID + gpu.index, name="load", user="stranger")
    process.used_bytes, process.sm_percent = load.used_bytes, load.utilization_percent
    process.start_time.seconds = load.start_time
    if not load.utilization_percent:
        process.idle_since_time.seconds = load.idle_since_time


def _fill_constants(gpu: pb.Gpu, layout: SimulatedLayout) -> None:
    gpu.uuid = layout.uuid(gpu.index)
    gpu.name = "Simulated H100 80GB"
    domain, slot = divmod(gpu.index, len(BUSES))
    gpu.pci_bus_id = f"{domain:08X}:{BUSES[slot]:02X}:00.0"
    gpu.minor_number = gpu.index
    gpu.compute_capability = "9.0"
    gpu.compute_mode = pb.COMPUTE_MODE_DEFAULT
    gpu.mig_enabled = gpu.index == layout.mig_index
    gpu.errors.ecc_corrected_count = gpu.errors.ecc_uncorrected_count = 0
    gpu.errors.pcie_replay_count = 0
    gpu.errors.recovery_action, gpu.errors.repair_pending = 0, False
    rows = gpu.errors.remapped_rows
    rows.corrected_count = rows.uncorrected_count = 0
    gpu.pcie.generation, gpu.pcie.lane_count, gpu.clocks.performance_state = 5, 16, 0
    gpu.clocks.power_throttled_seconds = gpu.clocks.thermal_throttled_seconds = 0
    for counter in gpu.errors.DESCRIPTOR.fields:
        if counter.name.startswith(("lifetime_", "retired_", "nvlink_")):
            setattr(gpu.errors, counter.name, 0)
    _fill_topology(gpu, layout)
    rows.failed = rows.pending = gpu.vgpu_licensed = gpu.vgpu_license_required = False
    gpu.persistence_mode = True
    gpu.nvlink.sent_bytes = gpu.nvlink.received_bytes = 0
    absent = ("thermal.fan_percent", "errors.page_retirement_pending", "fabric", "unified_memory")
    for field in absent:
        gpu.missing.add(field=field, reason=pb.MISSING_REASON_UNSUPPORTED)


def _fill_topology(gpu: pb.Gpu, layout: SimulatedLayout) -> None:
    """Connect the GPUs in pairs by NVLink bridges, and in fours to each NUMA node."""
    gpu.topology.numa_node, gpu.nvlink_up_count = gpu.index // 4, 0
    for other in (index for index in range(layout.gpu_count) if index != gpu.index):
        kind = pb.LINK_KIND_NUMA_NODE if other // 4 == gpu.index // 4 else pb.LINK_KIND_SYSTEM
        if other // 2 == gpu.index // 2 and layout.mig_index not in (other, gpu.index):
            kind, gpu.nvlink_up_count = pb.LINK_KIND_NVLINK, 18
        gpu.topology.links.add(uuid=layout.uuid(other), kind=kind)


def _fill_activity(activity: pb.Activity, load: float) -> None:
    activity.graphics_percent = round(100 * load, 1)
    activity.sm_percent, activity.sm_occupancy_percent = round(88 * load, 1), round(35 * load, 1)
    activity.tensor_percent, activity.dram_percent = round(52 * load, 1), round(45 * load, 1)
    activity.pcie_sent_bytes_per_second = round(150 * MIB * load)
    activity.pcie_received_bytes_per_second = round(900 * MIB * load)
    activity.nvlink_sent_bytes_per_second = activity.nvlink_received_bytes_per_second = 0


def _fill_memory(memory: pb.Memory, total_mib: int, reserved_mib: int, used_bytes: int) -> None:
    memory.total_bytes = total_mib * MIB
    memory.reserved_bytes = reserved_mib * MIB
    memory.used_bytes = used_bytes
    memory.free_bytes = (total_mib - reserved_mib) * MIB - used_bytes


@functools.cache
def _uuid(kind: str, seed: str) -> str:
    return f"{kind}-{uuid.UUID(int=random.Random(kind + seed).getrandbits(128), version=4)}"
