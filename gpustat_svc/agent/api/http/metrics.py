"""Renders /metrics: dcgm-exporter's metrics, and the gpustat_ metrics for health and sharing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import gpustat_svc
from gpustat_svc._base.text import printable
from gpustat_svc.agent.api.http import dcgm
from gpustat_svc.agent.api.http.exposition import Exposition, Labels, MetricDesc
from gpustat_svc.agent.api.http.fields import field_value
from gpustat_svc.agent.snapshots.publication import Publication
from gpustat_svc.model.devices import memory_groups, mig_instance_ids
from gpustat_svc.net import stderr
from gpustat_svc.v1.finding_pb2 import Finding, Severity
from gpustat_svc.v1.snapshot_pb2 import (
    Gpu,
    HealthState,
    MigDevice,
    Sharing,
    Snapshot,
    Tenant,
    Workload,
)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_INFO = MetricDesc("gpustat_info", "The node's name, whether it is simulated, and the version.")
_DRIVER_UP = MetricDesc("gpustat_driver_up", "1 if the driver can be read.")
_DRIVER_ERROR = MetricDesc("gpustat_driver_error", "1 for the cause of a driver outage.")
_AGE = MetricDesc("gpustat_sample_age_seconds", "Time since these readings began.")
_LOG_DROPPED = MetricDesc(
    "gpustat_log_lines_dropped_total",
    "Log lines dropped because nothing read them.",
    "counter",
)
_WAITERS = MetricDesc("gpustat_lease_waiters", "Callers that are waiting for a lease.")
_HEALTH = MetricDesc("gpustat_gpu_health", "1 for the GPU's health state, and 0 for the others.")
_CONDITION = MetricDesc("gpustat_gpu_condition", "1 for each active health condition of the GPU.")
_NODE_CONDITION = MetricDesc("gpustat_node_condition", "1 for each active fault of the node.")
_REMEDY = MetricDesc("gpustat_remedy_info", "What to do about each active condition or outage.")
_CDI_FINDINGS = MetricDesc("gpustat_cdi_findings", "The number of findings about the CDI specs.")
_REPLICAS = MetricDesc("gpustat_replicas", "Replicas of the device that are advertised.")
_REPLICAS_HELD = MetricDesc("gpustat_replicas_held", "Replicas that are allocated to pods.")
_AVAILABLE = MetricDesc("gpustat_available_bytes", "The most memory that a new lease could get.")
_UNATTRIBUTED = MetricDesc("gpustat_unattributed_bytes", "Used memory that has no known tenant.")
_LEASES = MetricDesc("gpustat_leases", "Leases held on the device.")
_LEASED = MetricDesc("gpustat_leased_bytes", "Memory reserved by leases that specify a size.")
_OVERRUN = MetricDesc("gpustat_lease_overrun_bytes", "Memory that holders use beyond their leases.")
_TENANT_REPLICAS = MetricDesc("gpustat_tenant_replicas", "Replicas that are allocated to a pod.")
_TENANT_USED = MetricDesc("gpustat_tenant_used_bytes", "Memory that a pod or a Slurm job uses.")
_TENANT_SM = MetricDesc("gpustat_tenant_sm_percent", "SM utilization by a pod or a Slurm job.")
_USER_USED = MetricDesc("gpustat_user_used_bytes", "Memory that the processes of one user use.")
_SAMPLER_TOTALS = (
    MetricDesc("gpustat_sampler_runs_total", "Runs of a sampler, on all GPUs.", "counter"),
    MetricDesc("gpustat_sampler_seconds_total", "The time that those runs took.", "counter"),
    MetricDesc("gpustat_sampler_failures_total", "Those runs in which a call failed.", "counter"),
)


def render(publication: Publication, derived: dcgm.Derived, host_label: str) -> bytes:
    """Return the metrics of a snapshot. The last two arguments are for `dcgm.add_metrics`."""
    out = Exposition()
    dcgm.add_metrics(out, publication, derived, host_label)
    _add_node(out, publication.header)
    for gpu in publication.gpus:
        labels = {"gpu": str(gpu.index), "UUID": gpu.uuid}
        _add_health(out, gpu, labels)
        _add_process_totals(out, gpu, labels)
        for group in memory_groups(gpu):
            # Devices that share their memory report it only once, to keep sums correct.
            sharing, group_labels = group[0].sharing, labels | _mig_labels(group[0])
            out.add(_AVAILABLE, group_labels, field_value(sharing, "available_bytes"))
            out.add(_UNATTRIBUTED, group_labels, field_value(sharing, "unattributed_bytes"))
            for device in group:
                _add_sharing(out, device.sharing, labels | _mig_labels(device))
    return out.render()


def render_changing(
    age: float, samplers: Mapping[str, Sequence[float]], cdi_findings: Iterable[Finding]
) -> bytes:
    """Return the metrics that differ between scrapes of one snapshot, which is this old."""
    out = Exposition()
    out.add(_AGE, {}, round(age, 3))
    for name, totals in samplers.items():
        for metric, value in zip(_SAMPLER_TOTALS, totals, strict=True):
            out.add(metric, {"sampler": name}, value)
    out.add(_LOG_DROPPED, {}, stderr.writer().dropped_count)
    for (code, severity), count in Counter((f.code, f.severity) for f in cdi_findings).items():
        # The label is not called `severity`, because alert rules overwrite that one.
        level = Severity.Name(severity).removeprefix("SEVERITY_").lower()
        out.add(_CDI_FINDINGS, {"code": code, "level": level}, count)
    return out.render()


def _add_node(out: Exposition, header: Snapshot) -> None:
    simulated = str(header.simulated).lower()
    labels = {"node": header.hostname, "version": gpustat_svc.__version__, "simulated": simulated}
    out.add(_INFO, labels, 1)
    out.add(_DRIVER_UP, {}, not header.error.code)
    if header.error.code:
        out.add(_DRIVER_ERROR, {"code": header.error.code}, 1)
        _add_remedy(out, {"code": header.error.code}, header.error.fix)
    for condition in header.conditions:
        out.add(_NODE_CONDITION, {"code": condition.code}, 1)
        _add_remedy(out, {"code": condition.code}, condition.remedy)
    out.add(_WAITERS, {}, header.waiter_count)


def _add_health(out: Exposition, gpu: Gpu, labels: Labels) -> None:
    for name, state in HealthState.items()[1:]:  # The first is HEALTH_STATE_UNSPECIFIED.
        label = name.removeprefix("HEALTH_STATE_").lower()
        out.add(_HEALTH, {**labels, "state": label}, gpu.health.state == state)
    for condition in gpu.health.conditions:
        out.add(_CONDITION, {**labels, "code": condition.code}, 1)
        _add_remedy(out, {**labels, "code": condition.code}, condition.remedy)


def _add_remedy(out: Exposition, labels: Labels, remedy: str) -> None:
    out.add(_REMEDY, {**labels, "remedy": printable(remedy)}, 1)


def _add_process_totals(out: Exposition, gpu: Gpu, labels: Labels) -> None:
    """Add the memory of each user, and the utilization of each pod or Slurm job."""
    by_user = defaultdict(list)
    # A tenant that is known to use no memory has no processes, and so uses no SMs either.
    idle = (t for t in gpu.sharing.tenants if t.replica_count and field_value(t, "used_bytes") == 0)
    by_workload: dict[tuple[str, ...], list[int | None]] = {_names(t.workload): [] for t in idle}
    for process in gpu.processes:
        by_user[printable(process.user)].append(field_value(process, "used_bytes"))
        if process.HasField("workload"):
            percent = field_value(process, "sm_percent")
            by_workload.setdefault(_names(process.workload), []).append(percent)
    for user, sizes in by_user.items():
        if user and None not in sizes:
            out.add(_USER_USED, {**labels, "user": user}, sum(sizes))
    for names, percents in by_workload.items():
        if None not in percents:
            out.add(_TENANT_SM, {**labels, **_workload_labels(names)}, sum(filter(None, percents)))


def _names(workload: Workload) -> tuple[str, ...]:
    names = (workload.pod_namespace, workload.pod_name or workload.pod_uid, workload.slurm_job_id)
    return tuple(map(printable, names))


def _workload_labels(names: tuple[str, ...]) -> dict[str, str]:
    return dict(zip(("namespace", "pod", "slurm_job"), names, strict=True))


def _mig_labels(device: Gpu | MigDevice) -> dict[str, str]:
    """Return the extra labels that identify a MIG device. A whole GPU has none."""
    if isinstance(device, Gpu):
        return {}
    instance, _compute_instance = mig_instance_ids(device)
    return {"mig_uuid": device.uuid, "GPU_I_ID": str(instance) if instance >= 0 else ""}


def _add_sharing(out: Exposition, sharing: Sharing, labels: Labels) -> None:
    """Add the replica, lease and tenant metrics of one device."""
    resource_labels = {**labels, "resource": sharing.resource_name}
    out.add(_REPLICAS, resource_labels, field_value(sharing, "replica_count"))
    if sharing.HasField("placement_time"):
        held = sum(tenant.replica_count for tenant in sharing.tenants)
        out.add(_REPLICAS_HELD, resource_labels, held)
    # Leases are summed, because callers choose holder names and a label would have no bound.
    leases = [tenant for tenant in sharing.tenants if tenant.lease_holder]
    overruns = (t.used_bytes - t.leased_bytes for t in leases if t.leased_bytes)
    out.add(_LEASES, labels, sum(tenant.omitted_lease_count or 1 for tenant in leases))
    out.add(_LEASED, labels, sum(tenant.leased_bytes for tenant in leases))
    out.add(_OVERRUN, labels, sum(max(0, overrun) for overrun in overruns))
    _add_workloads(out, sharing.tenants, labels)


def _add_workloads(out: Exposition, tenants: Iterable[Tenant], labels: Labels) -> None:
    """Add one series for each pod or Slurm job.

    Tenants with the same labels are summed. A pod can be several tenants, because of its leases or
    because an older pod with the same name is still terminating.
    """
    groups: defaultdict[tuple[str, ...], list[Tenant]] = defaultdict(list)
    for tenant in tenants:
        if tenant.HasField("workload") and (tenant.used_bytes or not tenant.lease_holder):
            groups[_names(tenant.workload)].append(tenant)
    for names, group in groups.items():
        named = {**labels, **_workload_labels(names)}
        out.add(_TENANT_REPLICAS, named, sum(tenant.replica_count for tenant in group) or None)
        if all(tenant.HasField("used_bytes") for tenant in group):
            out.add(_TENANT_USED, named, sum(tenant.used_bytes for tenant in group))
