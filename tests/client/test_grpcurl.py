"""The examples in clients/grpcurl, which know the API only through reflection."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.cdi.host import CdiHost
from tests.harness import TIMEOUT_SECONDS, environment, first_json

EXAMPLES = Path(__file__).parents[2] / "clients" / "grpcurl"


@pytest.fixture
def example(grpcurl, simulated):
    """A function that runs an example script, and returns its first response."""
    variables = environment(GPUSTAT_SERVER=simulated.address)
    return lambda name: first_json([EXAMPLES / name], env=variables)


def test_get_snapshot(example):
    gpus = example("get-snapshot.sh")["snapshot"]["gpus"]
    assert {4, 5} <= {gpu["index"] for gpu in gpus} <= {0, 1, 2, 3, 4, 5, 7}
    assert set(gpus[0]) == {"index", "uuid", "name", "memory"}


def test_watch_snapshots(example):
    gpus = example("watch-snapshots.sh")["snapshot"]["gpus"]
    assert gpus[0]["index"] == 0  # The index is printed even though it is zero.
    assert gpus[6]["health"]["state"] == "HEALTH_STATE_DEGRADED"


def test_get_config(example):
    assert example("get-config.sh")["gpu_filtering"]["filtering_active"] is False


def test_preview_injection(grpcurl, machine, serve):
    CdiHost(machine)
    variables = environment(GPUSTAT_SERVER=serve().address)
    response = first_json([EXAMPLES / "preview-injection.sh"], env=variables)
    assert response["runtime_flags"] == ["--nvproxy=true"]
    assert response["findings"][0]["code"] == "NVML_SONAME_NEEDS_HOOK"


def test_check_health(example):
    assert example("check-health.sh") == {"status": "SERVING"}


def test_listing_services_and_error_codes_on_a_unix_socket(grpcurl, serve, socket_path):
    serve("--listen", f"unix:{socket_path}")

    def call(*options, method):
        command = [grpcurl, "-plaintext", *options, f"unix://{socket_path}", method]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)

    assert "gpustat_svc.v1.GpuStats\n" in call(method="list").stdout
    request = json.dumps({"filter": {"devices": ["7"]}})
    refusal = call("-v", "-d", request, method="gpustat_svc.v1.GpuStats/GetSnapshot")
    assert "Code: NotFound" in refusal.stderr
    assert "gpustat-code: DEVICE_NOT_FOUND" in refusal.stdout


def test_find_fit(example):
    response = example("find-fit.sh")
    assert response["fits"] is True
    assert response["verdicts"][0]["fits"] is False  # The field is printed even though it is false.


def test_hold_lease(example):
    assert len(example("hold-lease.sh")["granted"]["uuids"]) == 1


def test_list_events(example):
    # The simulated node's GPU 6 is overheated from the start.
    event = example("list-events.sh")["events"][0]
    assert (event["index"], event["kind"], event["code"]) == (6, "EVENT_KIND_HEALTH", "DEGRADED")


def test_get_usage(example):
    # The simulated node has jobs from the start.
    assert example("get-usage.sh")["usages"][0]["held_gpu_hours"] > 0
