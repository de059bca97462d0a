"""Describes the machine that the double imitates. An `Error` as a value makes its call fail."""

import itertools
import os
import shutil
import uuid
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum

from tests.double import library

MIB, GIB = 1 << 20, 1 << 30
NO_INSTANCE = 0xFFFFFFFF
# Above Linux's highest PID, so that no real process has one of these.
FIRST_PID = 5_000_000
COUNTER_FIELDS = (5, 6, 29, 30, 38, 45, 52, 59, 74, 75)
# A value for each GPM metric that the product reads.
BUSY_GPM = {1: 90, 2: 80, 3: 30, 5: 50.5, 10: 40, 20: 100, 21: 200, 60: 3000, 61: 4000}
# The published times of calls, in milliseconds. See docs/performance.md.
LATENCIES = {
    **{f"{kind}Processes": 4.491 for kind in ("Compute", "Graphics", "MPSCompute")},
    "ProcessUtilization": 8.5,
    "TotalEnergyConsumption": 2.55,
    "FanSpeed": 0.137,
    "MemoryInfo_v2": 0.0116,
    "UtilizationRates": 0.0025,
}
NVLINK = "NVLink"
BOOT_TIME = 1_700_000_000


class Error(IntEnum):
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    LIB_RM_VERSION_MISMATCH = 18
    UNKNOWN = 999


class EventType(IntEnum):
    XID = 0x8
    GPU_UNAVAILABLE = 0x4000
    RECOVERY_ACTION = 0x8000


def memory(total=80 * GIB, reserved=512 * MIB, used=0):
    return (total, reserved, used, total - reserved - used)


def uuid_of(number, kind="GPU"):
    return f"{kind}-{0xA0 + number:02x}c0ffee-0000-4000-8000-{number:012x}"


@dataclass
class Process:
    pid: int
    used: int = GIB
    lists: tuple = ("Compute",)
    sm_percent: int | None = None


@dataclass
class Mig:
    uuid: str
    instance: tuple = (1, 0)
    name: object = "NVIDIA H100 80GB HBM3 MIG 1g.10gb"
    memory: object = memory(10 * GIB, 0)
    processes: list = field(default_factory=list)
    gpm: object = None

    def rows(self):
        yield from {
            "UUID": self.uuid,
            "Name": self.name,
            "GpuInstanceId": self.instance[0],
            "ComputeInstanceId": self.instance[1],
            "MemoryInfo": self.memory,
            "MemoryInfo_v2": self.memory,
        }.items()
        yield from _lists([(process, self.instance) for process in self.processes])


