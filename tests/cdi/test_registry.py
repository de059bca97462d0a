"""GetConfig.cdi: which devices resolve, which GPUs are behind them, and which are hidden."""

import os

import pytest

from gpustat_client import GpuStatsError
from gpustat_svc.agent.cdi.monitor import CdiMonitor
from gpustat_svc.agent.hostfiles.host import FileStat, HostFiles, PathStatus
from tests.cdi import patches
from tests.cdi.host import SPEC_PATH, CdiHost, by_code, mount, nodes, problem_codes
from tests.double.machine import Error, Mig, uuid_of
from tests.harness import eventually


def uuids_by_name(cdi):
    """Return each device's UUIDs, by its name without the kind."""
    return {device.name.partition("=")[2]: list(device.uuids) for device in cdi.devices}


def add_mig_devices(machine):
    """Give GPU 1 two MIG devices, and return their UUIDs."""
    slots = {0: Mig(uuid_of(10, "MIG"), (2, 0)), 1: Mig(uuid_of(11, "MIG"), (9, 0))}
    machine.gpus[1].enable_mig(slots)
    return [device.uuid for device in slots.values()]


def test_a_node_number_is_the_minor_and_not_the_index(machine, serve):
    for gpu, minor in zip(machine.gpus, (2, 3, 0, 1), strict=True):
        gpu.minor_number = minor
    uuids = [gpu.uuid for gpu in machine.gpus]
    host = CdiHost(machine)
    host.spec["devices"].append({"name": "gpu0", "containerEdits": nodes("/dev/nvidia0")})
    host.save()
    cdi = serve().client.config().cdi
    assert cdi.spec_dirs == ["/etc/cdi", "/var/run/cdi"]
    assert [(s.path, s.kind, s.version, s.minimum_version, s.error) for s in cdi.specs] == [
        (SPEC_PATH, "nvidia.com/gpu", "0.5.0", "0.5.0", "")
    ]
    assert not cdi.findings
    found = uuids_by_name(cdi)
    assert (found["0"], found[uuids[1]], found["gpu0"]) == ([uuids[0]], [uuids[1]], [uuids[2]])
    assert found["all"] == uuids


@pytest.mark.parametrize("clue", ["UUID names", "capability nodes", "position"])
def test_mig_devices_are_recognised_by_each_clue(machine, clue):
    first, second = add_mig_devices(machine)
    host = CdiHost(machine)
    if clue != "UUID names":
        host.spec["devices"] = [d for d in host.spec["devices"] if "-" not in d["name"]]
    if clue == "position":
        for device in host.spec["devices"][1:3]:
            del device["containerEdits"]["deviceNodes"][1:]
    host.save()
    cdi = host.state().default_report
    found = uuids_by_name(cdi)
    assert (found["1:0"], found["1:1"]) == ([first], [second])
    assert found["all"] == [uuid_of(0), first, second, uuid_of(2), uuid_of(3)]
    assert not cdi.findings


def test_the_cdi_name_of_a_mig_device_is_a_selector(machine, serve):
    _first, second = add_mig_devices(machine)
    host = CdiHost(machine)
    # Without UUID names, the server must match capability nodes to the instance IDs from NVML.
    host.spec["devices"] = [d for d in host.spec["devices"] if "-" not in d["name"]]
    host.save()
    server = serve()
    assert not server.client.config().cdi.findings
    (gpu,) = server.fresh(devices="nvidia.com/gpu=1:1").gpus
    assert [device.uuid for device in gpu.mig_devices] == [second]


def test_cdi_names_are_selectors(host, serve):
    server = serve()
    assert len(server.fresh(devices="nvidia.com/gpu=all").gpus) == 4
    snapshot = next(server.client.watch(devices=["nvidia.com/gpu=2", 0]))
    assert [gpu.index for gpu in snapshot.gpus] == [0, 2]
    with pytest.raises(GpuStatsError, match=r"'nvidia\.com/gpu=7' names no visible GPU"):
        server.fresh(devices="nvidia.com/gpu=7")


def test_a_cdi_selector_waits_for_the_driver_rather_than_match_nothing(machine, host, serve):
    with machine.broken(Error.DRIVER_NOT_LOADED):
        server = serve()
        gaps = []
        stream = server.client.watch(
            devices="nvidia.com/gpu=1",
            on_disconnect=lambda e: (gaps.append(e.code), machine.repair()),
        )
        assert [gpu.index for gpu in next(stream).gpus] == [1]
    assert gaps == ["DRIVER_NOT_LOADED"]


