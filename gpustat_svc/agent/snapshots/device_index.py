"""Gives each GPU an index that it keeps for as long as the server runs.

NVML's indices shift when a GPU drops out. CUDA_VISIBLE_DEVICES is applied to the indices given
here, so if one passed from one GPU to another, a hidden GPU would become visible.
"""

import itertools
from collections.abc import Sequence

from gpustat_svc.agent import conditions
from gpustat_svc.model.devices import IDENTITY_FIELDS, mig_query_failed, unreadable_gpu, was_read
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_FAILED, Gpu


class DeviceIndex:
    """Every GPU that the server has seen, each under the index that it first had."""

    def __init__(self) -> None:
        # At each index, the GPU as it was last read. It supplies the identity when a read fails.
        self._known: list[Gpu] = []
        # A GPU that appears late gets the next free index if its NVML index is taken. These are
        # such indices. To NVML and CUDA, they mean other GPUs.
        self.synthetic_indices: set[int] = set()

    def assign(self, reading: Sequence[Gpu]) -> list[Gpu]:
        """Return every GPU ever seen, in index order. One that the reading lacks has no values."""
        listed = self._place(list(reading))
        # A GPU is not lost if the driver lists none, or has yet to say which one some index is.
        is_complete = reading and all(gpu.uuid or gpu.health.conditions for gpu in reading)
        absence = conditions.GPU_LOST if is_complete else None
        gpus = []
        for index, known in enumerate(self._known):
            gpu = listed.get(index) or unreadable_gpu(index, "", MISSING_REASON_FAILED, absence)
            gpu.index = index
            _fill_identity(gpu, known)
            if was_read(gpu):
                self._known[index] = gpu
            else:
                known.uuid = gpu.uuid
            gpus.append(gpu)
        return gpus

    def _place(self, gpus: list[Gpu]) -> dict[int, Gpu]:
        """Return a reading's GPUs by their permanent index. New GPUs are given one."""
        indices = {known.uuid: index for index, known in enumerate(self._known) if known.uuid}
        if self._order_is_unchanged(gpus, indices):
            self._known.extend(Gpu() for _ in range(len(gpus) - len(self._known)))
            return dict(enumerate(gpus))
        indices |= self._newly_identified(gpus, indices)
        placed: dict[int, Gpu] = {}
        # The positions have shifted, so a GPU without a UUID cannot be placed. An unreadable GPU
        # carries the UUID that its position had before, which may now be another's. The GPUs that
        # were read are therefore placed last, and replace it.
        for gpu in sorted((gpu for gpu in gpus if gpu.uuid), key=was_read):
            if gpu.uuid not in indices:
                indices[gpu.uuid] = len(self._known)
                if gpu.index != len(self._known):
                    self.synthetic_indices.add(len(self._known))
                self._known.append(Gpu())
            placed[indices[gpu.uuid]] = gpu
        return placed

    def _newly_identified(self, gpus: list[Gpu], indices: dict[str, int]) -> dict[str, int]:
        """Return the index of each GPU that was listed before, but whose UUID is read only now.

        It is recognised by its position between two known GPUs whose distance has not changed.
        """
        known = [(at, indices[gpu.uuid]) for at, gpu in enumerate(gpus) if gpu.uuid in indices]
        bounds = [(-1, -1), *known, (len(gpus), len(self._known))]
        uuids: dict[int, str] = {}
        for (start, low), (end, high) in itertools.pairwise(bounds):
            if end - start == high - low:
                for index, gpu in enumerate(gpus[start + 1 : end], low + 1):
                    if gpu.uuid and not self._known[index].uuid:
                        uuids[index] = gpu.uuid
        return {uuid: index for index, uuid in uuids.items()}

    def _order_is_unchanged(self, gpus: list[Gpu], indices: dict[str, int]) -> bool:
        """Return whether each GPU's position in the reading can serve as its index."""
        taken = set(indices.values())
        return len(gpus) >= len(self._known) and all(
            indices[gpu.uuid] == position if gpu.uuid in indices else position not in taken
            for position, gpu in enumerate(gpus)
            if gpu.uuid
        )


def _fill_identity(gpu: Gpu, known: Gpu) -> None:
    """Copy the identity and MIG devices that this reading lacks from an earlier reading."""
    if not was_read(gpu):
        gpu.uuid = gpu.uuid or known.uuid
        reason = gpu.missing[0].reason
        for field in IDENTITY_FIELDS:
            if known.HasField(field):  # type: ignore[arg-type]
                setattr(gpu, field, getattr(known, field))
            else:
                gpu.missing.add(field=field, reason=reason)
    if known.mig_devices and mig_query_failed(gpu):
        # A caller who selects a MIG UUID must still get its parent, to see the failure.
        listed = {device.uuid for device in gpu.mig_devices}
        for device in known.mig_devices:
            if device.uuid not in listed:
                gpu.mig_devices.append(device)
                gpu.mig_devices[-1].ClearField("memory")
