"""Sentences that the fixes of several findings share."""

MOUNT_HOST_ROOT = "In a container, mount the host's / recursively, and name it with --host-root."
GENERATE_COMMAND = "`nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml`"
REGENERATE = f"Regenerate the spec with {GENERATE_COMMAND}."
