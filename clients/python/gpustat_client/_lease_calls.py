"""Keeps a HoldLease call open, in a thread or an asyncio task, and reconnects when it breaks."""

import asyncio
import sys
import threading
from typing import Any

import grpc

from gpustat_client._endpoint import Endpoint
from gpustat_client._errors import GpuStatsError, from_rpc_error, stream_ended
from gpustat_client._lease import LeaseSession
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub


class LeaseThread(threading.Thread):
    """A daemon thread that makes a lease's calls until it is cancelled or an error is final."""

    def __init__(self, endpoint: Endpoint, session: LeaseSession) -> None:
        super().__init__(name="gpustat-lease", daemon=True)
        self._endpoint = endpoint
        self._session = session
        self._cancelled = threading.Event()
        self._call: Any = None

    def run(self) -> None:
        try:
            while (error := self._call_once()) and not self._cancelled.is_set():
                delay = self._session.handle_error(error)
                if delay is None or self._cancelled.wait(delay):
                    return
        finally:
            self._session.close()

    def cancel(self) -> None:
        """Cancel the current call, which releases the lease. Any thread may call this."""
        self._cancelled.set()
        if self._call:
            self._call.cancel()

    def stop(self) -> None:
        """Cancel the call, and wait until the thread has closed its connection."""
        self.cancel()
        # Daemon threads no longer run while the interpreter exits, so a join would never return.
        if self is not threading.current_thread() and not sys.is_finalizing():
            self.join()

    def _call_once(self) -> GpuStatsError | None:
        """Use one connection, and return the error that ended it, or None if already cancelled."""
        with self._endpoint.connect() as channel:
            calls: list[Any] = []  # A call that is garbage-collected would release its lease.
            try:
                while True:
                    calls.append(GpuStatsStub(channel).HoldLease(self._session.next_request()))
                    self._call = calls[-1]
                    if self._cancelled.is_set():  # `cancel` ran before there was this call.
                        return None
                    if all(map(self._session.handle_response, self._call)):
                        return stream_ended(self._endpoint.address)
            except grpc.RpcError as error:
                return from_rpc_error(error, self._endpoint)


async def run_lease(endpoint: Endpoint, session: LeaseSession) -> None:
    """Make a lease's calls until the task is cancelled or an error is final."""
    while True:
        if (delay := session.handle_error(await _call_once(endpoint, session))) is None:
            return
        await asyncio.sleep(delay)


async def _call_once(endpoint: Endpoint, session: LeaseSession) -> GpuStatsError:
    """Use one connection, and return the error that ended it."""
    async with await endpoint.connect_async() as channel:
        calls: list[Any] = []  # A call that is garbage-collected would release its lease.
        try:
            while True:
                calls.append(GpuStatsStub(channel).HoldLease(session.next_request()))
                async for response in calls[-1]:
                    if not session.handle_response(response):
                        break
                else:
                    return stream_ended(endpoint.address)
        except grpc.RpcError as error:
            return from_rpc_error(error, endpoint)
