"""How much each event matters."""

import pytest

from gpustat_svc.model.events import is_recovery, severity_of
from gpustat_svc.v1.events_pb2 import Event
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR as ERROR
from gpustat_svc.v1.finding_pb2 import SEVERITY_INFO as INFO
from gpustat_svc.v1.finding_pb2 import SEVERITY_WARNING as WARNING
from tests.harness import eventually, run
from tests.health.snapshots import wait_for_codes
from tests.state.databases import add_events, query


@pytest.mark.parametrize(
    ("kind", "code", "message", "severity"),
    [
        ("XID", "XID_79", "", ERROR),
        ("XID", "GPU_UNAVAILABLE", "", ERROR),
        ("XID", "XID_31", "", INFO),
        ("HEALTH", "UNHEALTHY", "The GPU's health is UNHEALTHY. XID_79: A. CORDONED: B.", ERROR),
        ("HEALTH", "UNHEALTHY", "The GPU's health is UNHEALTHY. CORDONED: B.", INFO),
        ("HEALTH", "DEGRADED", "", WARNING),
        ("HEALTH", "UNKNOWN", "", WARNING),
        ("HEALTH", "GPU_MISSING", "", ERROR),
        ("OUTAGE", "DRIVER_MISMATCH", "", ERROR),
        ("OUTAGE", "PAUSED", "", INFO),
        ("LEASE", "LEASE_INTRUDED", "", WARNING),
        ("LEASE", "LEASE_RELEASED", "", INFO),
        ("CORDON", "CORDONED", "", INFO),
    ],
)
def test_an_event_without_a_severity_goes_by_its_code(kind, code, message, severity):
    event = Event(kind=f"EVENT_KIND_{kind}", code=code, message=message)
    assert (severity_of(event), is_recovery(event)) == (severity, False)


@pytest.mark.parametrize(
    ("kind", "code"),
    [("HEALTH", "HEALTHY"), ("HEALTH", "FAULTS_CLEARED"), ("OUTAGE", "DRIVER_RECOVERED")],
)
def test_a_recovery_needs_no_attention(kind, code):
    event = Event(kind=f"EVENT_KIND_{kind}", code=code)
    assert (severity_of(event), is_recovery(event)) == (INFO, True)


def test_a_server_stores_each_events_severity_and_fills_in_that_of_old_ones(machine, serve):
    add_events(machine.state_dir, [machine.gpus[3].uuid], ["old"])
    server = serve("--fatal-xids", "31")
    server.fresh()
    machine.raise_xid(machine.gpus[0], 31)
    wait_for_codes(server, ["XID_31"])
    run("cordon", 0, 1, **machine.environment)
    wait_for_codes(server, ["CORDONED"], 1)
    for xid in (13, 54):
        machine.raise_xid(machine.gpus[1], xid)
    wait_for_codes(server, ["XID_54", "CORDONED"], 1)

    def listed(index):
        return [(e.code, e.severity) for e in server.client.events(devices=index).events]

    cordon = [("CORDONED", INFO), ("UNHEALTHY", INFO)]
    assert listed(0) == [("XID_31", ERROR), ("UNHEALTHY", ERROR), *cordon]
    assert listed(1) == [*cordon, ("XID_13", INFO), ("XID_54", WARNING), ("UNHEALTHY", WARNING)]
    assert listed(3) == [("PROCESS_ENDED", INFO)]
    assert eventually(lambda: next(server.client.watch_events(since=3600)).events)[0].severity
    stored = query(machine.state_dir, "SELECT event FROM events WHERE code != 'PROCESS_ENDED'")
    assert all(Event.FromString(event).severity for (event,) in stored)
