"""Weighs the sources against each other, and says what an operator should know."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpustat_svc.errors import Code
from gpustat_svc.findings import note, warning
from gpustat_svc.model.resources import GPU, resource_names
from gpustat_svc.sharing.replicas.config_files import SharingFiles
from gpustat_svc.sharing.replicas.source_report import AdvertisedResource, SourceReport
from gpustat_svc.text import short_list
from gpustat_svc.v1.config_pb2 import (
    SHARING_SOURCE_KUBELET,
    SHARING_SOURCE_NODE_LABELS,
    SHARING_SOURCE_PLUGIN_CONFIG,
    SHARING_STRATEGY_MPS,
    SHARING_STRATEGY_NONE,
    SHARING_STRATEGY_TIME_SLICING,
    SHARING_STRATEGY_UNKNOWN,
    TimeSlicing,
)
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu

SOURCE_NAMES = {
    SHARING_SOURCE_KUBELET: "the kubelet",
    SHARING_SOURCE_PLUGIN_CONFIG: "the device plugin's config",
    SHARING_SOURCE_NODE_LABELS: "the node's labels",
}
STRATEGY_NAMES = {SHARING_STRATEGY_TIME_SLICING: "time-slicing", SHARING_STRATEGY_MPS: "MPS"}

_STALE = (
    "The plugin reads its config only when it starts: restart it and GPU Feature Discovery, "
    "or give this server the files that they use."
)


def source_reports(
    kubelet: Mapping[str, AdvertisedResource], files: SharingFiles, gpus: Sequence[Gpu]
) -> list[SourceReport]:
    """Of each source that has something to say, the most trusted first."""
    config, labels = files.config, files.labels
    found = [SourceReport(SHARING_SOURCE_KUBELET, kubelet)] if kubelet else []
    if config:
        names = resource_names(gpus, _mig_strategy(files))
        adverts = {uuid: config.shared.get(name, AdvertisedResource(name)) for uuid, name in names}
        found.append(SourceReport(SHARING_SOURCE_PLUGIN_CONFIG, adverts, config.strategy))
    if labels and labels.resources:
        names = resource_names(gpus, labels.mig_strategy or _mig_strategy(files))
        adverts = {uuid: labels.resources[name] for uuid, name in names if name in labels.resources}
        if adverts or not gpus:
            found.append(SourceReport(SHARING_SOURCE_NODE_LABELS, adverts, labels.strategy))
    return found


def report(
    sources: Sequence[SourceReport], files: SharingFiles, gpus: Sequence[Gpu], *, all_shown: bool
) -> TimeSlicing:
    """`gpus` are the visible ones."""
    state = TimeSlicing(physical_gpu_count=len(gpus))
    if not sources:
        return state
    behind: defaultdict[AdvertisedResource, list[str]] = defaultdict(list)
    for uuid, resource in sources[0].adverts.items():
        behind[resource].append(uuid)
    for resource, uuids in sorted(behind.items()):
        state.resources.add(
            name=resource.resource, uuids=uuids, replica_count=resource.replica_count
        )
    state.advertised_device_count = sum(a.replica_count for a in sources[0].adverts.values())
    _conclude(state, sources)
    if state.active:
        state.findings.append(_replicas_exceed_physical(state))
    state.findings.extend(_disagreements(sources))
    if all_shown:
        state.findings.extend(_unmatched(files, gpus))
    return state


def report_without_gpus(
    sources: Sequence[SourceReport], files: SharingFiles, *, all_shown: bool
) -> TimeSlicing:
    """For when the driver has never been read: what the files say, with no devices behind it."""
    if not sources:
        return TimeSlicing()
    state, config, labels = TimeSlicing(), files.config, files.labels
    resources = config.shared if config else labels.resources if labels else {}
    for resource in sorted(resources.values()):
        state.resources.add(name=resource.resource, replica_count=resource.replica_count)
    _conclude(state, sources)
    if all_shown and labels and labels.device_count and labels.mig_strategy in ("", "none"):
        state.physical_gpu_count = labels.device_count
        replica_count = resources.get(GPU, AdvertisedResource(GPU)).replica_count
        state.advertised_device_count = min(labels.device_count * replica_count, (1 << 31) - 1)
    if state.active:
        state.findings.append(_replicas_exceed_physical(state))
    return state


def no_source(files: SharingFiles) -> Finding:
    message = "Nothing here says how the GPUs are advertised to Kubernetes."
    if files.labels:
        message += f" The node's labels have no {GPU}.replicas."
    fix = "On a Kubernetes node, give --kubelet-socket, --device-plugin-config or --node-labels."
    return note(Code.NO_SHARING_SOURCE, "", message, fix)


def nothing_advertised(sources: Sequence[SourceReport]) -> Finding:
    """For a kubelet that lists none of the GPUs. That is in order under DRA."""
    message = "The kubelet advertises none of these GPUs."
    if sources:
        message += f" The figures here are from {SOURCE_NAMES[sources[0].source]}."
    fix = "If pods should get them from a device plugin, check that it runs."
    return (warning if sources else note)(Code.NOTHING_ADVERTISED, "", message, fix)


def _mig_strategy(files: SharingFiles) -> str:
    """The plugin's own flags can set it too, and then only the labels show it."""
    return next(
        (p.mig_strategy for p in (files.config, files.labels) if p and p.mig_strategy), "none"
    )


