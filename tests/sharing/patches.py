"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

from gpustat_svc.sharing.replicas import monitor


def tolerate_long_throttling():
    monitor.THROTTLING_TIMEOUT_SECONDS = 99
