"""Joins a source, its telemetry, tenants and CDI specs, and decides which calls get an answer."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio

import gpustat_svc
from gpustat_svc.capacity.demand import ParsedDemand
from gpustat_svc.capacity.lease_request import LeaseRequest, ResponseSlot
from gpustat_svc.cdi.mapping import Inventory
from gpustat_svc.cdi.monitor import CdiMonitor
from gpustat_svc.cdi.preview import preview
from gpustat_svc.cdi.runtime import parse_runtime
from gpustat_svc.cdi.state import CdiState
from gpustat_svc.errors import Code, ServiceError
from gpustat_svc.hostfs.host import in_container
from gpustat_svc.node.inventory import take_inventory
from gpustat_svc.node.settings import NodeSettings
from gpustat_svc.node.tenancy import Tenancy
from gpustat_svc.sources.nvml import NvmlSource
from gpustat_svc.sources.source import Source, SourceCallbacks
from gpustat_svc.telemetry.feed import Feed
from gpustat_svc.telemetry.publication import Publication, View
from gpustat_svc.telemetry.publisher import Publisher
from gpustat_svc.telemetry.query import Query
from gpustat_svc.telemetry.selection import selector_problem
from gpustat_svc.telemetry.stream import Stream, StreamOptions
from gpustat_svc.telemetry.visibility import Visibility
from gpustat_svc.v1.capacity_pb2 import ProcessRef
from gpustat_svc.v1.config_pb2 import GpuFiltering, Runtime
from gpustat_svc.v1.finding_pb2 import Finding
from gpustat_svc.v1.gpu_stats_pb2 import (
    FindFitResponse,
    GetConfigResponse,
    PreviewInjectionRequest,
    PreviewInjectionResponse,
)

T = TypeVar("T")


class Node:
    def __init__(self, settings: NodeSettings, environment: Mapping[str, str]) -> None:
        self.settings = settings
        self._visibility = Visibility(environment, settings.visibility_rule)
        # In a pod, the host name is the pod's. NODE_NAME is the custom for passing the node's.
        publisher = Publisher(self._visibility, settings.fatal_xids, environment.get("NODE_NAME"))
        self.feed = Feed(
            lambda callbacks: _source(settings, callbacks), publisher, settings.interval
        )
        self._tenancy = Tenancy(settings, self._visibility, self.feed)
        self._cdi = CdiMonitor(settings.host_root, settings.cdi_spec_dir, in_container(environment))
        self._examining = anyio.Lock()  # Threads share the GIL, so more would only slow the loop.
        self._closing = False

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.feed.run)
            tasks.start_soon(self._tenancy.run)
            tasks.start_soon(self._cdi.run, self._inventory)

    async def snapshot(self, query: Query, max_age: float | None) -> bytes:
        """A serialized GetSnapshotResponse."""
        publication = await self.feed.get(max_age)
        if publication.error_code:
            raise _refusal(publication.header.error)
        if query.devices and _names_cdi(query):
            query = await self._with_uuids(query)
        return self._checked_view(publication, query).payload

    @asynccontextmanager
    async def watch(
        self, query: Query, interval: float | None, changes_only: bool
    ) -> AsyncIterator[Stream]:
        if _names_cdi(query):
            query = await self._with_uuids(query)
        first = await self.feed.get()
        self._admit_stream()
        if _can_check(query, first):
            self._checked_view(first, query)
        pace = StreamOptions(interval or self.settings.interval, changes_only)
        with self.feed.subscribe(query, pace, first) as stream:
            yield stream

    async def find_fit(self, demand: ParsedDemand) -> FindFitResponse:
        demand, leases = await self._checked_demand(demand), self._tenancy.leases
        publication = await self.feed.get(max_age=0)
        if leases.releasing:  # A caller who has just released a lease expects to see its memory.
            publication = await self.feed.get(max_age=0)
        if publication.error_code:
            raise _refusal(publication.header.error)
        fit = leases.find_fit(demand)
        return FindFitResponse(fits=bool(fit.uuids), uuids=fit.uuids, verdicts=fit.verdicts)

    @asynccontextmanager
    async def hold_lease(
        self, request: LeaseRequest, owner: ProcessRef | None
    ) -> AsyncIterator[ResponseSlot]:
        if not request.reclaims:  # A reclaim must not lose its place by waiting for the driver.
            request.demand = await self._checked_demand(request.demand)
        await self._tenancy.identify(request.reservation, owner)
        self._admit_stream()
        with self._tenancy.leases.hold(request) as responses:
            yield responses

    async def config(self, listen_addresses: Sequence[str], runtime: Runtime) -> GetConfigResponse:
        checked_runtime = parse_runtime(runtime)
        if not (survey := await self._survey()):
            cdi = self._cdi.unavailable_report()
        elif checked_runtime.gvisor:
            cdi = await self._examine(survey.report, checked_runtime)
        else:
            cdi = survey.default_report
        header = (await self.feed.get()).header
        config = GetConfigResponse(
            gpu_filtering=self._visibility.state, cdi=cdi, time_slicing=self._tenancy.time_slicing()
        )
        server = config.server
        server.boot_id = self._tenancy.attributor.boot_id
        server.version = gpustat_svc.__version__
        server.listen_addresses.extend(listen_addresses)
        server.poll_interval.FromNanoseconds(round(self.settings.interval * 1e9))
        server.start_time.CopyFrom(header.server_start_time)
        server.simulated = header.simulated
        if header.HasField("error"):
            server.findings.append(header.error)
        return config

    async def filtering(self) -> GpuFiltering:
        await self.feed.get()
        return self._visibility.state

    async def preview(
        self, request: PreviewInjectionRequest, *, probe: bool = False
    ) -> PreviewInjectionResponse:
        """`probe` allows a look at the paths that the request names. Never for a remote caller."""
        host = self._cdi.new_host_files() if probe else None
        return await self._examine(preview, request, await self._needed_survey(), host)

    def close(self) -> None:
        """End every stream and lease, and open no more."""
        self._closing = True
        self._tenancy.leases.close(_shutting_down())
        for stream in self.feed.streams:
            stream.end(_shutting_down())

    def _admit_stream(self) -> None:
        if self._closing:
            raise _shutting_down()
        count = len(self.feed.streams) + self._tenancy.leases.call_count
        if count >= (limit := self.settings.max_streams):
            raise ServiceError(
                Code.TOO_MANY_STREAMS,
                f"The server is at its limit of {limit} streams, leases included (--max-streams).",
            )

    async def _checked_demand(self, demand: ParsedDemand) -> ParsedDemand:
        query = await self._with_uuids(demand.query) if _names_cdi(demand.query) else demand.query
        publication = await self.feed.get()
        if not publication.error_code and (problem := selector_problem(publication.gpus, query)):
            if problem.code == Code.DEVICE_NOT_FOUND and not _can_check(query, publication):
                raise ServiceError(
                    Code.NO_READING, f"{problem} It may be one that is yet to answer."
                )
            raise problem
        return demand._replace(query=query)

    async def _inventory(self) -> Inventory:
        return take_inventory(await self.feed.get(), self._visibility)

    async def _survey(self) -> CdiState | None:
        return await self._cdi.survey(await self._inventory())

    async def _needed_survey(self) -> CdiState:
        if not (survey := await self._survey()):
            raise _refusal(self._cdi.unavailable_report().findings[0])
        return survey

    async def _examine(self, work: Callable[..., T], *arguments: object) -> T:
        async with self._examining:
            return await anyio.to_thread.run_sync(work, *arguments)

    async def _with_uuids(self, query: Query) -> Query:
        """A CDI name stands for the GPUs that are behind it when the call opens."""
        publication = await self.feed.get()
        if publication.error_code and not _can_check(query, publication):
            raise _refusal(publication.header.error)
        uuids = (await self._needed_survey()).uuids
        devices = (device for name in query.devices for device in uuids.get(name) or [name])
        return query._replace(devices=tuple(dict.fromkeys(devices)))

    def _checked_view(self, publication: Publication, query: Query) -> View:
        view = publication.view(query)
        if problem := view.problem:
            # A copy: raising the shared one would grow its traceback with every call.
            raise ServiceError(problem.code, str(problem))
        return view


def _source(settings: NodeSettings, callbacks: SourceCallbacks) -> Source:
    if settings.simulate:
        from gpustat_svc.sources.simulated import SimulatedSource

        return SimulatedSource()
    return NvmlSource(callbacks, settings.pause_file)


def _can_check(query: Query, publication: Publication) -> bool:
    """Whether a selector that matches nothing is surely wrong: its GPU may be yet to answer."""
    if not publication.gpus:
        return not publication.error_code
    return all(gpu.uuid for gpu in publication.gpus) or all(map(str.isdecimal, query.devices))


def _names_cdi(query: Query) -> bool:
    return any("=" in device for device in query.devices)


def _refusal(finding: Finding) -> ServiceError:
    return ServiceError(Code(finding.code), f"{finding.message} {finding.fix}")


def _shutting_down() -> ServiceError:
    return ServiceError(Code.SHUTTING_DOWN, "The server is shutting down.")
