"""The findings that depend on the container runtime, and above all on the release of gVisor."""

import pytest

from gpustat_svc.v1.config_pb2 import Runtime
from tests.cdi.host import (
    LIB,
    SONAME,
    CdiHost,
    by_code,
    hook,
    mount,
    problem_codes,
    runsc,
    runsc_options,
)
from tests.cdi.setups import mig_turned_on
from tests.harness import refused


@pytest.mark.parametrize(
    ("runtime", "codes"),
    [
        (runsc("20260511.0"), ["NVML_SONAME_NEEDS_HOOK"]),
        (runsc("release-20260520.0"), ["GVISOR_HOOK_FAILS"]),
        (runsc("20260601.0"), []),
        (runsc("20260601.0", rootfs_type="erofs"), ["NVML_SONAME_NEEDS_HOOK"]),
        (runsc(), []),
        (Runtime(name="crun"), []),
    ],
    ids=lambda value: " ".join(str(value).split()),
)
def test_the_stock_spec_under_each_runtime(host, runtime, codes):
    assert problem_codes(host.findings(runtime)) == codes


def test_doctor_takes_the_type_of_the_root_file_system(host, doctor):
    findings = doctor(*runsc_options("20260601.0"), "--rootfs-type", "erofs")
    assert problem_codes(findings) == ["NVML_SONAME_NEEDS_HOOK"]


def test_the_advice_for_old_runsc_works(host):
    assert SONAME in by_code(host.findings(runsc("20250101.0")))["NVML_SONAME_NEEDS_HOOK"].fix
    host.shared["mounts"].append(mount(host.nvml, SONAME))
    host.save()
    half_done = by_code(host.findings(runsc("20250101.0")))["LIBRARY_NOT_MOUNTED"]
    assert f"{LIB}/libcuda.so.1" in half_done.fix
    host.shared["mounts"].append(mount(host.cuda, f"{LIB}/libcuda.so.1"))
    host.save()
    findings = host.findings(runsc("20250101.0"))
    assert problem_codes(findings) == []
    assert "update-ldcache" in by_code(findings)["GVISOR_HOOK_SKIPPED"].message
    assert "/dev/nvidia-uvm-tools" in by_code(findings)["NODE_NOT_PROXIED"].message


def test_new_runsc_still_fails_on_the_hook_when_nvidia_ctk_runs_it(host):
    host.shared["hooks"][1] = hook("hook", "disable-device-node-modification", program="nvidia-ctk")
    host.save()
    assert problem_codes(host.findings(runsc("20260801.0"))) == ["GVISOR_HOOK_FAILS"]


def test_gvisor_supports_neither_mig_nor_every_driver(machine, doctor, tmp_path):
    mig_turned_on(None, machine)
    CdiHost(machine)
    drivers = tmp_path / "drivers"
    options = [*runsc_options("20260801.0"), "--supported-drivers", drivers]
    drivers.write_bytes(b"\xef\xbb\xbf580.95.5\r\n\r\n590.48.01\r\n")
    assert problem_codes(doctor(*options)) == ["GVISOR_MIG_UNSUPPORTED"]
    drivers.write_text("580.65.06\n")
    assert problem_codes(doctor(*options)) == [
        "GVISOR_DRIVER_UNSUPPORTED",
        "GVISOR_MIG_UNSUPPORTED",
    ]


def test_the_fix_for_a_start_container_hook_is_to_change_its_stage(host):
    host.shared["hooks"] = [{"hookName": "startContainer", "path": "/sbin/ldconfig"}]
    host.save()
    assert problem_codes(host.findings()) == []
    finding = by_code(host.findings(runsc("20260801.0")))["NVML_SONAME_NEEDS_HOOK"]
    assert finding.fix.startswith("Make it a createContainer hook")


def test_bad_runtime_options_get_one_line(machine, tmp_path):
    (tmp_path / "drivers").write_text("Usage: runsc\n")
    machine.save()
    for options, words in [
        (["--runtime", "kata"], "'runc', 'crun', 'runsc'"),
        (["--runtime-release", "20260520.0"], "add --runtime runsc"),
        (runsc_options("latest"), "write it like 20260520.0"),
        (["--runtime", "runsc", "--supported-drivers", tmp_path / "drivers"], "'Usage:' is not"),
        (["--runtime", "runsc", "--supported-drivers", tmp_path / "absent"], "No such file"),
    ]:
        assert words in refused("doctor", *options, **machine.environment)
