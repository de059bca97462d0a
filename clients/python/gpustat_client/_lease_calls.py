"""Keeps a HoldLease call open, in a thread or an asyncio task, and reconnects when it breaks."""

import asyncio
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import grpc

from gpustat_client._endpoint import Endpoint
from gpustat_client._errors import GpuStatsError, LeaseLostError, from_rpc_error, stream_ended
from gpustat_client._held_lease import KEEPERS, HeldLease
from gpustat_client._lease import LeaseSession
from gpustat_client._retry import ReconnectPolicy
from gpustat_svc.v1.gpu_stats_pb2 import HoldLeaseRequest
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub

# An event loop that has not ended a released lease after this long is stopped or blocked.
LOOP_TIMEOUT_SECONDS = 0.5


class LeaseKeeper(ABC):
    """Makes a lease's calls in the background, until it is told to end or an error is final."""

    def __init__(self, endpoint: Endpoint, timeout: float, session: LeaseSession) -> None:
        self.pid = os.getpid()
        self.block: object = None  # The lease's context manager, which must not be collected.
        # This is done once the lease is released, lost, or left to linger.
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()  # So a task that awaits it cannot cancel it.
        self._endpoint = endpoint
        self._timeout = timeout
        self._session = session
        self._key = os.urandom(16).hex()
        self._ends: list[bool] = []  # The argument of each call of `end`. The first decides.

    def start(self) -> None:
        KEEPERS[self._key] = self
        self._start_calls()

    def adopt(self, lease: HeldLease) -> None:
        """Make the lease's `release` end this keeper."""
        lease._keeper_key = self._key

    def end(self, *, release: bool) -> None:
        """Begin to end the lease. Without `release`, it stays for its linger. It is thread-safe."""
        if self.pid == os.getpid():  # A forked child shares its parent's connection.
            self._ends.append(release)
            self._cancel_calls()

    def release(self) -> None:
        """Begin to end the lease for a caller who may not wait for the end."""
        self.end(release=True)

    def cancel(self) -> None:
        """End the lease because its client is closed."""
        self.end(release=False)

    @abstractmethod
    def _start_calls(self) -> None: ...

    @abstractmethod
    def _cancel_calls(self) -> None: ...

    def _after_last_call(self) -> HoldLeaseRequest | None:
        """Tell the session, and return the request that must end the lease's linger, if any."""
        self._session.handle_end()
        is_needed = self._session.needs_release(is_wanted=any(self._ends[:1]))
        return self._session.release_request() if is_needed else None

    def _finish(self, release_request: HoldLeaseRequest | None) -> None:
        """End the lease. This blocks only if there is a request."""
        try:
            if release_request:
                self._send_release(release_request)
        finally:
            KEEPERS.pop(self._key, None)
            self.ended.set_result(None)

    def _send_release(self, request: HoldLeaseRequest) -> None:
        try:
            _release(self._endpoint, request, self._timeout)
        except GpuStatsError as error:
            self._session.report_failed_release(error)


