"""A machine within the machine, in which container engines, a kubelet and systemd can run.

A box has its own namespaces, cgroups and root file system, and no route to any network.
"""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.double import library
from tests.double.machine import Machine
from tests.harness import eventually

HERE = Path(__file__).parent
DOWNLOADS = HERE.parents[1] / "build/e2e"
CGROUPS = Path("/sys/fs/cgroup")
NVML = "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.580.95.05"
SONAME = "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1"
# These capabilities act on the whole kernel, whatever the namespace.
DROPPED = ("sys_module", "sys_boot", "sys_time", "sys_rawio", "syslog", "wake_alarm")
DROPPED += ("audit_control", "audit_read")
CONFINE = ("setpriv", "--bounding-set", ",".join(f"-{name}" for name in DROPPED))
VARIABLES = {
    "PATH": "/opt/gpustat-svc/bin:/usr/sbin:/usr/bin:/sbin:/bin:/downloads/tools/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "NVML_DOUBLE": "/machine",
}


class Box(ExitStack):
    """A running box with one GPU. `shared` is a directory whose opt/ all boxes have as /opt."""

    def __init__(self, shared):
        super().__init__()
        self._shared = shared
        self._cgroups = []

    def start(self, *init, cgroup_version=1):
        majors = {
            line.split()[0] for line in Path("/proc/devices").read_text().splitlines() if line
        }
        assert not majors & {"195", "511"}, "The box's GPU nodes would reach a real driver."
        self._own = Path(tempfile.mkdtemp(prefix="gpustat-box-", dir=self._shared))
        self.callback(shutil.rmtree, self._own)
        self.machine = Machine(self._own / "machine", gpu_count=1)
        self.machine.save()
        self._make_cgroups()
        namespaces = ("--mount", "--pid", "--net", "--ipc", "--uts", "--cgroup")
        unshare = ("setpriv", "--pdeathsig", "KILL", "unshare", *namespaces, "--kill-child")
        directories = (DOWNLOADS, self._shared, self._own)
        isolate = (HERE / "isolate.sh", *directories, str(cgroup_version))
        first = ("env", "container=box", *(init or ("catatonit", "-P")))
        parent = self._start_in_cgroups([*unshare, *isolate, *CONFINE, *first])
        self.callback(self._stop, parent)
        self._pid = eventually(lambda: psutil.Process(parent.pid).children())[0].pid
        eventually(Path(f"/proc/{self._pid}/root/run/box-is-ready").exists)
        self.write(NVML, library.build().read_bytes(), 0o755)
        self.run("ln", "-s", NVML, SONAME)
        return self

    def run(self, *command, input=None, check=True, timeout=300):
        """Run a command in the box, and return it like `subprocess.run`."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self._start_in_cgroups(self._entering(command), **pipes)
        data = input.encode() if isinstance(input, str) else input
        out, err = (text.decode() for text in process.communicate(data, timeout))
        assert not (check and process.returncode), f"{command} failed:\n{out}{err}"
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def spawn(self, *command):
        """Start a command that runs until the box stops, and return the path of its log."""
        log = Path(tempfile.mkstemp(prefix=Path(command[0]).name, dir=self._own)[1])
        with log.open("w") as file:
            process = self._start_in_cgroups(self._entering(command), stdout=file, stderr=file)
        self.callback(lambda: (process.kill(), process.wait()))
        return log

    def write(self, path, content, mode=0o644):
        self.run(
            "sh", "-c", f'mkdir -p "${{0%/*}}"; cat >"$0"; chmod {mode:o} "$0"', path, input=content
        )

    def _entering(self, command):
        return [
            "nsenter",
            "--target",
            str(self._pid),
            "--all",
            "--root",
            "--wd",
            *CONFINE,
            *command,
        ]

    def _start_in_cgroups(self, command, **how):
        def join():
            for cgroup in self._cgroups:
                (cgroup / "cgroup.procs").write_text(str(os.getpid()))

        how = {"stdin": subprocess.DEVNULL} | how
        return subprocess.Popen(command, env=VARIABLES, preexec_fn=join, **how)

    def _make_cgroups(self):
        """Make a child of this process's cgroup in every hierarchy."""
        assert (CGROUPS / "unified").exists(), "This needs cgroups v1 and v2 side by side."
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _number, controllers, path = line.split(":", 2)
            parent = CGROUPS / (controllers.removeprefix("name=") or "unified") / path.lstrip("/")
            (cgroup := parent / self._own.name).mkdir()
            self.callback(eventually, lambda cgroup=cgroup: _remove_cgroup(cgroup))
            self._cgroups.append(cgroup)
            for name in ("cpuset.cpus", "cpuset.mems") if controllers == "cpuset" else ():
                (cgroup / name).write_text((parent / name).read_text())

    def _stop(self, parent):
        parent.send_signal(signal.SIGKILL)  # This kills the box's first process, and so all others.
        parent.wait()


def _remove_cgroup(cgroup):
    """Remove a cgroup and those below it, and return whether their last processes had ended."""
    with suppress(OSError):
        for directory, _children, _files in os.walk(cgroup, topdown=False):
            Path(directory).rmdir()
    return not cgroup.exists()
