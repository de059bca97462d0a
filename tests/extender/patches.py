"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import time

import anyio

from gpustat_client import _node_stream
from gpustat_svc.cluster.extender import extender
from gpustat_svc.cluster.kube import agents, informer
from gpustat_svc.cluster.kube.api import ApiError, KubeApi


def freeze_cached_state():
    """Make the extender's watches and agent streams deliver nothing after their first answer."""
    informer.Informer.run = lambda self: anyio.sleep_forever()
    agents.WATCH_INTERVAL_SECONDS = agents.STALE_AFTER_SECONDS = 3600


def time_out_binding(pod_name, node_name):
    """Make every Binding of one pod to one node fail with an unknown outcome."""
    bind_pod = KubeApi.bind_pod

    async def failing_bind_pod(self, namespace, name, uid, node):
        if (name, node) == (pod_name, node_name):
            raise ApiError("timed out", 504)
        await bind_pod(self, namespace, name, uid, node)

    KubeApi.bind_pod = failing_bind_pod


def always_get_pod(pod):
    """Make the extender get this pod, as if it were replaced between the read and the Binding."""

    async def stale_get_pod(self, *_name):
        return pod

    KubeApi.get_pod = stale_get_pod


def delay_watch_events():
    """Delay each watch event, by less than the extender is then prepared to wait."""
    watch = KubeApi.watch

    async def late_watch(*arguments):
        async for event in watch(*arguments):
            await anyio.sleep(0.3)
            yield event

    KubeApi.watch = late_watch
    extender.WATCH_LAG_SECONDS = 2


def use_small_pages():
    informer.PAGE_SIZE = 2


def retry_watches_quickly():
    informer.RETRY_INTERVAL_SECONDS = 0.1


def set_clock_ahead():
    now = time.time
    time.time = lambda: now() + 60


def expire_token_once():
    get_pod, calls = KubeApi.get_pod, []

    async def get_pod_with_expired_token(self, *name):
        if not calls:
            self._connection.configuration.api_key["BearerToken"] = "Bearer expired"
        calls.append(name)
        return await get_pod(self, *name)

    KubeApi.get_pod = get_pod_with_expired_token


def poll_agents_quickly():
    agents.WATCH_INTERVAL_SECONDS = _node_stream.MAX_RETRY_SECONDS = 0.2


def detect_stale_agents_quickly():
    poll_agents_quickly()
    agents.STALE_AFTER_SECONDS = 2
