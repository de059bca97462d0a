"""Takes the steps from the first call to the server to a lease on which the command can start."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import click

from gpustat_client import Client, HeldLease, NeverFitsError, UnavailableError
from gpustat_client._allowed_devices import narrow, read_views
from gpustat_svc._base import proc
from gpustat_svc.agent.driver.outages import unresponsive
from gpustat_svc.cli.fit import find_fit_after_grace
from gpustat_svc.cli.run import indices
from gpustat_svc.cli.run.notices import notify
from gpustat_svc.cli.run.outages import StartDeadline, outage_error
from gpustat_svc.cli.run.queue_progress import QueueProgress
from gpustat_svc.v1.gpu_stats_pb2 import GetConfigResponse


class Grant(NamedTuple):
    """A lease, and what the command needs with it."""

    lease: HeldLease
    variables: Mapping[str, str]
    poll_interval: float  # The server's, in seconds.
    held: ExitStack  # Closing it releases the lease.


@dataclass
class JobRequest:
    """What `run` asks for. `connect` returns a new client whose calls have the given timeout."""

    connect: Callable[[float], Client]
    name: str
    holder: str
    demand: Mapping[str, Any]
    with_indices: bool
    _has_said_simulated: bool = False

    def wait_for_grant(self, deadline: StartDeadline) -> Grant:
        """Return the grant, or raise GpuStatsError or UsageError."""
        while not (grant := deadline.retry(lambda: self._try_once(deadline))):
            notify(f"{self.name} cannot use the repaired GPU that it got, so it asks again.")
        return grant

    def _try_once(self, deadline: StartDeadline) -> Grant | None:
        """Return the grant, or None if it had a repaired GPU that cannot be used from here."""
        with self.connect(deadline.call_seconds) as client:
            config = client.config()
        deadline.has_answer = True
        self._check_server(config)
        with self.connect(deadline.call_seconds) as client:
            # This raises for an outage that no poll has shown yet, before NVML can hang here too.
            client.snapshot(fields="index", max_age=0)
            views = deadline.limit(partial(read_views, self.demand["devices"], client, config))
            try:
                devices = narrow(views, self.demand["gpu_count"], will_check=True)
            except NeverFitsError as error:
                raise click.UsageError(str(error)) from error
            demand = {**self.demand, "devices": devices}
            if self.with_indices:  # A refusal should come before the wait.
                deadline.limit(partial(indices.read_indices, client))
            if not deadline.queue_wait:
                # A server that has just started would refuse the lease even if its GPUs are free.
                find_fit_after_grace(client, **demand)
            labels = _device_labels(client) if os.isatty(2) else None
        with ExitStack() as stack:
            client = stack.enter_context(self.connect(deadline.call_seconds))
            on_wait = QueueProgress(self.name, self.connect).show
            lease = stack.enter_context(
                client.lease(
                    **demand, holder=self.holder, wait=deadline.queue_wait, on_wait=on_wait
                )
            )
            is_allowed = partial(_are_allowed, lease.uuids, client, config)
            if views.has_unreadable and not deadline.limit(is_allowed):
                return None
            variables = {"CUDA_VISIBLE_DEVICES": ",".join(lease.uuids)}
            if self.with_indices:  # A GPU may have been lost, or put in MIG mode, during the wait.
                numbers = deadline.limit(partial(indices.read_indices, client))
                variables = indices.variables_for(lease.uuids, numbers)
            if labels is not None:
                notify(f"running on {', '.join(labels.get(uuid, uuid) for uuid in lease.uuids)}.")
            poll_interval = config.server.poll_interval.ToNanoseconds() / 1e9
            return Grant(lease, variables, poll_interval, stack.pop_all())

    def _check_server(self, config: GetConfigResponse) -> None:
        """Raise UsageError for a server that cannot be used, and UnavailableError for an outage."""
        if not config.server.boot_id or config.server.boot_id != proc.boot_id():
            raise click.UsageError(
                "The server is on another host, or this is a sandbox with its own kernel, so the "
                "command might not get the GPUs that were leased. Use a server that runs here."
            )
        if config.server.simulated and self.with_indices:
            raise indices.uncertain("the server is simulated, so an index could name a real GPU")
        if config.server.simulated and not self._has_said_simulated:
            self._has_said_simulated = True
            notify("The server is simulated, so the GPUs that it grants do not exist.")
        if config.server.findings:
            raise outage_error(config.server.findings[0])


def _are_allowed(uuids: Sequence[str], client: Client, config: GetConfigResponse) -> bool:
    """Return whether this process can now read each of these devices, and may use it."""
    views = read_views(uuids, client, config)
    if views.local is None:  # Without NVML, `narrow` would fall back on the server's indices.
        raise outage_error(unresponsive("reading the GPUs"))
    try:
        return set(narrow(views, len(uuids))) == set(uuids)
    except (NeverFitsError, UnavailableError):
        return False


def _device_labels(client: Client) -> dict[str, str]:
    """Return words such as "GPU 3 (NVIDIA H100)" for each device, by UUID."""
    labels = {}
    for gpu in client.snapshot(fields=["name", "mig_devices"]).gpus:
        labels[gpu.uuid] = f"GPU {gpu.index} ({gpu.name or gpu.uuid})"
        labels |= {d.uuid: f"GPU {gpu.index} (MIG {d.profile or d.uuid})" for d in gpu.mig_devices}
    return labels
