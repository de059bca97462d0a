"""A device plugin that advertises ten replicas of one GPU. Its argument is the GPU's UUID.

The messages are encoded by hand. Their field numbers are in
https://github.com/kubernetes/kubelet/blob/master/pkg/apis/deviceplugin/v1beta1/api.proto
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

DIRECTORY = "/var/lib/kubelet/device-plugins"


def field(number, value):
    """Return a string or message field of less than 128 bytes."""
    data = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2, len(data)]) + data


def list_and_watch(_request, _context):
    replicas = (field(1, f"{sys.argv[1]}::{n}") + field(2, "Healthy") for n in range(10))
    yield b"".join(field(1, replica) for replica in replicas)
    print("Listed the replicas.", flush=True)
    threading.Event().wait()


ALLOCATION = field(1, field(5, field(1, "nvidia.com/gpu=0")))
methods = {
    "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
    "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
    "Allocate": grpc.unary_unary_rpc_method_handler(lambda *_: ALLOCATION),
}
handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
server = grpc.server(ThreadPoolExecutor(4), [handler])
server.add_insecure_port(f"unix:{DIRECTORY}/gpu.sock")
server.start()
register = grpc.insecure_channel(f"unix:{DIRECTORY}/kubelet.sock").unary_unary(
    "/v1beta1.Registration/Register"
)
register(
    field(1, "v1beta1") + field(2, "gpu.sock") + field(3, "nvidia.com/gpu"), wait_for_ready=True
)
server.wait_for_termination()
