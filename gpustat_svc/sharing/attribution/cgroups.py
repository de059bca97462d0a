"""Reads a process's pod or Slurm job out of /proc/PID/cgroup."""

import re

from gpustat_svc.v1.snapshot_pb2 import Workload

# systemd turns the UID's dashes into underscores, and a static pod's has none.
_POD = re.compile(
    r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?=[/.]|$)"
)
# Users may name the cgroups in here as they please.
_USERS_OWN = re.compile(r"(/\.\.)*/user\.slice/")
_SLURM_JOBS = (
    re.compile(r"slurmstepd\.scope/job_([0-9]+)(?:/|$)"),
    re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})(?:/|$)"),  # Since Slurm 26.05.
    re.compile(r"/slurm[^/]*/uid_[0-9]+/job_([0-9]+)(?:/|$)"),
)


def workload_of(cgroup_file: str) -> Workload | None:
    """A pod has only its UID here. None if no line names one, or if the lines disagree."""
    pods: set[str] = set()
    jobs: set[str] = set()
    for line in cgroup_file.splitlines():
        path = line.split(":", 2)[-1]
        if _USERS_OWN.match(path):
            continue
        # From a private cgroup namespace, a path climbs out, and lacks the part that both share.
        if "kubepods" in path or path.startswith("/../"):
            # In a nested cluster, the innermost pod is the last.
            pods.update(uid.replace("_", "-") for uid in _POD.findall(path)[-1:])
        jobs.update(job for pattern in _SLURM_JOBS for job in pattern.findall(path))
    if not (pods or jobs) or len(pods) > 1 or len(jobs) > 1:
        return None
    return Workload(pod_uid="".join(pods), slurm_job_id="".join(jobs))
