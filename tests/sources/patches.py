"""Changes to the product that tests pass as `patch` to `tests.launcher.launch`."""

import subprocess

from gpustat_svc.agent.driver import reader, supervisor


def make_workers_unkillable():
    """Only a kernel can make a process unkillable, so the server's SIGKILL is dropped instead."""
    subprocess.Popen.kill = lambda self: None


def try_new_workers_quickly():
    supervisor.RETRY_SECONDS = dict.fromkeys(supervisor.RETRY_SECONDS, 0.2)


def give_up_on_the_start_quickly():
    try_new_workers_quickly()
    reader.START_TIMEOUT_SECONDS = 0
