"""Starts and stops the controller."""

import asyncio
import logging
import signal
from contextlib import AsyncExitStack
from pathlib import Path

import anyio

from gpustat_svc.cluster.controller import memory, verdicts
from gpustat_svc.cluster.controller.controller import Controller
from gpustat_svc.cluster.controller.metrics import serve_http
from gpustat_svc.cluster.controller.settings import ControllerSettings
from gpustat_svc.cluster.kube.agents import Agents
from gpustat_svc.cluster.kube.api import connect

log = logging.getLogger(__name__)


def snapshot_fields(settings: ControllerSettings) -> tuple[str, ...]:
    """Return the fields that the controller needs of each agent's snapshots."""
    return verdicts.FIELDS + (memory.FIELDS if settings.advertise_memory else ())


async def run(agents: Agents, kubeconfig: Path | None, settings: ControllerSettings) -> None:
    """Run until SIGTERM or SIGINT. Raises StartError."""
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with connect(kubeconfig) as api, agents.fleet, AsyncExitStack() as cleanup:
            controller = Controller(api, agents, settings)
            if settings.http:
                await cleanup.enter_async_context(serve_http(controller, settings.http))
            work = asyncio.create_task(controller.run())
            stop = asyncio.ensure_future(anext(signals))
            await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                stop.cancel()
                work.result()
            log.info("Stopping on %s.", stop.result().name)
            work.cancel()
            await asyncio.wait([work])
