"""Tells the jobs on a device from its desktop. docs/machines.md outlines the rule.

Where the readings allow both answers, the rule finds a job. A GPU that is wrongly called busy costs
a wait, whereas one that is wrongly called idle can cost somebody's run.
"""

import re
from collections.abc import Sequence

from gpustat_svc.agent.leases.memory_figures import MemoryFigures
from gpustat_svc.agent.leases.platform import Platform
from gpustat_svc.model.devices import CUDA_CONTEXT_BYTES, MAX_DRIVER_RESERVE_BYTES, has_failed
from gpustat_svc.v1.snapshot_pb2 import MISSING_REASON_TIMED_OUT, Gpu, Process

DESKTOP_IDLE_BYTES = 1 << 30
# A display server takes a few MiB of every GPU, even of those that show nothing.
MAX_HEADLESS_BYTES = 16 << 20
# A process whose name cannot be read passes for a display server only up to this size.
MAX_NAMELESS_DISPLAY_BYTES = 2 << 30
BUSY_GPU_PERCENT = 50
BUSY_PROCESS_PERCENT = 20

# Linux cuts the name of a process to 15 characters. NixOS runs a program as .NAME-wrapped.
_DISPLAY_SERVER = re.compile(
    r"\.?(X|Xorg|Xorg\.bin|Xwayland|Xvnc|Xtigervnc|gnome-shell|mutter|kwin|kwin_wayland|kwin_x11"
    r"|cosmic-comp|sway|Hyprland|niri|river|labwc|wayfire|weston|gamescope|gamescope-wl|cinnamon"
    r"|muffin|marco|xfwm4|budgie-wm|gala|picom|compiz)(-w(r(a(p(p(ed?)?)?)?)?)?)?"
)
# These are interpreters, scripts, and the names that frameworks give their processes. Such a
# program may only draw and still be a job, as a simulator for reinforcement learning is.
_JOB = re.compile(
    r"\.?(i?python|pypy|jupyter|julia|matlab|octave|torchrun|pt_|ray::|vllm|sglang).*"
    r"|R|rsession|.*\.py",
    re.IGNORECASE | re.DOTALL,
)


