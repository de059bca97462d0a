"""Finds the GPUs and PCI addresses that a command names, even when the driver cannot list them."""

import functools
import os
import socket
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import NamedTuple

import click

from gpustat_svc._base import proc
from gpustat_svc._base.errors import ConditionCode
from gpustat_svc._base.text import quoted, short_list, valid_unicode
from gpustat_svc.agent.health.kernel_messages import pci_address
from gpustat_svc.agent.store.location import is_in_home
from gpustat_svc.agent.store.locks import has_server
from gpustat_svc.agent.store.records import Fault, KnownGpu, Records, node_key
from gpustat_svc.cli.oneshot import read_nvml
from gpustat_svc.cli.output import print_notice
from gpustat_svc.model.selectors import by_index_or_uuid, by_pci_bus_id
from gpustat_svc.v1.snapshot_pb2 import Gpu

_read_nvml_once = functools.cache(read_nvml)


class NamedDevice(NamedTuple):
    """A GPU or a PCI address that a command names, with the node's records about that address."""

    gpu: Gpu | None  # There is none for an NVSwitch, or for a GPU that has never started.
    node_faults: Sequence[Fault] = ()
    missing_gpus: Sequence[KnownGpu] = ()
    node_key: str = ""  # Without a GPU, this is what stands for the address in the records.

    @property
    def key(self) -> str:
        return self.gpu.uuid if self.gpu else self.node_key

    @property
    def address(self) -> str:
        return pci_address(self.gpu.pci_bus_id) if self.gpu else self.node_key.partition("@")[0]


class _Node(NamedTuple):
    """The records of one node, among those of all that share the directory."""

    gpus: list[KnownGpu]
    faults: list[Fault]

    @property
    def hostname(self) -> str:
        """The name under which a server last wrote any of them, or "" if there are none."""
        names = [(gpu.time_ns, gpu.hostname) for gpu in self.gpus]
        names += [(fault.time_ns, fault.uuid.partition("@")[2]) for fault in self.faults]
        return max(names, default=(0, ""))[1]


