"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

from gpustat_svc.cluster.controller import controller, reconciler, retry, verdicts
from gpustat_svc.cluster.kube import api
from tests.extender.patches import poll_agents_quickly, retry_watches_quickly

CONFLICT_COUNT = reconciler.MAX_TAINT_ATTEMPTS + 2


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


def add_a_taint_after_each_early_read():
    """Act as another controller, which taints a node just after this one has read it."""
    react_quickly()
    call = api.KubeApi.call

    async def call_and_interfere(self, method, path, *body, **query):
        item = await call(self, method, path, *body, **query)
        if method == "GET" and path.startswith("/api/v1/nodes/"):
            taints = item["spec"].get("taints", [])
            if len(taints) < CONFLICT_COUNT:
                other = {"key": f"other{len(taints)}", "effect": "NoSchedule"}
                await call(self, "PATCH", path, {"spec": {"taints": [*taints, other]}})
        return item

    api.KubeApi.call = call_and_interfere
