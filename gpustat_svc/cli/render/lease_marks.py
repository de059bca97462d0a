"""Puts the state of leases into words: overruns, intruders, and the time that one may linger."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from gpustat_svc._base.text import format_mib
from gpustat_svc.cli.render import cells
from gpustat_svc.cli.render.cells import text
from gpustat_svc.model import tenants
from gpustat_svc.v1.snapshot_pb2 import Process, Sharing, Snapshot, Tenant

WARNING_STYLE = "bold red"


def leased_mark(sharing: Sharing) -> Text:
    """Return "leased", or else "held back" if the device is kept for a waiter, or nothing."""
    if any(tenant.lease_holder for tenant in sharing.tenants):
        return text("leased", "cyan")
    return text("held back" if sharing.held_back else "", "yellow")


def device_marks(
    leases: Sequence[Tenant], processes: Iterable[Process], snapshot: Snapshot
) -> list[Text]:
    """Return a mark for each unusual state of a device's leases, with the gravest first."""
    marks = []
    if any(process.intruder for process in processes):
        marks.append(text("intruder", WARNING_STYLE))
    if any(map(tenants.overrun_bytes, leases)):
        marks.append(text("overrun", WARNING_STYLE))
    times = (tenants.linger_seconds(lease, snapshot) for lease in leases)
    if left := [seconds for seconds in times if seconds is not None]:
        marks.append(_lingering(max(left)))
    return marks


def tenant_marks(tenant: Tenant, snapshot: Snapshot) -> list[Text]:
    """Return marks such as "overrun by 512 MiB" and "lingering (4m left)"."""
    marks = []
    if excess := tenants.overrun_bytes(tenant):
        marks.append(text(f"overrun by {format_mib(excess)}", WARNING_STYLE))
    if (left := tenants.linger_seconds(tenant, snapshot)) is not None:
        marks.append(_lingering(left))
    return marks


def _lingering(seconds: int) -> Text:
    return text(f"lingering ({cells.duration(seconds).plain} left)", "yellow")
