"""Finds the indices that the command's CUDA gives to GPUs, for `run --indices`.

With CUDA_DEVICE_ORDER=PCI_BUS_ID, CUDA numbers the GPUs that a process can open by their bus IDs:
https://docs.nvidia.com/cuda/cuda-c-programming-guide/#cuda-environment-variables
Under Slurm or in a container those are not all of the server's, so NVML is read from this process.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from gpustat_client import Client
from gpustat_svc._base.errors import Code
from gpustat_svc.agent.driver import outages
from gpustat_svc.cli.oneshot import read_nvml
from gpustat_svc.cli.run.outages import outage_error
from gpustat_svc.model.devices import is_late, is_mig_parent, mig_query_failed, was_read
from gpustat_svc.v1.snapshot_pb2 import Gpu

_SAMPLERS = ("identity", "mig_mode")
_BUS_ID = re.compile(r"([0-9a-f]+):([0-9a-f]+):([0-9a-f]+)\.([0-7])", re.IGNORECASE)
_DEFAULT_MPS_DIRECTORY = "/tmp/nvidia-mps"


def uncertain(cause: str) -> click.UsageError:
    return click.UsageError(f"--indices cannot tell how CUDA will number the GPUs: {cause}.")


def read_indices(client: Client) -> dict[str, int]:
    """Return the index of each GPU by its UUID.

    Raises UsageError if the indices are uncertain, and UnavailableError for an outage.
    """
    # An MPS server numbers the devices anew for its clients, by its own CUDA_VISIBLE_DEVICES:
    # https://docs.nvidia.com/deploy/mps/index.html#cuda-visible-devices
    mps_directory = os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or _DEFAULT_MPS_DIRECTORY
    if os.path.lexists(pipe := Path(mps_directory, "control")):
        raise uncertain(f"MPS may number them anew, because {pipe} exists")
    reading = read_nvml(_SAMPLERS)
    if (error := reading.header.error).code == Code.NVML_UNRESPONSIVE:
        raise outage_error(error)
    if error.code:
        client.snapshot(fields="index", max_age=0)  # This raises if the server has the outage too.
        raise uncertain(f"the driver cannot be read here ({error.code})")
    if any(is_late(gpu) and not gpu.health.conditions for gpu in reading.gpus):
        raise outage_error(outages.unresponsive("reading the GPUs"))
    return _number_by_bus_id(reading.gpus)


def variables_for(uuids: Sequence[str], indices: Mapping[str, int]) -> dict[str, str]:
    """Return the variables that give a command these GPUs, in this order."""
    if unknown := [uuid for uuid in uuids if uuid not in indices]:
        raise uncertain(f"the driver does not list {unknown[0]} here")
    visible = ",".join(str(indices[uuid]) for uuid in uuids)
    return {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _number_by_bus_id(gpus: Sequence[Gpu]) -> dict[str, int]:
    uuids: dict[tuple[int, ...], str] = {}
    for gpu in gpus:
        name = f"GPU {gpu.index} here"
        if not (was_read(gpu) and gpu.uuid):
            raise uncertain(f"{name} cannot be read, and CUDA may or may not count it")
        # With some drivers, one MIG device hides all other GPUs from CUDA:
        # https://docs.nvidia.com/datacenter/tesla/mig-user-guide/mig-device-names.html
        if is_mig_parent(gpu):
            raise uncertain(f"{name} is in MIG mode")
        if mig_query_failed(gpu):
            raise uncertain(f"{name} may be in MIG mode")
        match = _BUS_ID.fullmatch(gpu.pci_bus_id)
        if not match or (address := tuple(int(part, 16) for part in match.groups())) in uuids:
            raise uncertain(f"{name} has no PCI bus ID of its own")
        uuids[address] = gpu.uuid
    return {uuids[address]: index for index, address in enumerate(sorted(uuids))}
