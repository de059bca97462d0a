"""A database from the first release that counted usage keeps opening."""

import shutil
from datetime import datetime, timezone
from pathlib import Path

from tests.harness import codes
from tests.state import patches
from tests.state.databases import query

# The sample was written by a server on the double within this quarter hour. It must never change.
PERIOD = {
    "since": datetime(2026, 12, 29, 23, 0, tzinfo=timezone.utc),
    "until": datetime(2026, 12, 29, 23, 15, tzinfo=timezone.utc),
}


def milliseconds(response):
    parts = ("held_gpu_hours", "busy_gpu_hours", "unmeasured_gpu_hours")
    return {u.name: [round(getattr(u, part) * 3.6e6) for part in parts] for u in response.usages}


def test_a_database_with_usage_opens_whole(machine, serve):
    machine.state_dir.mkdir()
    shutil.copy(Path(__file__).with_name("format-1-usage.db"), machine.state_dir / "state.db")
    assert query(machine.state_dir, "PRAGMA user_version") == [(1,)]
    machine.write_file("proc/sys/kernel/random/boot_id", "sample-boot")
    server = serve(NODE_NAME="node1", patch=patches.go_back_to_the_samples_day)
    assert [codes(gpu) for gpu in server.fresh().gpus] == [["XID_79"], ["CORDONED"], [], []]
    listed = server.client.events(since=PERIOD["since"].replace(hour=0))
    assert " ".join(event.code for event in listed.events) == (
        "XID_13 XID_79 UNHEALTHY LEASE_GRANTED LEASE_RELEASED CORDONED UNHEALTHY IDLE_TOO_LONG"
    )
    by_user = server.client.usage(**PERIOD)
    assert milliseconds(by_user) == {
        "alice": [9223, 9223, 0],
        "bob": [4608, 0, 1535],
        "": [3008, 0, 0],
    }
    by_namespace = server.client.usage(**PERIOD, by="namespace")
    assert milliseconds(by_namespace) == {"vision": [9223, 9223, 0], "": [7616, 0, 1535]}
    assert [*listed.findings, *by_user.findings] == []
