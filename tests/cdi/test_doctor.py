"""The findings for each way in which a node's CDI setup can be wrong.

The tables run in this process. Tests that use the `doctor` fixture run the real command.
"""

import functools
import shutil

import pytest

from gpustat_svc.agent.cdi.checks import own_container
from gpustat_svc.agent.cdi.mapping import Inventory
from gpustat_svc.agent.cdi.registry import SpecScanner
from gpustat_svc.agent.cdi.runtime import ContainerRuntime, parse_runtime
from gpustat_svc.agent.cdi.state import CdiState
from gpustat_svc.agent.hostfiles.host import HostFiles
from gpustat_svc.v1.config_pb2 import Runtime
from tests.cdi import patches
from tests.cdi.host import (
    LIB,
    SONAME,
    SPEC_PATH,
    CdiHost,
    by_code,
    hook,
    mount,
    problem_codes,
    runsc,
    runsc_options,
)
from tests.cdi.setups import mig_turned_on, wsl
from tests.double.machine import Error, uuid_of
from tests.harness import run
from tests.launcher import launch


def nvml_not_mounted(host, machine):
    del host.shared["mounts"][0]


def no_hook_links_it(host, machine):
    del host.shared["hooks"]


def hook_for_another_folder(host, machine):
    host.shared["mounts"][0] = mount(host.nvml, "/opt/lib/libnvidia-ml.so.580.95.05")


def linked_off_the_loaders_path(host, machine):
    host.shared["mounts"][0] = mount(host.nvml, "/opt/lib/libnvidia-ml.so.1")


def driver_upgraded(host, machine):
    machine.driver_version = "580.105.08"


def mount_source_gone(host, machine):
    host.path(host.nvml).unlink()


def mount_source_dangles(host, machine):
    host.path(host.nvml).unlink()
    host.path(host.nvml).symlink_to("/etc/alternatives/gone")


def mount_source_is_a_directory(host, machine):
    host.path(host.nvml).unlink()
    host.path(host.nvml).mkdir()


def hook_gone(host, machine):
    host.path("/usr/bin/nvidia-cdi-hook").unlink()


def gpu_named_by_index_removed(host, machine):
    host.spec["devices"] = [device for device in host.spec["devices"] if "-" not in device["name"]]
    del machine.gpus[3]


def node_gone(host, machine):
    host.path("/dev/nvidia-uvm-tools").unlink()


def node_is_a_symlink(host, machine):
    host.path("/dev/nvidia0").unlink()
    host.path("/dev/nvidia0").symlink_to("nvidia1")


def major_changed(host, machine):
    host.shared["deviceNodes"][1]["major"] = 510


def no_uvm(host, machine):
    del host.shared["deviceNodes"][1]


def gpu_replaced(host, machine):
    machine.gpus[2].uuid = uuid_of(9)


def gpu_removed(host, machine):
    del machine.gpus[3]


def gpus_swapped(host, machine):
    machine.gpus[0].minor_number, machine.gpus[1].minor_number = 1, 0


def second_file_with_same_names(host, machine):
    host.save("/var/run/cdi/copy.yaml")


def version_too_low(host, machine):
    host.spec["cdiVersion"] = "0.3.0"


def hook_gone_on_a_host_without_env(host, machine):
    hook_gone(host, machine)
    host.path("/usr/bin/env").unlink()


def only_in_lib64(host, machine):
    host.shared["mounts"][0] = mount(host.nvml, "/usr/lib64/libnvidia-ml.so.1")
    del host.shared["hooks"]


def cuda_left_out(host, machine):
    del host.shared["mounts"][1]


def engine_scans_only_etc(host, machine):
    host.write("/etc/containers/containers.conf", '[engine]\ncdi_spec_dirs = ["/etc/cdi"]\n')


def yml_suffix(host, machine):
    host.save("/etc/cdi/nvidia.yml")


def relative_hook(host, machine):
    host.shared["hooks"][0]["path"] = "nvidia-cdi-hook"


