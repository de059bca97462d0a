"""PreviewInjection and `inject`."""

import json
import shutil

import grpc
import pytest

from gpustat_client import AsyncClient, GpuStatsError
from gpustat_svc.v1.config_pb2 import Runtime
from tests.cdi.host import UVM_MAJOR, by_code, problem_codes
from tests.harness import refused

GPU = "nvidia.com/gpu="
RUNSC = Runtime(name="runsc", release="20260801.0", supported_drivers=["580.95.05"])
SHARED_NUMBERS = [(195, 255), (UVM_MAJOR, 0), (UVM_MAJOR, 1)]
MISSING_MOUNT = {"destination": "/data", "source": "/usr/gone", "type": "bind"}
FUSE = {"path": "/dev/fuse", "type": "c", "major": 10, "minor": 229, "fileMode": 438, "x": None}


def numbers_of(entries):
    return [(entry["major"], entry["minor"]) for entry in entries]


@pytest.mark.parametrize(
    ("names", "minors"),
    [("2", [2]), ("3,0", [3, 0]), ("0,1,2,3", [0, 1, 2, 3]), ("all", [0, 1, 2, 3])],
)
def test_one_two_four_or_all_devices(host, names, minors):
    config, response = host.preview(*(GPU + name for name in names.split(",")))
    numbers = [*SHARED_NUMBERS, *((195, minor) for minor in minors)]
    assert numbers_of(config["linux"]["devices"]) == numbers
    assert numbers_of(config["linux"]["resources"]["devices"]) == numbers
    added = response.injection
    assert [n.host_path for n in added.device_nodes[3:]] == [f"/dev/nvidia{n}" for n in minors]
    assert [mount.container_path for mount in added.mounts] == [host.nvml, host.cuda]
    assert added.env == ["NVIDIA_VISIBLE_DEVICES=void"]
    assert [hook.stage for hook in added.hooks] == ["createContainer"] * 2
    assert (list(response.findings), list(response.runtime_flags)) == ([], [])


def test_a_server_takes_the_numbers_from_real_device_nodes(host, serve):
    host.make_real_nodes()
    response = serve().client.preview_injection([GPU + "3", GPU + "0"])
    linux = json.loads(response.oci_config_json)["linux"]
    numbers = [*SHARED_NUMBERS, (195, 3), (195, 0)]
    assert numbers_of(linux["devices"]) == numbers_of(linux["resources"]["devices"]) == numbers
    assert {(node["type"], node["fileMode"]) for node in linux["devices"]} == {("c", 0o600)}
    assert not response.findings


def test_the_result_matches_that_of_a_real_injector(corpus, host):
    shutil.copy(corpus / "cdi/nvidia-x86-oak.json", host.path("/var/run/cdi/nvidia.yaml"))
    host.add_node("/dev/nvidia-uvm", 249, 0)
    host.add_node("/dev/nvidia-uvm-tools", 249, 1)
    base, target = (corpus / f"cdi/oci/oak-{name}.config.json" for name in ("base", "target"))
    config, _response = host.preview(GPU + "all", config=base.read_text())
    expected = json.loads(target.read_text())
    # That injector orders mounts in its own way, and does not fill in file modes.
    assert {node.pop("fileMode") for node in config["linux"]["devices"]} == {0o600}
    for result in (config, expected):
        result["mounts"].sort(key=lambda mount: mount["destination"])
    assert config == expected


