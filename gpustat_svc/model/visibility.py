"""Applies CUDA_VISIBLE_DEVICES, which NVML itself ignores. docs/visibility.md has the rules."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpustat_svc._base.errors import Code
from gpustat_svc._base.text import quoted, valid_unicode
from gpustat_svc.model.findings import warning
from gpustat_svc.model.selectors import BARE_UUID_PREFIX, DeviceRef, by_index_or_uuid, restrict
from gpustat_svc.v1.config_pb2 import GpuFiltering
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu

Rule = Literal["lenient", "cuda"]
VARIABLE = "CUDA_VISIBLE_DEVICES"

# Before this driver branch, a CUDA process that has a MIG device can use no other device:
# https://docs.nvidia.com/datacenter/tesla/mig-user-guide/mig-device-names.html
MANY_MIG_DEVICES_SINCE = 570
_LEADING_NUMBER = re.compile(r"([+-]?)0*([0-9]+)")
_UUID_KINDS = ("GPU-", "MIG-")
_PROBLEMS = {
    Code.ENTRY_INVALID: "is not a GPU index or UUID",
    Code.ENTRY_ABSENT: "names no GPU that the driver can identify",
    Code.ENTRY_AMBIGUOUS: "is the start of more than one UUID",
    Code.ENTRY_REPEATED: "names a GPU a second time",
}


@dataclass
class _Selection:
    """The devices that the variable selects under one rule, and its invalid entries."""

    devices: list[DeviceRef] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def reject(self, entry: str, code: Code, consequence: str) -> None:
        finding = warning(
            code,
            entry,
            f"{VARIABLE}: {quoted(entry)} {_PROBLEMS[code]}, so {consequence}.",
            "List each GPU once, by the index or UUID that `nvidia-smi -L` prints here.",
        )
        if finding not in self.findings:
            self.findings.append(finding)


class Visibility:
    """Removes hidden GPUs from readings, and describes the filtering in `state`.

    The rule `cuda` reads the variable exactly as CUDA does. `lenient` skips invalid entries.
    """

    def __init__(self, environment: Mapping[str, str], rule: Rule) -> None:
        self._rule = rule
        self._pci_order = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        self._first_matches: dict[str, list[DeviceRef]] = {}
        self._layout: object = None
        self._synthetic_indices: Collection[int] = ()
        self._visible: set[DeviceRef] = set()
        self.state = GpuFiltering(filtering_active=VARIABLE in environment)
        if VARIABLE in environment:
            self.state.cuda_visible_devices = valid_unicode(environment[VARIABLE])
        if "NVIDIA_VISIBLE_DEVICES" in environment:
            self.state.nvidia_visible_devices = valid_unicode(environment["NVIDIA_VISIBLE_DEVICES"])

    def apply(
        self, gpus: Sequence[Gpu], driver_version: str, synthetic_indices: Collection[int] = ()
    ) -> list[Gpu]:
        """Return the visible GPUs among all of the node's, and update `state`.

        `synthetic_indices` are those that `DeviceIndex` made up for GPUs that appeared later. CUDA
        does not know them, so no entry can mean them.
        """
        self._synthetic_indices = synthetic_indices
        layout = [(gpu.uuid, gpu.name, [d.uuid for d in gpu.mig_devices]) for gpu in gpus]
        if gpus and layout != self._layout:
            self._layout = layout
            self._update(gpus, driver_version)
        visible = restrict(gpus, self._visible)
        if len(visible) < len(gpus):
            _drop_links_to_others(visible)
        return visible

    def is_visible(self, device: DeviceRef) -> bool:
        return device in self._visible

    def _update(self, gpus: Sequence[Gpu], driver_version: str) -> None:
        state = self.state
        if state.filtering_active:
            lenient, cuda = self._lenient(gpus), self._cuda(gpus, driver_version)
        else:
            lenient = cuda = _Selection([DeviceRef(gpu.index) for gpu in gpus])
        chosen = cuda if self._rule == "cuda" else lenient
        self._visible = set(chosen.devices)
        visible_ids = _gpu_ids(chosen.devices)
        state.visible_gpu_ids[:] = visible_ids
        # These are the visible GPUs that a CUDA program would find too, in the order it finds them.
        state.cuda_gpu_ids[:] = [index for index in _gpu_ids(cuda.devices) if index in visible_ids]
        state.total_system_gpus = len(gpus)
        state.visible_gpu_count = len(visible_ids)
        del state.findings[:]
        state.findings.extend(chosen.findings)
        if set(lenient.devices) != set(cuda.devices):
            state.findings.append(_disagreement(state.cuda_visible_devices, lenient, cuda))
        by_uuid = _is_uuid(state.cuda_visible_devices.strip(), gpus)
        mixed = len({gpu.name for gpu in gpus if gpu.name}) > 1
        if mixed and visible_ids and not by_uuid and not self._pci_order:
            state.findings.append(_ORDER_UNCERTAIN)

    def _lenient(self, gpus: Sequence[Gpu]) -> _Selection:
        selection = _Selection()
        for entry in self.state.cuda_visible_devices.replace(",", " ").split():
            found = self._resolve(entry, gpus)
            if isinstance(found, Code):
                selection.reject(entry, found, "it is skipped")
            elif found in selection.devices:
                selection.reject(entry, Code.ENTRY_REPEATED, "it is skipped")
            else:
                selection.devices.append(found)
        return selection

    def _cuda(self, gpus: Sequence[Gpu], driver_version: str) -> _Selection:
        selection = _Selection()
        entries = [entry.strip() for entry in self.state.cuda_visible_devices.split(",")]
        by_uuid = _is_uuid(entries[0], gpus)  # The first entry sets the kind for all.
        if not entries[-1]:
            entries.pop()
        for entry in entries:
            name = _as_cuda_reads(entry, by_uuid, gpus)
            found = self._resolve(name, gpus) if name else Code.ENTRY_INVALID
            if isinstance(found, Code):
                selection.reject(entry, found, "it ends the list")
                break
            if found in selection.devices:
                selection.reject(entry, Code.ENTRY_REPEATED, "no GPU is visible")
                selection.devices.clear()
                break
            selection.devices.append(found)
        selection.devices = _usable_together(selection.devices, gpus, driver_version)
        return selection

    def _resolve(self, entry: str, gpus: Sequence[Gpu]) -> DeviceRef | Code:
        """Return the device that an entry names, or the code of its problem."""
        # An entry keeps its first match, so a GPU that appears later cannot change its meaning.
        found = self._first_matches.get(entry) or by_index_or_uuid(entry, gpus)
        if found is None:  # It is neither an index nor a UUID. One that matches nothing gives [].
            return Code.ENTRY_INVALID
        if entry.isdecimal() and int(entry) in self._synthetic_indices:
            return Code.ENTRY_ABSENT
        self._first_matches[entry] = found
        if len(found) > 1:
            return Code.ENTRY_AMBIGUOUS
        return found[0] if restrict(gpus, found) else Code.ENTRY_ABSENT


def _is_uuid(text: str, gpus: Sequence[Gpu]) -> bool:
    """Return whether a text starts like a UUID, or like one that this node prints without GPU-."""
    bare = BARE_UUID_PREFIX.match(text)
    return text.startswith(_UUID_KINDS) or bool(bare and by_index_or_uuid(bare[0], gpus))


def _as_cuda_reads(entry: str, by_uuid: bool, gpus: Sequence[Gpu]) -> str | None:
    """Return the index or UUID that CUDA takes from an entry, or None if it is invalid."""
    if by_uuid:
        return entry if _is_uuid(entry, gpus) else None
    # CUDA parses an index as strtol does, so "1gpu" and "1 2" are both 1.
    number = _LEADING_NUMBER.match(entry)
    return number[2] if number and (number[1] != "-" or number[2] == "0") else None


def _usable_together(devices: list[DeviceRef], gpus: Sequence[Gpu], driver: str) -> list[DeviceRef]:
    """Return the devices that remain after CUDA's limits on the MIG devices of one process.

    An older driver allows one MIG device, and then no other device. A newer one allows one compute
    instance of each GPU instance.
    """
    branch = driver.partition(".")[0]
    if branch.isdecimal() and int(branch) < MANY_MIG_DEVICES_SINCE:
        return [device for device in devices if device.mig_uuid][:1] or devices
    instances = {d.uuid: d.gpu_instance_id for gpu in gpus for d in gpu.mig_devices}
    first_of_each: dict[tuple[int, int | None], DeviceRef] = {}
    for device in devices:
        first_of_each.setdefault((device.gpu_index, instances.get(device.mig_uuid)), device)
    return list(first_of_each.values())


def _drop_links_to_others(gpus: Sequence[Gpu]) -> None:
    uuids = {gpu.uuid for gpu in gpus}
    for links in (gpu.topology.links for gpu in gpus):
        for position in reversed(range(len(links))):
            if links[position].uuid not in uuids:
                del links[position]


def _gpu_ids(devices: list[DeviceRef]) -> list[int]:
    return list(dict.fromkeys(device.gpu_index for device in devices))


def _disagreement(value: str, lenient: _Selection, cuda: _Selection) -> Finding:
    # This gives only counts, because the other rule may select a GPU that must stay hidden.
    return warning(
        Code.RULES_DISAGREE,
        value,
        f"The rules read {VARIABLE} differently: `lenient` finds {len(lenient.devices)} "
        f"device(s), and a CUDA program {len(cuda.devices)}.",
        "Separate the entries with commas, use only indices or only UUIDs, and name each GPU once.",
    )


_ORDER_UNCERTAIN = warning(
    Code.CUDA_ORDER_UNCERTAIN,
    "CUDA_DEVICE_ORDER",
    "This node mixes GPU models and CUDA numbers the fastest first, so its indices may differ.",
    "Set CUDA_DEVICE_ORDER=PCI_BUS_ID for CUDA programs and this server, or name GPUs by UUID.",
)
