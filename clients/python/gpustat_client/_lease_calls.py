"""Keep a lease's call open, on a thread or in a task, and make it again whenever it breaks."""

import asyncio
import sys
import threading
from typing import Any

import grpc

from gpustat_client import _errors
from gpustat_client._endpoint import Endpoint
from gpustat_client._lease import LeaseSession
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub


class LeaseThread(threading.Thread):
    def __init__(self, endpoint: Endpoint, session: LeaseSession) -> None:
        super().__init__(name="gpustat-lease", daemon=True)
        self._endpoint = endpoint
        self._session = session
        self._cancelled = threading.Event()
        self._call: Any = None

    def run(self) -> None:
        try:
            while (error := self._call_once()) and not self._cancelled.is_set():
                delay = self._session.delay_after(error)
                if delay is None or self._cancelled.wait(delay):
                    return
        finally:
            self._session.end()

    def cancel(self) -> None:
        self._cancelled.set()
        if self._call:
            self._call.cancel()

    def finish(self) -> None:
        """Cancel, and wait until the server has been told."""
        self.cancel()
        if self is not threading.current_thread() and not sys.is_finalizing():
            self.join()

    def _call_once(self) -> _errors.GpuStatsError | None:
        with self._endpoint.open(grpc) as channel:
            self._call = GpuStatsStub(channel).HoldLease(self._session.request)
            try:
                if self._cancelled.is_set():  # Just before there was a call to cancel.
                    return None
                for response in self._call:
                    self._session.handle_response(response)
            except grpc.RpcError as error:
                return _errors.from_rpc_error(error, self._endpoint.address)
        return _errors.stream_ended(self._endpoint.address)


async def run_lease(endpoint: Endpoint, session: LeaseSession) -> None:
    """Until it is cancelled, or the lease is lost."""
    while True:
        if (delay := session.delay_after(await _call_once(endpoint, session))) is None:
            return
        await asyncio.sleep(delay)


async def _call_once(endpoint: Endpoint, session: LeaseSession) -> _errors.GpuStatsError:
    async with endpoint.open(grpc.aio) as channel:
        call: Any = GpuStatsStub(channel).HoldLease(session.request)
        try:
            async for response in call:
                session.handle_response(response)
        except grpc.RpcError as error:
            return _errors.from_rpc_error(error, endpoint.address)
    return _errors.stream_ended(endpoint.address)
