"""Samples whether a virtual GPU has a licence."""

import pynvml

from gpustat_svc.agent.driver.worker.probe import Probe


def read(probe: Probe) -> bool:
    """Return whether the result is final, which it is on a GPU that needs no licence."""
    with probe.step("vgpu_licensed"):
        info = pynvml.nvmlDeviceGetGridLicensableFeatures(probe.handle)
        features = info.gridLicensableFeatures[: info.licensableFeaturesCount]
        probe.gpu.vgpu_licensed = any(feature.featureState for feature in features)
        return not info.isGridLicenseSupported
    return False
