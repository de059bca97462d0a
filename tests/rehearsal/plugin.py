"""A pytest plugin that gives each server in a rehearsal the double's files as its host's.

Otherwise the servers would use the kernel log and the kubelet of the machine that runs the tests.
"""

import functools
import multiprocessing
import os

from tests import harness


def pytest_configure():
    host_root = os.environ["NVML_DOUBLE"]
    harness.environment = functools.partial(harness.environment, GPUSTAT_HOST_ROOT=host_root)
    # The launcher would load every command, which takes a second longer than loading `serve` alone.
    multiprocessing.set_forkserver_preload(
        [
            "gpustat_svc.agent.api.serve",
            "gpustat_svc.cli.serve",
            "anyio._backends._asyncio",
            __name__,
        ]
    )
