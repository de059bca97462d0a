"""Joins a source and its telemetry, and decides which calls get an answer."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

import gpustat_svc
from gpustat_svc.node.settings import NodeSettings
from gpustat_svc.sources.nvml import NvmlSource
from gpustat_svc.sources.source import Source
from gpustat_svc.telemetry.feed import Feed
from gpustat_svc.telemetry.publication import Publication, View
from gpustat_svc.telemetry.query import Query, RefusalError
from gpustat_svc.telemetry.stream import Pace, Stream
from gpustat_svc.telemetry.visibility import Visibility
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse


class Node:
    def __init__(self, settings: NodeSettings, environment: Mapping[str, str]) -> None:
        self.settings = settings
        self._visibility = Visibility(environment, settings.visibility_rule)
        self.feed = Feed(
            _source(settings), self._visibility, settings.fatal_xids, settings.interval
        )
        self._closing = False

    async def snapshot(self, query: Query, max_age: float | None) -> bytes:
        """A serialized GetSnapshotResponse."""
        publication = await self.feed.get(max_age)
        if publication.error_code:
            error = publication.header.error
            raise RefusalError(error.code, f"{error.message} {error.fix}")
        return self._checked_view(publication, query).payload

    @asynccontextmanager
    async def watch(
        self, query: Query, interval: float | None, changes_only: bool
    ) -> AsyncIterator[Stream]:
        first = await self.feed.get()
        if self._closing:
            raise _shutting_down()
        if len(self.feed.streams) >= (limit := self.settings.max_streams):
            raise RefusalError(
                "TOO_MANY_STREAMS",
                f"The server is at its limit of {limit} streams (--max-streams).",
            )
        # Until the driver has listed its GPUs, there is nothing to check a selector against.
        if self._visibility.state.HasField("total_system_gpus"):
            self._checked_view(first, query)
        pace = Pace(interval or self.settings.interval, changes_only)
        with self.feed.subscribe(query, pace, first) as stream:
            yield stream

    async def config(self, listen_addresses: Sequence[str]) -> GetConfigResponse:
        header = (await self.feed.get()).header
        config = GetConfigResponse(gpu_filtering=self._visibility.state)
        server = config.server
        server.version = gpustat_svc.__version__
        server.listen_addresses.extend(listen_addresses)
        server.poll_interval.FromNanoseconds(round(self.settings.interval * 1e9))
        server.start_time.CopyFrom(header.server_start_time)
        server.simulated = header.simulated
        if header.HasField("error"):
            server.findings.append(header.error)
        return config

    def close(self) -> None:
        """End every stream, and open no more."""
        self._closing = True
        for stream in self.feed.streams:
            stream.end(_shutting_down())

    def _checked_view(self, publication: Publication, query: Query) -> View:
        view = publication.view(query)
        if problem := view.problem:
            # A copy: raising the shared one would grow its traceback with every call.
            raise RefusalError(problem.code, str(problem))
        return view


def _source(settings: NodeSettings) -> Source:
    if settings.simulate:
        from gpustat_svc.sources.simulated import SimulatedSource

        return SimulatedSource()
    return NvmlSource(settings.host_root, settings.pause_file)


def _shutting_down() -> RefusalError:
    return RefusalError("SHUTTING_DOWN", "The server is shutting down.")
