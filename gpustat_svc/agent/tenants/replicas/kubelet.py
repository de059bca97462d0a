"""A client of the kubelet's PodResources API, which lists advertised devices and their holders."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError

from gpustat_svc.agent.tenants.replicas.source_report import AdvertisedResource
from gpustat_svc.kubelet.v1.pod_resources_pb2 import Allocatable, PodList
from gpustat_svc.model.selectors import without_replica

CALL_TIMEOUT_SECONDS = 2.0
# The allocatable devices seldom change, and their list can be megabytes long. So the list is
# fetched at most this often, and less often if it would exceed this average rate.
ALLOCATABLE_INTERVAL_SECONDS = 2.0
ALLOCATABLE_BYTES_PER_SECOND = 500_000
DRA_DRIVER = "gpu.nvidia.com"
# These pods of the GPU Operator claim every GPU with admin access, which the kubelet does not tell
# from an ordinary claim: https://github.com/NVIDIA/gpu-operator/tree/main/manifests
NVIDIAS_MONITORING_PODS = ("*/nvidia-dcgm-*", "*/nvidia-dra-validator-*")

_SERVICE = "/v1.PodResourcesLister"
_MAX_SOCKET_PATH_BYTES = 107
_CONNECT_ERRORS = ("No such file or directory", "Permission denied", "Connection refused")
_CHANNEL_OPTIONS = [
    # The default authority is the escaped socket path, which some servers reject:
    # https://github.com/grpc/grpc/issues/38142
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", 64 << 20),
    # A new channel must connect at once, and not inherit the back-off of the one that failed.
    ("grpc.use_local_subchannel_pool", 1),
]


@dataclass(frozen=True, order=True)
class PodName:
    """A pod as the kubelet identifies it. The PodResources API has no UIDs."""

    namespace: str
    name: str
    container: str = field(default="", compare=False)  # The one that has the device in question.


class PodResources(NamedTuple):
    """The kubelet's answer, keyed by the device plugin's IDs without their replica suffixes."""

    # None if the kubelet does not support GetAllocatableResources.
    advertised: Mapping[str, AdvertisedResource] | None
    # How many replicas each pod holds, by the resource or DRA driver and then the ID.
    holders: Mapping[tuple[str, str], Mapping[PodName, int]]


class KubeletError(Exception):
    """A failed call to the kubelet. The message is a clause that gives the cause."""


class KubeletThrottledError(KubeletError):
    """A call that the kubelet rejected because of the rate limit that all its clients share."""


class KubeletClient:
    """A blocking client, for use by one thread. It reconnects after a failure."""

    def __init__(self, path: str, ignored_pods: Sequence[str]) -> None:
        self._path = path
        self._ignored_pods = (*NVIDIAS_MONITORING_PODS, *ignored_pods)
        self._channel: grpc.Channel | None = None
        self._advertised: Mapping[str, AdvertisedResource] | None = None
        self._allocatable_due = 0.0

    def fetch(self) -> PodResources:
        """Return the current holders, with a recent list of devices. Raises KubeletError."""
        try:
            with ExitStack() as cleanup:
                self._channel = self._channel or _open_channel(self._path, cleanup)
                pod_list = PodList.FromString(_call(self._channel, "List"))
                holders = _holders(pod_list, self._ignored_pods)
                if time.monotonic() >= self._allocatable_due:
                    self._fetch_allocatable(self._channel)
                return PodResources(self._advertised, holders)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise KubeletThrottledError("it is rate-limiting its clients") from None
            cause = _describe(error)
        except DecodeError:
            cause = "its response is not a PodResources message"
        except OSError as error:
            cause = str(error.strerror)
        # A kubelet that restarts creates a new socket, and may advertise different devices.
        if self._channel:
            self._channel.close()
        self._channel, self._allocatable_due = None, 0.0
        raise KubeletError(cause)

    def _fetch_allocatable(self, channel: grpc.Channel) -> None:
        try:
            response = _call(channel, "GetAllocatableResources")
            self._advertised = _advertised(Allocatable.FromString(response))
        except grpc.RpcError as error:
            # Before Kubernetes 1.28 a feature gate could disable the call, which then fails with
            # UNKNOWN. See KubeletPodResourcesGetAllocatable in the history of
            # https://github.com/kubernetes/kubernetes/blob/master/pkg/kubelet/apis/podresources/server_v1.go
            if error.code() not in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNKNOWN):
                raise
            response, self._advertised = b"", None
        interval = max(ALLOCATABLE_INTERVAL_SECONDS, len(response) / ALLOCATABLE_BYTES_PER_SECOND)
        # Polls are about a second apart, so half a second less selects the nearest poll.
        self._allocatable_due = time.monotonic() + interval - 0.5


def _open_channel(path: str, cleanup: ExitStack) -> grpc.Channel:
    """Return a channel to a Unix socket. `cleanup` must stay open until the first call ends."""
    # Under a host root, the path may be too long for a socket address.
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH_BYTES:
        cleanup.callback(os.close, fd := os.open(path, os.O_PATH))
        path = f"/proc/self/fd/{fd}"
    return grpc.insecure_channel(f"unix:{quote(os.fsencode(path))}", _CHANNEL_OPTIONS)


def _call(channel: grpc.Channel, method: str) -> bytes:
    """Return the encoded response of a method whose request is an empty message."""
    call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"{_SERVICE}/{method}")
    return call(b"", timeout=CALL_TIMEOUT_SECONDS)


def _advertised(allocatable: Allocatable) -> dict[str, AdvertisedResource]:
    """Return the resource name and replica count of each device."""
    ids: defaultdict[str, set[str]] = defaultdict(set)
    for devices in allocatable.devices:
        ids[devices.resource_name].update(devices.ids)
    counts = sorted(
        (count, resource, device)
        for resource, distinct in ids.items()
        for device, count in Counter(map(without_replica, distinct)).items()
    )
    # After a resource is renamed, the kubelet lists a device under both names for a while. The
    # entry with more replicas sorts last and wins, because it is the safer one to assume.
    return {device: AdvertisedResource(resource, count) for count, resource, device in counts}


def _holders(pod_list: PodList, ignored: Sequence[str]) -> dict[tuple[str, str], Counter[PodName]]:
    """Return the pods that hold each device, whether through a device plugin or through DRA."""
    holders: defaultdict[tuple[str, str], Counter[PodName]] = defaultdict(Counter)
    for pod in pod_list.pods:
        containers: dict[tuple[str, str], str] = {}  # By the resource and the replica's ID.
        for container in pod.containers:
            ids = [(given.resource_name, id_) for given in container.devices for id_ in given.ids]
            claimed = (device for claim in container.claims for device in claim.devices)
            names = [device.device_name for device in claimed if device.driver_name == DRA_DRIVER]
            if names and not any(fnmatchcase(f"{pod.namespace}/{pod.name}", p) for p in ignored):
                ids += [(DRA_DRIVER, f"{DRA_DRIVER}/{name}") for name in names]
            containers = dict.fromkeys(ids, container.name) | containers
        for (resource, replica_id), name in containers.items():
            holders[resource, without_replica(replica_id)][
                PodName(pod.namespace, pod.name, name)
            ] += 1
    return dict(holders)


def _describe(error: grpc.RpcError) -> str:
    """Return the cause of a failed call as a short clause."""
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"it did not answer in {CALL_TIMEOUT_SECONDS:g} s"
    details = error.details() or ""
    known = (cause for cause in _CONNECT_ERRORS if cause in details)
    return next(known, f"{error.code().name}: {details[:200]}")
