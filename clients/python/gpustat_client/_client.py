"""The blocking client."""

import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import Any, cast

import grpc

from gpustat_client import _errors, _requests
from gpustat_client._allowed_devices import narrow_selectors
from gpustat_client._base_client import BaseClient, Response
from gpustat_client._callbacks import refuse_coroutines
from gpustat_client._errors import GpuStatsError
from gpustat_client._held_lease import HeldLease
from gpustat_client._lease import GrantWaiter, LeaseEvent, LeaseSession, OnLost, OnWait
from gpustat_client._lease_blocks import lease_block
from gpustat_client._lease_calls import LeaseThread
from gpustat_client._requests import Devices, Fields, OciConfig, Owner, Seconds, Since, Size
from gpustat_client._retry import OnDisconnect, ReconnectPolicy
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.gpu_stats_pb2_grpc import GpuStatsStub
from gpustat_svc.v1.snapshot_pb2 import Snapshot
from gpustat_svc.v1.usage_pb2 import GetUsageResponse


class Client(BaseClient):
    """A blocking client for one gpustat-svc server. Threads may share it.

        with Client("127.0.0.1:50051") as client:
            print(client.snapshot().summary.healthy_count)

    A call raises `GpuStatsError` if it fails, and ValueError if the client is closed. Every
    duration is a number of seconds or a timedelta.
    """

    def snapshot(
        self,
        *,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        fields: Fields = (),
        max_age: Seconds | None = None,
    ) -> Snapshot:
        """Return a snapshot of the node's GPUs.

        The first five arguments are a filter. A GPU must meet all of its conditions, and an unknown
        reading meets none.

        Args:
            devices: The devices to include, each by index, UUID, UUID prefix, PCI bus ID, CDI name
                or replica ID. A single string is a comma-separated list. Empty means all.
            min_free_bytes: Include only GPUs and MIG devices with this much free memory, in
                bytes or as text such as "8GiB".
            max_utilization_percent: Include only GPUs that are at most this busy. MIG GPUs report
                no utilization, so they never match.
            healthy_only: Include only GPUs whose state is HEALTHY.
            model: Include only GPUs whose name contains this, in any letter case.
            fields: The paths within `Gpu` to return, such as "memory.free_bytes". Empty means all.
                `index` and `uuid` are always returned.
            max_age: The greatest age that the readings may have. Zero forces a new reading, and
                None accepts the cached snapshot.

        Raises:
            UnavailableError: The server or its driver is unavailable.
            InvalidRequestError: A device or a field is unknown, or a value is out of range.
        """
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        request = _requests.snapshot(gpus, fields, max_age)
        return self._call(lambda stub: stub.GetSnapshot, request).snapshot

    def watch(
        self,
        *,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        fields: Fields = (),
        interval: Seconds | None = None,
        changes_only: bool = False,
        on_disconnect: OnDisconnect | None = None,
    ) -> Generator[Snapshot, None, None]:
        """Yield the latest snapshot and then newer ones, until the client is closed.

        After the first snapshot, the watch reconnects for as long as it takes. A driver outage does
        not end it either: the snapshots then have `error` set.

        Args:
            devices, min_free_bytes, max_utilization_percent, healthy_only, model, fields: See
                `snapshot`.
            interval: The time between snapshots, from 0.1 s to an hour. The default is the
                server's poll interval. A change of health or of the node's faults is sent at once.
            changes_only: Yield only when the selected fields change, and at least every 30 s.
            on_disconnect: Called with the error, once for each time that the connection is lost.
                It may raise to end the watch. The default logs a warning to `gpustat_client.retry`.

        Raises:
            GpuStatsError: The first snapshot did not arrive within the client's timeout, or the
                server rejected the request.
        """
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        request = _requests.watch(gpus, fields, interval, changes_only)
        with closing(
            self._watch(lambda stub: stub.WatchSnapshots(request), on_disconnect)
        ) as watch:
            yield from (response.snapshot for response in watch)

    def config(self, *, runtime: Runtime | str | None = None) -> pb.GetConfigResponse:
        """Return the server's settings, and its visibility, CDI, time-slicing and health state.

        This call succeeds during a driver outage too.

        Args:
            runtime: The container runtime to check the CDI specs for: a name such as "runsc", or a
                `Runtime` message.
        """
        return self._call(lambda stub: stub.GetConfig, _requests.config(runtime))

    def events(self, *, since: Since | None = None, devices: Devices = ()) -> pb.ListEventsResponse:
        """Return the stored events, oldest first, from all pages of ListEvents together.

        Args:
            since: A datetime, or how long ago to start. The default is all that the server keeps.
            devices: See `snapshot`. Outages of the driver are listed whichever devices are named.
        """
        request, whole = _requests.list_events(since, devices), pb.ListEventsResponse()
        while _requests.add_page(whole, self._call(lambda stub: stub.ListEvents, request), request):
            pass
        return whole

    def watch_events(
        self,
        *,
        since: Since | None = None,
        devices: Devices = (),
        resume_token: str = "",
        on_disconnect: OnDisconnect | None = None,
    ) -> Generator[pb.WatchEventsResponse, None, None]:
        """Yield responses with new `events` as they happen, until the client is closed.

        The first comes at once, and may have none. It reconnects as `watch` does, and goes on where
        it was, so no event is repeated. If some may be lost, the response has `dropped` set.

        Args:
            since: Begin with the stored events from then on, as for `events`.
            devices: See `events`.
            resume_token: That of the last response that an earlier watch of this node has yielded.
                It takes the place of `since`.
            on_disconnect: See `watch`.
        """
        request = _requests.watch_events(since, devices, resume_token)
        with closing(self._watch(lambda stub: stub.WatchEvents(request), on_disconnect)) as watch:
            for response in watch:
                request.resume_token = response.resume_token
                yield response

    def usage(
        self, *, since: Since | None = None, until: Since | None = None, by: str = "user"
    ) -> GetUsageResponse:
        """Return the GPU-hours of each user or namespace, the largest first.

        Args:
            since: A datetime, or how long ago to start. The default is 30 days before the end.
            until: A datetime, or how long ago to end. The default is now.
            by: "user" or "namespace".
        """
        return self._call(lambda stub: stub.GetUsage, _requests.get_usage(since, until, by))

    def preview_injection(
        self,
        devices: Fields = (),
        *,
        oci_config: OciConfig | None = None,
        runtime: Runtime | str | None = None,
        check_only: bool = False,
    ) -> pb.PreviewInjectionResponse:
        """Return an OCI config with CDI devices applied, and findings about what would fail.

        Args:
            devices: Qualified CDI names, such as "nvidia.com/gpu=0". The config's `cdi.k8s.io/`
                annotations add to them.
            oci_config: A container's config.json, as text or parsed. The default is a blank one.
            runtime: See `config`.
            check_only: Check a config that already has its devices, and leave it unchanged.
        """
        request = _requests.preview_injection(devices, oci_config, runtime, check_only)
        return self._call(lambda stub: stub.PreviewInjection, request)

    def find_fit(
        self,
        memory_bytes: Size | None = None,
        *,
        gpu_count: int = 1,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        spread: bool = False,
        allow_mig: bool = False,
    ) -> pb.FindFitResponse:
        """Return whether a job fits now, on which devices, and a verdict for each candidate.

        This call reserves nothing. Use `lease` for that.

        Args:
            memory_bytes: The memory needed on each device, in bytes or as text such as "8GiB".
                None asks for whole, idle devices.
            gpu_count: The number of distinct devices needed.
            devices, min_free_bytes, max_utilization_percent, healthy_only, model: The filter that
                selects the candidates. See `snapshot`.
            spread: Prefer the emptiest devices. The default prefers the fullest that fit.
            allow_mig: Accept a MIG device, if only one device is needed.
        """
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        demand = _requests.demand(memory_bytes, gpu_count, gpus, spread, allow_mig)
        return self._call(lambda stub: stub.FindFit, pb.FindFitRequest(demand=demand))

    @lease_block
    def lease(
        self,
        memory_bytes: Size | None = None,
        *,
        gpu_count: int = 1,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        spread: bool = False,
        allow_mig: bool = False,
        holder: str | None = None,
        owner: Owner | None = None,
        wait: bool | Seconds = True,
        on_wait: OnWait | None = None,
        on_lost: OnLost | None = None,
        linger: Seconds | None = None,
    ) -> Iterator[HeldLease]:
        """Reserve GPU memory or whole devices for the duration of a `with` block.

            with client.lease("8GiB", wait=600) as lease:
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(lease.uuids)

        A lease is an agreement among the server's clients, which the driver does not enforce. A
        background thread keeps it, and reclaims it if the server restarts.

        Args:
            memory_bytes, gpu_count, spread, allow_mig: See `find_fit`.
            devices, min_free_bytes, max_utilization_percent, healthy_only, model: See `snapshot`.
            holder: The name that other users see. The default is the user, program and PID.
            owner: The PID or `Workload` whose memory use counts within the lease. A PID includes
                its descendants. The default is this process.
            wait: True to queue without a limit, a duration to queue for at most that long, or
                False to fail at once if the lease does not fit.
            on_wait: Called with each `Waiting` message, which has the position in the queue.
            on_lost: Called with the error, on the background thread, if the lease cannot be
                reclaimed. The block keeps running. The default logs to `gpustat_client.lease`.
            linger: How long the server keeps the lease for `reclaim`, up to an hour, once this
                process has died or closed the client. SystemExit and KeyboardInterrupt also let it
                linger. Any other end of the block releases it at once.

        Yields:
            The granted `HeldLease`.

        Raises:
            NoRoomError: It did not fit within `wait`.
            NeverFitsError: It would not fit even on an empty node.
            UnavailableError: The server could not be reached, or was away when `wait` ran out.
        """
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        demand = _requests.demand(memory_bytes, gpu_count, gpus, spread, allow_mig)
        request = _requests.lease(demand, holder, owner, wait, linger)
        refuse_coroutines(on_wait=on_wait, on_lost=on_lost)
        lease, thread = self._hold(request, wait, on_wait, on_lost)
        release = True
        try:
            yield lease
        except BaseException as error:
            release = isinstance(error, Exception)  # Any other error is the program's end.
            raise
        finally:
            thread.stop(release=release)

    def acquire(
        self,
        memory_bytes: Size | None = None,
        *,
        gpu_count: int = 1,
        devices: Devices = (),
        min_free_bytes: Size | None = None,
        max_utilization_percent: int | None = None,
        healthy_only: bool = False,
        model: str = "",
        spread: bool = False,
        allow_mig: bool = False,
        holder: str | None = None,
        owner: Owner | None = None,
        wait: bool | Seconds = True,
        on_wait: OnWait | None = None,
        on_lost: OnLost | None = None,
        linger: Seconds | None = None,
    ) -> HeldLease:
        """Return a lease that lasts until its `release`, or until the client or process ends.

        Unlike `lease`, it takes only devices that this process may use: those that it can open, and
        that its CUDA_VISIBLE_DEVICES allows. It asks the local driver, so in a Slurm job or a
        container, index 0 is the first GPU of that job or container. A process that has the whole
        node can wait for the repair of a lost GPU. Any other takes only GPUs that it can read.

        If the server is simulated, or NVML cannot be read here, the variable has the server's
        indices. Without NVML, a Slurm job or container must give UUIDs there, or the call fails. If
        the variable is unset, all devices of a simulated or remote server are allowed.

        The lease stays held even if no reference to it is kept.

        Args:
            memory_bytes, gpu_count, spread, allow_mig: See `find_fit`.
            devices, min_free_bytes, max_utilization_percent, healthy_only, model: See `snapshot`.
            holder, owner, wait, on_wait, on_lost, linger: See `lease`.

        Raises:
            NeverFitsError: No device is allowed.
            UnavailableError: Too few devices are allowed, while a GPU cannot be read here.
            GpuStatsError: As for `lease`.
        """
        gpus = _requests.gpu_filter(
            devices, min_free_bytes, max_utilization_percent, healthy_only, model
        )
        demand = _requests.demand(memory_bytes, gpu_count, gpus, spread, allow_mig)
        request = _requests.lease(demand, holder, owner, wait, linger)
        refuse_coroutines(on_wait=on_wait, on_lost=on_lost)
        request.demand.filter.devices[:] = narrow_selectors(list(gpus.devices), self, gpu_count)
        return self._hold(request, wait, on_wait, on_lost)[0]

    def reclaim(
        self, token: str, *, owner: Owner | None = None, on_lost: OnLost | None = None
    ) -> HeldLease:
        """Take a lease over, with its devices and its linger, and return it as `acquire` does.

        It waits for an absent server or driver for the client's timeout, and never joins the queue.
        If a restart has made the server forget the lease, it also waits out the grace period.
        The earlier holder gets LEASE_TAKEN_OVER, and can no longer affect the lease.

        Args:
            token: The lease's `HeldLease.token`, which may be from another process.
            owner: See `lease`. The default is the owner that the lease was last given, or this
                process if it was given none. After a server restart, only the returned lease's
                token has a new owner, so store that token.
            on_lost: See `lease`.

        Raises:
            ValueError: The token is damaged.
            LeaseLostError: The lease has ended, or its devices are no longer free.
            UnavailableError: The server or its driver was away, so a later try may succeed.
        """
        refuse_coroutines(on_lost=on_lost)
        return self._hold(_requests.reclaim(token, owner), False, None, on_lost)[0]

    def close(self) -> None:
        """End every watch and lease, and close the connection. Any thread may call this.

        A lease with a linger stays for that long.
        """
        with self._lock:
            for channel in self._shut_down():
                channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _stub(self) -> GpuStatsStub:
        with self._lock:
            self._check_open()
            if self._may_connect():
                for channel in self._use_pems(grpc, self._endpoint.load_pems()):
                    channel.close()
            return cast("GpuStatsStub", self._unary_stub)

    def _call(
        self, method: Callable[[GpuStatsStub], Callable[..., Response]], request: object
    ) -> Response:
        """Make a unary call within the client's timeout. Raises GpuStatsError."""
        deadline, stub = time.monotonic() + self._timeout, self._stub()
        while True:
            try:
                response = method(stub)(request, timeout=deadline - time.monotonic())
            except grpc.RpcError as cause:
                self._record_outcome(error := _errors.from_rpc_error(cause, self._endpoint))
                # gRPC reconnects with the TLS files that it had, so new ones deserve another try.
                if self._closed.is_set() or stub is (stub := self._stub()):
                    raise error from cause
            else:
                self._record_outcome(None)
                return response

    def _hold(
        self,
        request: pb.HoldLeaseRequest,
        wait: bool | Seconds,
        on_wait: OnWait | None,
        on_lost: OnLost | None,
    ) -> tuple[HeldLease, LeaseThread]:
        """Wait for a lease, and return it with the thread that keeps it."""
        waiter = GrantWaiter(self._address, self._timeout, wait, on_wait)
        events: SimpleQueue[LeaseEvent] = SimpleQueue()
        is_new = not request.HasField("reclaim")
        session = LeaseSession(request, events.put, on_lost, HeldLease, self._timeout)
        thread = LeaseThread(self._endpoint, self._timeout, session)
        try:
            with self._lock:
                self._start(thread)
            while not (lease := waiter.handle(_next_event(events, waiter, session), session)):
                pass
            thread.adopt(lease)
        except BaseException:
            thread.stop(release=is_new)  # Whoever has a token can still use it.
            raise
        return lease, thread

    def _watch(
        self, start: Callable[[GpuStatsStub], Any], on_disconnect: OnDisconnect | None
    ) -> Generator[Any, None, None]:
        """Yield the responses of a streaming call, which `start` makes again whenever it breaks."""
        refuse_coroutines(on_disconnect=on_disconnect)
        self._check_open()
        policy = ReconnectPolicy(self._timeout, on_disconnect)
        while True:
            error = yield from self._watch_once(start, policy)
            if self._closed.is_set() or self._closed.wait(policy.delay_after(error)):
                return

    def _watch_once(
        self, start: Callable[[GpuStatsStub], Any], policy: ReconnectPolicy
    ) -> Generator[Any, None, GpuStatsError]:
        """Yield the responses of one call, and return the error that ended it."""
        # A new channel connects without back-off, and uses the current TLS files.
        channel = self._endpoint.connect()
        call = start(GpuStatsStub(channel))
        self._streams.add(call)
        # A timer limits the wait for the first response. A gRPC deadline would limit the stream.
        timer = threading.Timer(policy.remaining_seconds or 0, call.cancel)
        try:
            if policy.remaining_seconds is not None:
                timer.start()
            while not self._closed.is_set() and (response := next(call, None)):
                timer.cancel()
                policy.record_success()
                yield response
        except grpc.RpcError as error:
            if call.cancelled():
                return _errors.timed_out(self._address)
            return _errors.from_rpc_error(error, self._endpoint)
        finally:
            timer.cancel()
            self._streams.discard(call)
            # Closing waits for a daemon thread, and those no longer run once the interpreter exits.
            if not sys.is_finalizing():
                channel.close()
        return _errors.stream_ended(self._address)


def _next_event(
    events: SimpleQueue[LeaseEvent], waiter: GrantWaiter, session: LeaseSession
) -> LeaseEvent:
    """Return the next event of a lease, or the waiter's error if its deadline passes first."""
    try:
        return events.get(timeout=waiter.remaining_seconds)
    except Empty:
        return waiter.timeout_error(session)
