"""Leases held by raw calls, and by processes that can be killed."""

import subprocess
import sys
from contextlib import ExitStack

import grpc

from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from tests.harness import TIMEOUT_SECONDS, channel_to, environment

# Prints `granted`, or its place in the queue, each time on a line.
HOLDER = """
import sys, time, gpustat_client
say = lambda what: print(what, flush=True)
client = gpustat_client.Client(sys.argv[1])
with client.lease(int(sys.argv[2]), on_wait=lambda waiting: say(waiting.position)):
    say("granted")
    time.sleep(600)
"""


class Holders(ExitStack):
    def __init__(self, address):
        super().__init__()
        self._address = address
        self._stub = GpuStatsStub(self.enter_context(channel_to(address)))

    def call(
        self,
        size=None,
        *,
        wait=True,
        reclaim=None,
        holder="",
        workload=None,
        process=None,
        linger=None,
        only_if_held=False,
        take_over=False,
        timeout=2 * TIMEOUT_SECONDS,
        **demand,
    ):
        demand |= {"memory_bytes": size} if size else {"whole_device": True}
        request = HoldLeaseRequest(
            demand=demand,
            holder=holder,
            wait=wait,
            reclaim=reclaim,
            workload=workload,
            process=process,
            linger=linger,
            only_if_held=only_if_held,
            take_over=take_over,
        )
        call = self._stub.HoldLease(request, timeout=timeout)
        self.callback(call.cancel)  # This also keeps the call from being garbage-collected.
        return call

    def granted(self, *size, **request):
        call = self.call(*size, **request)
        call.lease = grant_of(call)
        return call

    def waiting(self, *size, **request):
        call = self.call(*size, **request)
        call.waiting = next(call).waiting
        assert call.waiting.position
        return call

    def refused(self, *size, **request):
        return ending_of(self.call(*size, **request))

    def spawn(self, size):
        command = [sys.executable, "-c", HOLDER, self._address, str(size)]
        process = self.enter_context(
            subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True)
        )
        self.callback(process.kill)
        return process


def grant_of(call):
    return next(response.granted for response in call if response.HasField("granted"))


def ending_of(call):
    """Return the status and code of a call, which must end without another response."""
    try:
        response = next(call)
    except grpc.RpcError as error:
        return error.code().name, dict(error.trailing_metadata()).get("gpustat-code")
    raise AssertionError(f"The call goes on: {response}")
