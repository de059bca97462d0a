"""A fake host whose files fit the double's machine, with a spec shaped like nvidia-ctk's.

Only root can make device nodes, so a FIFO stands in for each. `CdiHost.state` reports these as
character devices. A server or command sees them as pipes, unless `make_real_nodes` is called.
"""

import json
import os
import stat

import pytest
import yaml

from gpustat_svc.agent.cdi.mapping import Inventory, VisibleDevice
from gpustat_svc.agent.cdi.preview import preview
from gpustat_svc.agent.cdi.registry import DEFAULT_DIRS, SpecScanner
from gpustat_svc.agent.cdi.runtime import parse_runtime
from gpustat_svc.agent.cdi.state import CdiState
from gpustat_svc.agent.hostfiles.host import FileStat, HostFiles
from gpustat_svc.v1.config_pb2 import Runtime
from gpustat_svc.v1.finding_pb2 import SEVERITY_INFO
from gpustat_svc.v1.gpu_stats_pb2 import PreviewInjectionRequest

LIB = "/usr/lib/x86_64-linux-gnu"
SONAME = f"{LIB}/libnvidia-ml.so.1"
UVM_MAJOR = 509
SPEC_PATH = "/var/run/cdi/nvidia.yaml"
NODE_MODE = stat.S_IFCHR | 0o600

_Dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def hook(*arguments, program="nvidia-cdi-hook"):
    path = f"/usr/bin/{program}"
    return {"hookName": "createContainer", "path": path, "args": [program, *arguments]}


def mount(path, inside=None):
    return {"hostPath": path, "containerPath": inside or path, "options": ["ro", "bind"]}


def nodes(*paths):
    return {"deviceNodes": [{"path": path} for path in paths]}


def problem_codes(findings):
    """Return the sorted codes of the warnings and errors."""
    return sorted(finding.code for finding in findings if finding.severity != SEVERITY_INFO)


def by_code(findings):
    return {finding.code: finding for finding in findings}


def inventory_of(machine):
    """Return the inventory that a server takes of a healthy machine with nothing hidden."""
    devices = []
    for index, gpu in enumerate(machine.gpus):
        minor = gpu.minor_number
        devices.append(VisibleDevice(gpu.uuid, index, minor, is_mig_parent=gpu.mig_mode == (1, 1)))
        devices += [VisibleDevice(m.uuid, index, minor, m.instance) for m in gpu.mig_slots.values()]
    return Inventory(tuple(devices), machine.driver_version, readable=True)


class _FilesWithNodes(HostFiles):
    """Reports each stand-in FIFO as the character device that it stands for."""

    def __init__(self, root, numbers):
        super().__init__(root, mounted_alone="cdi")
        self._numbers = numbers

    def look(self, path, *, follow=True):
        found = super().look(path, follow=follow)
        if isinstance(found, FileStat) and found.node_type == "p" and path in self._numbers:
            return FileStat(NODE_MODE, *self._numbers[path])
        return found


