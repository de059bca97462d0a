"""Reads /proc, and tells whose PIDs it shows."""

import os
from pathlib import Path
from typing import NamedTuple

from gpustat_svc._base.files import decode, read_file

# The kernel gives the host's PID namespace this fixed inode: PROC_PID_INIT_INO in
# https://github.com/torvalds/linux/blob/v6.6/include/linux/proc_ns.h
HOST_PID_NAMESPACE = 0xEFFFFFFC


def read(path: str | Path) -> str:
    """Return the text of a system file, with any invalid bytes replaced. Raises OSError."""
    return decode(read_file(path))


class ProcessStat(NamedTuple):
    """Some fields of /proc/PID/stat."""

    name: str
    state: str
    parent_pid: int
    start_ticks: int  # Clock ticks since the boot.
    thread_count: int

    @property
    def has_exited(self) -> bool:
        # A process whose first thread has ended is a zombie too, although its other threads run.
        return self.state == "Z" and self.thread_count <= 1


def process_stat(pid: int, directory: Path = Path("/proc")) -> ProcessStat | None:
    """Return a process's status, or None if it cannot be read."""
    try:
        # The name is in parentheses, and may contain anything.
        head, _, tail = _read_line(f"{directory}/{pid}/stat").rpartition(")")
        fields = tail.split(maxsplit=20)
        numbers = int(fields[1]), int(fields[19]), int(fields[17])
        return ProcessStat(head.partition("(")[2], fields[0], *numbers)
    except (OSError, IndexError, ValueError):
        return None


def real_uid(pid: int, directory: Path) -> int:
    """Return a process's user. Raises OSError, or IndexError or ValueError for an odd file."""
    return int(read(directory / f"{pid}/status").partition("\nUid:")[2].split()[0])


def _read_line(path: str) -> str:
    """Return a short file's text. This is read often, and `read` would take four times as long."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 4096).decode(errors="replace")
    finally:
        os.close(fd)


def boot_time(directory: Path) -> int | None:
    """Return when the host of a proc directory booted, in Unix time, or None if that is unknown."""
    try:
        return int(read(directory / "stat").partition("\nbtime ")[2].split()[0])
    except (OSError, IndexError, ValueError):
        return None


def boot_id(root: Path = Path("/")) -> str:
    """Return the ID that all processes of a host share until it reboots, or "" if it has none."""
    try:
        return read(root / "proc/sys/kernel/random/boot_id").strip()
    except OSError:
        return ""


def host_boot_id(host_root: Path | None) -> str:
    """Return the boot ID under a host root, or else this process's own."""
    return (boot_id(host_root) if host_root else "") or boot_id()


def trusted_boot_id(host_root: Path | None) -> str:
    """Return the host's boot ID, or "" where a new one would not show that the host rebooted."""
    return "" if in_gvisor() else host_boot_id(host_root)  # Each gVisor sandbox makes one up.


def pid_namespace() -> int:
    """Return the inode of this process's PID namespace, or 0 if it is unknown."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return 0


def is_host_pid(pid: int) -> bool:
    """Return whether a PID from NVML is certain to be one of the host's PID namespace.

    In a container, older drivers report the host's PIDs and newer ones the container's, so a PID
    that exists in the container is ambiguous: https://github.com/NVIDIA/nvidia-docker/issues/1483
    """
    return pid_namespace() == HOST_PID_NAMESPACE or not os.path.lexists(f"/proc/{pid}")


def in_gvisor() -> bool:
    """Return whether this process runs in a gVisor sandbox, whose kernel has a fixed build date.

    See https://github.com/google/gvisor/blob/master/pkg/sentry/syscalls/linux/linux64.go
    """
    return os.uname().version == "#1 SMP Sun Jan 10 15:06:54 PST 2016"