def test_later_directories_win_name_by_name(host):
    host.save("/etc/cdi/same.yaml")
    host.spec["kind"] = "example.com/gpu"
    host.save("/etc/cdi/old.yaml")
    host.spec["devices"] = host.spec["devices"][:1]
    host.save("/var/run/cdi/new.json")
    cdi = host.state().default_report
    paths = {device.name: device.spec_path for device in cdi.devices}
    assert paths["example.com/gpu=0"] == "/var/run/cdi/new.json"
    assert paths["example.com/gpu=1"] == "/etc/cdi/old.yaml"
    assert paths["nvidia.com/gpu=0"] == SPEC_PATH
    assert [(f.code, f.subject) for f in cdi.findings] == [("SPEC_SHADOWED", "/etc/cdi/same.yaml")]


def test_a_name_in_conflict_does_not_resolve_even_if_a_later_directory_has_it(host):
    host.spec["devices"] = host.spec["devices"][:1]
    host.save("/etc/cdi/a.yaml")
    host.save("/etc/cdi/b.yaml")
    cdi = host.state().default_report
    assert "0" not in uuids_by_name(cdi)
    assert "1" in uuids_by_name(cdi)
    assert problem_codes(cdi.findings) == ["DEVICE_CONFLICT"]


def test_unusable_files_do_not_stop_the_others_from_loading(host, serve):
    directory = host.path("/var/run/cdi")
    host.path(SPEC_PATH).rename(host.path("/etc/real.txt"))
    (directory / "linked.yaml").symlink_to("/etc/real.txt")  # This is under the host's root.
    (directory / "dangling.yaml").symlink_to("nowhere")
    (directory / "loop.yaml").symlink_to("loop.yaml")
    os.mkfifo(directory / "pipe.json")
    (directory / os.fsdecode(b"\xff\x1b.yaml")).write_text("kind: [")
    for name in ("a.yml", "b.YAML", "sub/c.yaml", "nvidia.yaml.bak", "..data/d.yaml"):
        host.write(f"/var/run/cdi/{name}", "")
    host.path("/etc/cdi").symlink_to("/run/cdi")
    server = serve()
    cdi = server.client.config().cdi
    assert [spec.path for spec in cdi.specs if not spec.error] == ["/var/run/cdi/linked.yaml"]
    assert problem_codes(cdi.findings) == ["SPEC_IGNORED"] * 4 + ["SPEC_INVALID"] * 4
    assert len(cdi.devices) == 9
    assert "\x1b" not in server.log


def test_directories_given_as_options_are_not_under_the_host_root(host, serve, tmp_path):
    (tmp_path / "specs").mkdir()
    host.path(SPEC_PATH).rename(tmp_path / "specs/nvidia.yaml")
    cdi = serve(GPUSTAT_CDI_SPEC_DIR=f"{tmp_path}/absent:specs:specs").client.config().cdi
    assert cdi.spec_dirs == [f"{tmp_path}/absent", f"{tmp_path}/specs"]
    assert (len(cdi.devices), list(cdi.findings)) == (9, [])


def test_changes_are_noticed_and_only_changed_specs_are_parsed(machine, host, serve):
    server = serve(patch=patches.log_each_parse)

    def codes():
        return problem_codes(server.client.config().cdi.findings)

    assert codes() == []
    host.path(host.cuda).unlink()
    eventually(lambda: "MOUNT_SOURCE_MISSING" in server.log)
    assert codes() == ["MOUNT_SOURCE_MISSING"]
    host.write(host.cuda, "ELF")
    eventually(lambda: codes() == [])
    add_mig_devices(machine)
    machine.save()
    server.fresh()
    assert codes() == ["DEVICE_SET_STALE"]
    assert server.log.count("parsed on") == 1

    host.write(SPEC_PATH, "kind: [")
    eventually(lambda: codes() == ["SPEC_INVALID"])
    host.path(SPEC_PATH).unlink()
    eventually(lambda: not server.client.config().cdi.specs)
    assert server.log.count("parsed on") == server.log.count("parsed on cdi") == 2
    assert server.log.count("MOUNT_SOURCE_MISSING") == 1