@pytest.mark.parametrize(
    ("break_host", "code"),
    [
        (nvml_not_mounted, "NVML_NOT_MOUNTED"),
        (no_hook_links_it, "NVML_SONAME_MISSING"),
        (hook_for_another_folder, "NVML_SONAME_MISSING"),
        (linked_off_the_loaders_path, "NVML_NOT_ON_PATH"),
        (driver_upgraded, "DRIVER_VERSION_STALE"),
        (mount_source_gone, "MOUNT_SOURCE_MISSING"),
        (mount_source_dangles, "MOUNT_SOURCE_MISSING"),
        (mount_source_is_a_directory, "MOUNT_SOURCE_MISSING"),
        (hook_gone, "HOOK_MISSING"),
        (gpu_named_by_index_removed, "DEVICE_SET_STALE"),
        (node_gone, "DEVICE_NODE_MISSING"),
        (node_is_a_symlink, "DEVICE_NODE_MISSING"),
        (major_changed, "DEVICE_NUMBER_STALE"),
        (no_uvm, "UVM_NOT_IN_SPEC"),
        (gpu_replaced, "DEVICE_SET_STALE"),
        (gpu_removed, "DEVICE_SET_STALE"),
        (gpus_swapped, "DEVICE_SET_STALE"),
        (mig_turned_on, "DEVICE_SET_STALE"),
        (second_file_with_same_names, "DEVICE_CONFLICT"),
        (version_too_low, "SPEC_INVALID"),
        (hook_gone_on_a_host_without_env, "HOOK_MISSING"),
        (only_in_lib64, "NVML_NOT_ON_PATH"),
        (cuda_left_out, "LIBRARY_NOT_MOUNTED"),
        (engine_scans_only_etc, "SPEC_NOT_SCANNED"),
        (yml_suffix, "SPEC_IGNORED"),
        (relative_hook, "SPEC_NONCONFORMING"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_fault_gives_its_code_and_no_other(host, machine, break_host, code):
    break_host(host, machine)
    host.save()
    assert problem_codes(host.findings()) == [code]


@pytest.mark.parametrize(
    ("break_host", "code"),
    [
        (driver_upgraded, "DRIVER_VERSION_STALE"),
        (gpus_swapped, "DEVICE_SET_STALE"),
        (mig_turned_on, "DEVICE_SET_STALE"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_doctor_compares_the_spec_with_the_driver(host, machine, doctor, break_host, code):
    break_host(host, machine)
    assert problem_codes(doctor()) == [code]


def test_doctor_does_not_expect_a_device_for_a_gpu_in_mig_mode(host, machine, doctor):
    mig_on_without_devices(host, machine)
    host.save()
    assert doctor() == []


def test_doctor_compares_the_spec_with_real_device_nodes(host, machine, doctor):
    host.make_real_nodes()
    major_changed(host, machine)
    host.save()
    assert problem_codes(doctor()) == ["DEVICE_NUMBER_STALE"]


def stock(host, machine):
    pass


def no_specs(host, machine):
    shutil.rmtree(host.path("/var/run/cdi"))
    host.save = lambda: None


def linked_explicitly(host, machine):
    link = f"--link=libnvidia-ml.so.580.95.05::{SONAME}"
    cuda = f"--link={host.cuda}::{LIB}/libcuda.so.1"
    host.shared["hooks"] = [hook("hook", "create-symlinks", link, cuda, program="nvidia-ctk")]


def mounted_under_its_soname(host, machine):
    host.shared["mounts"][0] = mount(host.nvml, "/opt/lib/libnvidia-ml.so.1")
    host.shared["mounts"].append(mount(host.cuda, "/opt/lib/libcuda.so.1"))
    host.shared["env"].append("LD_LIBRARY_PATH=/a:/opt/lib/")
    del host.shared["hooks"]


def whole_directory_mounted(host, machine):
    host.write("/home/kubernetes/bin/nvidia/lib64/libnvidia-ml.so.1", "ELF")
    host.shared["mounts"] = [mount("/home/kubernetes/bin/nvidia", "/usr/local/nvidia")]
    del host.shared["hooks"]


def directory_on_the_library_path(host, machine):
    host.write("/srv/driver-files/libnvidia-ml.so.1", "ELF")
    host.shared["mounts"] = [mount("/srv/driver-files", "/opt/extra")]
    host.shared["env"].append("LD_LIBRARY_PATH=/opt/extra")


def mig_on_without_devices(host, machine):
    machine.gpus[3].enable_mig({})
    del host.spec["devices"][6:8]


def other_versions_in_names(host, machine):
    host.write(f"{LIB}/libnvidia-egl-gbm.so.1.1.2", "ELF")
    host.shared["mounts"].append(mount(f"{LIB}/libnvidia-egl-gbm.so.1.1.2"))
    host.shared["mounts"].append({"hostPath": "tmpfs", "containerPath": "/x", "type": "tmpfs"})


@pytest.mark.parametrize(
    "arrange",
    [
        stock,
        no_specs,
        linked_explicitly,
        mounted_under_its_soname,
        whole_directory_mounted,
        directory_on_the_library_path,
        mig_on_without_devices,
        other_versions_in_names,
        wsl,
    ],
    ids=lambda function: function.__name__,
)
def test_healthy_setups_give_no_warning(host, machine, arrange):
    arrange(host, machine)
    host.save()
    assert {finding.code for finding in host.findings()} <= {"NO_SPECS"}


def test_without_nvml_the_kernel_module_tells_the_version(host, machine, doctor, monkeypatch):
    # Without NVML, `doctor` also checks its own container, which --host-root does not replace.
    launch_patched = functools.partial(launch, patch=patches.hide_own_gpu)
    monkeypatch.setattr("tests.harness.launch", launch_patched)
    machine.uninstall()
    assert problem_codes(doctor()) == ["NVML_NOT_FOUND"]
    host.write(
        "/proc/driver/nvidia/version",
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.67  Tue\n",
    )
    assert "running driver is 550.67" in by_code(doctor())["DRIVER_VERSION_STALE"].message


def test_what_cannot_be_seen_is_not_called_missing(host, machine, doctor):
    shutil.rmtree(host.path("/usr"))
    for node in host.path("/dev").iterdir():  # A mount of / that is not recursive looks like this.
        node.unlink()
    assert {finding.code for finding in doctor()} == {"NOT_CHECKED"}

    specs = ["--cdi-spec-dir", host.path(SPEC_PATH).parent]
    result = run("doctor", *specs, **machine.environment, KUBERNETES_SERVICE_HOST="here")
    assert "MISSING" not in result.stdout
    assert "--host-root" in result.stdout


def test_specs_and_mig_devices_that_cannot_be_seen_are_not_called_absent(machine, doctor):
    mig_turned_on(None, machine)
    host = CdiHost(machine)
    machine.break_calls(Error.NO_PERMISSION, machine.gpus[0], "MigDevice/0")
    assert [(f.code, f.subject) for f in doctor()] == [("NOT_CHECKED", "GPUs")]
    shutil.rmtree(host.path("/run"))
    host.path("/run").mkdir()
    assert [(f.code, f.subject) for f in doctor()] == [("NOT_CHECKED", "/var/run/cdi")]


def test_a_container_with_some_of_the_gpus_does_not_call_the_spec_stale(host, machine, doctor):
    del machine.gpus[:2]
    assert [(f.code, f.subject) for f in doctor(NVIDIA_VISIBLE_DEVICES="2,3")] == [
        ("NOT_CHECKED", "GPUs")
    ]


@pytest.mark.parametrize(
    ("files", "runtime", "codes"),
    [
        ({}, ContainerRuntime(), ["NVML_NOT_MOUNTED"]),
        ({SONAME: ""}, ContainerRuntime(), ["NVML_NOT_MOUNTED"]),
        ({f"{LIB}/libnvidia-ml.so.550.67": "ELF"}, ContainerRuntime(), ["NVML_SONAME_MISSING"]),
        (
            {"/usr/lib64/libnvidia-ml.so.550.67": "ELF"},
            ContainerRuntime(True, 20260101),
            ["NVML_SONAME_NEEDS_HOOK"],
        ),
        ({SONAME: "ELF"}, ContainerRuntime(), []),
    ],
)
def test_the_checks_of_the_servers_own_container(host, files, runtime, codes):
    host.path(host.nvml).unlink()
    for path, text in files.items():
        host.write(path, text)
    libraries = own_container.find_libraries(host.files())
    assert problem_codes(own_container.check(libraries, runtime)) == codes
    host.path("/dev/nvidiactl").unlink()
    assert own_container.find_libraries(host.files()) is None


@pytest.mark.parametrize(
    ("name", "runtime", "codes"),
    [
        ("nvidia-x86-oak.json", None, []),
        ("nvidia-x86-oak.json", runsc("20260101.0"), ["NVML_SONAME_NEEDS_HOOK"]),
        ("nvidia-ctk-a100x8.yaml", None, ["UVM_NOT_IN_SPEC"]),
        ("nvidia-ctk-a100x8.yaml", runsc("20260520.0"), ["GVISOR_HOOK_FAILS", "UVM_NOT_IN_SPEC"]),
        ("jetson-jp5-orin-nano.yaml", None, []),
        ("jetson-jp6-orin.yaml", None, []),
        ("jetson-jp6-orin.yaml", runsc("20260801.0"), ["NODE_NOT_PROXIED"]),
    ],
)
def test_real_specs_without_their_hosts(corpus, tmp_path, name, runtime, codes):
    shutil.copy(corpus / "cdi" / name, tmp_path)
    files = HostFiles(tmp_path)
    state = CdiState(SpecScanner().scan(files, ["/"]), Inventory(), files, None)
    findings = state.report(parse_runtime(runtime or Runtime())).findings
    assert problem_codes(findings) == codes
    assert all(finding.fix and finding.subject for finding in findings)


def test_doctor_checks_a_real_spec_while_the_driver_is_down(corpus, machine, doctor):
    machine.break_calls(Error.DRIVER_NOT_LOADED)
    (machine.directory / "etc/cdi").mkdir(parents=True)
    shutil.copy(corpus / "cdi/nvidia-ctk-a100x8.yaml", machine.directory / "etc/cdi")
    assert problem_codes(doctor()) == ["DRIVER_NOT_LOADED", "UVM_NOT_IN_SPEC"]


def test_the_report_has_a_fix_under_each_finding(host, run_local):
    assert run_local("doctor").stdout.endswith("\nNo errors or warnings.\n")
    lines = run_local(
        "doctor", *runsc_options("20260101.0"), CUDA_VISIBLE_DEVICES="0,x"
    ).stdout.splitlines()
    titles = [line for line in lines if line[:1].isalpha()]
    assert titles[:4] == ["Driver", "Health", "Visibility", "CDI"]
    for label in ("  error NVML_SONAME_NEEDS_HOOK", "  warning ENTRY_INVALID"):
        assert lines[lines.index(label) + 2].startswith("    Fix: ")
    assert lines[-1] == "1 error, 1 warning, but not all was checked."
