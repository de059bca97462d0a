"""A host whose files fit the double's machine, with a spec shaped like nvidia-ctk's."""

import os
import stat

import pytest
import yaml

from gpustat_svc.v1.finding_pb2 import SEVERITY_INFO

LIB = "/usr/lib/x86_64-linux-gnu"
UVM_MAJOR = 509
SPEC_PATH = "/var/run/cdi/nvidia.yaml"


def hook(*arguments, program="nvidia-cdi-hook"):
    path = f"/usr/bin/{program}"
    return {"hookName": "createContainer", "path": path, "args": [program, *arguments]}


def mount(path, inside=None):
    return {"hostPath": path, "containerPath": inside or path, "options": ["ro", "bind"]}


def nodes(*paths):
    return {"deviceNodes": [{"path": path} for path in paths]}


def troubles(findings):
    """The codes of the warnings and errors."""
    return sorted(finding.code for finding in findings if finding.severity != SEVERITY_INFO)


def by_code(findings):
    return {finding.code: finding for finding in findings}


class CdiHost:
    """Change `spec` or the files, and then `save`."""

    def __init__(self, machine):
        self.root = machine.directory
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
        self.path("/var/run").symlink_to("/run")  # Absolute, as on many hosts.
        self.add_node("/dev/nvidiactl", 195, 255)
        self.add_node("/dev/nvidia-uvm", UVM_MAJOR, 0)
        self.add_node("/dev/nvidia-uvm-tools", UVM_MAJOR, 1)
        each = [self._nodes_of(gpu) for gpu in machine.gpus]
        uuids = [
            [gpu.uuid] if not gpu.mig_slots else [m.uuid for m in gpu.mig_slots.values()]
            for gpu in machine.gpus
        ]
        devices = {}
        for index, gpu in enumerate(machine.gpus):
            for place, (uuid, paths) in enumerate(zip(uuids[index], each[index], strict=True)):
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
        path.with_suffix(".new").replace(path)

    def save(self, host_path=SPEC_PATH):
        self.write(host_path, yaml.safe_dump(self.spec))

    def add_node(self, host_path, major, minor):
        """The node is only ever looked at, never opened."""
        path = self.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(major, minor))
        except PermissionError:
            pytest.skip("Only root can make the device nodes of a pretend host.")

    def _nodes_of(self, gpu):
        """The paths of each device on this GPU."""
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
