"""Pods on the fake machine, with the cgroups and log directories that a kubelet creates."""

UID = "0f6c2d1e-4b7a-4c39-9d15-7e2a8b3c5f40"
CID = "c" * 64  # A container ID.


def run_pod(machine, device, name, uid, used, **details):
    """Add a pod's process to a device. Without a name, the pod has no log directory."""
    if name:
        (machine.directory / f"var/log/pods/ml_{name}_{uid}").mkdir(parents=True, exist_ok=True)
    machine.add_process(device, cgroup=f"0::/kubepods/pod{uid}/{CID}", used=used, **details)
