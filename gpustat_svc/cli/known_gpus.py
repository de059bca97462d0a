"""Finds the GPUs that a command names, even when the driver can no longer list them."""

import functools
import os
import socket
from collections.abc import Iterator, Sequence

import click

from gpustat_svc._base import proc
from gpustat_svc._base.text import quoted, short_list
from gpustat_svc.agent.store.records import KnownGpu, Records
from gpustat_svc.cli.oneshot import read_nvml
from gpustat_svc.model.selectors import by_index_or_uuid, by_pci_bus_id
from gpustat_svc.v1.snapshot_pb2 import Gpu

_read_nvml_once = functools.cache(read_nvml)


def find_gpus(selectors: Sequence[str], records: Records) -> list[Gpu]:
    """Return the distinct GPUs that the selectors name. Raises UsageError."""
    found = (_find(text, records) for text in selectors)
    return list({gpu.uuid: gpu for gpu in found}.values())


def _find(text: str, records: Records) -> Gpu:
    if text.upper().startswith("MIG-"):
        raise click.UsageError(f"{quoted(text)} is a MIG device. Name the GPU that it is part of.")
    indices: set[int] = set()
    for gpus in _candidates(text, records):
        indices |= {gpu.index for gpu in gpus}
        found = [gpu for gpu in gpus if by_index_or_uuid(text, [gpu]) or by_pci_bus_id(text, [gpu])]
        if len(found) > 1:
            uuids = short_list(gpu.uuid for gpu in found)
            raise click.UsageError(f"{quoted(text)} could mean {uuids}. Give the whole UUID.")
        if found:
            return found[0]
    known = ", ".join(map(str, sorted(indices))) or "none"
    raise click.UsageError(
        f"{quoted(text)} is not the index, UUID or PCI bus ID of a GPU here (known: {known})."
    )


def _candidates(text: str, records: Records) -> Iterator[list[Gpu]]:
    """Yield the lists of GPUs to search, in order.

    The servers' lists come first, because their indices are those that `show` prints.
    """
    # Several hosts can share a home directory, and only a UUID means the same on all of them.
    is_uuid = text.upper().startswith("GPU-")
    known = list(records.gpus.values())
    yield [
        Gpu(uuid=gpu.uuid, index=gpu.gpu_index, pci_bus_id=gpu.pci_bus_id)
        for gpu in (known if is_uuid else _of_this_host(known))
    ]
    yield [gpu for gpu in _read_nvml_once().gpus if gpu.uuid]


def _of_this_host(known: Sequence[KnownGpu]) -> list[KnownGpu]:
    """Return the GPUs that were listed in this boot, or else in this host's latest."""
    hostname, boot_id = os.environ.get("NODE_NAME") or socket.gethostname(), proc.boot_id()
    if this_boot := [gpu for gpu in known if gpu.boot_id == boot_id]:
        return this_boot
    own = sorted((gpu for gpu in known if gpu.hostname == hostname), key=lambda gpu: gpu.time_ns)
    return [gpu for gpu in own if gpu.boot_id == own[-1].boot_id]
