"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import os
import sys

from gpustat_svc.agent.api import serve
from gpustat_svc.agent.snapshots import publication
from gpustat_svc.net import http_connections, listeners


def raise_in_summary():
    publication.summarize = lambda gpus: {}["private"]


def shorten_keepalive():
    """Make the server detect a silent peer in 2 s instead of 20 s."""
    for timer in ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms"):
        serve.GRPC_OPTIONS[f"grpc.{timer}"] //= 10


def forbid_tcp_bind():
    """Make the server exit instead of binding, even if it fails to refuse an unsafe address."""
    listeners.bind = lambda endpoints, _cleanup: sys.exit(f"Tried to bind {endpoints}.")


def remove_memfd_create():
    vars(os).pop("memfd_create", None)


def shorten_idle_timeouts():
    http_connections.IDLE_TIMEOUT_SECONDS = 1
    for timer in ("server_handshake_timeout_ms", "max_connection_idle_ms"):
        serve.GRPC_OPTIONS[f"grpc.{timer}"] //= 10


def raise_in_views_of_hot_gpus():
    keep_only = publication.keep_only

    def fail_if_hot(gpu, fields):
        return {}["private"] if gpu.thermal.gpu_celsius > 90 else keep_only(gpu, fields)

    publication.keep_only = fail_if_hot
