"""The JSON routes, and what HTTP shares with gRPC: the cache, visibility and TLS."""

import http.client
import json
import shutil
import socket
import ssl
from datetime import datetime

import pytest

from tests.double.machine import GIB, Error, memory
from tests.harness import HTTP, fetch, refused
from tests.pki import Pki
from tests.server import patches

GPU_ROUTES = ("/gpu/stats", "/gpu/count", "/gpu/summary")


def get(server, path, status=200):
    answer = fetch(f"http://{server.http_address}{path}")
    assert answer[0] == status, answer
    body = json.loads(answer[1])
    if "timestamp" in body:
        assert datetime.fromisoformat(body.pop("timestamp")).tzinfo
    return body


def test_json_routes_match_the_gpu_statistics_server(machine, serve):
    gpu = machine.gpus[2]
    gpu.memory, gpu.celsius, gpu.milliwatts = memory(24 * GIB, 0, 8 * GIB), Error.UNKNOWN, 250_500
    server = serve(*HTTP, "--interval", "2s", CUDA_VISIBLE_DEVICES="2")
    identity = {"gpu_id": 2, "name": gpu.name, "utilization_percent": 40}
    sizes = {"total_mb": 24576, "used_mb": 8192, "free_mb": 16384, "usage_percent": 33.33}
    readings = {"memory": sizes, "temperature_c": None, "power": {"draw_w": 250.5, "limit_w": 700}}
    assert get(server, "/gpu/stats") == {"gpu_count": 1, "gpus": [identity | readings]}
    assert get(server, "/gpu/count") == {"gpu_count": 1}
    assert get(server, "/gpu/summary") == {
        "gpu_count": 1,
        "total_memory_mb": 24576,
        "total_used_memory_mb": 8192,
        "total_memory_usage_percent": 33.33,
        "average_utilization_percent": 40,
        "gpus_summary": [identity | {"memory_usage_percent": 33.33}],
    }
    assert get(server, "/health") == {"status": "healthy", "nvidia_smi_available": True}
    assert get(server, "/config") == {
        "server": {"host": "127.0.0.1", "port": int(server.http_address.partition(":")[2])},
        "monitoring": {"refresh_interval": 2},
        "gpu_filtering": {
            "cuda_visible_devices": "2",
            "visible_gpu_ids": [2],
            "filtering_active": True,
            "total_system_gpus": 4,
            "visible_gpu_count": 1,
        },
    }
    assert "/metrics" in get(server, "/", 404)["error"]


def test_a_broken_gpu_never_looks_idle(machine, serve):
    lost, faulty, unified, no_utilization = machine.gpus
    machine.break_calls(Error.GPU_IS_LOST, lost)
    faulty.remapped_rows = (0, 0, 0, 1)
    unified.memory = no_utilization.utilization = Error.NOT_SUPPORTED
    rows = get(serve(*HTTP), "/gpu/summary")["gpus_summary"]
    loads = [(row["memory_usage_percent"], row["utilization_percent"]) for row in rows]
    assert loads == [(100, 100), (100, 100), (100, 40), (0, 100)]
    assert all(row["name"] for row in rows)


def test_json_routes_answer_503_with_the_cause_without_a_driver(machine, serve):
    machine.uninstall()
    server = serve(*HTTP)
    for path in (*GPU_ROUTES, "/health"):
        assert get(server, path, 503)["error"].startswith("NVML_NOT_FOUND: ")
    assert get(server, "/health", 503)["nvidia_smi_available"] is False
    assert get(server, "/config")["gpu_filtering"]["visible_gpu_ids"] is None


def test_simulated_data_is_marked_and_no_request_causes_a_reading(serve):
    server = serve(*HTTP, "--simulate", "--interval", "1h")
    sequence = server.fresh().sequence
    assert all(get(server, path)["simulated"] for path in GPU_ROUTES)
    assert 'simulated="true"' in fetch(f"http://{server.http_address}/metrics")[1]
    assert server.client.snapshot().sequence == sequence


@pytest.mark.parametrize(
    "patch",
    [None, patches.remove_memfd_create],
    ids=["this Python", "conda's Python"],
)
def test_mutual_tls_and_renewed_files(serve, tmp_path, patch):
    old, new = Pki(tmp_path / "old"), Pki(tmp_path / "new")
    live = tmp_path / "live"
    shutil.copytree(old.directory, live)
    files = ("--tls-cert", live / "server.crt", "--tls-key", live / "server.key")
    server = serve(*HTTP, *files, "--tls-client-ca", live / "ca", patch=patch)

    def answers(trusted, presented=None, scheme="https"):
        tls = ssl.create_default_context(cafile=trusted.ca)
        if presented:
            tls.load_cert_chain(presented.client.cert, presented.client.key)
        try:
            return fetch(f"{scheme}://{server.http_address}/health", tls=tls)[0] == 200
        except (OSError, http.client.HTTPException):
            return False

    assert answers(old, old)
    assert not any([answers(old), answers(old, new), answers(old, old, "http")])
    shutil.copytree(new.directory, live, dirs_exist_ok=True)
    assert answers(new, new)
    assert not any([answers(new), answers(new, old), answers(old, old)])


def test_the_server_stops_despite_an_idle_peer_and_removes_its_socket(serve, socket_path):
    server = serve("--http", f"unix:{socket_path}")
    assert socket_path.stat().st_mode & 0o777 == 0o660
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(str(socket_path))
        peer.sendall(b"GET /gpu/count HTTP/1.1\r\nHost: localhost\r\n\r\nGET /gpu/co")
        assert peer.recv(15) == b"HTTP/1.1 200 OK"
        assert server.stop() == 0
    assert not socket_path.exists()


def test_malformed_requests_log_no_errors(serve):
    server = serve(*HTTP)
    host, _, port = server.http_address.partition(":")
    for junk in (
        b"\x16\x03\x01\x02\x00",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET /\xff\r\n\r\n",
    ):
        with socket.create_connection((host, int(port))) as peer:
            peer.sendall(junk)
            assert peer.recv(12).endswith((b"400", b"404"))
    assert "ERROR" not in server.log


def test_an_address_in_use_is_refused(simulated):
    options = ("--simulate", "--listen", "127.0.0.1:0", "--http", simulated.address)
    assert "in use" in refused("serve", *options)
