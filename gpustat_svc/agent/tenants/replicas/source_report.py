"""The common form in which the kubelet, the plugin's config and the labels describe sharing."""

from collections.abc import Mapping
from typing import NamedTuple

from gpustat_svc.v1.config_pb2 import SHARING_STRATEGY_UNSPECIFIED, SharingSource, SharingStrategy

MIG_STRATEGIES = ("none", "single", "mixed")
# This limit keeps a node's total within the API's 32-bit counts, even with hundreds of devices.
MAX_REPLICAS = 1_000_000

# GKE's names for the strategies, in both its node labels and its config file.
GKE_STRATEGIES: Mapping[str, SharingStrategy.ValueType] = {
    "time-sharing": SharingStrategy.SHARING_STRATEGY_TIME_SLICING,
    "mps": SharingStrategy.SHARING_STRATEGY_MPS,
}


class AdvertisedResource(NamedTuple):
    """The resource name under which a device is advertised, and its number of replicas."""

    resource: str
    replica_count: int = 1


class SourceReport(NamedTuple):
    """How the devices are advertised according to one source."""

    source: SharingSource.ValueType
    # By the UUID of each visible device that is advertised.
    advertised: Mapping[str, AdvertisedResource]
    # Time-slicing or MPS. It is unspecified if the source does not know, as the kubelet does not.
    strategy: SharingStrategy.ValueType = SHARING_STRATEGY_UNSPECIFIED
