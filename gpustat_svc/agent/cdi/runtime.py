"""Describes how container runtimes differ, and how the releases of gVisor's runsc do.

The rules for runsc come from runsc/specutils/nvidia.go and runsc/cmd/sandboxsetup/gofer_mount.go
in https://github.com/google/gvisor
"""

import re
from dataclasses import dataclass

from gpustat_svc._base.errors import bad_request
from gpustat_svc._base.text import quoted
from gpustat_svc.agent.cdi import RUNTIMES, nvidia
from gpustat_svc.agent.cdi.spec import Edits, SpecHook
from gpustat_svc.v1 import config_pb2

MAX_DRIVERS = 1024

# This NVIDIA hook stops a runsc container from starting: https://github.com/google/gvisor/issues/13283
FAILING_HOOK = "disable-device-node-modification"
# Each constant is the date of the first runsc release that behaves as its name says.
HAS_NVPROXY_SINCE = 20230501  # The feature is from May 2023, so no earlier release has it.
TAKES_CDI_HOOK_AS_REQUEST_SINCE = 20260406
RUNS_CREATE_CONTAINER_HOOKS_SINCE = 20260520
SKIPS_FAILING_HOOK_SINCE = 20260601

# This is the output of `runsc --version`, or a part of it. Debian puts 0.0~ before the date.
_RELEASE = re.compile(
    r"(?:runsc version )?(?:release-|0\.0~)?(20[0-9]{6})(?:\.[0-9]+)?(?:[-+~]\S+)?(?:\s+spec: .*)?"
)
_DRIVER = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9}){1,3}")


@dataclass(frozen=True)
class ContainerRuntime:
    """The runtime that the checks assume. The default stands for both runc and crun."""

    gvisor: bool = False
    release: int | None = None  # This is the release's date, and None stands for the latest.
    supported_drivers: frozenset[tuple[int, ...]] = frozenset()
    erofs: bool = False

    def is_at_least(self, release: int) -> bool:
        return self.release is None or self.release >= release

    @property
    def has_nvproxy(self) -> bool:
        return self.gvisor and self.is_at_least(HAS_NVPROXY_SINCE)

    def why_skipped(self, hook: SpecHook) -> str | None:
        """Return why the runtime does not run a hook, or None if it does."""
        if not self.gvisor:
            return None
        if hook.hook_name == "startContainer":
            return "runsc runs no startContainer hook"
        if hook.hook_name != "createContainer":
            return None
        if self.erofs:
            return "runsc runs no createContainer hook on an EROFS root"
        if not self.is_at_least(RUNS_CREATE_CONTAINER_HOOKS_SINCE):
            first_release = f"{RUNS_CREATE_CONTAINER_HOOKS_SINCE}.0"
            return f"runsc before {first_release} runs no createContainer hook"
        return None

    def fails_on(self, hook: SpecHook) -> bool:
        """Return whether a hook stops the container from starting under this runtime."""
        skipped = (
            self.is_at_least(SKIPS_FAILING_HOOK_SINCE) and nvidia.program(hook) == nvidia.CDI_HOOK
        )
        runs = self.gvisor and not self.why_skipped(hook)
        return runs and nvidia.action(hook) == FAILING_HOOK and not skipped

    def legacy_visible_devices(self, container: Edits) -> str | None:
        """Return the NVIDIA_VISIBLE_DEVICES value that nvidia-container-cli will act on, if any.

        That program adds device nodes and libraries which the config does not list.
        """
        values = nvidia.values_of(container.env, nvidia.VISIBLE_DEVICES)
        is_recent_runsc = self.gvisor and self.is_at_least(TAKES_CDI_HOOK_AS_REQUEST_SINCE)
        if is_recent_runsc and _has_cdi_hook(container):
            # runsc disregards the `void` that the spec appended, and uses the image's value.
            values = values[:-1] if values[-1:] == ["void"] else values
        elif not nvidia.has_legacy_hook(container):
            return None
        return values[-1] if values and values[-1] not in ("", "void") else None


def parse_runtime(message: config_pb2.Runtime) -> ContainerRuntime:
    """Return the runtime that a request describes. Raises ServiceError."""
    if message.name and message.name not in RUNTIMES:
        raise bad_request(f"runtime.name is {quoted(message.name)}; give {', '.join(RUNTIMES)}.")
    if message.name != "runsc":
        if not message.name and (message.release or message.supported_drivers):
            raise bad_request("Only runsc takes a release or drivers, so set runtime.name too.")
        return ContainerRuntime()
    release = _RELEASE.fullmatch(message.release.strip())
    if message.release and not release:
        given = quoted(message.release)
        raise bad_request(f"runtime.release is {given}; write it like 20260520.0.")
    if len(message.supported_drivers) > MAX_DRIVERS:
        raise bad_request(f"runtime.supported_drivers is over the limit of {MAX_DRIVERS} entries.")
    drivers = set()
    for text in filter(None, map(str.strip, message.supported_drivers)):
        if not (driver := parse_driver_version(text)):
            raise bad_request(f"runtime.supported_drivers: {quoted(text)} is not a driver version.")
        drivers.add(driver)
    erofs = message.rootfs_type.strip().lower() == "erofs"
    return ContainerRuntime(True, int(release[1]) if release else None, frozenset(drivers), erofs)


def parse_driver_version(text: str) -> tuple[int, ...] | None:
    """Return a version as four numbers, or None if the text is not a version.

    Texts cannot be compared, because runsc prints 620.06.00 as 620.6.0, and 550.67 as 550.67.0.
    """
    if not _DRIVER.fullmatch(text):
        return None
    return (*map(int, text.split(".")), 0, 0)[:4]


def _has_cdi_hook(container: Edits) -> bool:
    hooks = (hook for hook in container.hooks if hook.hook_name == "createContainer")
    return any(nvidia.program(hook) == nvidia.CDI_HOOK for hook in hooks)