class IdleRule:
    """Judges the processes and the used memory of one device at one reading."""

    def __init__(
        self,
        gpu: Gpu,
        processes: Sequence[Process],
        memory: MemoryFigures,
        platform: Platform,
        *,
        is_exclusive: bool,
    ) -> None:
        self._gpu = gpu
        self._processes = processes
        self._memory = memory
        self._is_exclusive = is_exclusive
        self._is_wsl = platform.is_wsl
        self._is_desktop = any(
            process.used_bytes > MAX_HEADLESS_BYTES and is_display_server(process)
            for process in processes
        )
        self._are_names_late = bool(processes) and any(
            entry.field == "processes.name" and entry.reason == MISSING_REASON_TIMED_OUT
            for entry in gpu.missing
        )
        self._no_context_bytes = (
            CUDA_CONTEXT_BYTES + memory.includes_reserve * MAX_DRIVER_RESERVE_BYTES
        )
        default = DESKTOP_IDLE_BYTES if self._is_desktop or platform.is_wsl else 0
        self._allowance = (
            max(default, self._no_context_bytes)
            if platform.idle_memory is None
            else platform.idle_memory
        )

    def is_job(self, process: Process) -> bool:
        """Return whether a process is work, and not a part of a desktop."""
        return self.is_job_at_any_size(process) or self._is_too_large(process)

    def is_job_at_any_size(self, process: Process) -> bool:
        """Return whether a process is a job whatever --idle-memory is.

        It is one in any of these cases:

        - It only computes, or is named like an interpreter, a script or a framework's process.
        - It computes, and belongs to a pod or a Slurm job, or the GPU is in exclusive mode.
        - It is no display server, and uses at least BUSY_PROCESS_PERCENT of the SMs' time.
        - It computes and is no display server, and either the GPU drives no desktop or its name
          cannot be read.
        """
        if not _draws(process) or _JOB.fullmatch(process.name):
            return True
        # In exclusive mode, even a browser's compute context would keep a job from starting.
        if not process.graphics_only and (self._is_exclusive or process.HasField("workload")):
            return True
        if _DISPLAY_SERVER.fullmatch(process.name):
            return False
        if process.sm_percent >= BUSY_PROCESS_PERCENT:
            return True
        is_nameless = not (process.name or self._are_names_late)
        return not process.graphics_only and (is_nameless or not self._is_desktop)

    def is_desktop_program(self, process: Process) -> bool:
        """Return whether a process is small and only draws on a desktop, however busy it is."""
        is_work = _JOB.fullmatch(process.name) or process.HasField("workload")
        draws_here = (self._is_desktop or self._is_wsl) and process.graphics_only
        return draws_here and not is_work and not self._is_too_large(process)

    def _is_too_large(self, process: Process) -> bool:
        return _charged_bytes([process]) > self._allowance

    def other_use(
        self, desktop: Sequence[Process], unlisted_bytes: int, *, by_utilization: bool
    ) -> str:
        """Return what keeps a device busy on which no listed process is a job, in words, or ""."""
        charged = _charged_bytes(desktop) + unlisted_bytes
        if charged <= self._allowance:
            is_busy = by_utilization and self._gpu.utilization.gpu_percent >= BUSY_GPU_PERCENT
            is_job = is_busy and self._could_hide_a_job(desktop, charged)
            return "a job that shows only in its utilization" if is_job else ""
        if unlisted_bytes <= self._allowance:
            return "more desktop programs than --idle-memory allows"
        if self._is_wsl or any(_draws(process) for process in desktop):
            return f"{self.unlisted_user}, or by a desktop that needs a larger --idle-memory"
        return self.unlisted_user

    @property
    def unlisted_user(self) -> str:
        """Words for the user of the memory that no listed process accounts for."""
        if all(process.HasField("used_bytes") for process in self._processes):
            return "a process that the driver does not list"
        return "a process whose memory the driver does not report"

    @property
    def has_unlisted_use(self) -> bool:
        """Whether the memory that no listed process accounts for could hold a CUDA context."""
        return self._memory.unlisted > self._no_context_bytes

    @property
    def lacks_readings(self) -> bool:
        """Whether the rule needs a name or a utilization that this reading should have had."""
        if self._are_names_late and any(
            not process.name and not (process.graphics_only and _is_tiny(process))
            for process in self._processes
            if not self.is_job(process)
        ):
            return True
        if self._gpu.utilization.HasField("gpu_percent"):
            return False
        desktop = [process for process in self._processes if not self.is_job(process)]
        return has_failed(self._gpu, "utilization.gpu_percent") and self._could_hide_a_job(
            desktop, _charged_bytes(desktop) + self._memory.unlisted
        )

    def _could_hide_a_job(self, desktop: Sequence[Process], charged_bytes: int) -> bool:
        """Return whether what the rule lets pass could be a job.

        Only then does utilization count, because an L40S can show 100% with nothing on it:
        https://github.com/utkuozdemir/nvidia_gpu_exporter/tree/main/internal/captures
        """
        return (
            charged_bytes > CUDA_CONTEXT_BYTES
            or not self._memory.shows_hidden_jobs
            or any(not (_is_tiny(p) or _DISPLAY_SERVER.fullmatch(p.name)) for p in desktop)
        )


def _draws(process: Process) -> bool:
    return process.graphics or process.graphics_only


def _is_tiny(process: Process) -> bool:
    return process.HasField("used_bytes") and process.used_bytes <= MAX_HEADLESS_BYTES


def is_display_server(process: Process) -> bool:
    """Return whether a process is a display server or compositor, or cannot be told from one."""
    if process.name:
        return _draws(process) and bool(_DISPLAY_SERVER.fullmatch(process.name))
    return process.graphics_only and process.used_bytes <= MAX_NAMELESS_DISPLAY_BYTES


def _charged_bytes(desktop: Sequence[Process]) -> int:
    """Return the memory of a desktop's processes that counts toward --idle-memory."""
    return sum(p.used_bytes for p in desktop if not (p.graphics_only and is_display_server(p)))
