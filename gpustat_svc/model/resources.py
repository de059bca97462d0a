"""The Kubernetes resource names under which NVIDIA's device plugin advertises devices."""

import re
from collections.abc import Iterator, Sequence

from gpustat_svc.model.devices import is_mig_parent
from gpustat_svc.v1.snapshot_pb2 import Gpu

PREFIX = "nvidia.com/"
GPU = PREFIX + "gpu"
SHARED = ".shared"
GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu(\.shared)?|mig-.+)")


def resource_names(gpus: Sequence[Gpu], mig_strategy: str) -> Iterator[tuple[str, str]]:
    """Yield the UUID and default resource name of each device that the plugin would advertise."""
    for gpu in gpus:
        if mig_strategy == "none" or not is_mig_parent(gpu):
            if gpu.uuid:
                yield gpu.uuid, GPU
            continue
        for device in gpu.mig_devices:
            mixed = f"{PREFIX}mig-{device.profile.replace('+', '.')}"
            yield device.uuid, GPU if mig_strategy == "single" else mixed
