"""Builds the API's `TimeSlicing` message and its findings from the sources' reports.

Every `sources` argument is ordered from the most trusted source to the least.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import short_list
from gpustat_svc.agent.tenants.replicas.config_files import SharingFiles
from gpustat_svc.agent.tenants.replicas.source_report import AdvertisedResource, SourceReport
from gpustat_svc.model.findings import note, warning
from gpustat_svc.model.resources import GPU, resource_names
from gpustat_svc.v1 import config_pb2 as pb
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu

SOURCE_NAMES = {
    pb.SHARING_SOURCE_KUBELET: "the kubelet",
    pb.SHARING_SOURCE_PLUGIN_CONFIG: "the device plugin's config",
    pb.SHARING_SOURCE_NODE_LABELS: "the node's labels",
}
STRATEGY_NAMES = {pb.SHARING_STRATEGY_TIME_SLICING: "time-slicing", pb.SHARING_STRATEGY_MPS: "MPS"}

_RESTART_FIX = (
    "The plugin reads its config only when it starts: restart it and GPU Feature Discovery, "
    "or give this server the files that they use."
)
_OVERCOMMIT_FIX = (
    "On Kubernetes 1.36 or later, use DRA with consumable capacity instead of replicas, and "
    "`gpustat-svc controller --taint-devices` for health. "
    "With the device plugin, run `gpustat-svc extender` beside kube-scheduler, and give pods a "
    "gpu-memory annotation. "
    "KAI calls no extenders and shares GPUs without replicas: turn the plugin's sharing off "
    "on its nodes, and use KAI's own gpu-memory annotation."
)


def source_reports(
    kubelet: Mapping[str, AdvertisedResource], files: SharingFiles, gpus: Sequence[Gpu]
) -> list[SourceReport]:
    """Return a report from each source that has data, the most trusted first."""
    config, labels = files.config, files.labels
    sources = [SourceReport(pb.SHARING_SOURCE_KUBELET, kubelet)] if kubelet else []
    if config:
        names = resource_names(gpus, _mig_strategy(files))
        by_uuid = {uuid: config.shared.get(name, AdvertisedResource(name)) for uuid, name in names}
        sources.append(SourceReport(pb.SHARING_SOURCE_PLUGIN_CONFIG, by_uuid, config.strategy))
    if labels and labels.resources:
        names = resource_names(gpus, labels.mig_strategy or _mig_strategy(files))
        by_uuid = {uuid: labels.resources[name] for uuid, name in names if name in labels.resources}
        if by_uuid or not gpus:
            sources.append(SourceReport(pb.SHARING_SOURCE_NODE_LABELS, by_uuid, labels.strategy))
    return sources


def from_gpus(
    sources: Sequence[SourceReport], files: SharingFiles, gpus: Sequence[Gpu], *, all_visible: bool
) -> pb.TimeSlicing:
    """Return the time-slicing state of the visible GPUs. `all_visible` means none is hidden."""
    state = pb.TimeSlicing(physical_gpu_count=len(gpus))
    if not sources:
        return state
    uuids_by_resource = defaultdict(list)
    for uuid, resource in sources[0].advertised.items():
        uuids_by_resource[resource].append(uuid)
    for (name, replica_count), uuids in sorted(uuids_by_resource.items()):
        state.resources.add(name=name, uuids=uuids, replica_count=replica_count)
    state.advertised_device_count = sum(r.replica_count for r in sources[0].advertised.values())
    _summarize(state, sources)
    state.findings.extend(_disagreements(sources))
    if all_visible:
        state.findings.extend(_unmatched(files, gpus))
    return state


def from_files(
    sources: Sequence[SourceReport], files: SharingFiles, *, all_visible: bool
) -> pb.TimeSlicing:
    """Return the time-slicing state from the files alone, if the driver has never been read."""
    state, config, labels = pb.TimeSlicing(), files.config, files.labels
    if not sources:
        return state
    resources = config.shared if config else labels.resources if labels else {}
    for name, replica_count in sorted(resources.values()):
        state.resources.add(name=name, replica_count=replica_count)
    if all_visible and labels and labels.device_count and labels.mig_strategy in ("", "none"):
        state.physical_gpu_count = labels.device_count
        replica_count = resources.get(GPU, AdvertisedResource(GPU)).replica_count
        state.advertised_device_count = min(labels.device_count * replica_count, (1 << 31) - 1)
    _summarize(state, sources)
    return state


def no_source(files: SharingFiles) -> Finding:
    """Return the finding for a node where no source has any data."""
    message = "Nothing here says how the GPUs are advertised to Kubernetes."
    if files.labels:
        message += f" The node's labels have no {GPU}.replicas."
    fix = "On a Kubernetes node, give --kubelet-socket, --device-plugin-config or --node-labels."
    return note(Code.NO_SHARING_SOURCE, "", message, fix)


def nothing_advertised(sources: Sequence[SourceReport]) -> Finding:
    """Return the finding for a kubelet that lists none of the GPUs.

    That is normal under DRA, so it is a warning only if another source says they are advertised.
    """
    message = "The kubelet advertises none of these GPUs."
    if sources:
        message += f" This report is based on {SOURCE_NAMES[sources[0].source]}."
    fix = "If pods should get them from a device plugin, check that it runs."
    return (warning if sources else note)(Code.NOTHING_ADVERTISED, "", message, fix)


def placement_unknown(ids: Sequence[str]) -> Finding:
    subject = short_list(ids)
    message = (
        f"The kubelet says that pods hold {subject}, but not which device that is. So no device "
        "that it could be counts as idle."
    )
    fix = (
        "Ask for memory rather than whole devices. For a monitoring pod's claim, use --ignore-pod."
    )
    return warning(Code.PLACEMENT_UNKNOWN, subject, message, fix)


def _mig_strategy(files: SharingFiles) -> str:
    """Return the MIG strategy from the config, or else the labels, which reflect plugin flags."""
    strategies = (file.mig_strategy for file in (files.config, files.labels) if file)
    return next(filter(None, strategies), "none")


def _summarize(state: pb.TimeSlicing, sources: Sequence[SourceReport]) -> None:
    """Set the source, `active` and the strategy from `state.resources`, and warn about replicas."""
    state.source, state.strategy = sources[0].source, pb.SHARING_STRATEGY_NONE
    state.active = any(resource.replica_count > 1 for resource in state.resources)
    if state.active:
        known = (source.strategy for source in sources if source.strategy in STRATEGY_NAMES)
        state.strategy = next(known, pb.SHARING_STRATEGY_UNKNOWN)
        state.findings.append(_replicas_exceed_physical(state))


def _replicas_exceed_physical(state: pb.TimeSlicing) -> Finding:
    subject = short_list(r.name for r in state.resources if r.replica_count > 1)
    if state.HasField("advertised_device_count"):
        count = state.physical_gpu_count
        gpus = "1 GPU is" if count == 1 else f"{count} GPUs are"
        fact = f"{gpus} advertised as {state.advertised_device_count} devices ({subject})."
    else:
        fact = f"Each device behind {subject} is advertised several times."
    if state.strategy == pb.SHARING_STRATEGY_MPS:
        effect = "MPS caps each client at its share, so a pod that expects a whole GPU runs out."
    else:
        effect = "Replicas add no memory, so a scheduler that counts devices will over-commit it."
    return warning(Code.REPLICAS_EXCEED_PHYSICAL, subject, f"{fact} {effect}", _OVERCOMMIT_FIX)


def _disagreements(sources: Sequence[SourceReport]) -> Iterator[Finding]:
    """Yield a finding for each source that contradicts a more trusted one."""
    for previous, other in pairwise(sources):
        used, ignored = sources[0].advertised, other.advertised
        # The kubelet leaves out unhealthy devices, so only devices in both sources must agree.
        pairs = [(used[uuid], ignored[uuid]) for uuid in used if uuid in ignored]
        if not pairs and used and ignored:
            first, second = _describe(*used.values()), _describe(*ignored.values())
            yield _disagreement(sources[0], other, first, second)
        elif differing := next((pair for pair in pairs if pair[0] != pair[1]), None):
            yield _disagreement(sources[0], other, *map(_describe, differing))
        elif {previous.strategy, other.strategy} == STRATEGY_NAMES.keys():
            first, second = STRATEGY_NAMES[previous.strategy], STRATEGY_NAMES[other.strategy]
            yield _disagreement(previous, other, first, second)


def _describe(*resources: AdvertisedResource) -> str:
    return short_list(f"{name} × {replica_count}" for name, replica_count in resources)


def _disagreement(used: SourceReport, other: SourceReport, first: str, second: str) -> Finding:
    """Return the finding that `used` reports `first` where `other` reports `second`."""
    used_name, other_name = SOURCE_NAMES[used.source], SOURCE_NAMES[other.source]
    message = f"A device is shared as {first} by {used_name}, but as {second} by {other_name}."
    return warning(Code.SOURCES_DISAGREE, other_name, f"{message} The first is used.", _RESTART_FIX)


def _unmatched(files: SharingFiles, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Yield findings for devices that the files describe but this node does not have."""
    config, labels = files.config, files.labels
    names = [name for _uuid, name in resource_names(gpus, _mig_strategy(files))]
    if config and (unused := [name for name in config.shared if name not in names]):
        subject = short_list(unused)
        message = f"The device plugin's config shares {subject}, which matches no device here."
        fix = "If it should match, check the name, the MIG profiles and flags.migStrategy."
        yield note(Code.RESOURCE_UNMATCHED, subject, message, fix)
    # With several GPU models, or with MIG, the count label covers only some of the devices.
    is_uniform = len({gpu.name for gpu in gpus}) == 1 and not any(gpu.mig_enabled for gpu in gpus)
    if labels and is_uniform and labels.device_count not in (None, len(gpus)):
        message = f"The node's labels count {labels.device_count} GPUs, and the driver {len(gpus)}."
        fix = "Restart GPU Feature Discovery, and check that this server can see every GPU."
        subject = SOURCE_NAMES[pb.SHARING_SOURCE_NODE_LABELS]
        yield warning(Code.SOURCES_DISAGREE, subject, message, fix)
