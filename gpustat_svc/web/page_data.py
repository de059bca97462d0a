"""Converts the API's messages to the JSON that the page's script reads. Unknown values are null."""

from collections.abc import Sequence
from typing import Any

from gpustat_client import NodeState
from gpustat_svc.model import states, tenants, usage, word_filter
from gpustat_svc.model.devices import is_mig_parent, lists_processes
from gpustat_svc.model.events import describe_event, severity_of
from gpustat_svc.model.node_names import readable_snapshots
from gpustat_svc.model.totals import Total, add_up
from gpustat_svc.v1 import snapshot_pb2 as pb
from gpustat_svc.v1.events_pb2 import Event
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_WARNING
from gpustat_svc.web.recent_events import is_routine

Json = dict[str, Any]

_SEVERITIES = {SEVERITY_ERROR: "error", SEVERITY_WARNING: "warning"}


def node(state: NodeState, name: str) -> Json:
    """Return a node with its GPUs and queue, or else with its `problem`.

    `faults` has the faults of the node, which are known during an outage too.
    """
    result: Json = {"address": state.address, "name": name, "gpus": [], "waiters": [], "faults": []}
    result["terms"] = word_filter.node_terms(state)._asdict()
    if not (snapshot := state.snapshot):
        return result | {"problem": {"code": state.status, "message": str(state.error or "")}}
    result["faults"] = list(map(_condition, snapshot.conditions))
    if snapshot.HasField("error"):
        error = snapshot.error
        problem = {"code": error.code, "message": error.message, "remedy": error.fix}
        return result | {"problem": problem}
    return result | {
        "driver": snapshot.driver_version,
        "simulated": snapshot.simulated,
        "recovering": snapshot.recovering,
        "gpus": [_gpu(gpu, snapshot) for gpu in snapshot.gpus],
        "waiters": [_waiter(waiter, snapshot) for waiter in snapshot.waiters],
        "waiterCount": snapshot.waiter_count,
    }


def totals(nodes: Sequence[NodeState]) -> Json:
    """Return the memory of all readable nodes by "owner" and by "workload"."""
    by_grouping = add_up(readable_snapshots(nodes))
    return {grouping: list(map(_total, rows)) for grouping, rows in by_grouping.items()}


def history_sample(time: float, nodes: Sequence[NodeState]) -> Json:
    """Return each GPU's utilization and memory use in percent, by address and then by index."""
    values = {
        state.address: {gpu.index: _percents(gpu) for gpu in state.snapshot.gpus}
        for state in nodes
        if state.snapshot
    }
    return {"time": time, "nodes": values}


def event(message: Event, address: str) -> Json:
    return {
        "time": message.event_time.seconds,
        "address": address,
        "uuid": message.uuid,
        "index": _known(message, "index"),
        "code": message.code,
        "message": describe_event(message),
        "remedy": message.remedy,
        "severity": _SEVERITIES.get(severity_of(message), "info"),
        "routine": is_routine(message),
    }


def _gpu(gpu: pb.Gpu, snapshot: pb.Snapshot) -> Json:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name.removeprefix("NVIDIA "),
        "terms": word_filter.gpu_terms(gpu, snapshot)._asdict(),
        "health": states.health_of(gpu),
        "states": sorted(states.states_of(gpu, snapshot)),
        "conditions": list(map(_condition, gpu.health.conditions)),
        "heldBack": states.is_held_back(gpu),
        **_memory(gpu),
        "utilization": _known(gpu.utilization, "gpu_percent"),
        "tensor": _known(gpu.activity, "tensor_percent"),
        "celsius": _known(gpu.thermal, "gpu_celsius"),
        "watts": _known(gpu.power, "draw_watts"),
        "limitWatts": _known(gpu.power, "limit_watts"),
        "processesKnown": lists_processes(gpu),
        "processes": [_process(process, snapshot) for process in gpu.processes],
        "unlistedBytes": usage.used_bytes(usage.unlisted_processes(gpu)),
        "tenants": [
            _tenant(tenant, snapshot) | {"mig": None if device is gpu else _profile(device)}
            for device in tenants.devices_of(gpu)
            for tenant in tenants.own_tenants(device, gpu)
        ],
        "isMig": is_mig_parent(gpu),
        "mig": [
            {"profile": _profile(d), "free": usage.is_free(d, snapshot), **_memory(d)}
            for d in gpu.mig_devices
        ],
    }


def _profile(device: Any) -> str:
    return str(device.profile or "MIG")


def _total(total: Total) -> Json:
    return {
        "name": total.name,
        "gpus": [f"{address}/{index}" for address, index in total.gpus],
        "bytes": total.size,
        "isPartial": total.is_partial,
        "idleBytes": total.idle_size,
    }


def _condition(condition: pb.Condition) -> Json:
    return {
        "code": condition.code,
        "message": condition.message,
        "remedy": condition.remedy,
        "time": condition.start_time.seconds,
    }


def _memory(device: pb.Gpu | pb.MigDevice) -> Json:
    memory = usage.memory_of(device)
    return {
        "hostMemory": usage.uses_host_memory(device),
        "usedBytes": _known(memory, "used_bytes"),
        "totalBytes": _known(memory, "total_bytes"),
        "availableBytes": _known(device.sharing, "available_bytes"),
    }


def _process(process: pb.Process, snapshot: pb.Snapshot) -> Json:
    return {
        "pid": process.pid,
        "name": process.name,
        "user": usage.owner_name(process),
        "workload": usage.workload_name(process.workload),
        "usedBytes": _known(process, "used_bytes"),
        "utilization": _known(process, "sm_percent"),
        "age": usage.age_seconds(process, snapshot),
        "idle": usage.idle_seconds(process, snapshot),
        "intruder": process.intruder,
    }


def _tenant(tenant: pb.Tenant, snapshot: pb.Snapshot) -> Json:
    return {
        "holder": tenant.lease_holder,
        "user": tenant.user,
        "workload": usage.workload_name(tenant.workload),
        "bytes": None if tenant.whole_device else _known(tenant, "leased_bytes"),
        "age": usage.age_seconds(tenant, snapshot),
        "idle": usage.idle_seconds(tenant, snapshot),
        "usedBytes": _known(tenant, "used_bytes"),
        "overrunBytes": tenants.overrun_bytes(tenant),
        "linger": tenants.linger_seconds(tenant, snapshot),
    }


def _waiter(waiter: pb.Waiter, snapshot: pb.Snapshot) -> Json:
    return {
        "holder": waiter.holder,
        "terms": word_filter.waiter_terms(waiter)._asdict(),
        "gpuCount": waiter.gpu_count,
        "bytes": _known(waiter, "memory_bytes"),
        "age": snapshot.sample_time.seconds - waiter.start_time.seconds,
    }


def _percents(gpu: pb.Gpu) -> list[int | None]:
    memory = usage.memory_of(gpu)
    is_known = memory.total_bytes and memory.HasField("used_bytes")
    used = round(100 * memory.used_bytes / memory.total_bytes) if is_known else None
    return [_known(gpu.utilization, "gpu_percent"), used]


def _known(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None