def _conclude(state: TimeSlicing, sources: Sequence[SourceReport]) -> None:
    state.source = sources[0].source
    state.active = any(resource.replica_count > 1 for resource in state.resources)
    told = (s.strategy for s in sources if s.strategy in STRATEGY_NAMES)
    state.strategy = next(told, SHARING_STRATEGY_UNKNOWN) if state.active else SHARING_STRATEGY_NONE


def _replicas_exceed_physical(state: TimeSlicing) -> Finding:
    shared = [resource for resource in state.resources if resource.replica_count > 1]
    subject = short_list(resource.name for resource in shared)
    if state.HasField("advertised_device_count"):
        gpus = (
            "1 GPU is" if state.physical_gpu_count == 1 else f"{state.physical_gpu_count} GPUs are"
        )
        fact = f"{gpus} advertised as {state.advertised_device_count} devices ({subject})."
    else:
        fact = f"Each device behind {subject} is advertised several times."
    if state.strategy == SHARING_STRATEGY_MPS:
        effect = "MPS caps each client at its share, so a pod that expects a whole GPU runs out."
    else:
        effect = "Replicas add no memory, so a scheduler that counts devices will over-commit it."
    return warning(
        Code.REPLICAS_EXCEED_PHYSICAL,
        subject,
        f"{fact} {effect}",
        "Under kube-scheduler, run `gpustat-svc extender` and give pods a gpu-memory annotation. "
        "KAI calls no extenders and shares GPUs without replicas: turn the plugin's sharing off "
        "on its nodes, and use KAI's own gpu-memory annotation.",
    )


def _disagreements(sources: Sequence[SourceReport]) -> Iterator[Finding]:
    for rank, other in enumerate(sources[1:], start=1):
        ours, theirs = sources[0].adverts, other.adverts
        # The kubelet leaves out devices that are unhealthy, so only those in both must agree.
        pairs = [(ours[uuid], theirs[uuid]) for uuid in ours if uuid in theirs]
        if not pairs and ours and theirs:
            yield _disagreement(sources[0], _told(*ours.values()), other, _told(*theirs.values()))
        elif differing := next((pair for pair in pairs if pair[0] != pair[1]), None):
            yield _disagreement(sources[0], _told(differing[0]), other, _told(differing[1]))
        elif {sources[rank - 1].strategy, other.strategy} == STRATEGY_NAMES.keys():
            above = sources[rank - 1]
            yield _disagreement(
                above, STRATEGY_NAMES[above.strategy], other, STRATEGY_NAMES[other.strategy]
            )


def _told(*adverts: AdvertisedResource) -> str:
    return short_list(f"{resource.resource} × {resource.replica_count}" for resource in adverts)


def _disagreement(trusted: SourceReport, one: str, other: SourceReport, another: str) -> Finding:
    first, second = SOURCE_NAMES[trusted.source], SOURCE_NAMES[other.source]
    message = f"A device is shared as {one} by {first}, but as {another} by {second}."
    return warning(Code.SOURCES_DISAGREE, second, f"{message} The first is used.", _STALE)


def _unmatched(files: SharingFiles, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """What the files say of devices that this node does not have."""
    config, labels = files.config, files.labels
    names = [name for _uuid, name in resource_names(gpus, _mig_strategy(files))]
    if config and (unused := [name for name in config.shared if name not in names]):
        yield note(
            Code.RESOURCE_UNMATCHED,
            short_list(unused),
            f"The device plugin's config shares {short_list(unused)}, but no device here is that.",
            "If one should be, check the name, the MIG profiles and flags.migStrategy.",
        )
    # With several models, or MIG, the count is of only some of the devices.
    plain = len({gpu.name for gpu in gpus}) == 1 and not any(gpu.mig_enabled for gpu in gpus)
    if labels and plain and labels.device_count not in (None, len(gpus)):
        message = f"The node's labels count {labels.device_count} GPUs, and the driver {len(gpus)}."
        fix = "Restart GPU Feature Discovery, and check that this server can see every GPU."
        yield warning(Code.SOURCES_DISAGREE, SOURCE_NAMES[SHARING_SOURCE_NODE_LABELS], message, fix)
