"""What differs between container runtimes, and between the releases of gVisor's runsc."""

import re
from dataclasses import dataclass

from gpustat_svc.cdi import RUNTIMES, nvidia
from gpustat_svc.cdi.spec import Edits, SpecHook
from gpustat_svc.errors import bad_request
from gpustat_svc.text import quoted
from gpustat_svc.v1 import config_pb2

MAX_DRIVERS = 1024

# The first releases of runsc that ...
TAKES_CDI_HOOK_AS_REQUEST = 20260406
RUNS_CREATE_CONTAINER_HOOKS = 20260520
SKIPS_FAILING_HOOK = 20260601
FAILING_HOOK = "disable-device-node-modification"

_RELEASE = re.compile(r"(?:runsc version )?(?:release-)?(20[0-9]{6})(?:\.[0-9]+)?(?:-\S+)?")
_DRIVER = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9}){1,3}")


@dataclass(frozen=True)
class ContainerRuntime:
    gvisor: bool = False
    release: int | None = None  # Its date. Where it is not given, the latest is assumed.
    supported_drivers: frozenset[tuple[int, ...]] = frozenset()
    erofs: bool = False

    def since(self, release: int) -> bool:
        return self.release is None or self.release >= release

    def why_skipped(self, hook: SpecHook) -> str | None:
        if not self.gvisor:
            return None
        if hook.hook_name == "startContainer":
            return "runsc runs no startContainer hook"
        if hook.hook_name != "createContainer":
            return None
        if self.erofs:
            return "runsc runs no createContainer hook on an EROFS root"
        if not self.since(RUNS_CREATE_CONTAINER_HOOKS):
            return f"runsc before {RUNS_CREATE_CONTAINER_HOOKS}.0 runs no createContainer hook"
        return None

    def fails_on(self, hook: SpecHook) -> bool:
        spared = self.since(SKIPS_FAILING_HOOK) and nvidia.program(hook) == "nvidia-cdi-hook"
        runs = self.gvisor and not self.why_skipped(hook)
        return runs and nvidia.action(hook) == FAILING_HOOK and not spared

    def legacy_request(self, container: Edits) -> str | None:
        """The GPUs for which nvidia-container-cli adds nodes and libraries, beyond the config."""
        values = nvidia.values_of(container.env, nvidia.VISIBLE_DEVICES)
        if self.gvisor and self.since(TAKES_CDI_HOOK_AS_REQUEST) and _has_cdi_hook(container):
            values = values[:-1] if values[-1:] == ["void"] else values  # The spec's own.
        elif not nvidia.has_legacy_hook(container):
            return None
        return values[-1] if values and values[-1] not in ("", "void") else None


def parse_runtime(message: config_pb2.Runtime) -> ContainerRuntime:
    """Raises ServiceError."""
    if message.name and message.name not in RUNTIMES:
        raise bad_request(f"runtime.name is {quoted(message.name)}; give {', '.join(RUNTIMES)}.")
    if message.name != "runsc":
        if not message.name and (message.release or message.supported_drivers):
            raise bad_request("A release and supported drivers are runsc's: set runtime.name too.")
        return ContainerRuntime()
    release = _RELEASE.fullmatch(message.release.strip())
    if message.release and not release:
        raise bad_request(
            f"runtime.release is {quoted(message.release)}; write it like 20260520.0."
        )
    if len(message.supported_drivers) > MAX_DRIVERS:
        raise bad_request(f"runtime.supported_drivers passes the limit of {MAX_DRIVERS} entries.")
    drivers = set()
    for text in filter(None, map(str.strip, message.supported_drivers)):
        if not (driver := driver_number(text)):
            raise bad_request(f"runtime.supported_drivers: {quoted(text)} is not a driver version.")
        drivers.add(driver)
    erofs = message.rootfs_type.strip().lower() == "erofs"
    return ContainerRuntime(True, int(release[1]) if release else None, frozenset(drivers), erofs)


def driver_number(text: str) -> tuple[int, ...] | None:
    """For comparing: runsc prints 620.06.00 as 620.6.0, and 550.67 as 550.67.0."""
    if not _DRIVER.fullmatch(text):
        return None
    return (*map(int, text.split(".")), 0, 0)[:4]


def _has_cdi_hook(container: Edits) -> bool:
    hooks = (hook for hook in container.hooks if hook.hook_name == "createContainer")
    return any(nvidia.program(hook) == "nvidia-cdi-hook" for hook in hooks)
