"""The body of /metrics: dcgm-exporter's series, and ours for what it cannot tell."""

from collections import defaultdict
from collections.abc import Iterable

import gpustat_svc
from gpustat_svc.model.devices import memory_groups, mig_instance_ids
from gpustat_svc.server.http import dcgm
from gpustat_svc.server.http.exposition import Exposition, Labels, Series, value_at
from gpustat_svc.telemetry.publication import Publication
from gpustat_svc.text import printable
from gpustat_svc.v1.snapshot_pb2 import Gpu, HealthState, MigDevice, Sharing, Snapshot, Tenant

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_INFO = Series("gpustat_info", "The server's version, and whether its figures are made up.")
_DRIVER_UP = Series("gpustat_driver_up", "1 if the driver can be read.")
_DRIVER_ERROR = Series("gpustat_driver_error", "Why the driver cannot be read.")
_AGE = Series("gpustat_sample_age_seconds", "Time since these readings began.")
_WAITERS = Series("gpustat_lease_waiters", "Callers who wait for a lease.")
_HEALTH = Series("gpustat_gpu_health", "1 for the state that the GPU is in, and 0 for the others.")
_CONDITION = Series("gpustat_gpu_condition", "Something that ails the GPU.")
_REPLICAS = Series("gpustat_replicas", "How many times the device is advertised.")
_REPLICAS_HELD = Series("gpustat_replicas_held", "How many of those the kubelet has given to pods.")
_AVAILABLE = Series("gpustat_available_bytes", "The most that a lease could get.")
_UNATTRIBUTED = Series("gpustat_unattributed_bytes", "Used memory that no tenant accounts for.")
_LEASES = Series("gpustat_leases", "Leases on the device.")
_LEASED = Series("gpustat_leased_bytes", "Memory promised to leases that name a size.")
_OVERRUN = Series("gpustat_lease_overrun_bytes", "Memory that holders use beyond their leases.")
_TENANT_REPLICAS = Series("gpustat_tenant_replicas", "Replicas that a pod holds.")
_TENANT_USED = Series("gpustat_tenant_used_bytes", "Memory that a pod or a Slurm job uses.")

_STATES = {
    value: name.removeprefix("HEALTH_STATE_").lower()
    for name, value in HealthState.items()
    if value
}


def render(publication: Publication, previous: Publication | None) -> bytes:
    """`previous` is of the reading before, for rates."""
    out = Exposition()
    dcgm.add_series(out, publication, previous)
    _add_node(out, publication.header)
    for gpu in publication.gpus:
        labels = {"gpu": str(gpu.index), "UUID": gpu.uuid}
        _add_health(out, gpu, labels)
        for group in memory_groups(gpu):
            # Once for devices that share their memory, so that sums are right.
            _add_account(out, group[0].sharing, labels | _mig_labels(group[0]))
            for device in group:
                _add_sharing(out, device.sharing, labels | _mig_labels(device))
    return out.render()


def render_age(seconds: float) -> bytes:
    """The one series that differs between scrapes of the same snapshot."""
    out = Exposition()
    out.add(_AGE, {}, round(seconds, 3))
    return out.render()


def _add_node(out: Exposition, header: Snapshot) -> None:
    simulated = str(header.simulated).lower()
    out.add(_INFO, {"version": gpustat_svc.__version__, "simulated": simulated}, 1)
    out.add(_DRIVER_UP, {}, not header.error.code)
    if header.error.code:
        out.add(_DRIVER_ERROR, {"code": header.error.code}, 1)
    out.add(_WAITERS, {}, header.waiter_count)


def _add_health(out: Exposition, gpu: Gpu, labels: Labels) -> None:
    for state, name in _STATES.items():
        out.add(_HEALTH, {**labels, "state": name}, gpu.health.state == state)
    for condition in gpu.health.conditions:
        out.add(_CONDITION, {**labels, "code": condition.code}, 1)


def _mig_labels(device: Gpu | MigDevice) -> dict[str, str]:
    if isinstance(device, Gpu):
        return {}
    instance, _compute_instance = mig_instance_ids(device)
    return {"mig_uuid": device.uuid, "GPU_I_ID": str(instance) if instance >= 0 else ""}


def _add_account(out: Exposition, sharing: Sharing, labels: Labels) -> None:
    out.add(_AVAILABLE, labels, value_at(sharing, "available_bytes"))
    out.add(_UNATTRIBUTED, labels, value_at(sharing, "unattributed_bytes"))


def _add_sharing(out: Exposition, sharing: Sharing, labels: Labels) -> None:
    offered = {**labels, "resource": sharing.resource_name}
    out.add(_REPLICAS, offered, value_at(sharing, "replica_count"))
    if sharing.HasField("placement_time"):
        out.add(_REPLICAS_HELD, offered, sum(tenant.replica_count for tenant in sharing.tenants))
    # Only in sum: callers choose their holders' names, and each would be a series of its own.
    leases = [tenant for tenant in sharing.tenants if tenant.lease_holder]
    overruns = (t.used_bytes - t.leased_bytes for t in leases if t.leased_bytes)
    out.add(_LEASES, labels, len(leases))
    out.add(_LEASED, labels, sum(tenant.leased_bytes for tenant in leases))
    out.add(_OVERRUN, labels, sum(max(0, overrun) for overrun in overruns))
    _add_workloads(out, sharing.tenants, labels)


def _add_workloads(out: Exposition, tenants: Iterable[Tenant], labels: Labels) -> None:
    """A pod may be several tenants: with its leases, or with a namesake that is terminating."""
    groups: defaultdict[tuple[str, str, str], list[Tenant]] = defaultdict(list)
    for tenant in tenants:
        w = tenant.workload
        if tenant.HasField("workload") and (tenant.used_bytes or not tenant.lease_holder):
            names = (w.pod_namespace, w.pod_name or w.pod_uid, w.slurm_job_id)
            groups[printable(names[0]), printable(names[1]), printable(names[2])].append(tenant)
    for (namespace, pod, job), group in groups.items():
        named = {**labels, "namespace": namespace, "pod": pod, "slurm_job": job}
        out.add(_TENANT_REPLICAS, named, sum(tenant.replica_count for tenant in group) or None)
        if all(tenant.HasField("used_bytes") for tenant in group):
            out.add(_TENANT_USED, named, sum(tenant.used_bytes for tenant in group))