def test_every_kind_of_edit_is_applied_and_the_rest_is_kept(host):
    host.spec["cdiVersion"] = "1.1.0"
    host.spec["containerEdits"] = {
        "env": ["A=shared", "B=shared"],
        "additionalGids": [0, 44, 7, 44],
    }
    host.spec["devices"][0]["containerEdits"] = {
        "env": ["A=device"],
        "deviceNodes": [
            {"path": "/dev/fuse", "hostPath": "/dev/nvidia-uvm", "permissions": "r", "gid": 0},
            {"path": "/dev/stale", "hostPath": "/dev/nvidia-uvm", "major": 7},
            {"path": "/dev/pipe", "type": "p", "fileMode": 0},
        ],
        "mounts": [{"hostPath": "tmpfs", "containerPath": "/data", "type": "tmpfs"}],
        "hooks": [{"hookName": "poststop", "path": "/b", "timeout": 5}],
        "netDevices": [{"hostInterfaceName": "eth1", "name": "net0"}],
        "intelRdt": {"closID": "fast"},
    }
    host.save()
    before = {
        "process": {"env": ["A=image"], "user": {"uid": 1000, "gid": 9, "additionalGids": [7]}},
        "Mounts": [{"destination": path} for path in ("/a/b/c", "/data", "/a//", "/a/b")],
        "hooks": {"poststop": [{"path": "/a"}]},
        "linux": {"devices": [FUSE], "resources": {"memory": {"limit": 2**64 - 1}}},
        "unknown": {"é": [None, 1.5]},
    }
    config, _response = host.preview(GPU + "0", config=before)
    owner = {"fileMode": 0o600, "uid": 1000}
    assert config == {
        "process": {
            "env": ["A=image", "A=device", "B=shared"],
            "user": {"uid": 1000, "gid": 9, "additionalGids": [7, 44]},
        },
        "mounts": [
            {"destination": "/a//"},
            {"destination": "/data", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/a/b"},
            {"destination": "/a/b/c"},
        ],
        "hooks": {"poststop": [{"path": "/a"}, {"path": "/b", "timeout": 5}]},
        "linux": {
            "devices": [
                {
                    "path": "/dev/fuse",
                    "type": "c",
                    "major": UVM_MAJOR,
                    "minor": 0,
                    **owner,
                    "gid": 0,
                },
                {"path": "/dev/stale", "type": "c", "major": 7, "minor": 0, **owner, "gid": 9},
                {
                    "path": "/dev/pipe",
                    "type": "p",
                    "major": 0,
                    "minor": 0,
                    "fileMode": 0,
                    "uid": 1000,
                    "gid": 9,
                },
            ],
            "resources": {
                "memory": {"limit": 2**64 - 1},
                "devices": [
                    {"allow": True, "type": "c", "major": UVM_MAJOR, "minor": 0, "access": "r"},
                    {"allow": True, "type": "c", "major": 7, "minor": 0, "access": "rwm"},
                ],
            },
            "netDevices": {"eth1": {"name": "net0"}},
            "intelRdt": {"closID": "fast"},
        },
        "unknown": before["unknown"],
    }


def test_annotations_request_devices_and_a_repeat_adds_only_a_cgroup_rule(host):
    before = {"annotations": {"cdi.k8s.io/plugin_1": f"{GPU}1,{GPU}2", "other": GPU + "3"}}
    config, _response = host.preview(GPU + "0", GPU + "0", config=before)
    linux = config["linux"]
    assert [node["minor"] for node in linux["devices"][3:]] == [0, 1, 2]
    assert [rule["minor"] for rule in linux["resources"]["devices"][3:]] == [0, 0, 1, 2]


async def test_the_async_client_sends_devices_a_config_and_a_runtime(host, serve):
    config = {"annotations": {"cdi.k8s.io/plugin_1": GPU + "1"}}
    async with AsyncClient(serve().address) as client:
        response = await client.preview_injection([GPU + "0"], oci_config=config, runtime=RUNSC)
    nodes = json.loads(response.oci_config_json)["linux"]["devices"]
    assert [node["path"] for node in nodes[3:]] == ["/dev/nvidia0", "/dev/nvidia1"]
    assert (response.runtime_flags, problem_codes(response.findings)) == (["--nvproxy=true"], [])


def test_numbers_that_only_the_host_knows_are_not_made_up(host):
    shutil.rmtree(host.path("/dev"))
    config, response = host.preview(GPU + "1")
    assert config["linux"]["devices"][1] == {"path": "/dev/nvidia-uvm", "type": "c"}
    assert [rule["minor"] for rule in config["linux"]["resources"]["devices"]] == [255, 1]
    assert {finding.code for finding in response.findings} == {"NOT_CHECKED"}


def test_an_unresolvable_name_gets_the_reason_and_the_nearest(host, serve):
    host.spec["devices"] = host.spec["devices"][:1]
    host.save("/var/run/cdi/rival.yaml")
    host.spec |= {"kind": "example.com/gpu", "cdiVersion": "9"}
    host.save("/etc/cdi/example.yaml")
    server = serve()
    for name, words in [
        (
            GPU + "al",
            f"not in /var/run/cdi/nvidia.yaml, /var/run/cdi/rival.yaml. Nearest: {GPU}all",
        ),
        (GPU + "0", "each define it"),
        ("example.com/gpu=0", "/etc/cdi/example.yaml is ignored (invalid version '9'"),
        ("1", f"such as nvidia.com/gpu=0. Nearest: {GPU}1."),
        (f" {GPU}1", "without spaces"),
        ("é" * 100_000, "a name is vendor/class=device"),
    ]:
        with pytest.raises(GpuStatsError) as caught:
            server.client.preview_injection([GPU + "1", name])
        assert caught.value.status == grpc.StatusCode.NOT_FOUND
        assert words in str(caught.value)


def test_runsc_gets_its_flag_and_keeps_every_device_of_a_gpu_container(host):
    base = {"linux": {"devices": [FUSE]}}
    plain, _response = host.preview(GPU + "0", config=base)
    config, response = host.preview(GPU + "0", config=base, runtime=RUNSC)
    assert (config, config["linux"]["devices"][0]) == (plain, FUSE)
    assert (response.runtime_flags, problem_codes(response.findings)) == (["--nvproxy=true"], [])

    legacy = base | {
        "hooks": {"prestart": [{"path": "/usr/bin/nvidia-container-runtime-hook"}]},
        "process": {"env": ["NVIDIA_VISIBLE_DEVICES=0"]},
    }
    for ready in (plain, legacy):
        config, response = host.preview(config=ready, runtime=RUNSC)
        assert (config, response.runtime_flags) == (ready, ["--nvproxy=true"])
        assert problem_codes(response.findings) == []


def test_runsc_clears_the_devices_of_a_container_without_gpus(host):
    base = {"linux": {"devices": [FUSE]}, "hostname": "kept"}
    config, response = host.preview(config=base, runtime=Runtime(name="runsc"))
    assert config == {"linux": {"devices": []}, "hostname": "kept"}
    assert (response.runtime_flags, problem_codes(response.findings)) == ([], ["DEVICES_CLEARED"])
    assert host.preview(config=base)[0] == base
    assert host.preview(config=base, runtime=Runtime(name="runsc"), check_only=True)[0] == base


def test_check_only_diagnoses_and_changes_nothing(host):
    injected, _response = host.preview(GPU + "0")
    legacy_hook = {"hooks": {"prestart": [{"path": "/usr/bin/nvidia-container-runtime-hook"}]}}

    def env(*entries):
        return {"process": {"env": list(entries)}}

    old_runsc = Runtime(name="runsc", release="20260413.0")
    for config, runtime, codes in [
        (injected, RUNSC, []),
        (injected | {"mounts": []}, RUNSC, ["NVML_NOT_MOUNTED"]),
        (injected | {"hooks": None}, None, ["NVML_SONAME_MISSING"]),
        (injected, old_runsc, ["NVML_SONAME_NEEDS_HOOK"]),
        # With the image's variable, that release runs nvidia-container-cli itself.
        (
            injected | env("NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=void"),
            old_runsc,
            [],
        ),
        (legacy_hook, None, []),
        (
            {"mounts": [{"source": "/dev/nvidia0", "destination": "/dev/nvidia0"}]},
            None,
            ["NVML_NOT_MOUNTED"],
        ),
        ({"annotations": {"cdi.k8s.io/a": "k8s.device-plugin.nvidia.com/mofed=all"}}, None, []),
        (
            legacy_hook | env("NVIDIA_VISIBLE_DEVICES=0", "NVIDIA_DRIVER_CAPABILITIES=compute"),
            None,
            ["NVML_NOT_MOUNTED"],
        ),
        (legacy_hook | env("NVIDIA_VISIBLE_DEVICES=0:1"), RUNSC, ["GVISOR_MIG_UNSUPPORTED"]),
        ({"annotations": {"cdi.k8s.io/a": GPU + "9"}}, None, ["CDI_NOT_INJECTED"]),
    ]:
        text = json.dumps(config, indent="\t").replace("\n", "\r\n")
        _config, response = host.preview(config=text, runtime=runtime, check_only=True)
        assert (problem_codes(response.findings), response.oci_config_json) == (codes, text)
        assert not response.injection.ListFields()


def test_a_configs_own_paths_are_checked_only_when_probing(host):
    config, _response = host.preview(GPU + "0")
    config["mounts"].append(MISSING_MOUNT)
    config["linux"]["devices"][1]["major"] = 510
    _config, response = host.preview(config=config, check_only=True)
    assert list(by_code(response.findings)) == ["NOT_CHECKED"]
    _config, response = host.preview(config=config, check_only=True, probe=True)
    assert [f.code for f in response.findings] == ["MOUNT_SOURCE_MISSING", "DEVICE_NUMBER_STALE"]


def test_inject_probes_a_configs_own_paths_and_a_server_does_not(host, serve, run_local, tmp_path):
    config, _response = host.preview(GPU + "0")
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config))
    assert run_local("inject", "--check", "--config", path).stdout == "No errors or warnings.\n"

    config["mounts"].append(MISSING_MOUNT)
    findings = serve().client.preview_injection(oci_config=config, check_only=True).findings
    assert list(by_code(findings)) == ["NOT_CHECKED"]

    path.write_text(json.dumps(config))
    result = run_local("inject", "--check", "--config", path, "--json")
    codes = [finding["code"] for finding in json.loads(result.stdout)["findings"]]
    assert (result.returncode, codes) == (1, ["MOUNT_SOURCE_MISSING"])
    assert json.loads(path.read_text()) == config