class CdiHost:
    """The host's files. Change `spec`, or `shared` for its shared edits, and then call `save`."""

    def __init__(self, machine):
        self.root = machine.directory
        self._machine = machine
        self._numbers = {}
        self.nvml = f"{LIB}/libnvidia-ml.so.{machine.driver_version}"
        self.cuda = f"{LIB}/libcuda.so.{machine.driver_version}"
        self.write("/etc/hostname", "")
        self.write(self.nvml, "ELF")
        self.write(self.cuda, "ELF")
        self.path("/run/cdi").mkdir(parents=True)
        self.write("/run/utmp", "")
        self.write("/usr/bin/env", "ELF")
        for program in ("nvidia-cdi-hook", "nvidia-ctk", "nvidia-container-runtime-hook"):
            self.write(f"/usr/bin/{program}", "ELF")
        self.path("/var").mkdir()
        self.path("/var/run").symlink_to("/run")  # The link is absolute, as on many hosts.
        self.add_node("/dev/nvidiactl", 195, 255)
        self.add_node("/dev/nvidia-uvm", UVM_MAJOR, 0)
        self.add_node("/dev/nvidia-uvm-tools", UVM_MAJOR, 1)
        devices = {}
        for index, gpu in enumerate(machine.gpus):
            uuids = [device.uuid for device in gpu.mig_slots.values()] or [gpu.uuid]
            for place, (uuid, paths) in enumerate(zip(uuids, self._add_gpu(gpu), strict=True)):
                devices[f"{index}:{place}" if gpu.mig_slots else str(index)] = devices[uuid] = paths
        devices["all"] = list(dict.fromkeys(path for paths in devices.values() for path in paths))
        self.shared = {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            **nodes("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"),
            "mounts": [mount(self.nvml), mount(self.cuda)],
            "hooks": [
                hook("update-ldcache", "--folder", LIB),
                hook("disable-device-node-modification"),
            ],
        }
        self.spec = {
            "cdiVersion": "0.5.0",
            "kind": "nvidia.com/gpu",
            "devices": [
                {"name": n, "containerEdits": nodes(*paths)} for n, paths in devices.items()
            ],
            "containerEdits": self.shared,
        }
        self.save()

    def path(self, host_path):
        return self.root / host_path.replace("/var/run/", "/run/").lstrip("/")

    def write(self, host_path, text):
        path = self.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").chmod(0o644)
        path.with_suffix(".new").replace(path)

    def save(self, host_path=SPEC_PATH):
        self.write(host_path, yaml.dump(self.spec, Dumper=_Dumper))

    def add_node(self, host_path, major, minor):
        path = self.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        self._numbers[host_path] = (major, minor)

    def move_node(self, host_path, new_host_path):
        self.path(host_path).unlink()
        self.add_node(new_host_path, *self._numbers.pop(host_path))

    def make_real_nodes(self):
        """Replace the FIFOs with device nodes, which are never opened, or else skip the test."""
        for host_path, numbers in self._numbers.items():
            self.path(host_path).unlink()
            try:
                os.mknod(self.path(host_path), NODE_MODE, os.makedev(*numbers))
            except PermissionError:
                pytest.skip("Only root can make device nodes.")

    def files(self):
        return _FilesWithNodes(self.root, self._numbers)

    def state(self):
        """Return the CDI state that a server would have, made in this process."""
        files = self.files()
        registry = SpecScanner().scan(files, DEFAULT_DIRS)
        return CdiState(registry, inventory_of(self._machine), files, None)

    def findings(self, runtime=None):
        """Return the CDI findings that `doctor` would report."""
        findings = self.state().report(parse_runtime(runtime or Runtime())).findings
        assert all(finding.fix and finding.subject for finding in findings)
        return findings

    def preview(self, *devices, config="", probe=False, **request):
        """Return the config that a preview results in, and the whole response."""
        text = config if isinstance(config, str) else json.dumps(config)
        request = PreviewInjectionRequest(devices=devices, oci_config_json=text, **request)
        response = preview(request, self.state(), self.files() if probe else None)
        return json.loads(response.oci_config_json), response

    def _add_gpu(self, gpu):
        """Make a GPU's nodes, and return the paths that each CDI device on it needs."""
        parent = f"/dev/nvidia{gpu.minor_number}"
        self.add_node(parent, 195, gpu.minor_number)
        found = []
        for device in gpu.mig_slots.values():
            gpu_instance = 3 + 135 * gpu.minor_number + 9 * device.instance[0]
            minors = (gpu_instance, gpu_instance + 1 + device.instance[1])
            for minor in minors:
                self.add_node(f"/dev/nvidia-caps/nvidia-cap{minor}", 511, minor)
            found.append([parent, *(f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in minors)])
        return found or [[parent]]


def runsc(release="", **details):
    return Runtime(name="runsc", release=release, **details)


def runsc_options(release):
    return ["--runtime", "runsc", "--runtime-release", release]
