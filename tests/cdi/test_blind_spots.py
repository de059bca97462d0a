"""Specs that load and look complete, but fail for some programs, engines or releases of runsc."""

import re
import shutil
import socket
from posixpath import dirname

import pytest

from gpustat_svc.agent.cdi.runtime import parse_runtime
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.finding_pb2 import SEVERITY_ERROR, SEVERITY_INFO, SEVERITY_WARNING
from tests.cdi.host import LIB, SPEC_PATH, by_code, mount, nodes, problem_codes, runsc
from tests.cdi.setups import wsl

DXCORE = "/usr/lib/wsl/lib/libdxcore.so"
GRAPHICS = ("libnvidia-eglcore", "libnvidia-glsi", "libnvidia-glcore", "libnvidia-tls")


@pytest.mark.parametrize("repair", [DXCORE, dirname(DXCORE)])
def test_wsl_needs_dxcore(host, machine, repair):
    wsl(host, machine)
    host.write(DXCORE, "ELF")
    host.save()
    (finding,) = host.findings()
    assert (finding.code, finding.severity) == ("LIBRARY_NOT_MOUNTED", SEVERITY_ERROR)
    assert problem_codes(host.preview("nvidia.com/gpu=all")[1].findings) == [finding.code]
    host.spec["containerEdits"]["mounts"].append(mount(repair))
    host.save()
    assert not host.findings()


@pytest.mark.parametrize("root", ["", "/run/nvidia/driver"])
@pytest.mark.parametrize("path", ["/dev/nvidia-modeset", "/dev/nvidia-uvm-tools"])
def test_a_node_that_only_the_host_has_is_a_note(host, root, path):
    host.path("/dev/nvidia-uvm-tools").unlink()
    host.add_node(f"{root}/dev/nvidiactl", 195, 255)
    host.shared |= nodes("/dev/nvidiactl", "/dev/nvidia-uvm")
    host.shared["deviceNodes"][0]["hostPath"] = f"{root}/dev/nvidiactl"
    host.save()
    assert not host.findings()
    host.add_node(root + path, 195, 254)
    (finding,) = host.findings()
    assert (finding.code, finding.severity) == ("NODE_NOT_IN_SPEC", SEVERITY_INFO)
    assert finding.subject == root + path
    assert finding.code in by_code(host.preview("nvidia.com/gpu=0")[1].findings)
    assert finding.code not in by_code(host.findings(runsc()))
    host.shared["deviceNodes"].append({"path": path, "hostPath": root + path})
    host.save()
    assert not host.findings()


def test_a_real_debian_spec_leaves_out_the_core_of_egl_and_opengl(host, corpus):
    host.path(SPEC_PATH).unlink()
    shutil.copy(corpus / "cdi/nvidia-x86-oak.json", host.path("/run/cdi"))
    assert "LIBRARY_NOT_MOUNTED" not in by_code(host.findings())
    for name in GRAPHICS:
        host.write(f"{LIB}/{name}.so.555.42.06", "ELF")
    found = [finding for finding in host.findings() if finding.code == "LIBRARY_NOT_MOUNTED"]
    assert [(f.message.split()[0], f.severity) for f in found] == [
        ("EGL", SEVERITY_WARNING),
        ("OpenGL", SEVERITY_WARNING),
    ]
    assert all(name in found[0].message + found[1].message for name in GRAPHICS)


@pytest.mark.parametrize(
    ("path", "kind", "advice"),
    [
        ("/etc/cdi/my gpus.yaml", "nvidia.com/gpu", "--output='/etc/cdi/my gpus.yaml'"),
        ("/var/run/cdi/p.json", "k8s.device-plugin.nvidia.com/gpu", "estart the device plugin"),
        ("/var/run/cdi/m.yaml", "management.nvidia.com/gpu", "estart the container toolkit"),
        ("/var/run/cdi/c.yaml", "k8s.gpu.nvidia.com/claim", "DRA driver"),
        ("/var/run/cdi/x.yaml", "example.com/gpu", "program again that writes /var/run/cdi/x"),
    ],
)
def test_the_advice_repairs_the_spec_that_is_at_fault(host, machine, path, kind, advice):
    host.path(SPEC_PATH).unlink()
    host.spec["kind"] = kind
    host.save(path)
    host.path(host.cuda).unlink()
    machine.driver_version = "580.105.08"
    findings = [*host.findings(), *host.preview(f"{kind}=0")[1].findings]
    assert problem_codes(findings) == ["DRIVER_VERSION_STALE"] * 2 + ["MOUNT_SOURCE_MISSING"] * 2
    assert all(advice in f.fix and "nvidia.yaml" not in f.fix for f in findings)