def test_a_file_system_that_hangs_stops_neither_readings_nor_shutdown(host, serve):
    server = serve(patch=patches.hang_file_reads)
    assert problem_codes(server.client.config().cdi.findings) == ["NOT_CHECKED"]
    assert len(server.fresh().gpus) == 4
    assert server.stop() == 0


def errors_for(server, name):
    """Return how a preview and a snapshot refuse a device, with its name replaced by X."""
    texts = []
    for call in (server.client.preview_injection, lambda n: server.fresh(devices=n)):
        with pytest.raises(GpuStatsError) as caught:
            call(f"nvidia.com/gpu={name}")
        texts.append((caught.value.code, str(caught.value).replace(f"={name}'", "=X'")))
    return texts


def test_a_device_that_includes_a_hidden_gpu_is_hidden(machine, serve):
    ours, theirs = add_mig_devices(machine)
    host = CdiHost(machine)
    hidden = uuid_of(3)
    host.path("/dev/nvidia3").unlink()
    host.spec["devices"] += [
        {"name": "by-env", "containerEdits": {"env": [f"NVIDIA_VISIBLE_DEVICES={hidden}"]}},
        {
            "name": "renamed",
            "containerEdits": {
                "deviceNodes": [{"path": "/dev/nvidia0", "hostPath": "/dev/nvidia3"}]
            },
        },
        {"name": "leaks", "containerEdits": {"env": [f"PEER={hidden}"], **nodes("/dev/nvidia0")}},
        {"name": "bound", "containerEdits": {"mounts": [mount("/dev/nvidia3")]}},
        {"name": "parent", "containerEdits": nodes("/dev/nvidia1")},
        {"name": "no-gpu", "containerEdits": {"env": ["A=1"]}},
    ]
    host.save()
    host.spec["devices"] = [device for device in host.spec["devices"] if device["name"] == hidden]
    host.save("/var/run/cdi/rival.yaml")
    host.spec["devices"][0]["name"] += "!"
    host.save(f"/var/run/cdi/{hidden}.yaml")
    server = serve(CUDA_VISIBLE_DEVICES=f"0,{ours}")

    assert set(uuids_by_name(server.client.config().cdi)) == {
        "0",
        uuid_of(0),
        "1:0",
        ours,
        "no-gpu",
    }
    assert errors_for(server, "3") == errors_for(server, "7")
    assert errors_for(server, hidden) == errors_for(server, uuid_of(7))
    config = server.client.config(runtime="runsc")
    assert "SPEC_INVALID" in by_code(config.cdi.findings)
    everything = f"{config} {server.client.preview_injection('nvidia.com/gpu=0')} {server.log}"
    everything += str(errors_for(server, "7"))
    for secret in (hidden, theirs, "nvidia3", "nvidia2"):
        assert secret not in everything


def test_while_the_driver_is_down_a_filtered_server_shows_no_device(machine, host, serve):
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    host.path(host.nvml).unlink()
    filtered, unfiltered = serve(CUDA_VISIBLE_DEVICES="0"), serve()
    assert uuids_by_name(filtered.client.config().cdi) == {}
    assert uuids_by_name(unfiltered.client.config().cdi)["all"] == []
    assert problem_codes(filtered.client.config().cdi.findings) == ["MOUNT_SOURCE_MISSING"]


def test_paths_never_lead_out_of_the_host_root(tmp_path):
    (tmp_path / "outside").touch()
    (tmp_path / "root/usr").mkdir(parents=True)
    (tmp_path / "root/usr/up").symlink_to("../..")
    (tmp_path / "root/usr/absolute").symlink_to(tmp_path)
    host = HostFiles(tmp_path / "root")
    assert isinstance(host.look("/usr/up/usr/../usr"), FileStat)
    for path in (
        "/../outside",
        "/usr/up/outside",
        "/usr/absolute/outside",
        "/usr/no/../../../outside",
    ):
        assert isinstance(host.look(path), PathStatus)
    assert host.look("/usr/a\0b") is PathStatus.ABSENT


def test_a_spec_directory_that_is_mounted_alone_shows_nothing_about_its_parent(tmp_path):
    (tmp_path / "run/cdi").mkdir(parents=True)
    host = CdiMonitor(tmp_path, [], in_container=True).new_host_files()
    assert host.look("/run/cdi/nvidia.yaml") is PathStatus.ABSENT
    assert host.look("/run/nvidia") is PathStatus.UNSEEN
