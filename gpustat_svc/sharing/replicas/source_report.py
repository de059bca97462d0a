"""What one source says of how the GPUs are advertised, in terms that all sources share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpustat_svc.v1.config_pb2 import SHARING_STRATEGY_UNSPECIFIED, SharingSource, SharingStrategy

MIG_STRATEGIES = ("none", "single", "mixed")
# The API's counts are 32-bit, and a node has at most a few hundred devices.
MAX_REPLICAS = 1_000_000

GKE_STRATEGIES: Mapping[str, SharingStrategy.ValueType] = {
    "time-sharing": SharingStrategy.SHARING_STRATEGY_TIME_SLICING,
    "mps": SharingStrategy.SHARING_STRATEGY_MPS,
}


class AdvertisedResource(NamedTuple):
    """A device is offered `replica_count` times, as this resource."""

    resource: str
    replica_count: int = 1


@dataclass(frozen=True)
class SourceReport:
    source: SharingSource.ValueType
    # By the UUID of each visible device that is advertised.
    adverts: Mapping[str, AdvertisedResource]
    # How the replicas share a device. Unspecified where the source cannot tell.
    strategy: SharingStrategy.ValueType = SHARING_STRATEGY_UNSPECIFIED
