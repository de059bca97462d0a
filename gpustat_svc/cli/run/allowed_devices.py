"""Which of the server's devices the caller may use.

The caller's indices need not be the server's: under Slurm or in a container, its GPU 0 is the first
that it can open. So the driver is asked from here, and the server's numbering is only a fallback.
"""

import asyncio
import logging
import os
from collections.abc import Iterable, Mapping, Sequence

import click

from gpustat_client import Client
from gpustat_svc.telemetry.visibility import VARIABLE, Visibility
from gpustat_svc.text import quoted
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse
from gpustat_svc.v1.snapshot_pb2 import Gpu, Snapshot


def read_locally(environment: Mapping[str, str]) -> list[str] | None:
    """The UUIDs that a CUDA program would find here. None if the driver cannot be read."""
    from gpustat_svc.sources.nvml import NvmlSource
    from gpustat_svc.telemetry.feed import Feed
    from gpustat_svc.telemetry.publisher import Publisher

    async def read() -> list[str] | None:
        feed = Feed(NvmlSource, Publisher(Visibility(environment, "cuda")), interval=3600)
        running = asyncio.create_task(feed.run())
        try:
            publication = await feed.get()
            return None if publication.error_code else _uuids(publication.gpus)
        finally:
            running.cancel()
            await asyncio.wait([running])

    logging.getLogger("gpustat_svc").setLevel(logging.CRITICAL)
    return asyncio.run(read())


def narrowed(
    devices: Sequence[str], local: Sequence[str] | None, client: Client, config: GetConfigResponse
) -> Sequence[str]:
    """Selectors for those of `devices`, or of all devices, that the caller may use."""
    if config.server.simulated:
        local = None
    if local is None and VARIABLE not in os.environ:
        return devices
    if local is None:
        local = _by_the_servers_numbers(client.snapshot(), config.gpu_filtering.total_system_gpus)
    offered = _uuids(client.snapshot(devices=devices).gpus)
    if not (allowed := [uuid for uuid in offered if uuid in local]):
        value = os.environ.get(VARIABLE)
        limit = "the driver" if value is None else f"{VARIABLE}={quoted(value)}"
        which = "those asked for" if devices else "the server's"
        raise click.UsageError(f"Of the GPUs that {limit} allows here, none is among {which}.")
    return devices if allowed == offered and VARIABLE not in os.environ else allowed


def _by_the_servers_numbers(snapshot: Snapshot, total: int) -> list[str]:
    shown = {gpu.index: gpu for gpu in snapshot.gpus}
    # To CUDA, an index that is hidden from the server is no mistake, and does not end the list.
    roster = [shown.get(index) or Gpu(index=index) for index in range(total)]
    return _uuids(Visibility(os.environ, "cuda").apply(roster, snapshot.driver_version))


def _uuids(gpus: Iterable[Gpu]) -> list[str]:
    return [d.uuid for gpu in gpus for d in gpu.mig_devices or [gpu] if d.uuid]
