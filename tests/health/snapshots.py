"""Shorthands for the health of the GPUs in a snapshot."""

from gpustat_svc.v1 import snapshot_pb2 as pb
from tests.harness import codes, eventually

HEALTHY, DEGRADED = pb.HEALTH_STATE_HEALTHY, pb.HEALTH_STATE_DEGRADED
UNHEALTHY, UNKNOWN = pb.HEALTH_STATE_UNHEALTHY, pb.HEALTH_STATE_UNKNOWN


def health_of(snapshot, position=0):
    return snapshot.gpus[position].health.state, codes(snapshot.gpus[position])


def all_codes(server):
    return [codes(gpu) for gpu in server.fresh().gpus]


def xids(snapshot, position=0):
    return [xid.code for xid in snapshot.gpus[position].health.recent_xids]


def wait_for_codes(server, expected, position=0):
    """Wait until the cached snapshot has exactly these conditions. This asks for no reading."""
    eventually(lambda: codes(server.client.snapshot().gpus[position]) == expected)


def raise_fatal_xid(machine, server, xid=79):
    """Raise an XID on the first GPU, and wait until the server reports it."""
    server.fresh()
    machine.raise_xid(machine.gpus[0], xid)
    wait_for_codes(server, [f"XID_{xid}"])


def with_fatal_xid(machine, server, xid=79):
    """Raise an XID on the first GPU, and return the server once it has stored that."""
    raise_fatal_xid(machine, server, xid)
    server.sync_state()
    return server


def event_codes(server, **selection):
    return [(event.index, event.code) for event in server.client.events(**selection).events]


def finding_codes(server):
    return [finding.code for finding in server.client.config().health.findings]


def after_readings(server, count=4):
    """Return the last of some new snapshots. Four are enough to show a reset."""
    return [server.fresh() for _ in range(count)][-1]


def node_faults(snapshot):
    return {condition.code: condition.message for condition in snapshot.conditions}
