"""Lists the GPUs that this process can open, which Slurm or a container may limit."""

import subprocess
import sys
from pathlib import Path

from google.protobuf import json_format

from gpustat_svc.v1.snapshot_pb2 import Snapshot

# NVML can take several seconds to start each GPU.
TIMEOUT_SECONDS = 60.0


def list_local_gpus() -> Snapshot | None:
    """Return the driver's version and the GPUs that can be opened here, or None without NVML.

    The GPUs are in NVML's order, numbered from 0, and CUDA_VISIBLE_DEVICES is not applied. Each has
    its UUID, name, PCI bus ID and MIG devices, and one that cannot be read has only its index.
    A subprocess reads the driver, so that a hang or a crash there does not take the caller along.
    """
    if not sys.executable or getattr(sys, "frozen", False):  # There is no Python to run a script.
        return None
    command = [sys.executable, "-S", str(Path(__file__).with_name("_nvml_probe.py"))]
    try:
        probe = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Otherwise Ctrl-C would pass for a failure of NVML.
        )
    except OSError:
        return None
    try:
        output, _ = probe.communicate(timeout=TIMEOUT_SECONDS)
        return json_format.Parse(output.rstrip().rpartition(b"\n")[2], Snapshot())
    except (subprocess.TimeoutExpired, json_format.ParseError, UnicodeError):
        return None
    finally:
        probe.kill()  # A process that is stuck in the driver may never exit, so nothing waits here.