@dataclass
class Gpu:
    uuid: str
    name: object = "NVIDIA H100 80GB HBM3"
    pci_bus_id: object = "00000000:18:00.0"
    minor_number: object = 0
    compute_capability: object = (9, 0)
    memory: object = memory()
    memory_v2: Error | None = None  # Set where only the older call works.
    utilization: object = (40, 20)
    encoder: object = (0, 0)
    decoder: object = (0, 0)
    milliwatts: object = 250_000
    limit_milliwatts: object = 700_000
    millijoules: object = 9_000_000
    celsius: object = 50
    memory_celsius: object = 55
    fan: object = Error.NOT_SUPPORTED
    sm_mhz: object = 1980
    memory_mhz: object = 2619
    throttle_mask: object = 0
    ecc_corrected: object = 0
    ecc_uncorrected: object = 0
    remapped_rows: object = (0, 0, 0, 0)  # Corrected, uncorrected, pending, failed.
    pcie_replays: object = 0
    nvlink_kib: object = (0, 0)  # In each direction: a count, and its growth each second.
    licences: object = ()  # Whether each vGPU feature is licensed.
    recovery_action: object = 0
    page_retirement_pending: object = 0
    repairs_pending: object = (0, 0)  # Of a memory channel, and of a TPC.
    fabric: object = (3, 0, 0x1AA, 1)  # State, status, health mask, health summary.
    nvlinks: object = (1,) * 18  # The state of each: 0 is down, 1 active and 2 asleep.
    nvlink_field: Error | None = None  # Set where only the older call works.
    counters: dict = field(default_factory=dict)  # By NVML's field ID. The default is 0.
    performance_state: object = 0
    pcie_generation: object = 5
    pcie_lanes: object = 16
    numa_nodes: object = (0,)
    own_numa_node: object = Error.NOT_SUPPORTED  # Set where the GPU's memory is a NUMA node.
    gpm: object = None  # The value of each GPM metric by its ID, or None without GPM.
    compute_mode: object = 0
    persistence_mode: object = 1
    event_types: object = 0xFFFF
    processes: list = field(default_factory=list)
    mig_mode: object = (0, 0)
    mig_slots: dict = field(default_factory=dict)

    def enable_mig(self, slots):
        self.mig_mode, self.mig_slots = (1, 1), slots
        self.utilization = self.encoder = self.decoder = Error.NOT_SUPPORTED

    def rows(self):
        yield from {
            "Handle": "",
            "UUID": self.uuid,
            "Name": self.name,
            "PciInfo": self.pci_bus_id,
            "MinorNumber": self.minor_number,
            "CudaComputeCapability": self.compute_capability,
            "MemoryInfo": self.memory,
            "MemoryInfo_v2": self.memory_v2 or self.memory,
            "UtilizationRates": self.utilization,
            "EncoderUtilization": self.encoder,
            "DecoderUtilization": self.decoder,
            "PowerUsage": self.milliwatts,
            "EnforcedPowerLimit": self.limit_milliwatts,
            "PowerManagementLimit": self.limit_milliwatts,
            "TotalEnergyConsumption": self.millijoules,
            "Temperature/0": self.celsius,
            "Field/82": self.memory_celsius,
            "FanSpeed": self.fan,
            "ClockInfo/1": self.sm_mhz,
            "ClockInfo/2": self.memory_mhz,
            "CurrentClocksEventReasons": self.throttle_mask,
            "CurrentClocksThrottleReasons": self.throttle_mask,
            "TotalEccErrors/0": self.ecc_corrected,
            "TotalEccErrors/1": self.ecc_uncorrected,
            "RemappedRows": self.remapped_rows,
            "PcieReplayCounter": self.pcie_replays,
            "Field/138": self.nvlink_kib,
            "Field/139": self.nvlink_kib,
            "GridLicensableFeatures": self.licences,
            "Field/230": self.recovery_action,
            "RetiredPagesPendingStatus": self.page_retirement_pending,
            "RepairStatus": self.repairs_pending,
            "GpuFabricInfo": self.fabric,
            "Field/91": self.nvlinks if isinstance(self.nvlinks, Error) else len(self.nvlinks),
            "Field/165": self.nvlink_field or self.nvlinks,
            "NvLinkState": self.nvlinks,
            **{f"Field/{id_}": self.counters.get(id_, 0) for id_ in COUNTER_FIELDS},
            "PerformanceState": self.performance_state,
            "CurrPcieLinkGeneration": self.pcie_generation,
            "CurrPcieLinkWidth": self.pcie_lanes,
            "MemoryAffinity": self.numa_nodes,
            "NumaNodeId": self.own_numa_node,
            "GpmSupport": int(self.gpm is not None),
            "GpmSample": _gpm(self.gpm),
            **{f"GpmSample/{mig.instance[0]}": _gpm(mig.gpm) for mig in self.mig_slots.values()},
            "ComputeMode": self.compute_mode,
            "PersistenceMode": self.persistence_mode,
            "SupportedEventTypes": self.event_types,
            "MigMode": self.mig_mode,
            "MaxMigDeviceCount": 7,
        }.items()
        for slot in range(7):
            device = self.mig_slots.get(slot)
            yield f"MigDevice/{slot}", device.uuid if device else Error.NOT_FOUND
        placed = [(process, (NO_INSTANCE, NO_INSTANCE)) for process in self.processes]
        placed += [(p, mig.instance) for mig in self.mig_slots.values() for p in mig.processes]
        yield from _lists(placed)
        if not self.mig_slots:
            busy = [(p.pid, p.sm_percent) for p in self.processes if p.sm_percent is not None]
            yield "ProcessUtilization", tuple(itertools.chain(*busy))


def _gpm(metrics):
    if isinstance(metrics, dict):
        return "".join(f" {id_}:{value}" for id_, value in metrics.items())
    return metrics or Error.NOT_SUPPORTED


def _lists(placed):
    for kind in ("Compute", "Graphics", "MPSCompute"):
        entries = [(p.pid, p.used, *instance) for p, instance in placed if kind in p.lists]
        yield f"{kind}Processes", tuple(itertools.chain(*entries))


def numbered_gpu(number):
    bus = f"00000000:{0x18 + number:02X}:00.0"
    return Gpu(uuid_of(number), pci_bus_id=bus, minor_number=number)


