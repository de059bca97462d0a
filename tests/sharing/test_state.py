"""The time-slicing state, from each source and from several at once."""

import json
from functools import partial

import grpc
import pytest

from gpustat_client import GpuStatsError
from gpustat_svc.agent.tenants.replicas.config_files import DEFAULT_LABELS, DEFAULT_SOCKET
from gpustat_svc.v1.config_pb2 import SharingSource, SharingStrategy
from tests.double.machine import Mig, uuid_of
from tests.harness import eventually, first, run
from tests.sharing import patches
from tests.sharing.kubelet import GPU, replicas
from tests.sharing.samples import CONFIG, LABELS, config_map, config_with_replicas

EXCEED = "REPLICAS_EXCEED_PHYSICAL"


def state(server):
    return server.client.config().time_slicing


def summary(server):
    """Return the source, the strategy, and the physical and advertised counts."""
    result = state(server)
    source = SharingSource.Name(result.source).removeprefix("SHARING_SOURCE_")
    strategy = SharingStrategy.Name(result.strategy).removeprefix("SHARING_STRATEGY_")
    return source, strategy, result.physical_gpu_count, result.advertised_device_count


def finding_codes(server):
    return [finding.code for finding in state(server).findings]


def resources(server):
    return {r.name: (r.replica_count, list(r.uuids)) for r in state(server).resources}


@pytest.fixture
def serve(serve):
    """The usual `serve`, but with servers that notice a changed source without a long wait."""
    return partial(serve, patch=patches.poll_sources_quickly)