class LeaseThread(LeaseKeeper):
    """A keeper on a daemon thread."""

    def __init__(self, endpoint: Endpoint, timeout: float, session: LeaseSession) -> None:
        super().__init__(endpoint, timeout, session)
        self._thread = threading.Thread(target=self._run, name="gpustat-lease", daemon=True)
        self._cancelled = threading.Event()
        self._call: Any = None

    def stop(self, *, release: bool) -> None:
        """End the lease, and wait until the thread has closed its connection."""
        self.end(release=release)
        # Daemon threads no longer run while the interpreter exits, so a join would never return.
        is_running = self._thread.is_alive() and not sys.is_finalizing()
        if is_running and self._thread is not threading.current_thread():
            self._thread.join()

    def _start_calls(self) -> None:
        self._thread.start()

    def _cancel_calls(self) -> None:
        self._cancelled.set()
        if self._call:
            self._call.cancel()

    def _run(self) -> None:
        try:
            try:
                while (error := self._call_once()) and not self._cancelled.is_set():
                    delay = self._session.handle_error(error)
                    if delay is None or self._cancelled.wait(delay):
                        break
            finally:
                self._finish(self._after_last_call())
            self._session.report_loss()  # It has ended by now, so no `release` waits for this.
        finally:
            self._session.close()

    def _call_once(self) -> GpuStatsError | None:
        """Use one connection, and return the error that ended it, or None if already cancelled."""
        with self._endpoint.connect() as channel:
            calls: list[Any] = []  # A call that is garbage-collected would release its lease.
            try:
                while True:
                    calls.append(GpuStatsStub(channel).HoldLease(self._session.next_request()))
                    self._call = calls[-1]
                    if self._cancelled.is_set():  # `end` ran before there was this call.
                        return None
                    if all(map(self._session.handle_response, self._call)):
                        return stream_ended(self._endpoint.address)
            except grpc.RpcError as error:
                return from_rpc_error(error, self._endpoint)


class LeaseTask(LeaseKeeper):
    """A keeper in a task of the running event loop."""

    def release(self) -> None:
        is_first = not self._ends
        super().release()
        # The task can end the lease only while its loop runs, which it may never do again.
        if is_first and self._task.get_loop().is_running():
            threading.Thread(target=self._release_unless_task_does, daemon=False).start()
        elif is_first and not sys.is_finalizing():
            self._send_release(self._session.release_request())

    def _release_unless_task_does(self) -> None:
        if not wait([self.ended], LOOP_TIMEOUT_SECONDS).done and not self._has_task_ended:
            self._send_release(self._session.release_request())

    def _start_calls(self) -> None:
        self._has_task_ended = False
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._on_done)

    def _cancel_calls(self) -> None:
        if len(self._ends) == 1:  # A second cancellation would interrupt the channel's closing.
            with suppress(RuntimeError):  # The loop is closed.
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def _on_done(self, _task: object) -> None:
        self._has_task_ended = True
        if request := self._after_last_call():
            # Unlike a task, this thread finishes even if the loop or the program ends first.
            threading.Thread(target=self._close, args=[request], daemon=False).start()
        else:
            self._close(None)

    def _close(self, release_request: HoldLeaseRequest | None) -> None:
        try:
            self._finish(release_request)
            self._session.report_loss()
        finally:
            self._session.close()

    async def _run(self) -> None:
        while (error := await self._call_once()) and not self._ends:
            if (delay := self._session.handle_error(error)) is None:
                return
            await asyncio.sleep(delay)

    async def _call_once(self) -> GpuStatsError:
        """Use one connection, and return the error that ended it."""
        async with await self._endpoint.connect_async() as channel:
            calls: list[Any] = []  # A call that is garbage-collected would release its lease.
            try:
                while True:
                    calls.append(GpuStatsStub(channel).HoldLease(self._session.next_request()))
                    async for response in calls[-1]:
                        if not self._session.handle_response(response):
                            break
                    else:
                        return stream_ended(self._endpoint.address)
            except grpc.RpcError as error:
                return from_rpc_error(error, self._endpoint)


def _release(endpoint: Endpoint, request: HoldLeaseRequest, timeout: float) -> None:
    """Take a lingering lease over without its linger, and cancel that call.

    Raises GpuStatsError if the server has not answered within the timeout.
    """
    policy = ReconnectPolicy(timeout, lambda _error: None)
    while True:
        with endpoint.connect() as channel:
            call: Any = GpuStatsStub(channel).HoldLease(request, timeout=policy.remaining_seconds)
            try:
                next(call, None)
                call.cancel()
                return
            except grpc.RpcError as cause:
                error = from_rpc_error(cause, endpoint)
        if isinstance(error, LeaseLostError):  # The lease has ended, or is another holder's now.
            return
        time.sleep(policy.delay_after(error))