@pytest.mark.parametrize(
    ("version", "edits", "words"),
    [
        (
            "0.7.0",
            {"additionalGids": [44]},
            "additionalGids, which needs 0.7.0.*no-additional-gids",
        ),
        ("1.0.0", {}, "Podman 5.4.*lower its cdiVersion to 0.5.0"),
    ],
)
def test_a_new_version_gets_a_note_with_the_field_that_needs_it(host, version, edits, words):
    host.spec["cdiVersion"] = version
    host.shared.update(edits)
    host.save()
    for (finding,) in (host.findings(), host.preview("nvidia.com/gpu=0")[1].findings):
        assert (finding.code, finding.severity) == ("SPEC_NOT_PORTABLE", SEVERITY_INFO)
        assert re.search(words, f"{finding.message} {finding.fix}")


def test_a_private_spec_gets_a_note_about_rootless_engines(host):
    host.path(SPEC_PATH).chmod(0o600)
    assert "rootless" in by_code(host.findings())["SPEC_NOT_PORTABLE"].message


@pytest.mark.parametrize(
    ("path", "text", "codes"),
    [
        ("docker/daemon.json", '\ufeff{"cdi-spec-dirs": ["/etc/cdi/"]}\r\n', ["SPEC_NOT_SCANNED"]),
        ("containerd/config.toml", "[plugins.a]\ncdi_spec_dirs = []", ["SPEC_NOT_SCANNED"]),
        ("containerd/config.toml", "[plugins.a]\ncdi_spec_dirs = ['/run/cdi/']", []),
        ("crio/crio.conf", "[crio.runtime]\n# cdi_spec_dirs = []", []),
        ("containers/containers.conf", "[engine]\ncdi_spec_dirs = ['/x', {append = true}]", []),
        ("containers/containers.conf", "[engine\ncdi_spec_dirs = ", ["NOT_CHECKED"]),
    ],
)
def test_an_engines_own_spec_directories_are_compared(host, path, text, codes):
    host.write(f"/etc/{path}", text)
    assert [finding.code for finding in host.findings()] == codes


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("containerd/config.toml", "cdi_spec_dirs = []\n[plugins\n"),
        ("docker/daemon.json", '{"cdi-spec-dirs": [],\noops}'),
    ],
)
def test_a_malformed_engine_config_is_reported_with_its_line(host, path, text):
    host.write(f"/etc/{path}", text)
    assert "line 2" in by_code(host.findings())["NOT_CHECKED"].message


def test_a_spec_outside_the_given_directories_is_named(host, run_local):
    host.path("/etc/cdi").mkdir()
    only_etc = ("--cdi-spec-dir", host.path("/etc/cdi"))
    assert f"{SPEC_PATH} was not scanned" in run_local("doctor", *only_etc).stdout
    assert f"{SPEC_PATH} is ignored" in run_local("inject", "nvidia.com/gpu=0", *only_etc).stderr
    assert "not scanned" not in run_local("doctor", "--cdi-spec-dir", host.path("/run/cdi")).stdout


def test_a_hook_that_cannot_be_checked_is_reported(host):
    shutil.rmtree(host.path("/usr/bin"))
    host.shared["hooks"].append({"hookName": "startContainer", "path": "/sbin/ldconfig"})
    host.save()
    in_image, on_host = host.findings()
    assert (in_image.code, in_image.subject) == ("NOT_CHECKED", "/sbin/ldconfig")
    assert (on_host.code, "/usr/bin/nvidia-cdi-hook" in on_host.message) == ("NOT_CHECKED", True)


def test_a_preview_says_that_it_could_not_compare_the_gpus(host, machine, run_local):
    machine.uninstall()
    assert "not compared with the GPUs" in run_local("inject", "nvidia.com/gpu=0").stdout


@pytest.mark.parametrize("path", ["/run/nvidia-persistenced/socket", "/run/s"])
def test_a_mounted_socket_gets_a_warning_under_runsc(host, monkeypatch, path):
    host.path(path).parent.mkdir(exist_ok=True)
    monkeypatch.chdir(host.path(path).parent)  # The whole path is too long for a socket.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(host.path(path).name)
    host.shared["mounts"].append(mount(path))
    host.save()
    assert problem_codes(host.findings()) == []
    assert problem_codes(host.findings(runsc())) == ["GVISOR_SOCKET_MOUNT"]


@pytest.mark.parametrize(
    "text",
    [
        "runsc version 0.0~20240729.0",
        "runsc version 0.0~20240729.0\nspec: 1.1.0-rc.1\n",
        "0.0~20240729.0-4+b2",
        "runsc version release-20240729.0-12-gabcdef\r\nspec: 1.1.0",
    ],
)
def test_a_release_is_accepted_as_runsc_prints_it(text):
    assert parse_runtime(Runtime(name="runsc", release=text)).release == 20240729


def test_nvproxy_is_not_advised_for_a_release_without_it(host):
    _config, response = host.preview("nvidia.com/gpu=0", runtime=runsc("20221219.0"))
    assert "GVISOR_NO_NVPROXY" in problem_codes(response.findings)
    assert response.runtime_flags == []
