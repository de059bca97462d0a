"""Builds snapshots with leases, for the tests of totals, filters and marks. Sizes are in GiB."""

import io

from rich.console import Console

from gpustat_client import NodeState
from gpustat_svc.cli.render.screen import PIPE_WIDTH
from gpustat_svc.v1 import snapshot_pb2 as pb
from tests.double.machine import GIB

NOW, HOUR = 1_800_000_000, 3600


def ago(seconds):
    return None if seconds is None else {"seconds": NOW - seconds}


def in_bytes(size):
    return None if size is None else size * GIB


def process(user, size, *, idle=None, age=60, **more):
    """Return a process, which computes unless it has been idle for `idle` seconds."""
    more = {"sm_percent": 0 if idle else 50} | more
    times = {"start_time": ago(age), "idle_since_time": ago(idle)}
    return pb.Process(pid=100, name="train", user=user, used_bytes=in_bytes(size), **times, **more)


def lease(user, size, used=None, *, idle=None, age=3 * HOUR, linger=None, holder="sweep", **more):
    """Return a lease, which is for the whole device if it has no size."""
    return pb.Tenant(
        lease_holder=holder,
        user=user,
        leased_bytes=in_bytes(size),
        used_bytes=in_bytes(used),
        start_time=ago(age),
        idle_since_time=ago(idle),
        linger_end_time=ago(linger and -linger),
        **{"whole_device": size is None} | more,
    )


def gpu(*users, **more):
    """Return a GPU of 80 GiB with these processes and tenants."""
    processes = [user for user in users if isinstance(user, pb.Process)]
    memory = {"total_bytes": 80 * GIB, "used_bytes": sum(p.used_bytes for p in processes)}
    sharing = {"tenants": [user for user in users if isinstance(user, pb.Tenant)], "idle": False}
    more = {"memory": memory, "sharing": sharing} | more
    return pb.Gpu(
        name="H100", health={"state": "HEALTH_STATE_HEALTHY"}, processes=processes, **more
    )


def gb10(*users):
    """Return a GPU that has only the host's 120 GiB, of which 100 are available."""
    host = {"total_bytes": 120 * GIB, "available_bytes": 100 * GIB}
    return gpu(*users, memory=None, unified_memory=host)


def mig(instance, *tenants, uuid=None, used=0):
    """Return a MIG device of 10 GiB."""
    return pb.MigDevice(
        uuid=uuid or f"MIG-{instance}",
        profile="1g.10gb",
        gpu_instance_id=instance,
        memory={"total_bytes": 10 * GIB, "used_bytes": used * GIB},
        sharing={"tenants": tenants},
    )


def snapshot(*gpus, hostname="alpha"):
    result = pb.Snapshot(hostname=hostname, sample_time=ago(0), gpus=gpus)
    for index, each in enumerate(result.gpus):
        each.index = index
    return result


def node(*gpus, name="alpha"):
    return NodeState(f"{name}:50051", "live", snapshot(*gpus, hostname=name), hostname=name)


def squeezed(output):
    """Return the lines of some output, with single spaces."""
    return [" ".join(line.split()) for line in output.splitlines()]


def rendered(view, columns=None):
    """Return a view's lines as in a pipe, or as in a terminal of this many columns."""
    how = {"force_terminal": bool(columns), "color_system": None, "height": 50}
    console = Console(file=io.StringIO(), width=columns or PIPE_WIDTH, **how)
    console.print(view)
    return squeezed(console.file.getvalue())