def test_a_configs_nodes_are_traced_to_the_host_by_spec_and_number(host):
    host.add_node("/dev/video0", 81, 0)
    for edits in (host.shared, *(device["containerEdits"] for device in host.spec["devices"])):
        for node in edits["deviceNodes"]:
            node["hostPath"] = f"/run/nvidia/driver{node['path']}"
    for node in list(host.path("/dev").glob("nvidia*")):
        host.move_node(f"/dev/{node.name}", f"/run/nvidia/driver/dev/{node.name}")
    host.save()
    config, _response = host.preview(GPU + "3")
    config["linux"]["devices"][-1]["path"] = "/dev/nvidia0"
    config["linux"]["devices"].append({"path": "/dev/video0", "type": "c", "major": 81, "minor": 2})
    _config, response = host.preview(config=config, check_only=True, probe=True)
    assert not response.findings
    host.path("/run/nvidia/driver/dev/nvidia3").unlink()
    _config, response = host.preview(config=config, check_only=True, probe=True)
    assert "has no /run/nvidia/driver/dev/nvidia3" in response.findings[0].message


def test_inject_lists_what_it_adds(host, run_local):
    result = run_local("inject", GPU + "0", GPU + "2", "--runtime", "runsc")
    lines = result.stdout.splitlines()
    assert result.returncode == 0
    assert {
        "  /dev/nvidia2",
        f"  {host.nvml}",
        "  NVIDIA_VISIBLE_DEVICES=void",
        "  createContainer: /usr/bin/nvidia-cdi-hook disable-device-node-modification",
        "  --nvproxy=true",
    } <= set(lines)
    assert "  /dev/nvidia1" not in lines