class KnownDevices:
    """This node's devices, as the servers have stored them and as the driver lists them now."""

    def __init__(self, records: Records, directory: Path, host_root: Path | None) -> None:
        self._records = records
        self._directory = directory
        self.boot_id = proc.trusted_boot_id(host_root)

    @property
    def hostname(self) -> str:
        """The name that this node has for its servers."""
        return self._node.hostname

    @property
    def has_server(self) -> bool:
        """Whether a running server uses the directory."""
        return has_server(self._directory)

    def find_gpus(self, selectors: Sequence[str]) -> list[Gpu]:
        """Return the distinct GPUs that the selectors name. Raises UsageError."""
        return list({gpu.uuid: gpu for gpu in map(self._find_gpu, selectors)}.values())

    def find_devices(self, selectors: Sequence[str], logged: Set[str]) -> list[NamedDevice]:
        """Return the distinct GPUs and addresses with faults that they name. Raises UsageError.

        `logged` has the addresses of the kernel log, whose faults may not have been stored yet.
        """
        found = (self._find_device(text, logged) for text in selectors)
        return list({device.key: device for device in found}.values())

    def _find_device(self, text: str, logged: Set[str]) -> NamedDevice:
        if faults := [fault for fault in self._node.faults if _names(text, fault.address)]:
            gpus = [gpu for gpu in self._latest_by_address if _names(text, gpu.pci_bus_id)]
            addresses = [fault.address for fault in faults]
            addresses += [gpu.pci_bus_id for gpu in gpus if not self._faults_at(gpu.pci_bus_id)]
            if len(set(addresses)) > 1:
                could_mean = f"could mean {short_list(addresses)}"
                raise click.UsageError(f"{quoted(text)} {could_mean}. Give the PCI domain too.")
            if not gpus:
                return NamedDevice(None, faults, node_key=faults[0].uuid)
        elif not any(_names(text, gpu.pci_bus_id) for gpu in self._node.gpus):
            named = [address for address in logged if _names(text, address)]
            if len(named) == 1 and self.hostname:
                return NamedDevice(None, node_key=node_key(self.hostname, named[0]))
        gpu = self._find_gpu(text)
        known = self._records.gpus.get(gpu.uuid)
        if known and known not in self._latest_by_address:
            # It is another node's, or its address now belongs to the card that replaced it.
            return NamedDevice(gpu)
        here = [other for other in self._node.gpus if _names(gpu.pci_bus_id, other.pci_bus_id)]
        is_gone = any(self._is_gone(other) for other in here if other in self._latest_by_address)
        # The cards that it once replaced go with it, or one of those would be missed in its place.
        return NamedDevice(gpu, self._faults_at(gpu.pci_bus_id), here if is_gone else ())

    def _find_gpu(self, text: str) -> Gpu:
        if text.upper().startswith("MIG-"):
            advice = "Name the GPU that it is part of."
            raise click.UsageError(f"{quoted(text)} is a MIG device. {advice}")
        indices: set[int] = set()
        for gpus in self._candidates(text):
            indices |= {gpu.index for gpu in gpus}
            found = [g for g in gpus if by_index_or_uuid(text, [g]) or by_pci_bus_id(text, [g])]
            if len(found) > 1:
                uuids = short_list(gpu.uuid for gpu in found)
                raise click.UsageError(f"{quoted(text)} could mean {uuids}. Give the whole UUID.")
            if found:
                return found[0]
        known = ", ".join(map(str, sorted(indices))) or "none"
        raise click.UsageError(
            f"{quoted(text)} is not the index, UUID or PCI bus ID of a GPU here (known: {known})."
            + ("" if self._node.gpus else self._why_none_is_known())
        )

    def _why_none_is_known(self) -> str:
        if _listed_now():
            return ""
        outage = _read_nvml_once().header.error.code
        cause = f"The driver lists no GPU ({outage})" if outage else "The driver lists no GPU"
        if not (others := short_list(gpu.hostname for gpu in self._records.gpus.values())):
            return f" {cause}, and no server has stored one in {self._directory}."
        return f" {cause}. Those stored are of {others}: if that is this node, set NODE_NAME to it."

    def _candidates(self, text: str) -> Iterator[list[Gpu]]:
        """Yield the lists of GPUs to search, in order.

        The servers' lists of this boot come first, because their indices are those that `show`
        prints. A GPU's index from before counts only if no GPU has that index now.
        """
        # Several hosts can share a home directory, and only a UUID means the same on all of them.
        if text.upper().startswith("GPU-"):
            yield _as_gpus(self._records.gpus.values())
            yield _listed_now()
            return
        present = [gpu for gpu in self._latest_by_address if not self._has_missing_fault(gpu)]
        yield _as_gpus(gpu for gpu in present if not self._is_of_earlier_boot(gpu))
        yield _listed_now()
        yield _as_gpus(gpu for gpu in present if gpu.boot_id == self._node.gpus[-1].boot_id)
        yield _as_gpus(self._latest_by_address)

    @functools.cached_property
    def _node(self) -> _Node:
        """This node's records. Its servers may know it by another name, as they do in a pod."""
        gpus = self._records.gpus.values()
        names = {valid_unicode(os.environ.get("NODE_NAME") or socket.gethostname())}
        names |= {gpu.hostname for gpu in gpus if self.boot_id and gpu.boot_id == self.boot_id}
        if (node := self._node_named(names)).gpus or not gpus:
            return node
        if uuids := {gpu.uuid for gpu in _listed_now()}:
            return self._node_named(names | {gpu.hostname for gpu in gpus if gpu.uuid in uuids})
        # With the driver down after a reboot, nothing shows whose the records are. They are taken
        # for this node's only if there is no sign that several nodes share the directory.
        others, boot_ids = {gpu.hostname for gpu in gpus}, {gpu.boot_id for gpu in gpus}
        is_one_node = len(others) == 1 or (len(boot_ids) == 1 and all(boot_ids))
        if node.faults or not is_one_node or is_in_home(self._directory, os.environ):
            return node
        print_notice(f"The driver lists no GPU, so this node is taken to be {short_list(others)}.")
        return self._node_named(others)

    def _node_named(self, names: set[str]) -> _Node:
        """Return the records under these host names, with the GPUs in the order of listing."""
        gpus = [gpu for gpu in self._records.gpus.values() if gpu.hostname in names]
        # The clock may have been set back since an earlier boot.
        gpus.sort(key=lambda gpu: (self._is_listed_in_this_boot(gpu), gpu.time_ns))
        faults = (f for name in names for f in self._records.node_faults(name, self.boot_id))
        return _Node(gpus, sorted(set(faults), key=lambda fault: (fault.uuid, fault.code)))

    @functools.cached_property
    def _latest_by_address(self) -> list[KnownGpu]:
        """This node's GPUs, without those that another has replaced at the same address."""
        return list({gpu.pci_bus_id.lower() or gpu.uuid: gpu for gpu in self._node.gpus}.values())

    def _faults_at(self, bus_id: str) -> list[Fault]:
        return [fault for fault in self._node.faults if _names(bus_id, fault.address)]

    def _has_missing_fault(self, gpu: KnownGpu) -> bool:
        return any(f.code == ConditionCode.GPU_MISSING for f in self._faults_at(gpu.pci_bus_id))

    def _is_listed_in_this_boot(self, gpu: KnownGpu) -> bool:
        return bool(self.boot_id) and gpu.boot_id == self.boot_id

    def _is_of_earlier_boot(self, gpu: KnownGpu) -> bool:
        return bool(self.boot_id and gpu.boot_id) and gpu.boot_id != self.boot_id

    def _is_gone(self, gpu: KnownGpu) -> bool:
        """Return whether a server has found a GPU missing, or the next to start would."""
        if self._has_missing_fault(gpu):
            return True
        # A running server that has listed nothing since is still waiting for the driver.
        is_awaited = gpu.boot_id == self._node.gpus[-1].boot_id and self.has_server
        if is_awaited or not self._is_of_earlier_boot(gpu):
            return False
        # A listed GPU whose UUID cannot be read may be this one.
        return all(listed.uuid not in ("", gpu.uuid) for listed in _read_nvml_once().gpus)


def _listed_now() -> list[Gpu]:
    return [gpu for gpu in _read_nvml_once().gpus if gpu.uuid]


def _as_gpus(known: Iterable[KnownGpu]) -> list[Gpu]:
    return [Gpu(uuid=gpu.uuid, index=gpu.gpu_index, pci_bus_id=gpu.pci_bus_id) for gpu in known]


def _names(text: str, bus_id: str) -> bool:
    """Return whether a text is some form of this PCI bus ID."""
    return bool(by_pci_bus_id(text, [Gpu(pci_bus_id=bus_id)]))
