"""Every GPU that this server has seen, each under the index that it first had.

NVML's indices shift when a GPU drops out, and a new worker knows nothing of the one before.
Visibility rests on the indices given here, so none ever passes from one GPU to another.
"""

import itertools

from gpustat_svc.model.devices import IDENTITY_FIELDS, mig_query_failed, unreadable_gpu, was_read
from gpustat_svc.sources import conditions
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_FAILED, Gpu, Snapshot


class DeviceIndex:
    def __init__(self) -> None:
        # At each index, that GPU's latest entry with readings. Only its identity is used.
        self._known: list[Gpu] = []
        # Indices given to latecomers whose own was taken. To NVML and CUDA, they mean other GPUs.
        self.synthetic_indices: set[int] = set()

    def assign(self, reading: Snapshot) -> list[Gpu]:
        """Every GPU ever seen, in index order: as in this reading, or without readings."""
        listed = self._place(list(reading.gpus))
        # Absence means loss only if the driver got as far as listing its GPUs.
        absence = conditions.GPU_LOST if reading.gpus else None
        gpus = []
        for index, known in enumerate(self._known):
            gpu = listed.get(index) or unreadable_gpu(index, "", MISSING_REASON_FAILED, absence)
            gpu.index = index
            _recall(gpu, known)
            if was_read(gpu):
                self._known[index] = gpu
            else:
                known.uuid = gpu.uuid
            gpus.append(gpu)
        return gpus

    def _place(self, gpus: list[Gpu]) -> dict[int, Gpu]:
        indices = {known.uuid: index for index, known in enumerate(self._known) if known.uuid}
        if self._still_in_line(gpus, indices):
            self._known.extend(Gpu() for _ in range(len(gpus) - len(self._known)))
            return dict(enumerate(gpus))
        indices |= self._named_at_last(gpus, indices)
        placed: dict[int, Gpu] = {}
        # A position now says nothing, so an entry without a UUID cannot be placed. One that was
        # read comes last and wins: an unread one has only the UUID that its position used to have.
        for gpu in sorted((gpu for gpu in gpus if gpu.uuid), key=was_read):
            if gpu.uuid not in indices:
                indices[gpu.uuid] = len(self._known)
                if gpu.index != len(self._known):
                    self.synthetic_indices.add(len(self._known))
                self._known.append(Gpu())
            placed[indices[gpu.uuid]] = gpu
        return placed

    def _named_at_last(self, gpus: list[Gpu], indices: dict[str, int]) -> dict[str, int]:
        """New UUIDs that belong to nameless entries, as shown by the known GPUs on either side."""
        known = [(at, indices[gpu.uuid]) for at, gpu in enumerate(gpus) if gpu.uuid in indices]
        posts = [(-1, -1), *known, (len(gpus), len(self._known))]
        claims: dict[int, str] = {}
        for (start, low), (end, high) in itertools.pairwise(posts):
            if end - start == high - low:
                for index, gpu in enumerate(gpus[start + 1 : end], low + 1):
                    if gpu.uuid and not self._known[index].uuid:
                        claims[index] = gpu.uuid
        return {uuid: index for index, uuid in claims.items()}

    def _still_in_line(self, gpus: list[Gpu], indices: dict[str, int]) -> bool:
        taken = set(indices.values())
        return len(gpus) >= len(self._known) and all(
            indices[gpu.uuid] == position if gpu.uuid in indices else position not in taken
            for position, gpu in enumerate(gpus)
            if gpu.uuid
        )


def _recall(gpu: Gpu, known: Gpu) -> None:
    """Fill in what the GPU is, where this reading could not tell."""
    if not was_read(gpu):
        gpu.uuid = gpu.uuid or known.uuid
        reason = gpu.missing[0].reason
        for field in IDENTITY_FIELDS:
            if known.HasField(field):  # type: ignore[arg-type]
                setattr(gpu, field, getattr(known, field))
            else:
                gpu.missing.add(field=field, reason=reason)
    if known.mig_devices and mig_query_failed(gpu):
        # A MIG UUID must still lead to its parent, to show what has become of it.
        listed = {device.uuid for device in gpu.mig_devices}
        for device in known.mig_devices:
            if device.uuid not in listed:
                gpu.mig_devices.append(device)
                gpu.mig_devices[-1].ClearField("memory")
