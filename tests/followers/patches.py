"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

from gpustat_client import _endpoint
from gpustat_svc.cli.events import listing, node_watch, poster, webhook


def retry_quickly():
    node_watch.RETRY_SECONDS = poster.GATHER_SECONDS = poster.FIRST_PAUSE_SECONDS = 0.05
    poster.LONGEST_PAUSE_SECONDS = 0.2
    webhook.TIMEOUT_SECONDS = poster.LAST_POST_SECONDS = 60


def notice_outages_quickly():
    retry_quickly()
    node_watch.UNREACHABLE_AFTER_SECONDS = 0.3
    # The server allows a ping every 5 s.
    _endpoint._CHANNEL_OPTIONS["grpc.keepalive_time_ms"] = 5500
    _endpoint._CHANNEL_OPTIONS["grpc.http2.ping_timeout_ms"] = 3000


def read_small_pages():
    listing.EVENTS_IN_MEMORY = listing.MIN_PAGE_SIZE = listing.EVENTS_PER_WRITE = 3
