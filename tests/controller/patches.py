"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

from gpustat_svc.cluster.controller import controller, reconciler, retry, verdicts
from gpustat_svc.cluster.kube import api
from tests.extender.patches import poll_agents_quickly, retry_watches_quickly


def react_quickly():
    poll_agents_quickly()
    retry_watches_quickly()
    verdicts.UNKNOWN_AFTER_SECONDS = verdicts.FAULT_UNKNOWN_AFTER_SECONDS = 1
    retry.MAX_RETRY_SECONDS = controller.RESYNC_SECONDS = 1


def beat_quickly_and_keep_faults():
    poll_agents_quickly()
    verdicts.UNKNOWN_AFTER_SECONDS = reconciler.HEARTBEAT_SECONDS = controller.RESYNC_SECONDS = 1


def give_up_on_calls_quickly():
    react_quickly()
    api.REQUEST_TIMEOUT_SECONDS = 1
