"""Samples the driver itself, which GPU has each index, and what kind of GPU that is."""

from time import monotonic

import pynvml

from gpustat_svc.agent.driver.worker.probe import (
    NVML_FAILURES,
    Probe,
    address_of,
    nvml_code,
    sampler,
    within,
)
from gpustat_svc.agent.driver.worker.samplers import activity

MAX_GPUS = 1024
# The UUID is read whenever the handle is a new one, and otherwise this often.
UUID_PERIOD_SECONDS = 10.0

_OUTAGES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "NVML_NOT_FOUND",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "DRIVER_NOT_LOADED",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "DRIVER_MISMATCH",
    pynvml.NVML_ERROR_NO_PERMISSION: "DRIVER_DENIED",
}
# In the order of nvmlComputeMode_t. Drivers no longer offer the second, "exclusive thread".
_COMPUTE_MODES = ("DEFAULT", "EXCLUSIVE_PROCESS", "PROHIBITED", "EXCLUSIVE_PROCESS")


@sampler
def driver(probe: Probe) -> None:
    """Start NVML if need be, and give its versions and the number of GPUs, or else an outage."""
    call = "nvmlInit"
    try:
        if "versions" not in probe.kept:
            pynvml.nvmlInit()
            probe.kept["versions"] = {
                "driver_version": probe.call("", pynvml.nvmlSystemGetDriverVersion),
                "cuda_version": probe.call("", _cuda_version),
            }
        call, probe.values = "nvmlDeviceGetCount", dict(probe.kept)
        probe.values["gpu_count"] = count = within(pynvml.nvmlDeviceGetCount(), 0, MAX_GPUS)
        probe.node.set_gpu_count(count)
    except NVML_FAILURES as error:
        code = nvml_code(error)
        cause = f"{error} (NVML error {code})" if code else str(error)
        if code == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            # pynvml's _LoadNvmlLibrary replaces the loader's error, which says whether the file is
            # absent or broken, so that is taken from the exception's context.
            cause = str(error.__context__)
        probe.values["outage"] = (_OUTAGES.get(code, "NVML_FAILED"), call, cause)


def shut_down(driver_probe: Probe) -> None:
    if "versions" in driver_probe.kept:
        driver_probe.call("", pynvml.nvmlShutdown)


def _cuda_version() -> str:
    major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
    return f"{major}.{rest // 10}"


@sampler
def handle(probe: Probe) -> None:
    before = probe.handle
    probe.handle = probe.call("uuid", lambda: pynvml.nvmlDeviceGetHandleByIndex(probe.index))
    if not probe.handle:
        return
    is_same = before and address_of(before) == address_of(probe.handle)
    if not is_same or monotonic() >= probe.kept["check the UUID at"]:
        if not (uuid := probe.call("uuid", lambda: pynvml.nvmlDeviceGetUUID(probe.handle))):
            probe.handle = None
            return
        if uuid != probe.uuid:
            activity.release(probe)
            probe.uuid, probe.kept = uuid, {}
        probe.kept["check the UUID at"] = monotonic() + UUID_PERIOD_SECONDS
    probe.values["uuid"] = probe.uuid


@sampler
def identity(probe: Probe) -> bool:
    gpu = probe.handle
    probe.read("name", lambda: pynvml.nvmlDeviceGetName(gpu))
    if "name" in probe.values:
        probe.kept["name"] = probe.values["name"]
    probe.read("pci_bus_id", lambda: pynvml.nvmlDeviceGetPciInfo(gpu).busId)
    probe.read("minor_number", lambda: within(pynvml.nvmlDeviceGetMinorNumber(gpu), 0, 1 << 20))
    probe.read(
        "compute_capability",
        lambda: "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(gpu)),
    )
    return all(reason == "UNSUPPORTED" for reason in probe.missing.values())


@sampler
def events(probe: Probe) -> bool:
    """Subscribe to the GPU's XIDs, which then arrive by themselves."""
    probe.call("health.recent_xids", lambda: probe.node.events.register(probe.handle, probe.uuid))
    return all(reason == "UNSUPPORTED" for reason in probe.missing.values())


@sampler
def compute_mode(probe: Probe) -> None:
    def mode() -> str:
        number = within(pynvml.nvmlDeviceGetComputeMode(probe.handle), 0, len(_COMPUTE_MODES) - 1)
        return f"COMPUTE_MODE_{_COMPUTE_MODES[number]}"

    probe.read("compute_mode", mode)


@sampler
def persistence_mode(probe: Probe) -> None:
    mode = pynvml.nvmlDeviceGetPersistenceMode
    probe.read("persistence_mode", lambda: bool(within(mode(probe.handle), 0, 1)))


@sampler
def vgpu(probe: Probe) -> bool:
    """Sample whether a virtual GPU has a licence. That is final on a GPU that needs none."""
    info = probe.call(
        "vgpu_licensed", lambda: pynvml.nvmlDeviceGetGridLicensableFeatures(probe.handle)
    )
    if not info:
        probe.missing["vgpu_license_required"] = probe.missing["vgpu_licensed"]
        return False
    features = info.gridLicensableFeatures[: info.licensableFeaturesCount]
    probe.values["vgpu_licensed"] = any(feature.featureState for feature in features)
    probe.values["vgpu_license_required"] = bool(info.isGridLicenseSupported and features)
    return not info.isGridLicenseSupported
