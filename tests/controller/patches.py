"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

from gpustat_svc.cluster.controller import reconciler
from gpustat_svc.cluster.kube import api
from tests.extender.patches import poll_agents_quickly, retry_watches_quickly


def react_quickly():
    poll_agents_quickly()
    retry_watches_quickly()
    reconciler.UNKNOWN_AFTER_SECONDS = reconciler.MAX_RETRY_SECONDS = 1


def give_up_on_calls_quickly():
    react_quickly()
    api.REQUEST_TIMEOUT_SECONDS = 1
