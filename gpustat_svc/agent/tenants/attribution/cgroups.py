"""Reads a process's pod, Slurm job or launcher out of /proc/PID/cgroup."""

import re

from gpustat_svc.v1.snapshot_pb2 import Workload

# The systemd cgroup driver writes a pod's UID with underscores, and a static pod's has no dashes.
_POD = re.compile(
    r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?=[/.]|$)"
)
# Users can create cgroups with any name under user.slice, so those prove nothing.
_USER_SLICE = re.compile(r"(/\.\.)*/user\.slice/")
_SLURM_JOBS = (
    re.compile(r"slurmstepd\.scope/job_([0-9]+)(?:/|$)"),
    re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})(?:/|$)"),  # Since Slurm 26.05.
    re.compile(r"/slurm[^/]*/uid_[0-9]+/job_([0-9]+)(?:/|$)"),
)
# Docker's systemd cgroup driver takes only a slice as the parent. The name has no dash, because
# systemd reads one as nesting: https://www.freedesktop.org/software/systemd/man/systemd.slice.html
_LAUNCHER = re.compile(r"/gpustat([1-9][0-9]{0,6})\.slice(?=/|$)")


def workload_of(cgroup_file: str) -> Workload | None:
    """Return the pod UID and Slurm job that the file names, or None if it names none or several."""
    pods: set[str] = set()
    jobs: set[str] = set()
    for line in cgroup_file.splitlines():
        path = line.split(":", 2)[-1]
        if _USER_SLICE.match(path):
            continue
        # Seen from another cgroup namespace, a path starts with /../ and may lack "kubepods".
        if "kubepods" in path or path.startswith("/../"):
            # In a nested cluster, the innermost pod is the last.
            pods.update(uid.replace("_", "-") for uid in _POD.findall(path)[-1:])
        jobs.update(job for pattern in _SLURM_JOBS for job in pattern.findall(path))
    if not (pods or jobs) or len(pods) > 1 or len(jobs) > 1:
        return None
    return Workload(pod_uid="".join(pods), slurm_job_id="".join(jobs))


def launcher_of(cgroup_file: str) -> int | None:
    """Return the PID in a cgroup gpustat<PID>.slice, or None if the file names none or several.

    A container is no descendant of the process that asked for it, which `--cgroup-parent` can name
    in this way. A cgroup under user.slice counts too, because rootless containers are there.
    """
    pids = {pid for line in cgroup_file.splitlines() for pid in _LAUNCHER.findall(line)[-1:]}
    return int(pids.pop()) if len(pids) == 1 else None
