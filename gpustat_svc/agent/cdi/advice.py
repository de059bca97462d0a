"""Sentences that the fixes of several findings share."""

import shlex

MOUNT_HOST_ROOT = "In a container, mount the host's / recursively, and name it with --host-root."
DEFAULT_SPEC_PATH = "/var/run/cdi/nvidia.yaml"

_RECREATE_CLAIM = "Recreate the pod whose claim it is, so that NVIDIA's DRA driver writes"
# These programs write specs of their own, which `nvidia-ctk cdi generate` would not repair.
_WRITERS_BY_VENDOR = {
    "k8s.device-plugin.nvidia.com": "Restart the device plugin's pod on this node, which writes",
    "management.nvidia.com": "Restart the container toolkit's pod on this node, which writes",
    "k8s.gpu.nvidia.com": _RECREATE_CLAIM,
    "k8s.compute-domain.nvidia.com": _RECREATE_CLAIM,
}


def generate_command(path: str = DEFAULT_SPEC_PATH) -> str:
    return f"`nvidia-ctk cdi generate --output={shlex.quote(path)}`"


def regenerate(path: str = DEFAULT_SPEC_PATH, kind: str = "nvidia.com/gpu") -> str:
    """Return a sentence that says how to have a spec of this kind written anew."""
    vendor = kind.partition("/")[0]
    if vendor == "nvidia.com":
        return f"Regenerate the spec with {generate_command(path)}."
    return f"{_WRITERS_BY_VENDOR.get(vendor, 'Run the program again that writes')} {path}."
