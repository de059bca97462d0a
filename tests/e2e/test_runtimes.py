"""The verdicts of `inject` and `doctor`, against what real containers of runc and runsc do."""

import json
import uuid

import pytest

from tests.cdi.host import LIB, hook, mount
from tests.e2e.box import NVML, SONAME, Box
from tests.e2e.engines import install_spec, stock_spec

pytestmark = pytest.mark.e2e

RUNTIMES = {"runc": ["runc"], "runsc": ["runsc", "--ignore-cgroups", "--network=none"]}
LOAD = ["python3", "-c", "import ctypes; ctypes.CDLL('libnvidia-ml.so.1')"]
LINK = hook("create-symlinks", "--link", f"{NVML}::{SONAME}")
IN_LIB64 = mount(NVML, "/usr/lib64/libnvidia-ml.so.1")
ELSEWHERE = mount(NVML, "/srv/libnvidia-ml.so.1")
# Each case changes the stock spec's shared edits, and names the runtimes under which NVML loads.
CASES = {
    "stock": ({}, "runc"),
    "linked by a hook": ({"hooks": [LINK]}, "runc"),
    "linked by an early hook": ({"hooks": [LINK | {"hookName": "createRuntime"}]}, "runc runsc"),
    "linked by the image": (
        {"hooks": [{"hookName": "startContainer", "path": "/sbin/ldconfig", "args": ["ldconfig"]}]},
        "runc",
    ),
    "mounted under its soname": ({"mounts": [mount(NVML, SONAME)], "hooks": []}, "runc runsc"),
    "on the library path": ({"mounts": [ELSEWHERE], "env": ["LD_LIBRARY_PATH=/srv"]}, "runc runsc"),
    "off the library path": ({"mounts": [ELSEWHERE]}, ""),
    "in lib64": ({"mounts": [IN_LIB64], "hooks": []}, ""),
    "in lib64 and cached": (
        {"mounts": [IN_LIB64], "hooks": [hook("update-ldcache", "--folder", "/usr/lib64")]},
        "runc",
    ),
    "no hook": ({"hooks": []}, ""),
    "no mount": ({"mounts": []}, ""),
    "source gone": ({"mounts": [mount(f"{LIB}/gone/libnvidia-ml.so.1", SONAME)]}, ""),
    "hook gone": (
        {"mounts": [mount(NVML, SONAME)], "hooks": [LINK | {"path": "/usr/bin/x"}]},
        "runsc",
    ),
}


@pytest.fixture(scope="module")
def host(shared):
    with Box(shared) as box:
        box.start().run(
            "sh", "-c", "mkdir /var/lib/base; tar -xf /downloads/base.tar -C /var/lib/base"
        )
        yield box


def inject_and_run(host, runtime, edits, command, *more_mounts):
    """Return the codes of the problems that `inject` predicts, and the container's result."""
    spec, bundle = stock_spec(), f"/var/lib/{uuid.uuid4().hex}"
    spec["containerEdits"] |= edits
    install_spec(host, spec)
    # Each container gets a root of its own, because hooks leave their links behind.
    overlay = "mount -t overlay overlay -o lowerdir=../base,upperdir=upper,workdir=work rootfs"
    host.run(
        "sh", "-ec", f"mkdir -p $0; cd $0; mkdir rootfs upper work; {overlay}; runc spec", bundle
    )
    config = json.loads(host.run("cat", f"{bundle}/config.json").stdout)
    config["process"] |= {"terminal": False, "args": command}
    config["root"] = {"path": f"{bundle}/rootfs"}
    config["mounts"] += [{"source": p, "destination": p, "options": ["rbind"]} for p in more_mounts]

    options = ["--runtime", runtime, "--config", "-", "--json"]
    if runtime == "runsc":
        options += ["--runtime-release", host.run("runsc", "--version").stdout]
    inject = ("gpustat-svc", "inject", "nvidia.com/gpu=0", *options)
    verdict = json.loads(host.run(*inject, input=json.dumps(config), check=False).stdout)
    host.write(f"{bundle}/config.json", verdict["oci_config_json"])
    # The advised --nvproxy is left out, because it would ask a real driver.
    result = host.run(*RUNTIMES[runtime], "run", "--bundle", bundle, bundle[-12:], check=False)
    problems = [f for f in verdict.get("findings", ()) if f["severity"] != "SEVERITY_INFO"]
    return {finding["code"] for finding in problems} - {"GVISOR_HOOK_SKIPPED"}, result


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("case", CASES)
def test_inject_predicts_whether_nvml_loads(host, case, runtime):
    edits, working = CASES[case]
    codes, result = inject_and_run(host, runtime, edits, LOAD)
    assert (result.returncode == 0) == (runtime in working.split()), result.stderr
    assert (result.returncode == 0) == (not codes), codes


def test_inject_warns_of_the_socket_that_stops_runsc(host):
    path = "/run/nvidia-persistenced/socket"
    host.run("mkdir", directory := path.rpartition("/")[0])
    host.run("python3", "-c", f"import socket; socket.socket(socket.AF_UNIX).bind('{path}')")
    edits = {"mounts": [mount(NVML, SONAME), mount(path)]}
    codes, result = inject_and_run(host, "runc", edits, LOAD, directory)
    assert (codes, result.returncode) == (set(), 0)
    codes, result = inject_and_run(host, "runsc", edits, LOAD, directory)
    assert (codes, result.returncode > 0) == ({"GVISOR_SOCKET_MOUNT"}, True)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_doctor_in_a_bare_container_finds_the_misnamed_library(host, runtime):
    doctor = ["/opt/gpustat-svc/bin/gpustat-svc", "doctor"]
    _codes, result = inject_and_run(host, runtime, {"hooks": []}, doctor, "/opt")
    assert "error NVML_SONAME_MISSING" in result.stdout, result.stderr
