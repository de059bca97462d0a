"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import time

from gpustat_svc.agent.driver import poller
from gpustat_svc.agent.leases import grace, other_servers
from gpustat_svc.agent.tenants.attribution import lookup_cache, owners

# This is also longer than a client trusts a grant for.
STALL_SECONDS = 1.5


def notice_short_stalls():
    grace.STALL_SECONDS, grace.CHECK_INTERVAL_SECONDS = STALL_SECONDS, 0.05


def wait_for_slow_lookups():
    lookup_cache.LOOKUP_TIMEOUT_SECONDS = 30


def look_up_slowly():
    read = owners.Attributor._cgroup_file
    owners.Attributor._cgroup_file = lambda *arguments: time.sleep(0.4) or read(*arguments)


def wait_briefly_for_other_servers():
    other_servers.RESTART_SECONDS = 0.5


def take_only_one_reading():
    poller.MIN_SPACING_SECONDS = 3600


def wait_out_a_stall():
    time.sleep(STALL_SECONDS + 0.1)
