"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

from gpustat_svc.agent.tenants.replicas import kubelet, monitor


def poll_sources_quickly():
    """Read the sharing files and both of the kubelet's lists ten times a second."""
    monitor.POLL_INTERVAL_SECONDS = 0.1
    kubelet.ALLOCATABLE_INTERVAL_SECONDS = 0


def tolerate_long_throttling():
    poll_sources_quickly()
    monitor.THROTTLING_TIMEOUT_SECONDS = 99