@pytest.fixture
def write(tmp_path):
    """A function that replaces a file atomically, and returns its path."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name(".draft").write_text(text)
        return path.with_name(".draft").replace(path)

    return write


def test_with_no_source_the_state_is_unset(serve):
    server = serve()
    assert finding_codes(server) == ["NO_SHARING_SOURCE"]
    assert not state(server).HasField("active")
    assert not state(server).HasField("advertised_device_count")
    assert not server.fresh().gpus[0].sharing.HasField("replica_count")


def test_99_replicas_of_one_gpu_are_reported_with_a_warning(machine, serve, write):
    del machine.gpus[1:]
    server = serve("--device-plugin-config", write("config", config_with_replicas(99)))
    assert summary(server) == ("PLUGIN_CONFIG", "TIME_SLICING", 1, 99)
    (finding,) = state(server).findings
    assert finding.code == EXCEED
    assert "1 GPU is advertised as 99 devices" in finding.message
    assert "kube-scheduler" in finding.fix
    assert "DRA" in finding.fix
    assert "KAI" in finding.fix
    (gpu,) = server.fresh().gpus
    assert (gpu.sharing.replica_count, gpu.sharing.resource_name) == (99, GPU)


def test_the_most_trusted_source_that_works_is_used(machine, serve, kubelet, write):
    kubelet.advertise(machine.gpus, 10)
    kubelet.allocatable["example.com/nic"] = ["0", "1", "GPU-a0"]
    config = write("config", config_with_replicas(8))
    write(f"machine{DEFAULT_LABELS}", LABELS.replace("count=2", "count=4"))
    server = serve("--kubelet-socket", f"unix://{kubelet.path}", "--device-plugin-config", config)
    assert summary(server) == ("KUBELET", "TIME_SLICING", 4, 40)
    assert finding_codes(server) == [EXCEED, "SOURCES_DISAGREE", "SOURCES_DISAGREE"]
    assert "gpu × 10 by the kubelet, but as nvidia.com/gpu × 8" in state(server).findings[1].message

    kubelet.close()
    eventually(lambda: summary(server) == ("PLUGIN_CONFIG", "TIME_SLICING", 4, 32))
    assert "KUBELET_UNREACHABLE" in finding_codes(server)
    write("config", config_with_replicas(1))
    eventually(lambda: summary(server) == ("NODE_LABELS", "TIME_SLICING", 4, 16))
    assert finding_codes(server)[0] == "PLUGIN_CONFIG_INVALID"
    assert server.fresh().gpus[3].sharing.replica_count == 4

    kubelet.advertise(machine.gpus, 4)
    kubelet.start()
    write("config", CONFIG)
    eventually(lambda: finding_codes(server) == [EXCEED] and summary(server)[0] == "KUBELET")
    # A call that is in flight when the kubelet stops fails with another cause than later ones.
    lines = [line.partition(" ")[2] for line in server.log.splitlines() if "UNREACHABLE" in line]
    assert 1 <= len(lines) == len(set(lines)) <= 2


def test_the_strategy_is_unknown_with_only_the_kubelet(machine, serve, kubelet):
    kubelet.allocatable[GPU] = [gpu.uuid for gpu in machine.gpus[:3]]
    # Under this host root, the default socket path is too long for a socket address.
    host_root = machine.directory / ("long" * 20)
    link = host_root / DEFAULT_SOCKET.lstrip("/")
    link.parent.mkdir(parents=True)
    link.hardlink_to(kubelet.path)
    # This test also covers the default polling intervals.
    server = serve("--host-root", host_root, patch=None)
    assert (summary(server), finding_codes(server)) == (("KUBELET", "NONE", 4, 3), [])
    assert [gpu.sharing.replica_count for gpu in server.fresh().gpus] == [1, 1, 1, 0]
    kubelet.advertise(machine.gpus, 2)
    eventually(lambda: summary(server) == ("KUBELET", "UNKNOWN", 4, 8))


def test_a_kubelet_that_advertises_nothing_is_reported(serve, kubelet, write):
    assert finding_codes(serve("--kubelet-socket", kubelet.path)) == ["NOTHING_ADVERTISED"]
    server = serve("--kubelet-socket", kubelet.path, "--device-plugin-config", write("c", CONFIG))
    assert finding_codes(server) == [EXCEED, "NOTHING_ADVERTISED"]


def test_a_throttled_or_old_kubelet_still_gives_tenants(machine, serve, kubelet):
    kubelet.place("ml/train", *replicas(machine.gpus[0], 1))
    kubelet.failures["GetAllocatableResources"] = grpc.StatusCode.UNIMPLEMENTED
    server = serve("--kubelet-socket", kubelet.path, patch=patches.tolerate_long_throttling)
    assert server.fresh().gpus[0].sharing.tenants
    kubelet.failures["List"], before = grpc.StatusCode.RESOURCE_EXHAUSTED, kubelet.call_count
    eventually(lambda: kubelet.call_count > before + 1)
    assert server.fresh().gpus[0].sharing.tenants
    assert finding_codes(server) == ["NO_SHARING_SOURCE"]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("none", {"gpu.shared": (8, ["G0", "G1"])}),
        ("single", {"gpu.shared": (8, ["G0", "M1", "M2"])}),
        (
            "mixed",
            {
                "gpu.shared": (8, ["G0"]),
                "mig-1g.10gb": (1, ["M1"]),
                "mig-1g.5gb.me.shared": (2, ["M2"]),
            },
        ),
    ],
)
def test_resources_follow_the_mig_strategy_and_renaming(machine, serve, write, strategy, expected):
    del machine.gpus[2:]
    devices = [Mig(uuid_of(1, "MIG")), Mig(uuid_of(2, "MIG"), (2, 0), "A100 MIG 1g.5gb+me")]
    machine.gpus[1].enable_mig(dict(enumerate(devices)))
    entries = [{"name": "gpu", "replicas": 8}, {"name": "mig-1g.5gb.me", "replicas": 2}]
    block = {"renameByDefault": True, "resources": entries}
    config = {"flags": {"migStrategy": strategy}, "sharing": {"timeSlicing": block}}
    server = serve("--device-plugin-config", write("config", json.dumps(config)))
    assert {
        name.removeprefix("nvidia.com/"): (count, [uuid[0] + uuid[-1] for uuid in uuids])
        for name, (count, uuids) in resources(server).items()
    } == expected
    assert ("RESOURCE_UNMATCHED" in finding_codes(server)) == (strategy != "mixed")


def test_a_mounted_config_map_follows_the_nodes_label(serve, write):
    write("mounted/small", config_with_replicas(2))
    directory = write("mounted/large", config_with_replicas(8)).parent
    labels = write("labels", "nvidia.com/device-plugin.config=small")
    server = serve("--device-plugin-config", directory, "--node-labels", labels)
    assert summary(server)[3] == 8
    write("labels", "nvidia.com/device-plugin.config=large")
    eventually(lambda: summary(server)[3] == 32)
    write("mounted/large", config_with_replicas(9))
    eventually(lambda: summary(server)[3] == 36)


def test_missing_sources_do_not_stop_snapshots(serve, tmp_path, write):
    flags = ("--kubelet-socket", "--device-plugin-config", "--node-labels")
    server = serve(*(part for flag in flags for part in (flag, tmp_path / flag[2:5])))
    assert finding_codes(server) == [
        "NODE_LABELS_UNREADABLE",
        "PLUGIN_CONFIG_UNREADABLE",
        "KUBELET_UNREACHABLE",
        "NO_SHARING_SOURCE",
    ]
    assert len(server.fresh().gpus) == 4
    write("dev", CONFIG)
    eventually(lambda: summary(server)[0] == "PLUGIN_CONFIG")


def test_hidden_gpus_and_their_pods_appear_nowhere(machine, serve, kubelet):
    hidden = machine.gpus[0]
    kubelet.advertise(machine.gpus, 4)
    kubelet.place("secret/pod", *replicas(hidden, 1))
    server = serve("--kubelet-socket", kubelet.path, CUDA_VISIBLE_DEVICES="1,2")
    assert summary(server) == ("KUBELET", "UNKNOWN", 2, 8)
    result = f"{server.client.config()}{server.fresh()}{server.client.find_fit(1)}"
    assert hidden.uuid not in result
    assert "secret" not in result


def test_replica_ids_select_their_device(machine, serve):
    machine.gpus[0].minor_number, machine.gpus[1].minor_number = 1, 0
    device = Mig(uuid_of(1, "MIG"), (5, 0))
    machine.gpus[2].enable_mig({0: device, 1: Mig(uuid_of(2, "MIG"), (6, 0))})
    client = serve(CUDA_VISIBLE_DEVICES="0,1,2").client

    def selected(*ids):
        return [(g.index, len(g.mig_devices)) for g in client.snapshot(devices=ids).gpus]

    assert selected(*replicas(machine.gpus[0], 2)) == [(0, 0)]
    assert selected("nvidia0/vgpu3") == selected("nvidia0") == [(1, 0)]
    assert selected(f"{device.uuid}::7") == selected("nvidia2/gi5/vgpu0") == [(2, 1)]
    for wrong in ("nvidia3/vgpu0", f"{machine.gpus[3].uuid}::0", "0::1", f"{device.uuid}::"):
        with pytest.raises(GpuStatsError) as error:
            selected(wrong)
        assert error.value.code == "DEVICE_NOT_FOUND"


def test_50_000_replicas_add_nothing_to_a_snapshot(machine, serve, kubelet):
    kubelet.advertise(machine.gpus[:1], 4)
    server = serve("--kubelet-socket", kubelet.path)
    size = server.fresh().ByteSize()
    kubelet.advertise(machine.gpus[:1], 50_000)
    eventually(lambda: server.fresh().gpus[0].sharing.replica_count == 50_000)
    assert server.fresh().ByteSize() < size + 16


def test_a_new_placement_time_alone_is_not_streamed_as_a_change(machine, serve, kubelet):
    server = serve("--kubelet-socket", kubelet.path)
    stream = server.client.watch(fields="sharing", changes_only=True, interval=0.1)
    placement_time = next(stream).gpus[0].sharing.placement_time
    eventually(lambda: server.fresh().gpus[0].sharing.placement_time != placement_time)
    kubelet.place("ml/train", *replicas(machine.gpus[0], 1))
    assert first(stream, lambda _: True).gpus[0].sharing.tenants


def test_doctor_reports_the_state_and_fails_for_an_invalid_config(machine, write):
    machine.save()
    path = write("config", config_map(a=CONFIG + "      rename: x\n", b=config_with_replicas(0)))

    def doctor(key):
        options = ("--device-plugin-config", path, "--device-plugin-config-key", key)
        return run("doctor", "--host-root", machine.directory, *options, **machine.environment)

    result = doctor("a")
    assert result.returncode == 0
    for words in ("16, on 4 physical", f"warning {EXCEED}", "warning PLUGIN_CONFIG_IGNORED"):
        assert words in result.stdout
    result = doctor("b")
    assert result.returncode == 1
    assert "error PLUGIN_CONFIG_INVALID" in result.stdout


def test_real_labels_give_the_state_without_a_driver(machine, serve, corpus):
    machine.uninstall()
    server = serve("--node-labels", corpus / "sharing" / "gfd-a100x8-replicas4.labels")
    assert summary(server) == ("NODE_LABELS", "TIME_SLICING", 8, 32)
    assert finding_codes(server) == [EXCEED]
