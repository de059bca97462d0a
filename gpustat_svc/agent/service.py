"""The answers to the API's calls, independent of gRPC and HTTP."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio

import gpustat_svc
from gpustat_svc._base import proc
from gpustat_svc._base.errors import Code, ConditionCode, ServiceError
from gpustat_svc.agent.cdi.inventory import take_inventory
from gpustat_svc.agent.cdi.mapping import Inventory
from gpustat_svc.agent.cdi.monitor import CdiMonitor
from gpustat_svc.agent.cdi.runtime import parse_runtime
from gpustat_svc.agent.cdi.state import CdiState
from gpustat_svc.agent.clock import Clock
from gpustat_svc.agent.driver import table
from gpustat_svc.agent.driver.source import Source, SourceCallbacks
from gpustat_svc.agent.events.follower import EventFollower
from gpustat_svc.agent.events.position import parse_token
from gpustat_svc.agent.events.query import EventScope, event_query, event_scope, to_ns
from gpustat_svc.agent.hostfiles.host import in_container
from gpustat_svc.agent.leases.demand import ParsedDemand
from gpustat_svc.agent.leases.lease_request import LeaseRequest, ResponseSlot
from gpustat_svc.agent.pipeline import Pipeline
from gpustat_svc.agent.settings import NodeSettings
from gpustat_svc.agent.snapshots.publication import Publication, View
from gpustat_svc.agent.snapshots.query import Query, needed_samplers, parse_query
from gpustat_svc.agent.snapshots.selection import selector_error
from gpustat_svc.agent.snapshots.state_logger import StateLogger
from gpustat_svc.agent.snapshots.stream import Stream, StreamOptions
from gpustat_svc.agent.tenants.attribution.names import check_identified
from gpustat_svc.agent.usage.meter import UsageMeter
from gpustat_svc.model.findings import as_error, warning
from gpustat_svc.v1 import gpu_stats_pb2 as pb
from gpustat_svc.v1.capacity_pb2 import ProcessRef
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.snapshot_pb2 import Gpu, GpuFilter
from gpustat_svc.v1.usage_pb2 import GetUsageRequest, GetUsageResponse

# A read-only FindFit waits for the next poll, unless that is further away than this.
READ_ONLY_FIT_WAIT_SECONDS = 1.0
# A request goes on after this long without its owner, and a reclaim, which must not miss the grace
# period, sooner. The owner is added once it is known.
OWNER_LOOKUP_SECONDS, RECLAIM_LOOKUP_SECONDS = 2.0, 0.2
# A new stream of events waits at most this long for the earlier ones to be written.
EVENT_SYNC_SECONDS = 2.0

T = TypeVar("T")


class Node:
    """One GPU node. Its methods work while `run` runs, and raise ServiceError to fail a call.

    `read_only` marks a caller who may neither speed up the polling nor crowd out leases.
    """

    def __init__(
        self,
        settings: NodeSettings,
        environment: Mapping[str, str],
        clock: Clock | None = None,
        make_source: Callable[[SourceCallbacks], Source] | None = None,
    ) -> None:
        self.settings = settings
        self.pipeline = Pipeline(settings, environment, clock or Clock(), make_source)
        self.pipeline.subscribe(self._offer_to_streams)
        self.pipeline.subscribe(StateLogger(self.pipeline.visibility.state).record)
        # This is not the host's boot ID, because a sandbox has a monotonic clock of its own.
        self._meter = UsageMeter(settings, self.pipeline.state, proc.boot_id())
        self.pipeline.subscribe(self._meter.record)
        self._streams: set[Stream] = set()
        self._followers: set[EventFollower] = set()
        self.pipeline.state.subscribe_to_events(self._wake_followers)
        self._cdi = CdiMonitor(settings.host_root, settings.cdi_spec_dir, in_container(environment))
        # CDI checks need the GIL, so running several at once would only slow down the event loop.
        self._cdi_lock = anyio.Lock()
        self._closing = False

    @property
    def cdi_findings(self) -> Sequence[Finding]:
        """The latest findings about the CDI specs."""
        return self._cdi.latest_findings

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.pipeline.run)
            tasks.start_soon(self._cdi.run, self._inventory)

    async def snapshot(
        self, query: Query, max_age: float | None, *, read_only: bool = False
    ) -> bytes:
        """Return a serialized GetSnapshotResponse."""
        samplers = table.ALL if max_age is None else needed_samplers(query)
        publication = await self.pipeline.get(max_age, samplers, patient=read_only)
        if publication.error_code:
            raise as_error(publication.header.error)
        if query.devices:
            query = await self._resolve_cdi_names(query)
        return _checked_view(publication, query).payload

    @asynccontextmanager
    async def watch(
        self, query: Query, interval: float | None, changes_only: bool, *, read_only: bool = False
    ) -> AsyncIterator[Stream]:
        """Keep a stream open, and the poller fast enough for it, for as long as the block runs."""
        query = await self._resolve_cdi_names(query)
        first = await self.pipeline.get()
        self._check_stream_limit(read_only=read_only)
        if _can_check_selectors(query, first):
            _checked_view(first, query)
        shortest = self.settings.interval if read_only else 0
        options = StreamOptions(max(shortest, interval or self.settings.interval), changes_only)
        self._streams.add(stream := Stream(query, options, first))
        period = max(shortest, options.poll_period)
        try:
            with self.pipeline.poller.at_least_every(period, needed_samplers(query)):
                yield stream
        finally:
            self._streams.remove(stream)

    async def find_fit(
        self, demand: ParsedDemand, *, read_only: bool = False
    ) -> pb.FindFitResponse:
        demand, leases = await self._checked_demand(demand), self.pipeline.leases
        if read_only:
            max_age = max(0, self.settings.interval - READ_ONLY_FIT_WAIT_SECONDS)
            # Where an old poll may serve, older samples of health must not make the caller wait.
            samplers = table.MEMORY if max_age else table.FIT
            publication = await self.pipeline.get(max_age, samplers, patient=True)
        else:
            publication = await self.pipeline.get(0, table.FIT)
            if leases.is_behind:  # A caller who has just released a lease expects its memory back.
                publication = await self.pipeline.get(0, table.FIT)
        if publication.error_code:
            raise as_error(publication.header.error)
        fit = leases.find_fit(demand)
        return pb.FindFitResponse(fits=bool(fit.uuids), uuids=fit.uuids, verdicts=fit.verdicts)

    @asynccontextmanager
    async def hold_lease(
        self, request: LeaseRequest, owner: ProcessRef | None
    ) -> AsyncIterator[ResponseSlot]:
        """Wait for a lease and then hold it, for as long as the block runs."""
        # Checking waits for the driver, which could make a reclaim miss the grace period.
        if not request.reclaims:
            request.demand = await self._checked_demand(request.demand)
        leases, lookup = self.pipeline.leases, None
        try:
            if owner or request.reservation.workload:
                lookup = asyncio.create_task(self._identify_owner(request, owner))
                timeout = RECLAIM_LOOKUP_SECONDS if request.reclaims else OWNER_LOOKUP_SECONDS
                await asyncio.wait([lookup], timeout=timeout)
                request.awaits_owner = not lookup.done()
            self._check_stream_limit(replaces_one=leases.has_call(request.id))
            with leases.hold(request) as responses:
                yield responses
        finally:
            if lookup:
                lookup.cancel()

    async def list_events(self, request: pb.ListEventsRequest) -> pb.ListEventsResponse:
        query = await self._event_selectors(request.devices)
        publication = await self.pipeline.get()
        gpus, error = self._gpus_with_events(publication), publication.header.error
        outages = [error] if error.code and not gpus else []
        if unknown := selector_error(gpus, query, "devices"):
            raise as_error(error) if outages else unknown
        wanted = event_query(request, self._event_scope(publication, query))
        page, findings = await self.pipeline.state.read_events(wanted)
        return pb.ListEventsResponse(
            events=page.events.values(),
            next_page_token=str(max(page.events)) if page.is_full else "",
            findings=[*outages, *findings],
        )

    @asynccontextmanager
    async def watch_events(
        self, request: pb.WatchEventsRequest, *, read_only: bool = False
    ) -> AsyncIterator[EventFollower]:
        """Keep a stream of events open for as long as the block runs."""
        position = parse_token(request.resume_token) if request.resume_token else None
        start_ns = to_ns(request.start_time) if request.HasField("start_time") else None
        query, first = await self._event_selectors(request.devices), await self.pipeline.get()
        unknown = selector_error(self._gpus_with_events(first), query, "devices")
        # A stream that resumes must not fail because its GPU has gone since.
        if unknown and not position and _can_check_selectors(query, first):
            raise unknown

        async def scope() -> EventScope:
            return self._event_scope(await self.pipeline.get(), query)

        await self.pipeline.state.sync(EVENT_SYNC_SECONDS)  # All earlier events are then stored.
        self._check_stream_limit(read_only=read_only)
        follower = EventFollower(self.pipeline.state, scope, position, start_ns)
        self._followers.add(follower)
        try:
            yield follower
        finally:
            self._followers.remove(follower)

    async def usage(self, request: GetUsageRequest) -> GetUsageResponse:
        from gpustat_svc.agent.usage.report import UsageQuery, UsageScope

        pipeline, publication = self.pipeline, await self.pipeline.get()
        header, gpus = publication.header, publication.gpus
        known = None if pipeline.health.hides_gpus(gpus, header) else pipeline.state.records.gpus
        scope = UsageScope.of(header.hostname, gpus, pipeline.visibility, known)
        query = UsageQuery.of(request, pipeline.clock.time_ns(), scope)
        response = query.response(await self._meter.sums(query))
        if known is None:  # It cannot tell whether the stored hours of other GPUs are its own.
            response.findings.extend(
                [header.error] if header.error.code else _unidentified(publication)
            )
        response.findings.extend(pipeline.state.findings)
        if header.simulated:
            response.ClearField("uuids")
        return response

    async def config(self, addresses: Sequence[str], runtime: Runtime) -> pb.GetConfigResponse:
        checked_runtime = parse_runtime(runtime)
        if not (state := await self._cdi.current_state(await self._inventory())):
            cdi = self._cdi.unavailable_report()
        elif checked_runtime.gvisor:
            cdi = await self._in_cdi_thread(state.report, checked_runtime)
        else:
            cdi = state.default_report
        publication = await self.pipeline.get()
        header, tenants = publication.header, self.pipeline.tenants
        config = pb.GetConfigResponse(
            gpu_filtering=self.pipeline.visibility.state,
            cdi=cdi,
            time_slicing=tenants.replicas.report(),
            health=self.pipeline.health.report(publication),
        )
        config.health.findings.extend(self.pipeline.findings(publication))
        config.time_slicing.findings.extend(check_identified(publication.gpus))
        server = config.server
        server.boot_id = tenants.attributor.boot_id
        server.version = gpustat_svc.__version__
        server.listen_addresses.extend(addresses)
        server.poll_interval.FromNanoseconds(round(self.settings.interval * 1e9))
        server.start_time.CopyFrom(header.server_start_time)
        server.simulated = header.simulated
        if header.HasField("error"):
            server.findings.append(header.error)
        return config

    async def preview(
        self, request: pb.PreviewInjectionRequest, *, probe: bool = False
    ) -> pb.PreviewInjectionResponse:
        """Return what injecting the request's CDI devices would do.

        With `probe`, the host paths that the request names are checked too. That would let a remote
        caller find out which files exist, so only the command line sets it.
        """
        from gpustat_svc.agent.cdi.preview import preview

        host = self._cdi.new_host_files() if probe else None
        return await self._in_cdi_thread(preview, request, await self._cdi_state(), host)

    def close(self) -> None:
        """End every stream and lease, and refuse new ones."""
        self._closing = True
        self.pipeline.leases.close(_shutting_down())
        for stream in self._streams | self._followers:
            stream.end(_shutting_down())

    async def _identify_owner(self, request: LeaseRequest, owner: ProcessRef | None) -> None:
        lease = request.reservation
        found = await self.pipeline.tenants.identify_owner(owner, lease.workload)
        lease.owner, lease.workload = next(iter(found.owners), None), found.workload
        lease.uid = found.uid
        if request.awaits_owner:
            self.pipeline.leases.note_owner(request)

    def _offer_to_streams(self, publication: Publication) -> None:
        # With this tolerance, each stream takes the reading that is nearest to its due time.
        tolerance = self.pipeline.poller.scheduler.poll_period / 2
        for stream in self._streams:
            try:
                stream.offer(publication, tolerance)
            except Exception as error:  # A bug in one stream's view must end only that stream.
                stream.end(error)

    def _wake_followers(self) -> None:
        for follower in self._followers:
            follower.wake()

    async def _event_selectors(self, devices: Sequence[str]) -> Query:
        return await self._resolve_cdi_names(parse_query(GpuFilter(devices=devices), ()))

    def _gpus_with_events(self, publication: Publication) -> list[Gpu]:
        """Return the visible GPUs. One that is unreadable is listed as it last was."""
        gpus = [gpu for gpu in publication.gpus if gpu.uuid]
        return gpus + self.pipeline.health.unreadable_gpus(publication.gpus, publication.header)

    def _event_scope(self, publication: Publication, query: Query) -> EventScope:
        pipeline, header = self.pipeline, publication.header
        gpus = self._gpus_with_events(publication)
        hides_gpus = pipeline.health.hides_gpus(publication.gpus, header)
        own = pipeline.recorder.node_messages if hides_gpus else None
        scope = event_scope(header.hostname, gpus, query, pipeline.visibility, own)
        outage = "" if gpus else header.error.code
        is_unsure = bool(outage) or (hides_gpus and bool(_unidentified(publication)))
        is_starting = outage == Code.NVML_STARTING
        return scope._replace(has_unidentified_gpus=is_unsure, is_starting=is_starting)

    def _check_stream_limit(self, *, replaces_one: bool = False, read_only: bool = False) -> None:
        if self._closing:
            raise _shutting_down()
        count = len(self._streams) + len(self._followers) + self.pipeline.leases.call_count
        maximum = self.settings.max_streams // 2 if read_only else self.settings.max_streams
        if count >= maximum and not replaces_one:
            limit = f"{maximum} streams, leases included"
            limit += ", beyond which it takes no read-only ones" if read_only else ""
            raise ServiceError(Code.TOO_MANY_STREAMS, f"The server is at its limit of {limit}.")

    async def _checked_demand(self, demand: ParsedDemand) -> ParsedDemand:
        """Return the demand with its CDI names resolved, or raise if a selector names no device."""
        query = await self._resolve_cdi_names(demand.query)
        publication = await self.pipeline.get()
        if not publication.error_code and (error := selector_error(publication.gpus, query)):
            if error.code == Code.DEVICE_NOT_FOUND and not _can_check_selectors(query, publication):
                raise ServiceError(
                    Code.NO_READING, f"{error} It may be a GPU that is not read yet."
                )
            raise error
        return demand._replace(query=query)

    async def _resolve_cdi_names(self, query: Query) -> Query:
        """Return the query with each CDI name replaced by the UUIDs that it stands for now."""
        if not any("=" in device for device in query.devices):
            return query
        publication = await self.pipeline.get()
        if publication.error_code and not _can_check_selectors(query, publication):
            raise as_error(publication.header.error)
        uuids = (await self._cdi_state()).uuids
        devices = (device for name in query.devices for device in uuids.get(name) or [name])
        return query._replace(devices=tuple(dict.fromkeys(devices)))

    async def _inventory(self) -> Inventory:
        return take_inventory(await self.pipeline.get(), self.pipeline.visibility)

    async def _cdi_state(self) -> CdiState:
        if not (state := await self._cdi.current_state(await self._inventory())):
            raise as_error(self._cdi.unavailable_report().findings[0])
        return state

    async def _in_cdi_thread(self, work: Callable[..., T], *arguments: object) -> T:
        async with self._cdi_lock:
            return await anyio.to_thread.run_sync(work, *arguments)


def _checked_view(publication: Publication, query: Query) -> View:
    """Return the query's view, or raise if one of its selectors does not name one device."""
    if query.devices and (error := publication.selector_error(query)):
        # Raising the cached exception itself would lengthen its traceback with every call.
        raise ServiceError(error.code, str(error))
    return publication.view(query)


def _unidentified(publication: Publication) -> list[Finding]:
    """Return a finding for each GPU that has not given its UUID, unless it is somebody else's."""
    fix = "`gpustat-svc show` gives the cause."
    return [
        warning(Code.DEVICE_NOT_FOUND, str(gpu.index), f"GPU {gpu.index} is not identified.", fix)
        for gpu in publication.gpus
        if not gpu.uuid
        and all(c.code != ConditionCode.ACCESS_DENIED for c in gpu.health.conditions)
    ]


def _can_check_selectors(query: Query, publication: Publication) -> bool:
    """Return whether a selector that matches nothing is certainly wrong.

    It is not while some GPU has never been read, because the selector may name that GPU.
    """
    if not publication.gpus:
        return not publication.error_code
    return all(gpu.uuid for gpu in publication.gpus) or all(map(str.isdecimal, query.devices))


def _shutting_down() -> ServiceError:
    return ServiceError(Code.SHUTTING_DOWN, "The server is shutting down.")
