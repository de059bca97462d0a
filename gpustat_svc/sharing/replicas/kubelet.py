"""Asks the kubelet which devices it advertises, and which pods hold them."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError

from gpustat_svc.kubelet.v1.pod_resources_pb2 import Allocatable, PodList
from gpustat_svc.model.selectors import without_replica
from gpustat_svc.sharing.replicas.source_report import AdvertisedResource

TIMEOUT = 2.0
# What is advertised seldom changes, and its list can be megabytes long: the longer, the rarer.
ALLOCATABLE_PERIOD = 2.0
ALLOCATABLE_BYTES_PER_SECOND = 500_000
DRA_DRIVER = "gpu.nvidia.com"

_SERVICE = "/v1.PodResourcesLister"
_MAX_SOCKET_PATH = 107
_OPTIONS = [
    ("grpc.default_authority", "localhost"),  # Not the socket's path, which is no host name.
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit a back-off.
]


class PodName(NamedTuple):
    namespace: str
    name: str


@dataclass(frozen=True)
class PodResources:
    """Devices go by the names that their plugin gave them, less the replica's number."""

    adverts: Mapping[str, AdvertisedResource] | None  # None if the kubelet does not tell.
    # How many replicas of each device each pod holds.
    holders: Mapping[str, Mapping[PodName, int]]


class KubeletError(Exception):
    """Its text is the cause, as a clause."""

    def __init__(self, cause: str, *, throttled: bool = False) -> None:
        super().__init__(cause)
        self.throttled = throttled


class KubeletClient:
    """It blocks, and belongs to one thread."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._channel: grpc.Channel | None = None
        self._adverts: Mapping[str, AdvertisedResource] | None = None
        self._adverts_due = 0.0

    def ask(self) -> PodResources:
        """Raises KubeletError."""
        try:
            if self._channel:
                return self._ask(self._channel)
            with _short(self.path) as path:
                uri = f"unix:{quote(os.fsencode(path))}"
                self._channel = grpc.insecure_channel(uri, _OPTIONS)
                return self._ask(self._channel)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise KubeletError("it is limiting its callers' rate", throttled=True) from None
            cause = _cause(error)
        except DecodeError:
            cause = "its answer is not of the PodResources API"
        except OSError as error:
            cause = str(error.strerror)
        self.close()  # A kubelet that restarts makes a new socket, and may have new devices.
        raise KubeletError(cause)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel, self._adverts_due = None, 0.0

    def _ask(self, channel: grpc.Channel) -> PodResources:
        holders = _holders(PodList.FromString(_call(channel, "List")))
        if time.monotonic() >= self._adverts_due:
            try:
                answer = _call(channel, "GetAllocatableResources")
                self._adverts = _adverts(Allocatable.FromString(answer))
            except grpc.RpcError as error:
                # Before 1.28 a feature gate could turn it off, and that says UNKNOWN.
                if error.code() not in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.UNKNOWN):
                    raise
                answer, self._adverts = b"", None
            period = max(ALLOCATABLE_PERIOD, len(answer) / ALLOCATABLE_BYTES_PER_SECOND)
            self._adverts_due = time.monotonic() + period - 0.5  # Asked about once a second.
        return PodResources(self._adverts, holders)


def _call(channel: grpc.Channel, method: str) -> bytes:
    call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"{_SERVICE}/{method}")
    return call(b"", timeout=TIMEOUT)  # Both requests are empty messages.


def _adverts(allocatable: Allocatable) -> dict[str, AdvertisedResource]:
    ids: defaultdict[str, set[str]] = defaultdict(set)
    for devices in allocatable.devices:
        ids[devices.resource_name].update(devices.ids)
    counts = [
        (count, resource, device)
        for resource, distinct in ids.items()
        for device, count in Counter(map(without_replica, distinct)).items()
    ]
    # After a renaming, the old resource lingers for a while. The larger count is the safer.
    return {
        device: AdvertisedResource(resource, count) for count, resource, device in sorted(counts)
    }


def _holders(listed: PodList) -> dict[str, Counter[PodName]]:
    holders: defaultdict[str, Counter[PodName]] = defaultdict(Counter)
    for pod in listed.pods:
        held: set[str] = set()
        for container in pod.containers:
            for devices in container.devices:
                held.update(devices.ids)
            claimed = (device for claim in container.claims for device in claim.devices)
            held.update(
                f"{DRA_DRIVER}/{d.device_name}" for d in claimed if d.driver_name == DRA_DRIVER
            )
        for replica in held:
            holders[without_replica(replica)][PodName(pod.namespace, pod.name)] += 1
    return dict(holders)


def _cause(error: grpc.RpcError) -> str:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"it did not answer in {TIMEOUT:g} s"
    details = error.details() or ""
    usual = ("No such file or directory", "Permission denied", "Connection refused")
    return next(
        (words for words in usual if words in details), f"{error.code().name}: {details[:200]}"
    )


@contextmanager
def _short(path: str) -> Iterator[str]:
    """Under a host root, the path may be longer than a socket's can be."""
    if len(os.fsencode(path)) <= _MAX_SOCKET_PATH:
        yield path
        return
    fd = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)
