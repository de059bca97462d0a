"""`make run`: serve this machine's GPUs, or the simulated node where there is no driver.

The server itself never makes that choice: a scheduler must not be handed made-up GPUs.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from gpustat_svc.common.address import DEFAULT_ADDRESS

BIN = Path(sys.executable).parent
PROBE_TIMEOUT_SECONDS = 10.0
# A driver that is there but broken is served, so that its fault is shown.
PROBE = """
import pynvml
try:
    pynvml.nvmlInit()
except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
    print("absent")
"""


def has_driver() -> bool:
    command = [sys.executable, "-c", PROBE]
    try:
        probe = subprocess.run(command, capture_output=True, timeout=PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return True
    return b"absent" not in probe.stdout


def main(address: str) -> None:
    command = [str(BIN / "gpustat-svc"), "serve", "--listen", address]
    if not has_driver():
        print("This machine has no NVIDIA driver, so this is a SIMULATED node.\n")
        command.append("--simulate")
    ours = os.path.relpath(command[0])
    server = "" if address == DEFAULT_ADDRESS else f" --server {shlex.quote(address)}"
    print(
        "In another terminal, try:\n\n"
        f"    {ours} show{server}\n"
        f"    {ours} watch{server}\n"
        f"    grpcurl -plaintext {shlex.quote(address)} gpustat_svc.v1.GpuStats/WatchSnapshots\n",
        flush=True,
    )
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1])
