"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import time

import anyio

from gpustat_svc.extender import agent, extender
from gpustat_svc.kube import api
from gpustat_svc.kube.api import ApiError, KubeApi
from gpustat_svc.kube.informer import Informer


def freeze_cached_state():
    """Make the extender's watches and agent streams deliver nothing after their first answer."""
    Informer.follow = lambda self: anyio.sleep_forever()
    agent.WATCH_INTERVAL_SECONDS = agent.STALE_AFTER_SECONDS = 3600


def time_out_binding(pod_name, node_name):
    bind = KubeApi.bind

    async def failing_bind(self, pod):
        if (pod.name, pod.node) == (pod_name, node_name):
            raise ApiError("timed out", 504)
        await bind(self, pod)

    KubeApi.bind = failing_bind


def always_read_pod(pod):
    async def stale_read(self, *_name):
        return pod

    KubeApi.pod = stale_read


def delay_watch_events():
    events = KubeApi.events

    async def late_events(*arguments):
        async for event in events(*arguments):
            await anyio.sleep(0.3)
            yield event

    KubeApi.events = late_events
    extender.WATCH_LAG_SECONDS = 2


def use_small_pages():
    api.PAGE_SIZE = 2


def set_clock_ahead():
    now = time.time
    time.time = lambda: now() + 60


def expire_token_once():
    read, calls = KubeApi.pod, []

    async def read_with_expired_token(self, *name):
        if not calls:
            self._core.api_client.configuration.api_key["BearerToken"] = "Bearer expired"
        calls.append(name)
        return await read(self, *name)

    KubeApi.pod = read_with_expired_token


def poll_agents_quickly():
    agent.WATCH_INTERVAL_SECONDS = agent.MAX_RETRY_SECONDS = 0.2
    agent.STALE_AFTER_SECONDS = 2
