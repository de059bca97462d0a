"""What one source says of how the GPUs are advertised, in terms that all sources share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpustat_svc.sources.source import is_divided
from gpustat_svc.v1.config_pb2 import SHARING_STRATEGY_UNSPECIFIED, SharingSource, SharingStrategy
from gpustat_svc.v1.snapshot_pb2 import Gpu

PREFIX = "nvidia.com/"
GPU = PREFIX + "gpu"
SHARED = ".shared"
MIG_STRATEGIES = ("none", "single", "mixed")
# The API's counts are 32-bit, and a node has at most a few hundred devices.
MAX_REPLICAS = 1_000_000

GKE_STRATEGIES: Mapping[str, SharingStrategy.ValueType] = {
    "time-sharing": SharingStrategy.SHARING_STRATEGY_TIME_SLICING,
    "mps": SharingStrategy.SHARING_STRATEGY_MPS,
}


class Advert(NamedTuple):
    """A device is offered `replica_count` times, as this resource."""

    resource: str
    replica_count: int = 1


@dataclass(frozen=True)
class Statement:
    source: SharingSource.ValueType
    # By the UUID of each visible device that is advertised.
    adverts: Mapping[str, Advert]
    # How the replicas share a device. Unspecified where the source cannot tell.
    strategy: SharingStrategy.ValueType = SHARING_STRATEGY_UNSPECIFIED


def resource_names(gpus: Sequence[Gpu], mig_strategy: str) -> Iterator[tuple[str, str]]:
    """Each device that the plugin would find, and its resource before any renaming."""
    for gpu in gpus:
        if mig_strategy == "none" or not is_divided(gpu):
            if gpu.uuid:
                yield gpu.uuid, GPU
            continue
        for device in gpu.mig_devices:
            mixed = f"{PREFIX}mig-{device.profile.replace('+', '.')}"
            yield device.uuid, GPU if mig_strategy == "single" else mixed