class Machine:
    """A node's GPUs and files, kept in `directory`. The double sees changes after `save`."""

    def __init__(self, directory, gpu_count=4):
        self.directory = directory
        self.state_dir = directory / "state"
        self.gpus = [numbered_gpu(number) for number in range(gpu_count)]
        # For two indices, this gives NVLINK, an nvmlGpuTopologyLevel_t, or an Error.
        self.link_between = lambda _first, _second: NVLINK
        self.driver_version = "580.95.05"
        self.cuda_version = 13000
        self._faults = {}
        self._saves = itertools.count(1)
        self._library = directory / "double" / library.SONAME
        self._library.parent.mkdir(parents=True)
        (directory / "xids").touch()
        self.install()

    @property
    def environment(self):
        return {
            "NVML_DOUBLE": str(self.directory),
            "LD_LIBRARY_PATH": str(self._library.parent),
            "STATE_DIRECTORY": str(self.state_dir),
        }

    def install(self, **variant):
        self._library.unlink(missing_ok=True)
        self._library.symlink_to(library.build(**variant))

    def uninstall(self):
        """Replace the library by an empty file, which hides any real driver on this machine."""
        self._library.unlink()
        self._library.touch()

    def add_process(self, gpu, name="python3", uid=1000, cgroup=None, started=BOOT_TIME, **details):
        """Run a process on a GPU or MIG device, with an entry in the host's /proc."""
        proc = self.directory / "proc"
        pid = FIRST_PID + len(list(proc.glob("[0-9]*")))
        (proc / str(pid)).mkdir(parents=True)
        (proc / str(pid) / "comm").write_bytes(os.fsencode(name) + b"\n")
        (proc / str(pid) / "status").write_text(f"Name:\tx\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")
        ticks = (started - BOOT_TIME) * os.sysconf("SC_CLK_TCK")
        (proc / str(pid) / "stat").write_text(f"{pid} (a) b) S 0{' 0' * 17} {ticks} 0\n")
        (proc / "stat").write_text(f"cpu 0 0 0 0\nbtime {BOOT_TIME}\n")
        if cgroup:
            (proc / str(pid) / "cgroup").write_text(f"{cgroup}\n")
        gpu.processes.append(Process(pid, **details))
        return pid

    def break_calls(self, fault, gpu=None, function="*"):
        """Give calls a fault: an Error, or one of

        hang       until the fault is lifted
        wedge      hang for good
        crash      SIGSEGV
        freeze     stop the whole process
        sleep MS   be slow
        queue MS   be slow, one call at a time
        poison N   from now on, every call of this process returns error N
        """
        device = "*" if gpu is None else gpu.uuid
        fault = f"error {fault.value}" if isinstance(fault, Error) else fault
        self._faults[f"{device} fault:{function}"] = fault
        self.save()

    def charge_latencies(self):
        """Make calls take their published times, under one lock."""
        for function, milliseconds in LATENCIES.items():
            self.break_calls(f"queue {milliseconds}", function=function)

    def count_calls(self):
        """Have programs that start from now on record their calls, for `take_calls`."""
        (self.directory / "calls").touch()
        self._calls_offset = 0

    def take_calls(self):
        """Return how often each function was called since the last time."""
        data = (self.directory / "calls").read_text()[self._calls_offset :]
        self._calls_offset += len(data)
        return Counter(name.partition("/")[0] for name in data.split())

    def repair(self):
        self._faults.clear()
        self.save()

    @contextmanager
    def broken(self, *fault, **where):
        self.break_calls(*fault, **where)
        yield
        self.repair()

    def raise_xid(self, gpu, code):
        self.raise_event(gpu, EventType.XID, code)

    def raise_event(self, gpu, event_type, data=0):
        with (self.directory / "xids").open("a") as file:
            file.write(f"{gpu.uuid} {data} {event_type.value}\n")

    def write_file(self, path, text):
        """Put a file of the host in place, so that no reader sees it half written."""
        file = self.directory / path
        file.parent.mkdir(parents=True, exist_ok=True)
        (draft := file.with_suffix(".new")).write_text(text)
        draft.replace(file)

    def write_meminfo(self, sizes, node=None):
        """Write the meminfo of the host, or of one NUMA node, from sizes in bytes by name."""
        prefix = "" if node is None else f"Node {node} "
        text = "".join(f"{prefix}{name}: {size >> 10:>12} kB\n" for name, size in sizes.items())
        directory = "proc" if node is None else f"sys/devices/system/node/node{node}"
        self.write_file(f"{directory}/meminfo", f"{text}{prefix}HugePages_Total:     0\n")

    def delete_state_dir(self):
        """Delete it in one step, so that a running server cannot put a file into it meanwhile."""
        shutil.rmtree(self.state_dir.rename(self.directory / "deleted"), ignore_errors=True)

    def reboot(self):
        """Give the host a new boot ID."""
        path = self.directory / "proc/sys/kernel/random/boot_id"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{uuid.uuid4()}\n")

    def save(self):
        rows = {
            "system Init": "",
            "system Shutdown": "",
            "system DriverVersion": self.driver_version,
            "system CudaDriverVersion": self.cuda_version,
            "system Count": len(self.gpus),
            **self._faults,
        }
        for index, gpu in enumerate(self.gpus):
            rows |= {f"system Device/{index}": gpu.uuid, f"{gpu.uuid} Index": index}
            for other_index, other in enumerate(self.gpus):
                link = self.link_between(index, other_index)
                rows[f"{gpu.uuid} P2PStatus/{other.uuid}"] = 0 if link == NVLINK else 5
                rows[f"{gpu.uuid} TopologyCommonAncestor/{other.uuid}"] = (
                    50 if link == NVLINK else link
                )
            for device in (gpu, *gpu.mig_slots.values()):
                rows |= {f"{device.uuid} {function}": answer for function, answer in device.rows()}
        draft = self.directory / "table.new"
        draft.write_bytes(b"".join(_line(key, answer) for key, answer in rows.items()))
        # Inodes are reused and clocks are coarse, but the double must notice every save.
        os.utime(draft, (0, next(self._saves)))
        draft.replace(self.directory / "table")


def _line(key, answer):
    if isinstance(answer, Error):
        answer = f"!{answer.value}"
    elif isinstance(answer, tuple):
        answer = " ".join(map(str, answer))
    return os.fsencode(f"{key}\t{answer}\n")
