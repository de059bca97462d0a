"""A fake of the kubelet's PodResources API, as a real gRPC server on a Unix socket.

Responses are encoded by hand with the kubelet's field numbers, so that a mistake in the product's
proto file makes tests fail.
"""

from concurrent.futures import ThreadPoolExecutor

import grpc

GPU = "nvidia.com/gpu"


def replicas(device, count):
    """Return the IDs that NVIDIA's device plugin gives to a device's replicas."""
    return [f"{device.uuid}::{number}" for number in range(count)]


def field(number, value):
    """Return the protobuf encoding of a string field or an embedded message field."""
    data = value.encode() if isinstance(value, str) else value
    size, prefix = len(data), bytearray([number << 3 | 2])
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    return bytes([*prefix, size]) + data


class Kubelet:
    """A running fake kubelet. Tests change its attributes to change its responses."""

    def __init__(self, path):
        self.path = path
        self.allocatable = {}  # The IDs of each resource.
        self.pods = {}  # By "namespace/name": for each container, the IDs of each resource.
        self.claims = {}  # By "namespace/name": the (driver, device) pairs from DRA.
        self.failures = {}  # By method name: the status with which it fails.
        self.call_count = 0
        self._server = None
        self.start()

    def advertise(self, devices, count, resource=GPU):
        self.allocatable[resource] = [id_ for device in devices for id_ in replicas(device, count)]

    def place(self, pod, *ids, resource=GPU):
        self.pods[pod] = [{resource: ids}]

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(2))
        methods = {"List": self._list, "GetAllocatableResources": self._allocatable}
        handlers = {name: self._handler(name, answer) for name, answer in methods.items()}
        service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", handlers)
        self._server.add_generic_rpc_handlers([service])
        self._server.add_insecure_port(f"unix:{self.path}")
        self._server.start()

    def close(self):
        self._server.stop(None).wait()

    def _handler(self, name, answer):
        def handle(_request, context):
            self.call_count += 1
            if name in self.failures:
                context.abort(self.failures[name], "refused")
            return answer()

        return grpc.unary_unary_rpc_method_handler(handle)

    def _allocatable(self):
        return b"".join(field(1, entry) for entry in _entries(self.allocatable))

    def _list(self):
        pods = []
        for pod, containers in list(self.pods.items()):
            namespace, name = pod.split("/")
            claimed = (field(4, field(2, d) + field(4, n)) for d, n in self.claims.get(pod, ()))
            claims = field(5, field(2, "claim") + b"".join(claimed))
            parts = [field(1, name), field(2, namespace)]
            for resources in containers:
                devices = b"".join(field(2, entry) for entry in _entries(resources))
                parts.append(field(3, field(1, "main") + devices + claims))
            pods.append(field(1, b"".join(parts)))
        return b"".join(pods)


def _entries(resources):
    """Yield one ContainerDevices message for each ID, with a topology, as the kubelet does."""
    for resource, ids in list(resources.items()):
        for id_ in ids:
            yield field(1, resource) + field(2, id_) + field(3, field(1, b""))
