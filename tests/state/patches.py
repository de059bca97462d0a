"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import time

from gpustat_svc.agent.store import database, store

# The moment at which format-1.db was made, so that its events have not expired.
SAMPLE_TIME_NS = 1_798_230_000 * 10**9


def retry_quickly():
    store.SYNC_INTERVAL_SECONDS = store.RETRY_INTERVAL_SECONDS = 0.05
    store.UNRESPONSIVE_AFTER_SECONDS = 1


def wait_for_a_slow_disk():
    store.SAVE_TIMEOUT_SECONDS = 30


def write_all_the_time():
    store.SYNC_INTERVAL_SECONDS = 0


def checkpoint_quickly():
    store.SYNC_INTERVAL_SECONDS, store.CHECKPOINT_INTERVAL_SECONDS = 0.05, 0.1


def limit_the_file_to_256_kib():
    database.TRIM_ABOVE_BYTES = 208 << 10


def go_back_to_the_samples_day():
    offset_ns, real_time_ns = time.time_ns() - SAMPLE_TIME_NS, time.time_ns
    time.time_ns = lambda: real_time_ns() - offset_ns