def test_bad_input_to_inject_gets_one_line(host, machine, tmp_path):
    machine.save()
    path = tmp_path / "config.json"
    variables = machine.environment | {"GPUSTAT_HOST_ROOT": str(host.root)}
    assert "Name a CDI device" in refused("inject", **variables)
    assert "--check takes" in refused("inject", "--check", GPU + "0", **variables)
    assert f"Nearest: {GPU}all" in refused("inject", GPU + "al", **variables)
    for data, words in [
        (b"", "is empty"),
        ("{}".encode("utf-16"), "is not UTF-8"),
        ("{}".encode("utf-8-sig"), "--config: it starts with a byte order mark"),
        (b" " * (9 << 20), "limit of 8 MiB"),
    ]:
        path.write_bytes(data)
        assert words in refused("inject", GPU + "0", "--config", path, **variables)


def test_a_bad_request_gets_its_cause(simulated):
    for details, words in [
        ({"devices": ["a/b=c"] * 257}, "the limit is 256"),
        ({"devices": "a/b=c", "oci_config": "{}", "check_only": True}, "takes no devices"),
        ({"check_only": True}, "needs a config"),
        ({"runtime": "kata"}, "runtime.name is 'kata'"),
        ({"runtime": Runtime(release="20260520.0")}, "set runtime.name"),
        ({"oci_config": '{"mounts": [{"options": "ro"}]}'}, "mounts[0].options must be a list"),
        ({"oci_config": '{"annotations": {"cdi.k8s.io/a": 1}}'}, "must be a string"),
    ]:
        with pytest.raises(GpuStatsError) as caught:
            simulated.client.preview_injection(**details)
        assert (caught.value.code, words in str(caught.value)) == ("BAD_REQUEST", True)
