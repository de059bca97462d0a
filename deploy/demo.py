"""Implements `make run`: serves this machine's GPUs, or simulated ones if it has no driver.

The server itself never falls back to simulation, because a scheduler would take the GPUs for real.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from gpustat_svc._base.address import DEFAULT_ADDRESS

BIN = Path(sys.executable).parent
PROBE_TIMEOUT_SECONDS = 10.0
# Only a missing driver leads to simulation. With a broken one, the server should report the fault.
PROBE = """
import pynvml
try:
    pynvml.nvmlInit()
except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
    print("absent")
"""


def has_driver() -> bool:
    """Return whether an NVIDIA driver is present. NVML can hang, so a subprocess checks."""
    command = [sys.executable, "-c", PROBE]
    try:
        probe = subprocess.run(command, capture_output=True, timeout=PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return True
    return b"absent" not in probe.stdout


def main(address: str) -> None:
    """Print some commands to try, and replace this process with the server."""
    command = [str(BIN / "gpustat-svc"), "serve", "--listen", address]
    if not has_driver():
        print("This machine has no NVIDIA driver, so this is a SIMULATED node.\n")
        command.append("--simulate")
    program = os.path.relpath(command[0])
    server = "" if address == DEFAULT_ADDRESS else f" --server {shlex.quote(address)}"
    print(
        "In another terminal, try:\n\n"
        f"    {program} show{server}\n"
        f"    {program} watch{server}\n"
        f"    {program} web{server}    # Then open http://127.0.0.1:50080/\n"
        f"    grpcurl -plaintext {shlex.quote(address)} gpustat_svc.v1.GpuStats/WatchSnapshots\n",
        flush=True,
    )
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1])
